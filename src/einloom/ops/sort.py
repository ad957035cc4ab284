"""Order: sorting and medians.

Sorting and selecting are host calls, on integer keys that the kernels make. They give positions, and the values come by
a load, which is what the gradient passes through.
"""

from __future__ import annotations

import math
from typing import Any

from einloom.core.convert import operand
from einloom.core.formula import define, element, node, with_derivative, wrap
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir import order as ordering
from einloom.ir.dtype import int32, int64
from einloom.ir.graph import Host
from einloom.ir.index import Index
from einloom.ops import pointwise
from einloom.ops.cast import clone
from einloom.ops.create import arange, full
from einloom.ops.gather import picked
from einloom.ops.reduce import Selected
from einloom.runtime import selection

__all__ = ["argsort", "median", "sort"]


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


@operator
def sorted_integers(input: Tensor) -> Tensor:
    """With no gradient to pass, no positions are needed."""
    return wrap(Host(ordering.sort, node(input), (None,), input.shape, input.dtype))


def lexical_order(rows: Tensor) -> Tensor:
    order = arange(len(rows), device=rows.device)
    for column in reversed(range(rows.shape[1])):
        order = order[argsort(rows[:, column][order])]
    return order
