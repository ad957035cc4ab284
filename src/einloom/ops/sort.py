"""Order: sorting, medians and distinct values.

Sorting and selecting are host calls, on integer keys that the kernels make. They give positions, and the values come by
a load, which is what the gradient passes through.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from einloom.core.convert import copied, operand
from einloom.core.formula import define, element, known, node, with_derivative, wrap
from einloom.core.jit import eager_operator, operator
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir import order as ordering
from einloom.ir.dtype import bool_, float32, float64, int32, int64
from einloom.ir.graph import Host
from einloom.ir.index import Index
from einloom.ops import pointwise
from einloom.ops.create import arange, clone, full, ones, zeros
from einloom.ops.gather import picked
from einloom.ops.join import cat
from einloom.ops.reduce import Selected
from einloom.runtime import selection

__all__ = ["argsort", "bincount", "median", "nonzero", "sort", "unique", "unique_consecutive", "where"]


def _positions(rows: Tensor, descending: bool = False, rank: int | None = None) -> Tensor:
    """The stable order of the last axis, or just one `rank` of it."""
    length, is_narrow = rows.shape[-1], rows.dtype.bits <= 32
    is_selected = rank is not None and length <= selection.MAX_LENGTH and not rows.is_cuda
    packed = is_narrow and length < 1 << 32 and not is_selected  # a narrow key has room for its own position

    def key(*index: Index) -> ex.Expr:
        found = element(rows, index).order_key().cast(int32 if is_narrow and is_selected else int64)
        found = ~found if descending else found
        return (found << 32) | ex.position(index[-1]) if packed else found

    function, shape = ordering.sort if packed else ordering.argsort, (*rows.shape[:-1], length if rank is None else 1)
    found = wrap(Host(function, node(define(rows.shape, key)), (rank,), shape, int64))
    return found & 0xFFFFFFFF if packed else found


def _rows(input: Tensor, dim: int) -> Tensor:
    return (input if input.shape else input[None]).movedim(dim, -1)


@operator
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Selected:
    """The values along a dimension in order, and their positions. NaN is the largest, and the sort is always stable."""
    input = operand(input)
    rows = _rows(input, dim)
    found = _positions(rows, descending)
    return Selected(
        *(clone(each.movedim(-1, dim) if input.shape else each[0]) for each in (picked(rows, found), found))
    )


@operator
def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    """The positions that `sort` gives."""
    return sort(input, dim, descending).indices


@operator
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower median of all elements, or `(values, indices)` along `dim`. Any NaN makes it NaN."""
    input = operand(input)
    rows = input.flatten() if dim is None else _rows(input, dim)
    if not rows.shape[-1]:
        if dim is None and input.dtype.is_floating_point:
            return full((), math.nan, dtype=input.dtype)
        raise ValueError(f"there is no median over an empty dimension of {input.dtype.name} {input.shape}")
    places = _positions(rows, rank=(rows.shape[-1] - 1) // 2)
    if input.dtype.is_floating_point:
        peak, first = rows.max(-1, True)
        places = pointwise.where(peak.isnan(), first, places)
    values = picked(rows, places)
    if dim is not None:
        found = [each.movedim(-1, dim) if keepdim and input.shape else each[..., 0] for each in (values, places)]
        return Selected(*map(clone, found))
    if not input.dtype.is_floating_point:
        return values[0]
    ties = (rows == values) | (rows.isnan() & values.isnan())  # they share the gradient
    return with_derivative(values[0], pointwise.where(ties, rows, 0).sum() / ties.sum())


@eager_operator
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The coordinates of the non-zero elements: a row for each, or with `as_tuple` a vector for each dimension."""
    input = operand(input)
    mask = known(input.to(bool_), "the size of `nonzero`")
    if as_tuple:
        return tuple(copied(each, int64, input.device) for each in np.nonzero(np.atleast_1d(mask)))
    return copied(np.argwhere(mask), int64, input.device)


def where(condition: Tensor, *values: Any, **named: Any) -> Any:
    """`where(condition, input, other)` chooses between two values. With a condition alone, its true positions."""
    return pointwise.where(condition, *values, **named) if values or named else nonzero(condition, as_tuple=True)


@operator
def sorted_integers(input: Tensor) -> Tensor:
    """With no gradient to pass, no positions are needed."""
    return wrap(Host(ordering.sort, node(input), (None,), input.shape, input.dtype))


def lexical_order(rows: Tensor) -> Tensor:
    order = arange(len(rows), device=rows.device)
    for column in reversed(range(rows.shape[1])):
        order = order[argsort(rows[:, column][order])]
    return order


def distinct(input: Tensor, dim: int | None, consecutive: bool, inverse: bool, counts: bool) -> tuple[Tensor, Any, Any]:
    """The distinct elements or slices; and if wanted, which of them each original is, and how often each occurs."""
    input = operand(input)
    items = input.flatten() if dim is None else input.movedim(dim, 0)
    if dim is not None and len(items) and not items.numel():
        raise ValueError(f"the slices of shape {input.shape} along dimension {dim} are empty, so cannot be compared")
    order = None
    if not consecutive and items.ndim == 1 and not inverse and items.dtype.category < 2:
        items = sorted_integers(items)
    elif not consecutive and items.ndim == 1:
        items, order = sort(items)
    elif not consecutive:
        order = lexical_order(items.flatten(1))
        items = items[order]
    differs = items[1:] != items[:-1]
    opening = ones(min(len(items), 1), dtype=bool_, device=input.device)
    first = cat([opening, differs if differs.ndim == 1 else differs.flatten(1).any(1)])
    starts = copied(np.flatnonzero(known(first, "the size of `unique`")), int64, input.device)
    values, places, sizes = items[starts], None, None
    if inverse:
        places = first.cumsum(0) - 1
        if order is not None:
            places[order] = places.clone()
        places = places.reshape(input.shape) if dim is None else places
    if counts:
        sizes = cat([starts, full((1,), len(items), device=input.device)])[1:] - starts
    return (values if dim is None else clone(values.movedim(0, dim))), places, sizes


def _wanted(found: tuple[Tensor, Any, Any]) -> Any:
    kept = tuple(each for each in found if each is not None)
    return kept if len(kept) > 1 else kept[0]


@eager_operator
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct values, or slices along `dim`, always sorted. On request, the inverse and the counts follow."""
    return _wanted(distinct(input, dim, False, return_inverse, return_counts))


@eager_operator
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """The first of each run of equal values, or slices along `dim`. On request, the inverse and the counts follow."""
    return _wanted(distinct(input, dim, True, return_inverse, return_counts))


@eager_operator
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each non-negative integer occurs, or the sum of its `weights`."""
    input = operand(input)
    if input.ndim != 1 or not (input.dtype.is_integer or not len(input)) or minlength < 0:
        raise ValueError(
            f"bincount takes a vector of integers and minlength >= 0, not {input.dtype.name} {input.shape}"
        )
    highest = known(input.amax() if len(input) else full((), -1), "the size of `bincount`")
    amounts = ones((), dtype=int64, device=input.device).expand(input.shape) if weights is None else operand(weights)
    dtype = amounts.dtype if weights is None or amounts.dtype is float32 else float64
    return zeros(max(int(highest) + 1, minlength), dtype=dtype, device=input.device).index_add(0, input, amounts)
