"""Comparisons of whole tensors, differences, and searches."""

from __future__ import annotations

from collections.abc import Sequence

from einloom.core.convert import operand
from einloom.core.formula import is_number, result_type
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir.dtype import bool_, float64, int32, int64, uint64
from einloom.ops.cast import to
from einloom.ops.create import tensor, zeros
from einloom.ops.gather import gather
from einloom.ops.join import cat
from einloom.ops.logic import eq
from einloom.ops.pointwise import Operand, maximum, minimum, where

__all__ = ["allclose", "bucketize", "count_nonzero", "diff", "equal", "isclose", "isin", "searchsorted"]

_FEW = 64  # up to so many values, comparing with each is quicker than a binary search


@operator
def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether elements are equal, or finite and within `atol + rtol * abs(other)` of each other."""
    if rtol < 0 or atol < 0:
        raise ValueError(f"rtol and atol cannot be negative, but are {rtol} and {atol}")
    dtype = result_type(input, other)
    a, b = (to(operand(each), dtype.compute if dtype.is_floating_point else float64) for each in (input, other))
    if dtype.is_floating_point:
        error = (a - b).abs()
    else:  # the gap between two integers is exact in uint64
        error = to(to(maximum(input, other), uint64) - to(minimum(input, other), uint64), float64)
    close = eq(input, other) | (error.isfinite() & (error <= atol + rtol * b.abs()))
    return close | (a.isnan() & b.isnan()) if equal_nan else close


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and values."""
    a, b = operand(input), operand(other)
    return a.shape == b.shape and bool((a == b).all())


@operator
def count_nonzero(input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """How many elements are not zero."""
    return (operand(input) != 0).sum(dim)


@operator
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """The differences between neighbours along a dimension, taken `n` times."""
    if n < 0:
        raise ValueError(f"the order of a difference cannot be {n}")
    x = cat([each for each in (prepend, input, append) if each is not None] if n else [input], dim)
    for _ in range(min(n, x.size(dim))):
        late, early = (x.narrow(dim, start, x.size(dim) - 1) for start in (1, 0))
        x = late ^ early if x.dtype is bool_ else late - early
    return x


@operator
def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each value would go in a sorted last dimension: before its equals, or after them with `right`."""
    if side not in (None, "right") + ("left",) * (not right):
        raise ValueError(f"side is 'left' or 'right', and must agree with right={right}, but is {side!r}")
    rows, shape = operand(sorted_sequence), getattr(input, "shape", ())
    if not rows.ndim or (rows.ndim > 1 and rows.shape[:-1] != shape[:-1]):
        raise ValueError(f"cannot search shape {rows.shape} for shape {shape}: only their last dimensions may differ")
    rows, size = rows if sorter is None else gather(rows, -1, sorter), rows.shape[-1]
    found = zeros(shape, dtype=int64)
    for bit in reversed(range(size.bit_length())):
        place = (found + (1 << bit)).clamp(max=size)
        probe = rows[place - 1] if rows.ndim == 1 else gather(rows, -1, place - 1)
        found = where(probe > input if right or side == "right" else probe >= input, found, place)
    return to(found, int32 if out_int32 else int64)


@operator
def bucketize(input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """The number of the bucket that holds each value, among those that a sorted vector separates."""
    if operand(boundaries).ndim != 1:
        raise ValueError(f"the boundaries must be a vector, not of shape {operand(boundaries).shape}")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@operator
def isin(elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Whether each element is among `test_elements`, or with `invert` whether it is not."""
    dtype = result_type(elements, test_elements)
    values, among = (
        tensor(each, dtype) if is_number(each) else to(operand(each), dtype) for each in (elements, test_elements)
    )
    if among.numel() <= _FEW:
        found = (values[..., None] == among.flatten()).any(-1) != 0
    else:
        ordered = among.flatten().sort().values
        keys = ordered.masked_fill(ordered.isnan(), dtype.highest)  # NaN sorts last, but would mislead the search
        found = ordered[searchsorted(keys, values).clamp(max=len(keys) - 1)] == values
    return found != invert
