"""Reading and writing along one dimension at positions that a tensor holds, and finding such positions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einloom.core.convert import operand
from einloom.core.formula import element, node, wrap
from einloom.core.jit import operator
from einloom.core.tensor import Tensor, axis_number
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.index import ZERO, Axis, Index, indices, make_axes, volume
from einloom.ops.create import clone
from einloom.ops.reduce import Selected
from einloom.ops.view import checked_index
from einloom.transforms.sample import with_sparse_gradient

__all__ = ["gather", "index_add", "index_select", "topk"]


def _places(input: Tensor, dim: int, axes: Sequence[Axis], index: Tensor, at: Sequence[Index]) -> list[Index]:
    """The point of `input` for each point of `axes`: the same, but along `dim` what `index` holds `at` it."""
    if not index.dtype.is_integer and index.numel():
        raise TypeError(f"an index tensor must hold integers, not {index.dtype.name}")
    place = list(indices(axes))
    value = element(index, at)
    size = input.shape[dim] if input.shape else 1
    used = [axis for axis in axes if axis in value.axes or not axis.extent]
    place[dim : dim + 1] = [checked_index(value, used, dim, max(size, not volume(axes)), wraps=False)]
    return place[: input.ndim]


@operator
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """`out[i, j] = input[i, index[i, j]]` for `dim=1`, and so on."""
    input, index = operand(input), operand(index)
    dim, axes = axis_number(dim, input.ndim), make_axes(index.shape)
    if not index.numel():
        return wrap(graph.full(index.shape, 0, input.dtype))
    if max(index.ndim, 1) != max(input.ndim, 1) or any(
        a > b for n, (a, b) in enumerate(zip(index.shape, input.shape)) if n != dim
    ):
        raise ValueError(f"an index of shape {index.shape} does not fit shape {input.shape} outside dimension {dim}")
    return wrap(graph.formula(axes, node(input)[_places(input, dim, axes, index, indices(axes))], input.dtype))


def _rows(input: Tensor, dim: int, index: Tensor) -> tuple[tuple[Axis, ...], list[Index]]:
    dim, index = axis_number(dim, input.ndim), operand(index)
    if index.ndim > 1 or (not input.shape and index.numel() != 1):
        raise ValueError(f"an index of shape {index.shape} cannot list positions in shape {input.shape}")
    axes = make_axes([index.numel() if each == dim else size for each, size in enumerate(input.shape)])
    return axes, _places(input, dim, axes, index.reshape(-1), indices(axes[dim : dim + 1]) or [ZERO])


@operator
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The listed positions of a dimension."""
    input = operand(input)
    axes, place = _rows(input, dim, index)
    return wrap(graph.formula(axes, node(input)[place], input.dtype))


@operator
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = None) -> Tensor:
    """`input`, with each slice of `source` added at the position that `index` lists for it."""
    input, source = operand(input), operand(source)
    axes, place = _rows(input, dim, index)
    if source.shape != tuple(axis.extent for axis in axes):
        raise ValueError(f"a source of shape {source.shape} should have shape {tuple(axis.extent for axis in axes)}")
    value = element(source if alpha is None else source * alpha, indices(axes), input.dtype)
    return wrap(graph.scatter(node(input.to(input.dtype.compute)), axes, place, value, accumulate=True)).to(input.dtype)


@operator
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Selected:
    """The `k` largest or smallest values along a dimension, best first, and their positions.

    NaN counts as the largest value, and of equal values the earlier comes first.
    """
    input = operand(input)
    dim = axis_number(dim, input.ndim)
    rows = input.movedim(dim, -1) if input.shape else input[None]
    if not 0 <= k <= rows.shape[-1]:
        raise ValueError(f"cannot take {k} values from a dimension of size {rows.shape[-1]}")
    # At least two, since an axis of one position would vanish from the selection's loops.
    *axes, rank, along = make_axes([*rows.shape[:-1], min(max(k, 2), rows.shape[-1]), rows.shape[-1]])
    term = [element(rows, indices([*axes, along])), ex.position(rank.index)]
    found = wrap(graph.formula([*axes, rank], ex.reduce("largest" if largest else "smallest", [along], term, (), 1)))
    found, axes = found[..., :k], [*axes, Axis(rank.id, k)]
    place = [*indices(axes[:-1]), ex.lookup(element(found, indices(axes)), max(along.extent, 1))]
    values = wrap(with_sparse_gradient(graph.formula(axes, element(rows, place), input.dtype), node(rows), axes, place))
    return Selected(*(clone(each.movedim(-1, dim) if input.shape or not k else each[0]) for each in (values, found)))
