"""Results whose size depends on the data: positions of non-zeros, distinct values and counts. None can be traced."""

from __future__ import annotations

from typing import Any

import numpy as np

from einloom.core.convert import copied, operand
from einloom.core.formula import known
from einloom.core.operators import eager_operator
from einloom.core.tensor import Tensor
from einloom.ir.dtype import bool_, float32, float64, int64
from einloom.ops import pointwise
from einloom.ops.cast import clone
from einloom.ops.create import full, ones, zeros
from einloom.ops.join import cat
from einloom.ops.sort import lexical_order, sort, sorted_integers

__all__ = ["bincount", "nonzero", "unique", "unique_consecutive", "where"]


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
