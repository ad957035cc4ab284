"""Reductions over some or all dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from einloom.core.convert import operand
from einloom.core.formula import node, rank_of, reduced, reduction_dtype, winner, wrap
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import uint8
from einloom.ir.expr import Expr
from einloom.ir.index import Axis, indices, make_axes, volume
from einloom.ops.cast import to
from einloom.ops.logic import isnan
from einloom.ops.pointwise import masked_fill, maximum, minimum
from einloom.ops.view import axis_numbers
from einloom.transforms.sample import with_sparse_gradient

__all__ = [
    "all", "amax", "amin", "aminmax", "any", "argmax", "argmin", "logsumexp", "max", "mean", "min", "nanmean", "nansum",
    "prod", "sum",
]  # fmt: skip

Dims = int | Sequence[int] | None


class Selected(NamedTuple):
    values: Tensor
    indices: Tensor


class Extremes(NamedTuple):
    min: Tensor
    max: Tensor


def _is_empty(dim: Dims) -> bool:
    return isinstance(dim, tuple | list) and not dim


def split_axes(input: Tensor, dim: Dims, keepdim: bool) -> tuple[list[Axis], list[Axis], Expr]:
    """The axes of the result, the reduced axes, and the element at a point of both. No `dim` means all."""
    axes = make_axes(input.shape)
    dims = range(input.ndim) if dim is None or _is_empty(dim) else axis_numbers(dim, input.ndim)
    over = [axis for axis in axes if axis.id in dims]
    kept = [Axis(len(axes) + axis.id, 1) if axis in over else axis for axis in axes if keepdim or axis not in over]
    return kept, over, node(input)[indices(axes)]


def _reduce(name: str, input: Any, dim: Dims, keepdim: bool, dtype: Any = None) -> Tensor:
    input = to(operand(input), dtype=dtype)
    if name in ("any", "all") and _is_empty(dim):  # as in PyTorch, these two then reduce nothing
        input, dim, keepdim = input[None], 0, False
    kept, over, term = split_axes(input, dim, keepdim)
    result = input.dtype if dtype and input.dtype.is_integer and name != "mean" else reduction_dtype(name, input.dtype)
    result = uint8 if name in ("any", "all") and input.dtype is uint8 else result  # as in PyTorch
    if not volume(over) and name in ("max", "min", "argmax", "argmin"):
        raise ValueError(f"there is no {name} over an empty dimension of shape {input.shape}")
    if not volume(over) and name == "mean":
        return wrap(graph.full([axis.extent for axis in kept], math.nan, result))
    return wrap(reduced(name, kept, over, term, result))


@operator
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The sum. Integers and bools add up as int64."""
    return _reduce("sum", input, dim, keepdim, dtype)


@operator
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The arithmetic mean."""
    return _reduce("mean", input, dim, keepdim, dtype)


@operator
def prod(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The product."""
    return _reduce("prod", input, dim, keepdim, dtype)


@operator
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The maximum. Tied winners share the gradient."""
    return _reduce("max", input, dim, keepdim)


@operator
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The minimum. Tied winners share the gradient."""
    return _reduce("min", input, dim, keepdim)


@operator
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Extremes:
    """The minimum and the maximum."""
    return Extremes(amin(input, dim, keepdim), amax(input, dim, keepdim))


@operator
def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The sum of the elements that are not NaN."""
    return sum(masked_fill(input, isnan(input), 0), dim, keepdim, dtype=dtype)


@operator
def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The mean of the elements that are not NaN."""
    input = to(operand(input), dtype=dtype)
    total = nansum(input, dim, keepdim, dtype=reduction_dtype("mean", input.dtype).compute)
    return to(total / sum(~isnan(input), dim, keepdim), input.dtype)


@operator
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first maximum. NaN wins."""
    return _reduce("argmax", input, dim, keepdim)


@operator
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The position of the first minimum. NaN wins."""
    return _reduce("argmin", input, dim, keepdim)


@operator
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether any element is non-zero."""
    return _reduce("any", input, dim, keepdim)


@operator
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether every element is non-zero."""
    return _reduce("all", input, dim, keepdim)


@operator
def logsumexp(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))`, without overflow."""
    return _reduce("logsumexp", input, dim, keepdim)


def _extreme(name: str, input: Tensor, dim: Any, keepdim: bool, other: Tensor | None) -> Any:
    if isinstance(dim, Sequence):
        raise TypeError(f"{name} takes one dimension or another tensor, not {dim}; `a{name}` takes several dimensions")
    if other is not None or not isinstance(dim, int | None):
        return (maximum if name == "max" else minimum)(input, dim if other is None else other)
    if dim is None:
        return _reduce(name, input, None, keepdim)
    input, places = operand(input), _reduce(f"arg{name}", input, dim, keepdim)
    kept, over, term = split_axes(input, dim, keepdim)
    values = graph.formula(kept, winner(f"arg{name}", over, term, (), rank_of(over), 0), input.dtype)
    chosen = [
        ex.lookup(node(places)[indices(kept)], a.extent) if a in over else a.index for a in make_axes(input.shape)
    ]
    return Selected(wrap(with_sparse_gradient(values, node(input), kept, chosen)), places)


@operator
def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """The maximum of all elements; or `(values, indices)` along `dim`; or the larger of two tensors."""
    return _extreme("max", input, dim, keepdim, other)


@operator
def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """The minimum of all elements; or `(values, indices)` along `dim`; or the smaller of two tensors."""
    return _extreme("min", input, dim, keepdim, other)
