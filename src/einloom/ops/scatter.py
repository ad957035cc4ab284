"""Copies of a tensor with some of its elements replaced."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from einloom.core.convert import operand
from einloom.core.formula import broadcast_shapes, define, element, is_number, node, refuse, with_derivative, wrap
from einloom.core.operators import eager_operator, operator
from einloom.core.ordering import follows, same_shape
from einloom.core.tensor import Tensor, axis_number
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import bool_, int64
from einloom.ir.index import Index, indices
from einloom.ops.cast import clone, to
from einloom.ops.create import arange, full_like, zeros
from einloom.ops.cumulative import State, prefixes
from einloom.ops.gather import along_rows, at_positions, gather
from einloom.ops.pointwise import check_fits, maximum, minimum, mul, where
from einloom.ops.sort import sort

__all__ = [
    "diagonal_scatter", "index_add", "index_copy", "index_fill", "masked_scatter", "masked_select", "put", "scatter",
    "scatter_add", "scatter_reduce", "select_scatter", "slice_scatter",
]  # fmt: skip


def _scattered(input: Tensor, axes: Any, place: Any, value: Any, accumulate: bool) -> Tensor:
    check_fits(value, input.dtype)
    base = node(to(input, input.dtype.compute))
    new = graph.scatter(base, axes, place, element(value, indices(axes), input.dtype), accumulate=accumulate)
    return to(wrap(new), input.dtype)


def _covered(src: Any, index: Tensor) -> Any:
    """The part of a source that an index has a place for."""
    if is_number(src):
        return src
    src = operand(src)
    if max(src.ndim, 1) != max(index.ndim, 1) or any(a > b for a, b in zip(index.shape, src.shape or (1,))):
        raise ValueError(f"a source of shape {src.shape} does not cover an index of shape {index.shape}")
    return src[tuple(map(slice, index.shape))] if src.ndim == index.ndim else src.flatten()[0]


def _scatter(input: Tensor, dim: int, index: Tensor, src: Any, accumulate: bool) -> Tensor:
    input, index = operand(input), operand(index)
    if not index.numel():
        axis_number(dim, input.ndim)
        return clone(input)
    src = _covered(src, index)
    return _scattered(input, *at_positions(input, dim, index), src, accumulate)


@operator
def scatter(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Tensor:
    """`out[i, index[i, j]] = src[i, j]` for `dim=1`, and so on. Of two writes to one place, the later stays.

    With `reduce`, "add" or "multiply", each is combined with what is there.
    """
    src = value if src is None else src
    if reduce not in (None, "add", "multiply"):
        raise ValueError(f"reduce must be None, 'add' or 'multiply', not {reduce!r}")
    if reduce == "multiply":
        return scatter_reduce(input, dim, index, src, "prod")
    return _scatter(input, dim, index, src, reduce == "add")


@operator
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`out[i, index[i, j]] += src[i, j]` for `dim=1`, and so on."""
    return _scatter(input, dim, index, src, True)


def _merged(base: Tensor, dim: int, index: Tensor, src: Tensor, merge: Callable[..., Tensor], neutral: Any) -> Tensor:
    """A scatter can only write or add. So sources are sorted by place, and each run's last write is its total."""

    def step(early: State, late: State) -> State:
        return where(early[1] == late[1], merge(early[0], late[0]), late[0]), late[1]

    places = gather(arange(base.numel()).reshape(base.shape), dim, index).flatten()
    places, order = sort(places)
    totals = prefixes(step, (neutral, -1), (src.flatten()[order], places))[0]
    return merge(base, put(full_like(base, neutral), places, totals))


@operator
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter`, with the "sum", "prod", "mean", "amax" or "amin" of all that goes to one place.

    Without `include_self`, an element of `input` counts only if nothing goes to its place.
    """
    input, index = operand(input), operand(index)
    dtype = input.dtype.compute
    neutrals = {"sum": 0, "mean": 0, "prod": 1, "amax": dtype.lowest, "amin": dtype.highest}
    if reduce not in neutrals:
        raise ValueError(f"reduce must be one of {', '.join(neutrals)}, not {reduce!r}")
    counts = _scatter(zeros(input.shape, dtype=int64), dim, index, 1, True)
    if not index.numel():
        return clone(input)
    src = zeros(index.shape, dtype=dtype).copy_(_covered(src, index))
    counted = (counts == 0) | include_self  # the elements of `input` that take part
    base = to(input, dtype).masked_fill(~counted, neutrals[reduce])
    if reduce in ("sum", "mean"):
        found = _scatter(base, dim, index, src, True)
        if reduce == "mean":
            found = found.div(counts + counted, rounding_mode=None if dtype.is_floating_point else "floor")
    else:
        merge = {"prod": mul, "amax": maximum, "amin": minimum}[reduce]
        found = _merged(base, dim, index, src, merge, neutrals[reduce])
    if reduce in ("amax", "amin") and dtype.is_floating_point:  # tied winners share the gradient
        own, won = counted & (base == found), src == gather(found, dim, index)
        total = _scatter(where(own, base, 0), dim, index, where(won, src, 0), True)
        found = with_derivative(found, total / _scatter(to(own, dtype), dim, index, won, True).clamp(min=1))
    return to(found, input.dtype)


def _slices(input: Tensor, dim: int, index: Tensor, source: Any, accumulate: bool) -> Tensor:
    input, source = operand(input), operand(source)
    axes, place = along_rows(input, dim, index)
    shape = tuple(axis.extent for axis in axes)
    if source.shape != shape and not (source.numel() == 1 and source.ndim + len(shape) == 1 and shape in ((), (1,))):
        raise ValueError(f"a source of shape {source.shape} should have shape {shape}")
    return _scattered(input, axes, place, source.reshape(shape), accumulate)


@operator
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = None) -> Tensor:
    """`input`, with each slice of `source` added at the position that `index` lists for it."""
    scaled = source if alpha is None else to(operand(source), operand(input).dtype.compute) * alpha
    return _slices(input, dim, index, scaled, True)


@operator
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`input`, with each slice of `source` at the position that `index` lists for it."""
    return _slices(input, dim, index, source, False)


@operator
@follows(same_shape)
def index_fill(input: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    """`input`, with `value` throughout the listed positions of a dimension."""
    input = operand(input)
    size, *later = input.shape[axis_number(dim, input.ndim) :] or (1,)
    listed = zeros(size, dtype=bool_)
    chosen = _scattered(listed, *along_rows(listed, 0, index, wraps=True), True, False)
    return input.masked_fill(chosen.reshape([size, *[1] * len(later)][: input.ndim]), value)


@operator
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """`input`, with the elements of `source` written or added at row-major positions."""
    input, index, source = operand(input), operand(index), operand(source)
    if index.numel() != source.numel():
        raise ValueError(f"{index.numel()} positions do not match {source.numel()} values")
    flat = input.flatten()
    axes, place = along_rows(flat, 0, index.flatten(), wraps=True)
    return _scattered(flat, axes, place, source.flatten(), accumulate).reshape(input.shape)


def _boolean(mask: Tensor) -> Tensor:
    if operand(mask).dtype is not bool_:
        raise TypeError(f"a mask must be bool, not {operand(mask).dtype.name}")
    return operand(mask)


@operator
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`input`, with the elements of `source` in order where `mask` is true."""
    input, source = operand(input), operand(source).flatten()
    shape = broadcast_shapes(input.shape, _boolean(mask).shape)
    mask = _boolean(mask).expand(shape)
    taken = mask.flatten().cumsum(0).reshape(shape)
    refuse(
        element(mask.sum(), ()) > len(source),
        ValueError(f"the mask selects more than the source's {len(source)} values"),
    )

    def body(*index: Index) -> ex.Expr:
        new = element(source, [ex.lookup(element(taken, index) - 1, max(len(source), 1))], input.dtype)
        return element(mask, index).where(new, element(input, index))

    return define(shape, body, input.dtype)


@eager_operator
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The elements where `mask` is true, as a vector."""
    shape = broadcast_shapes(operand(input).shape, _boolean(mask).shape)
    return operand(input).expand(shape).flatten()[_boolean(mask).expand(shape).flatten()]


def through_view(input: Tensor, src: Tensor, view: Callable[[Tensor], Tensor]) -> Tensor:
    result, src = clone(input), operand(src)
    if view(result).shape != src.shape:
        raise ValueError(f"a source of shape {src.shape} should have the shape of the view, {view(result).shape}")
    view(result).copy_(src)
    return result


@operator
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """`input`, with `src` in place of `input.select(dim, index)`."""
    return through_view(input, src, lambda x: x.select(dim, index))


@operator
def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """`input`, with `src` in place of the slice `start:end:step` of a dimension."""
    return through_view(input, src, lambda x: x[(*[slice(None)] * axis_number(dim, x.ndim), slice(start, end, step))])


@operator
def diagonal_scatter(input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """`input`, with `src` in place of `input.diagonal(offset, dim1, dim2)`."""
    return through_view(input, src, lambda x: x.diagonal(offset, dim1, dim2))
