"""PyTorch's shorthands for reshaping, splitting and joining."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from operator import index as as_int
from typing import Any

from einloom.core.convert import operand
from einloom.core.formula import broadcast_shapes
from einloom.core.operators import operator
from einloom.core.tensor import Tensor, axis_number
from einloom.ops.gather import gather
from einloom.ops.join import cat, flip
from einloom.ops.pointwise import where

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "column_stack", "dstack", "fliplr", "flipud",
    "hstack", "meshgrid", "ravel", "take_along_dim", "tensor_split", "vstack",
]  # fmt: skip


def _listed(tensors: Sequence[Any]) -> list[Tensor]:
    """Tensors that were given one by one, or as one sequence."""
    return [*map(operand, tensors[0] if len(tensors) == 1 and isinstance(tensors[0], tuple | list) else tensors)]


def _each(reshaped: Callable[[Tensor], Tensor], tensors: Sequence[Any]) -> Any:
    results = tuple(map(reshaped, _listed(tensors)))
    return results[0] if len(tensors) == 1 and not isinstance(tensors[0], tuple | list) else results


def atleast_1d(*tensors: Any) -> Any:
    """A view of each tensor with at least one dimension."""
    return _each(lambda x: x if x.ndim else x[None], tensors)


def atleast_2d(*tensors: Any) -> Any:
    """A view of each tensor with at least two dimensions. A vector becomes a row."""
    return _each(lambda x: x if x.ndim > 1 else atleast_1d(x)[None], tensors)


def atleast_3d(*tensors: Any) -> Any:
    """A view of each tensor with at least three dimensions. A matrix gains a last one."""
    return _each(lambda x: x if x.ndim > 2 else atleast_2d(x)[..., None], tensors)


def broadcast_tensors(*tensors: Any) -> tuple[Tensor, ...]:
    """Views of the tensors, expanded to their common shape."""
    given = _listed(tensors)
    shape = broadcast_shapes(*(each.shape for each in given))
    return tuple(each.expand(shape) for each in given)


def meshgrid(*tensors: Any, indexing: str = "ij") -> tuple[Tensor, ...]:
    """Views of some vectors, each along its own dimension of their grid. `"xy"` swaps the first two dimensions."""
    vectors = atleast_1d(_listed(tensors))
    if indexing not in ("ij", "xy"):
        raise ValueError(f"indexing is 'ij' or 'xy', not {indexing!r}")
    if {each.ndim for each in vectors} != {1}:
        raise ValueError(f"meshgrid needs vectors, not shapes {[each.shape for each in vectors]}")
    grids = broadcast_tensors([each[:, *[None] * (len(vectors) - 1 - dim)] for dim, each in enumerate(vectors)])
    return tuple(grid.transpose(0, 1) for grid in grids) if indexing == "xy" and len(grids) > 1 else grids


def ravel(input: Tensor) -> Tensor:
    """The elements as a contiguous vector, which is a view if the tensor is contiguous."""
    return operand(input).contiguous().view(-1)


def tensor_split(input: Tensor, indices_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of a number of nearly equal parts, or of the parts between some positions."""
    input = operand(input)
    size = input.size(dim)
    cuts = indices_or_sections.tolist() if hasattr(indices_or_sections, "tolist") else indices_or_sections
    if not isinstance(cuts, tuple | list):
        if (count := as_int(cuts)) < 1:
            raise ValueError(f"cannot split a tensor into {count} parts")
        cuts = accumulate(size // count + (part < size % count) for part in range(count - 1))
    before = [slice(None)] * axis_number(dim, input.ndim)
    return tuple(input[*before, start:stop] for start, stop in pairwise([0, *cuts, size]))


@operator
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins tensors along their second dimension, or vectors end to end."""
    parts = atleast_1d(tensors)
    return cat(parts, int(bool(parts) and parts[0].ndim > 1))


@operator
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins tensors along their first dimension. Vectors become rows."""
    return cat(atleast_2d(tensors))


@operator
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins tensors along their third dimension."""
    return cat(atleast_3d(tensors), 2)


@operator
def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins tensors along their second dimension. Vectors become columns."""
    return cat([each if each.ndim > 1 else each[:, None] for each in atleast_1d(tensors)], 1)


def fliplr(input: Tensor) -> Tensor:
    """A copy with the second dimension reversed."""
    return flip(input, 1)


def flipud(input: Tensor) -> Tensor:
    """A copy with the first dimension reversed."""
    if not operand(input).ndim:
        raise ValueError("flipud needs a tensor with a dimension")
    return flip(input, 0)


@operator
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather`, with the other dimensions broadcast. Without `dim`, both tensors are flattened."""
    input, indices = operand(input), operand(indices)
    if dim is None:
        return gather(input.flatten(), 0, indices.flatten())
    if input.ndim != indices.ndim:
        raise ValueError(f"the indices need {input.ndim} dimensions, as the input has, not {indices.ndim}")
    values, places = input.movedim(dim, -1), indices.movedim(dim, -1)
    rows, size = broadcast_shapes(values.shape[:-1], places.shape[:-1]), values.shape[-1]
    places = where((places < 0) & (places >= -size), places + size, places)
    return gather(values.expand(*rows, -1).movedim(-1, dim), dim, places.expand(*rows, -1).movedim(-1, dim))
