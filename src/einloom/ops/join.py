"""Joining and reordering tensors, into new memory."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from einloom.core.convert import operand
from einloom.core.formula import define, element, joined, node, wrap
from einloom.core.operators import operator
from einloom.core.ordering import follows, same_shape
from einloom.core.tensor import Tensor, axis_number
from einloom.ir.dtype import promote_types
from einloom.ir.expr import Expr
from einloom.ir.index import Index
from einloom.notation.einsum import einsum
from einloom.ops.view import axis_numbers, unsqueeze

__all__ = ["cat", "deinterleave_even", "deinterleave_odd", "flip", "interleave", "stack"]


@operator
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along a dimension. Their other sizes must agree."""
    given = [operand(each) for each in tensors]
    parts = [each for each in given if each.shape != (0,)] or given
    if not parts or not all(part.shape for part in parts):
        raise ValueError("cat needs at least one tensor, and each must have a dimension")
    dim, pieces, end = axis_number(dim, parts[0].ndim), [], 0
    before, after = parts[0].shape[:dim], parts[0].shape[dim + 1 :]
    for part in parts:
        if part.ndim != parts[0].ndim or (part.shape[:dim], part.shape[dim + 1 :]) != (before, after):
            raise ValueError(f"cannot join shapes {parts[0].shape} and {part.shape} along dimension {dim}")
        pieces.append(([end * (each == dim) for each in range(part.ndim)], node(part)))
        end += part.shape[dim]
    return wrap(joined((*before, end, *after), pieces, reduce(promote_types, [each.dtype for each in given])))


@operator
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors of one shape along a new dimension."""
    if len(shapes := {operand(each).shape: None for each in tensors}) > 1:
        raise ValueError(f"cannot stack tensors of different shapes: {', '.join(map(str, shapes))}")
    return cat([unsqueeze(each, dim) for each in tensors], dim)


@operator
@follows(same_shape)
def flip(input: Tensor, dims: int | Sequence[int], *more: int) -> Tensor:
    """A copy with some dimensions reversed."""
    input = operand(input)
    flipped = axis_numbers([dims, *more] if isinstance(dims, int) else dims, input.ndim)

    def body(*index: Index) -> Expr:
        return element(input, [input.shape[dim] - 1 - i if dim in flipped else i for dim, i in enumerate(index)])

    return define(input.shape, body, input.dtype)


@operator
def interleave(even: Tensor, odd: Tensor) -> Tensor:
    """Alternates the elements of two tensors along their last axis."""
    return einsum("... i side -> ... (i side)", stack([even, odd], -1))


def deinterleave_even(input: Tensor) -> Tensor:
    """The even positions of the last axis."""
    return einsum("... 2*i -> ... i", input)


def deinterleave_odd(input: Tensor) -> Tensor:
    """The odd positions of the last axis."""
    return einsum("... 2*i+1 -> ... i", input)
