"""Reading along one dimension at positions that a tensor holds, and finding the positions of the best values."""

from __future__ import annotations

from collections.abc import Sequence

from einloom.core.convert import operand
from einloom.core.formula import element, node, wrap
from einloom.core.operators import operator
from einloom.core.tensor import Tensor, axis_number
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.index import ZERO, Axis, Index, indices, make_axes
from einloom.ir.reduction import MAX_SELECTED_FROM
from einloom.ops.cast import clone
from einloom.ops.positions import checked_index
from einloom.ops.reduce import Selected
from einloom.transforms.sample import with_sparse_gradient

__all__ = ["gather", "index_select", "take", "topk"]

Places = tuple[tuple[Axis, ...], list[Index]]  # some axes, and the element that each point of them refers to


def _checked(index: Tensor, axes: Sequence[Axis], dim: int, size: int, wraps: bool) -> Index:
    if not index.numel():
        return ZERO
    if not index.dtype.is_integer:
        raise TypeError(f"an index tensor must hold integers, not {index.dtype.name}")
    return checked_index(element(index, indices(axes)), axes, dim, size, wraps=wraps)


def at_positions(input: Tensor, dim: int, index: Tensor) -> Places:
    """For each element of `index`, the same place in `input`, but along `dim` the one that it holds."""
    dim, axes, shape = axis_number(dim, input.ndim), make_axes(index.shape), input.shape or (1,)
    others = [(a, b) for place, (a, b) in enumerate(zip(index.shape, shape)) if place != dim]
    if max(index.ndim, 1) != len(shape) or any(a > b for a, b in others):
        raise ValueError(f"an index of shape {index.shape} does not fit shape {input.shape} outside dimension {dim}")
    place = list(indices(axes))
    place[dim : dim + 1] = [_checked(index, axes, dim, shape[dim], wraps=False)]
    return axes, place[: input.ndim]


def along_rows(input: Tensor, dim: int, index: Tensor, wraps: bool = False) -> Places:
    """The slices of `input` at the positions of `dim` that a vector lists."""
    dim, index = axis_number(dim, input.ndim), operand(index)
    if index.ndim > 1 or (not input.shape and index.numel() != 1):
        raise ValueError(f"an index of shape {index.shape} cannot list positions in shape {input.shape}")
    axes = make_axes([index.numel() if each == dim else size for each, size in enumerate(input.shape or (1,))])
    place = list(indices(axes))
    place[dim] = _checked(index.flatten(), [axes[dim]], dim, (input.shape or (1,))[dim], wraps)
    return axes[: input.ndim], place[: input.ndim]


def _read(input: Tensor, axes: Sequence[Axis], place: Sequence[Index]) -> Tensor:
    return wrap(graph.formula(axes, node(input)[place], input.dtype))


@operator
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """`out[i, j] = input[i, index[i, j]]` for `dim=1`, and so on."""
    input, index = operand(input), operand(index)
    if not index.numel():
        return wrap(graph.full(index.shape, 0, input.dtype))
    return _read(input, *at_positions(input, dim, index))


@operator
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The listed positions of a dimension."""
    return _read(operand(input), *along_rows(operand(input), dim, index))


@operator
def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at row-major positions."""
    return operand(input).flatten()[operand(index)[None]][0]


def table_rows(matrix: Tensor, index: Tensor) -> Tensor:
    """The row of `matrix` for each element of `index`, which may not be negative."""
    axes = make_axes([*index.shape, matrix.shape[1]])
    return _read(matrix, axes, [_checked(index, axes[:-1], 0, len(matrix), wraps=False), axes[-1].index])


def picked(rows: Tensor, positions: Tensor) -> Tensor:
    """The elements at positions along the last axis that are known to be valid, and so need no check."""
    axes = make_axes(positions.shape)
    place = [*indices(axes[:-1]), ex.lookup(element(positions, indices(axes)), max(rows.shape[-1], 1))]
    return wrap(with_sparse_gradient(node(_read(rows, axes, place)), node(rows), axes, place))


@operator
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Selected:
    """The `k` largest or smallest values along a dimension, best first, and their positions.

    NaN counts as the largest value, and of equal values the earlier comes first. A row has at most 2**32.
    """
    input = operand(input)
    dim = axis_number(dim, input.ndim)
    rows = input.movedim(dim, -1) if input.shape else input[None]
    if not 0 <= k <= rows.shape[-1] <= MAX_SELECTED_FROM:
        raise ValueError(f"cannot take {k} values from a dimension of size {rows.shape[-1]}")
    # At least two, since an axis of one position would vanish from the selection's loops.
    *axes, rank, along = make_axes([*rows.shape[:-1], min(max(k, 2), rows.shape[-1]), rows.shape[-1]])
    term = [element(rows, indices([*axes, along])), ex.position(rank.index)]
    best = ex.reduce("largest" if largest else "smallest", [along], term, (), 1)
    found = wrap(graph.formula([*axes, rank], best))[..., :k]
    results = picked(rows, found), found
    return Selected(*(clone(each.movedim(-1, dim) if input.shape else each[0]) for each in results))
