"""Order statistics other than the plain median."""

from __future__ import annotations

from typing import Any

from einloom.core.convert import operand
from einloom.core.formula import element, is_number, refuse
from einloom.core.layout import MemoryFormat
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir.dtype import float64
from einloom.ops.cast import clone, real, to
from einloom.ops.create import full
from einloom.ops.pointwise import where
from einloom.ops.reduce import Selected
from einloom.ops.sort import median, sort
from einloom.ops.special import lerp

__all__ = ["kthvalue", "nanmedian", "quantile"]

_ROUNDINGS = {"lower": "floor", "higher": "ceil", "nearest": "round"}


@operator
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Selected:
    """The `k`-th smallest value along a dimension, counted from 1, and its position."""
    input = operand(input)
    rows = input if input.shape else input[None]
    if not 1 <= k <= rows.size(dim):
        raise ValueError(f"k must be from 1 to the size of the dimension, {rows.size(dim)}, not {k}")
    found = [each.narrow(dim, k - 1, 1) for each in sort(rows, dim)]
    return Selected(*(clone(each if keepdim and input.shape else each.squeeze(dim)) for each in found))


@operator
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """`median` of the elements that are not NaN. It is NaN only if all are."""
    input = operand(input)
    if not input.numel() or not input.shape:
        return median(input, dim, keepdim)
    rows, along = (input.flatten(), 0) if dim is None else (input, dim)
    middle = ((~rows.isnan()).sum(along, True) - 1).clamp(min=0) // 2  # NaN sorts last
    found = [each.gather(along, middle) for each in sort(rows, along)]
    return found[0][0] if dim is None else Selected(*(each if keepdim else each.squeeze(dim) for each in found))


@operator
def quantile(
    input: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """The value that a share `q` of the elements lie below. A vector `q` adds a first dimension. Any NaN gives NaN.

    Between two elements, `interpolation` is "linear", "midpoint", "lower", "higher" or "nearest".
    """
    input = real(input, "quantile")
    shares = full((), q, dtype=float64) if is_number(q) else to(operand(q), float64)
    rows = input.flatten() if dim is None or not input.shape else input.movedim(dim, -1)
    if interpolation not in ("linear", "midpoint", *_ROUNDINGS):
        raise ValueError(f"interpolation must be linear, midpoint, lower, higher or nearest, not {interpolation!r}")
    if shares.ndim > 1 or not rows.shape[-1]:
        raise ValueError(
            f"quantile needs elements, and a number or a vector q, not shapes {input.shape} and {shares.shape}"
        )
    refuse(element(~((shares >= 0) & (shares <= 1)).all(), ()), ValueError("q must be between 0 and 1"))

    ordered, last = sort(rows, -1).values, rows.shape[-1] - 1
    ranks = shares.flatten() * last
    if interpolation in _ROUNDINGS:
        found = ordered[..., getattr(ranks, _ROUNDINGS[interpolation])().long().clamp(0, last)]
    else:
        below, above = (ordered[..., each.long().clamp(0, last)] for each in (ranks.floor(), ranks.ceil()))
        found = lerp(below, above, 0.5 if interpolation == "midpoint" else to(ranks.frac(), input.dtype.compute))
    found = where(ordered[..., -1:].isnan(), ordered[..., -1:], found).movedim(-1, 0)

    kept = rows.shape[:-1]
    if keepdim:
        kept = tuple(1 if dim is None or each == dim % input.ndim else size for each, size in enumerate(input.shape))
    return clone(to(found, input.dtype).reshape((*shares.shape, *kept)), memory_format=MemoryFormat.contiguous_format)
