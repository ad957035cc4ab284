"""`tensor[...]`, for reading and for writing, by PyTorch's rules."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from einloom.core import opened
from einloom.core.convert import copied, is_array, operand
from einloom.core.formula import broadcast_shapes, define, element, is_number, known, node, wrap
from einloom.core.layout import Layout
from einloom.core.operators import operator, pointwise_operator
from einloom.core.placement import across_devices
from einloom.core.tensor import Tensor, active, make, view
from einloom.core.trace import current
from einloom.ir import graph
from einloom.ir.dtype import bool_, int64
from einloom.ir.graph import Shape
from einloom.ir.index import Axis, Index, indices, make_axes, volume
from einloom.ops.create import tensor
from einloom.ops.pointwise import check_fits
from einloom.ops.positions import checked_index, position_in

Picks = Sequence[Tensor | None]  # for each dimension, the tensor that indexes it
_PLAIN = {int, type(None), type(...)}


def _normalised(item: Any) -> Any:
    if isinstance(item, bool | np.bool_):
        return operand(np.array(item))
    if item is None or item is ... or isinstance(item, slice | int | np.integer):
        return item
    if isinstance(item, list | tuple | range) and not len(item):
        item = np.zeros(0, np.int64)
    if not (is_array(item) or isinstance(item, list | tuple | range)) or operand(item).dtype.is_floating_point:
        kind = operand(item).dtype.name if is_array(item) or isinstance(item, list) else type(item).__name__
        raise IndexError(f"an index is an integer, a slice, None, ..., or a tensor of integers or bools, not {kind}")
    return operand(item)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype is bool_


def _basic(input: Layout, key: Any) -> tuple[list[int], list[int], Any, list[Tensor | None]]:
    """The shape, strides and shift of all that a view can express. What is left is a tensor, or None, for the first
    dimension it covers."""
    items = [_normalised(item) for item in (key if isinstance(key, tuple) else (key,))]
    used = sum(item.ndim if _is_mask(item) else item is not None and item is not ... for item in items)
    ellipses = [place for place, item in enumerate(items) if item is ...]
    if used > len(input.shape) or len(ellipses) > 1:
        raise IndexError(f"too many indices, or more than one ..., for a tensor of shape {input.shape}")
    place = ellipses[0] if ellipses else len(items)
    items[place : place + 1] = [slice(None)] * (len(input.shape) - used)

    dims = iter(enumerate(zip(input.shape, input.strides)))
    kept: list[tuple[int, int, Tensor | None]] = []
    shift: Any = 0
    for item in items:
        if item is None or (_is_mask(item) and not item.shape):
            kept.append((1, 0, item if item is None else view(item, (1,), (0,))))
        elif _is_mask(item):
            covered = [next(dims)[1] for _ in item.shape]
            if item.shape != tuple(size for size, _ in covered):
                raise IndexError(f"a mask of shape {item.shape} cannot index sizes {tuple(s for s, _ in covered)}")
            kept += [(size, stride, None if n else item) for n, (size, stride) in enumerate(covered)]
        else:
            dim, (size, stride) = next(dims)
            if isinstance(item, slice):
                steps = range(*item.indices(size))
                kept.append((len(steps), stride * steps.step, None))
                shift += steps.start * stride if steps else 0
            elif isinstance(item, Tensor) and item.shape:
                kept.append((size, stride, item))
            else:
                shift += position_in(item, dim, size) * stride
    return [size for size, _, _ in kept], [stride for _, stride, _ in kept], shift, [k[2] for k in kept]


@lru_cache(4096)
def _sliced(layout: Layout, key: tuple[Any, ...]) -> tuple[Layout, int]:
    shape, strides, shift, _ = _basic(layout, tuple(slice(*item) if type(item) is tuple else item for item in key))
    return layout.restrided(shape, strides), shift


def _part(input: Tensor, key: Any) -> tuple[Tensor, list[Tensor | None]]:
    shape, strides, shift, picks = _basic(input._layout, key)
    return view(input, shape, strides, shift), picks


def _without_masks(picks: Picks) -> Picks:
    found = list(picks)
    for dim, pick in enumerate(picks):
        if pick is not None and _is_mask(pick):
            places = np.nonzero(known(pick, "the size of what a mask selects"))
            found[dim : dim + pick.ndim] = [copied(each, int64) for each in places]
    return found


def _selection(shape: Shape, picks: Picks) -> tuple[tuple[Axis, ...], list[Index]]:
    """The axes of what `picks` selects, and the place that each point of them refers to."""
    dims = [dim for dim, pick in enumerate(picks) if pick is not None]
    try:
        picked = broadcast_shapes(*(pick.shape for pick in picks if pick is not None))
    except ValueError as error:
        raise IndexError(f"the index tensors' {error}") from None
    first = dims[0] if dims[-1] - dims[0] < len(dims) else 0  # separated picks go to the front
    rest = [size for size, pick in zip(shape, picks) if pick is None]
    axes = make_axes([*rest[:first], *picked, *rest[first:]])
    own, others = axes[first : first + len(picked)], iter(indices(axes[:first] + axes[first + len(picked) :]))
    place = []
    for dim, pick in enumerate(picks):
        if pick is None:
            place.append(next(others))
        else:
            place.append(checked_index(element(pick, indices(own)), own, dim, max(shape[dim], not volume(own))))
    return axes, place


@operator
@across_devices
def _take(input: Tensor, picks: Picks) -> Tensor:
    axes, place = _selection(input.shape, picks)
    return wrap(graph.formula(axes, node(input)[place], input.dtype))


def _fitted(value: Any, shape: Shape) -> Any:
    """`value`, once it is known to broadcast to `shape`. Leading sizes of 1 may be spare."""
    if is_number(value):
        return value
    value = operand(value)
    opened.close(value, shape)
    spare = max(value.ndim - len(shape), 0)
    if math.prod(value.shape[:spare]) != 1 or any(a not in (1, b) for a, b in zip(value.shape[::-1], shape[::-1])):
        raise ValueError(f"cannot write a value of shape {value.shape} to shape {shape}")
    return view(value, value.shape[spare:], value.stride()[spare:])


@pointwise_operator
@across_devices
def copy_(input: Tensor, src: Any, non_blocking: bool = False) -> Tensor:
    """Overwrites the tensor with `src`, broadcast and converted. It may be on another device."""
    src, dtype = _fitted(src, input.shape), input.dtype
    check_fits(src, dtype)
    current().write(input, node(define(input.shape, lambda *index: element(src, index, dtype), dtype)))
    return input


@operator
@across_devices
def _put(input: Tensor, picks: Picks, value: Any) -> None:
    axes, place = _selection(input.shape, picks)
    check_fits(value, input.dtype)
    new = element(_fitted(value, tuple(axis.extent for axis in axes)), indices(axes), input.dtype)
    current().write(input, graph.scatter(node(input), axes, place, new))


@operator
@across_devices
def _put_where(input: Tensor, dim: int, mask: Tensor, value: Any) -> None:
    check_fits(value, input.dtype)

    def body(*index: Index) -> Any:
        chosen = element(mask, index[dim : dim + mask.ndim])
        return chosen.where(element(value, (), input.dtype), element(input, index))

    current().write(input, node(define(input.shape, body, input.dtype)))


def _spelled(item: Any) -> Any:
    """A hashable form of a part of a key that is all plain Python."""
    if type(item) is slice and _PLAIN.issuperset(map(type, parts := (item.start, item.stop, item.step))):
        return parts
    if type(item) in _PLAIN:
        return item
    raise LookupError


def getitem(input: Tensor, key: Any) -> Tensor:
    if active.get() is None and input._array is not None:
        try:
            spelled = tuple(map(_spelled, key)) if type(key) is tuple else (_spelled(key),)
        except LookupError:
            pass
        else:
            layout, shift = _sliced(input._layout, spelled)
            offset = input._offset + shift
            return make(layout, layout.array(input._storage, offset), input._storage, offset)
    part, picks = _part(input, key)
    return part if all(pick is None for pick in picks) else _take(part, _without_masks(picks))


def setitem(input: Tensor, key: Any, value: Any) -> None:
    part, picks = _part(input, key)
    if isinstance(value, list | tuple):
        value = tensor(value, input.dtype)
    tensors = [(dim, pick) for dim, pick in enumerate(picks) if pick is not None]
    if not tensors:
        is_itself = isinstance(value, Tensor) and value._storage is part._storage and value._layout is part._layout
        if not (is_itself and value._offset == part._offset):  # as in `x[i] += 1`, which has written already
            copy_(part, value)
    elif len(tensors) == 1 and _is_mask(tensors[0][1]) and not getattr(value, "shape", ()):
        _put_where(part, *tensors[0], value)  # no size depends on the data
    else:
        _put(part, _without_masks(picks), value)
