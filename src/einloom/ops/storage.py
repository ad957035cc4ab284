"""A tensor's memory as such: strided views of it, memory formats, and giving a tensor other memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from einloom.core.convert import operand
from einloom.core.layout import MemoryFormat, make_layout
from einloom.core.operators import eager_operator
from einloom.core.tensor import Tensor, TraceError, active, become, concrete, from_array, view
from einloom.ops.cast import clone, in_format
from einloom.ops.create import as_shape, zeros
from einloom.ops.join import cat
from einloom.ops.scatter import through_view
from einloom.runtime.cuda.driver import device_count
from einloom.runtime.cuda.memory import pinned_empty
from einloom.runtime.device import DeviceError

__all__ = ["as_strided", "as_strided_scatter"]


def _extent(input: Tensor) -> tuple[int, int, int]:
    """The tensor's offset in its storage, and the part of the storage that is within reach.

    A trace holds only the elements between the ends of a tensor that it was given.
    """
    trace = active.get()
    if trace is None:
        return concrete(input)._offset, 0, input._storage.nbytes // input.dtype.itemsize
    input = trace.adopt(input)
    if not isinstance(input._offset, int):
        raise TraceError("the offset of a view at a changing position is not known while it is traced")
    first, region = 0, input._storage.region
    if region:
        trace.script.require(f"{region.source}._offset == {region.owner._offset}")
        first = region.owner._offset + region.owner._layout.lowest
    return first + input._offset, first, first + input._storage.node.size


def storage_offset(input: Tensor) -> int:
    """How many elements into its storage the tensor starts."""
    return _extent(input)[0]


def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """Any strided view of the tensor's storage that stays inside it."""
    input, shape = operand(input), as_shape([size])
    if len(stride) != len(shape):
        raise ValueError(f"a view of shape {shape} needs {len(shape)} strides, not {tuple(stride)}")
    (own, first, end), layout = _extent(input), make_layout(input.dtype, shape, stride)
    offset = own if storage_offset is None else storage_offset
    if offset < 0 or (layout.size and not first <= offset + layout.lowest <= end - layout.span):
        raise ValueError(
            f"shape {shape} with strides {tuple(stride)} at offset {offset} leaves elements {first} to {end}"
        )
    return view(input, shape, stride, offset - own)


def storage(input: Tensor) -> Tensor:
    """All of the memory that the tensor is a view of, as a vector."""
    _, first, end = _extent(input)
    return as_strided(input, (end - first,), (1,), first)


@eager_operator
def as_strided_scatter(
    input: Tensor, src: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """`input`, with `src` in place of `input.as_strided(size, stride, storage_offset)`."""
    input = operand(input)
    own, first, _ = _extent(input)
    offset = own if storage_offset is None else storage_offset
    memory = through_view(storage(input), src, lambda whole: as_strided(whole, size, stride, offset - first))
    return as_strided(memory, input.shape, input.stride(), own - first)


def _untraced(name: str) -> None:
    if active.get():
        raise TraceError(f"`{name}` gives a tensor other memory, which a traced function cannot do; use `copy_`")


def set_(
    input: Tensor,
    source: Tensor | None = None,
    storage_offset: int | None = None,
    size: Sequence[int] | None = None,
    stride: Sequence[int] = (),
) -> Tensor:
    """Makes the tensor a view of the memory of `source`: all of it, or the part described. With none, it is empty."""
    _untraced("set_")
    source = zeros(0, dtype=input.dtype, device=input.device) if source is None else operand(source)
    if source.dtype is not input.dtype:
        raise TypeError(f"a {input.dtype.name} tensor cannot take {source.dtype.name} memory")
    if source.device is not input.device:
        raise DeviceError(f"a tensor on {input.device} cannot take memory on {source.device}")
    if size is not None:
        source = as_strided(
            source, size, stride or make_layout(source.dtype, size).strides, source._offset + (storage_offset or 0)
        )
    become(input, concrete(source))
    return input


def _resized(input: Tensor, shape: tuple[int, ...], order: Sequence[int] | None) -> Tensor:
    _untraced("resize_")
    if shape != input.shape or order is not None:
        rest, size, order = storage(input)[input._offset :], math.prod(shape), order or range(len(shape))
        if len(rest) < size:
            rest = cat([rest, zeros(size - len(rest), dtype=input.dtype, device=input.device)])
        become(input, rest[:size].view([shape[dim] for dim in order]).movedim(list(range(len(shape))), list(order)))
    return input


def resize_(input: Tensor, *size: Any, memory_format: MemoryFormat | None = None) -> Tensor:
    """Gives the tensor another shape over its storage, in place. Storage that is too short is extended with zeros."""
    shape = as_shape(size)
    return _resized(input, shape, memory_format and memory_format.order(make_layout(input.dtype, shape)))


def resize_as_(input: Tensor, the_template: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """`resize_`, to the shape of another tensor."""
    layout = operand(the_template)._layout
    return _resized(input, layout.shape, memory_format and memory_format.order(layout))


def pin_memory(input: Tensor) -> Tensor:
    """The tensor in page-locked memory, from which `to("cuda", non_blocking=True)` need not wait.

    Without a GPU there is nothing to pin it for, and it is an ordinary copy.
    """
    if input.is_cuda:
        raise DeviceError(f"only a tensor on the CPU can be pinned, not one on {input.device}")
    if input.is_pinned():
        return input
    if active.get() or not device_count():
        return clone(input, memory_format=MemoryFormat.preserve_format)

    def pinned(like: Tensor) -> Tensor:
        return from_array(pinned_empty(like.shape, like.dtype.numpy)).copy_(like)

    return in_format(pinned, input, MemoryFormat.preserve_format)
