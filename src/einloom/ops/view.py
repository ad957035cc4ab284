"""Views: other shapes and orders over the same memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

from einloom.core.convert import operand
from einloom.core.formula import broadcast_shapes
from einloom.core.layout import Layout, MemoryFormat
from einloom.core.operators import eager_operator
from einloom.core.tensor import Tensor, active, axis_number, make, view
from einloom.ir.graph import Shape
from einloom.ir.index import Index
from einloom.ops.cast import to
from einloom.ops.create import as_shape
from einloom.ops.positions import position_in

__all__ = [
    "broadcast_to", "chunk", "detach", "diagonal", "flatten", "movedim", "narrow", "permute", "reshape", "select",
    "split", "squeeze", "t", "transpose", "unbind", "unflatten", "unsqueeze",
]  # fmt: skip


F = TypeVar("F", bound=Callable[..., Any])
_PLAIN = frozenset([int, str])


def axis_numbers(dims: int | Sequence[int], ndim: int) -> list[int]:
    found = [axis_number(dim, ndim) for dim in (dims if isinstance(dims, tuple | list) else [dims])]
    if len(set(found)) < len(found):
        raise ValueError(f"a dimension appears twice in {dims}")
    return found


def _view(function: F) -> F:
    """An operator that gives a view. For plain arguments it keeps the layout, so a warm call only makes the array."""
    layouts: dict[Any, tuple[Layout, int]] = {}
    general = eager_operator(function)

    @functools.wraps(function)
    def call(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if kwargs or active.get() or getattr(input, "_array", None) is None or not _PLAIN.issuperset(map(type, args)):
            return general(input, *args, **kwargs)
        if found := layouts.get((input._layout, args)):
            layout, offset = found[0], input._offset + found[1]
            return make(layout, layout.array(input._storage, offset), input._storage, offset)
        result = general(input, *args)
        if getattr(result, "_storage", None) is input._storage and len(layouts) < 4096:
            layouts[input._layout, args] = result._layout, result._offset - input._offset
        return result

    return call  # type: ignore[return-value]


def _resolved(sizes: Sequence[Any], total: int, what: object) -> Shape:
    shape = as_shape(sizes, least=-1)
    known = math.prod(size for size in shape if size != -1)
    full = tuple(total // max(known, 1) if size == -1 else size for size in shape)
    if shape.count(-1) > 1 or math.prod(full) != total or (-1 in shape and not known):
        raise ValueError(f"cannot give {what}, with {total} elements, the shape {shape}")
    return full


@_view
def strict_view(input: Tensor, *size: Any) -> Tensor:
    """The same memory in another shape. It is an error if the strides do not allow that."""
    full = _resolved(size, input.numel(), f"shape {input.shape}")
    strides = input._layout.strides_as(full)
    if strides is None:
        raise ValueError(f"shape {input.shape} with strides {input.stride()} has no view of shape {full}; use reshape")
    return view(input, full, strides)


@_view
def reshape(input: Tensor, *shape: Any) -> Tensor:
    """The elements in another shape, where one size may be -1. It is a view where strides allow, or else a copy."""
    input = operand(input)
    full = _resolved(shape, input.numel(), f"shape {input.shape}")
    return strict_view(input if input._layout.strides_as(full) is not None else contiguous(input), full)


def contiguous(input: Tensor, memory_format: MemoryFormat = MemoryFormat.contiguous_format) -> Tensor:
    """The tensor itself if it is dense in a format, by default row-major, or else a copy that is."""
    return to(input, memory_format=memory_format)


@_view
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merges the dimensions from `start_dim` to `end_dim`."""
    input = operand(input)
    start, end = axis_number(start_dim, input.ndim), axis_number(end_dim, input.ndim) + 1
    if start >= end:
        raise ValueError(f"start_dim {start_dim} comes after end_dim {end_dim}")
    return reshape(input, (*input.shape[:start], math.prod(input.shape[start:end]), *input.shape[end:]))


@_view
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Splits one dimension into several."""
    input = operand(input)
    dim = axis_number(dim, input.ndim)
    parts = _resolved([sizes], input.shape[dim], f"dimension {dim}")
    return reshape(input, (*input.shape[:dim], *parts, *input.shape[dim + 1 :]))


def _picked(input: Tensor, dims: Sequence[int], shift: Index | int = 0) -> Tensor:
    return view(input, [input.shape[dim] for dim in dims], [input._layout.strides[dim] for dim in dims], shift)


@_view
def permute(input: Tensor, *dims: Any) -> Tensor:
    """The dimensions in another order."""
    input = operand(input)
    order = axis_numbers(dims[0] if len(dims) == 1 else dims, input.ndim)
    if len(order) != input.ndim:
        raise ValueError(f"{order} is not an order for {input.ndim} dimensions")
    return _picked(input, order)


@_view
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swaps two dimensions."""
    input = operand(input)
    first, second = axis_number(dim0, input.ndim), axis_number(dim1, input.ndim)
    return _picked(input, [{first: second, second: first}.get(dim, dim) for dim in range(input.ndim)])


@_view
def t(input: Tensor) -> Tensor:
    """The transpose of a matrix."""
    if operand(input).ndim > 2:
        raise ValueError(f"t takes at most 2 dimensions, not {operand(input).ndim}; use transpose")
    return transpose(input, 0, -1)


@_view
def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """Moves dimensions to new places, and keeps the others in order."""
    input = operand(input)
    sources, places = axis_numbers(source, input.ndim), axis_numbers(destination, input.ndim)
    if len(sources) != len(places):
        raise ValueError(f"cannot move dimensions {source} to places {destination}")
    moved, rest = dict(zip(places, sources)), (dim for dim in range(input.ndim) if dim not in sources)
    return _picked(input, [moved[place] if place in moved else next(rest) for place in range(input.ndim)])


@_view
def squeeze(input: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """Drops the dimensions of size 1, or only those among `dim`."""
    input = operand(input)
    dims = range(input.ndim) if dim is None else axis_numbers(dim, input.ndim)
    return _picked(input, [each for each, size in enumerate(input.shape) if size != 1 or each not in dims])


@_view
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Inserts a dimension of size 1."""
    input = operand(input)
    dim, strides = axis_number(dim, input.ndim + 1), input._layout.strides
    return view(input, (*input.shape[:dim], 1, *input.shape[dim:]), (*strides[:dim], 0, *strides[dim:]))


@_view
def expand(input: Tensor, *size: Any) -> Tensor:
    """Repeats dimensions of size 1, and adds leading ones, without a copy. -1 keeps a size."""
    wanted = as_shape(size, least=-1)
    added = len(wanted) - input.ndim
    shape = [input.shape[dim - added] if n == -1 and 0 <= added <= dim else n for dim, n in enumerate(wanted)]
    if added < 0 or -1 in shape or broadcast_shapes(shape, input.shape) != tuple(shape):
        raise ValueError(f"cannot expand shape {input.shape} to {wanted}")
    return view(
        input, shape, [0] * added + [stride * (n != 1) for n, stride in zip(input.shape, input._layout.strides)]
    )


def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """A view of the tensor, broadcast to `size`."""
    return expand(operand(input), size)


def _along(input: Tensor, dim: int) -> tuple[Tensor, int]:
    input = operand(input)
    if not input.shape:
        raise IndexError("a 0-d tensor has no dimension to take a part of")
    return input, axis_number(dim, input.ndim)


@_view
def narrow(input: Tensor, dim: int, start: int | Tensor, length: int) -> Tensor:
    """`length` positions of a dimension, from `start`, which may be a 0-d tensor."""
    input, dim = _along(input, dim)
    shape = as_shape([*input.shape[:dim], length, *input.shape[dim + 1 :]])
    return view(input, shape, input.stride(), position_in(start, dim, input.shape[dim], length) * input.stride(dim))


@_view
def select(input: Tensor, dim: int, index: int | Tensor) -> Tensor:
    """One position of a dimension, which is dropped."""
    input, dim = _along(input, dim)
    shift = position_in(index, dim, input.shape[dim]) * input.stride(dim)
    return _picked(input, [each for each in range(input.ndim) if each != dim], shift)


@_view
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Every position of a dimension."""
    input, dim = _along(input, dim)
    return tuple(select(input, dim, place) for place in range(input.shape[dim]))


@_view
def split(input: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Cuts a dimension into parts of one size, of which the last may be shorter, or of the sizes listed."""
    input, dim = _along(input, dim)
    size, sizes = input.shape[dim], split_size_or_sections
    if not isinstance(sizes, Sequence):
        sizes = [min(sizes, size - start) for start in range(0, size, sizes)] if sizes > 0 and size else [0]
    if sum(sizes) != size:
        raise ValueError(f"cannot split a dimension of size {size} by {split_size_or_sections}")
    return tuple(narrow(input, dim, end - length, length) for end, length in zip(accumulate(sizes), sizes))


@_view
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """Cuts a dimension into at most `chunks` parts."""
    input, dim = _along(input, dim)
    if chunks < 1:
        raise ValueError(f"the number of chunks must be positive, not {chunks}")
    return split(input, -(-input.shape[dim] // chunks) or [0] * chunks, dim)


@_view
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A diagonal of two dimensions, as a last dimension in their place."""
    input = operand(input)
    rows, columns = axis_numbers([dim1, dim2], input.ndim)
    kept, strides = [dim for dim in range(input.ndim) if dim not in (rows, columns)], input.stride()
    length = max(0, min(input.shape[rows] + min(offset, 0), input.shape[columns] - max(offset, 0)))
    shift = offset * strides[columns] if offset > 0 else -offset * strides[rows]
    shape = [*(input.shape[dim] for dim in kept), length]
    return view(input, shape, [*(strides[dim] for dim in kept), strides[rows] + strides[columns]], shift * bool(length))


@_view
def detach(input: Tensor) -> Tensor:
    """A view through which no gradient flows."""
    input = operand(input)
    return trace.detach(input) if (trace := active.get()) else view(input, input.shape, input.stride())


@_view
def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """The windows of a dimension, as a new last one."""
    input, dim = _along(input, dimension)
    if not 0 <= size <= input.shape[dim] or step < 1:
        raise ValueError(f"windows of size {size} and step {step} do not fit a dimension of size {input.shape[dim]}")
    shape, strides = list(input.shape), list(input.stride())
    shape[dim], strides[dim] = (shape[dim] - size) // step + 1, strides[dim] * step
    return view(input, [*shape, size], [*strides, input.stride(dim)])
