"""How a tensor's elements lie in its memory, and the strided arrays that NumPy holds them in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from typing import Any

import numpy as np

from einloom.ir.dtype import DType, as_dtype
from einloom.ir.graph import Shape
from einloom.ir.index import row_major
from einloom.ir.interned import Interned
from einloom.runtime.buffers import Array, shared
from einloom.runtime.cuda.memory import DeviceArray
from einloom.runtime.device import CPU, Device

Names = tuple[str | None, ...]
MAX_DIMS = 64  # as in NumPy, which holds the memory


@dataclass(eq=False)
class Layout(Interned):
    """All that a compiled call must know about a tensor. Strides count elements, and may be negative."""

    dtype: DType
    shape: Shape
    strides: tuple[int, ...]
    writable: bool
    names: Names | None
    device: Device

    def __post_init__(self) -> None:
        if len(self.shape) > MAX_DIMS:
            raise ValueError(f"a tensor has at most {MAX_DIMS} dimensions, not {len(self.shape)}")
        self.size = math.prod(self.shape)
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides)] if self.size else []
        self.lowest = sum(reach for reach in reaches if reach < 0)
        self.span = 1 + sum(map(abs, reaches)) if self.size else 0
        self.byte_strides = tuple([stride * self.dtype.itemsize for stride in self.strides])
        moving = [dim for dim, reach in enumerate(reaches) if reach]
        self.order = sorted(moving, key=lambda dim: -abs(self.strides[dim]))
        self.memory_shape = tuple([self.shape[dim] for dim in self.order])
        self.is_dense = tuple([self.strides[dim] for dim in self.order]) == row_major(self.memory_shape)
        self.is_contiguous = not self.size or (self.is_dense and self.order == moving and self.span == self.size)

    @property
    def may_repeat(self) -> bool:
        """Whether two positions might be one element, as after `expand`."""
        reach = 0
        for dim in reversed(self.order):
            if abs(self.strides[dim]) <= reach:
                return True
            reach += abs(self.strides[dim]) * (self.shape[dim] - 1)
        return math.prod(self.memory_shape) < self.size

    def restrided(self, shape: Sequence[int], strides: Sequence[int], names: Names | None = None) -> Layout:
        return make_layout(self.dtype, shape, strides, self.writable, names, self.device)

    def on(self, device: Device) -> Layout:
        if device is self.device:
            return self
        return make_layout(self.dtype, self.shape, self.strides, self.writable, self.names, device)

    def strides_as(self, shape: Shape) -> list[int] | None:
        """The strides that give the same elements in another shape, if there are any."""
        if self.is_contiguous:
            return list(row_major(shape))
        runs: list[tuple[int, int]] = []  # the lengths and strides of evenly spaced elements, innermost last
        for size, stride in zip(self.shape, self.strides):
            if size > 1:
                continues = runs and runs[-1][1] == stride * size
                runs.append((runs.pop()[0] * size if continues else size, stride))
        strides, (left, stride) = [], runs.pop()
        for size in reversed(shape):
            if left == 1 and runs:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return strides[::-1]

    def array(self, memory: Any, offset: int) -> Any:
        start = offset * self.dtype.itemsize if self.size else 0
        return np.ndarray(self.shape, self.dtype.numpy, memory, start, self.byte_strides)


class _GpuLayout(Layout):
    def array(self, memory: Any, offset: int) -> Any:
        return memory.part(offset * self.dtype.itemsize if self.size else 0, self.shape, self.dtype.numpy)


class MemoryFormat(Enum):
    """An order for the dimensions of a new tensor in memory."""

    contiguous_format, preserve_format, channels_last, channels_last_3d = range(1, 5)
    __hash__ = object.__hash__  # it is in the keys of warm calls, and `Enum` hashes in Python

    def order(self, like: Layout) -> list[int]:
        """The dimensions, outermost first."""
        dims = list(range(len(like.shape)))
        if self is MemoryFormat.preserve_format and not like.may_repeat:
            moving = iter(like.order)
            return [next(moving) if dim in like.order else dim for dim in dims]
        if self in (MemoryFormat.channels_last, MemoryFormat.channels_last_3d):
            if len(dims) != (4 if self is MemoryFormat.channels_last else 5):
                raise ValueError(f"the format {self.name} does not apply to shape {like.shape}")
            return [0, *dims[2:], 1]
        return dims


def make_layout(
    dtype: DType,
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
    writable: bool = True,
    names: Names | None = None,
    device: Device = CPU,
) -> Layout:
    """Strides that no index ever multiplies are made row-major, so that equal layouts are one object."""
    return _layout(dtype, tuple(shape), tuple(strides or ()), writable, names, device)


@lru_cache(4096)  # it also keeps the layouts of short-lived views alive
def _layout(dtype: DType, shape: Shape, strides: Any, writable: bool, names: Names | None, device: Device) -> Layout:
    dense = row_major(shape)
    if strides and all(shape):
        dense = tuple([stride if size > 1 else usual for size, stride, usual in zip(shape, strides, dense)])
    return (Layout if device is CPU else _GpuLayout)(dtype, shape, dense, writable, names, device)


@lru_cache(4096)
def layout_of(dtype: np.dtype[Any], shape: Shape, byte_strides: tuple[int, ...], writable: bool) -> Layout:
    return make_layout(as_dtype(dtype), shape, [stride // dtype.itemsize for stride in byte_strides], writable)


class _Span:
    def __init__(self, owner: Any, start: int, nbytes: int, writable: bool) -> None:
        self.owner = owner
        data = (start, not writable)
        self.__array_interface__ = {"shape": (nbytes,), "typestr": "|u1", "data": data, "version": 3}


def bytes_at(owner: Any, start: int, nbytes: int, writable: bool) -> Array:
    """The bytes at an address, which `owner` keeps valid."""
    return np.asarray(_Span(owner, start, nbytes, writable))


def address_of(array: Any) -> int:
    return array.address if type(array) is DeviceArray else array.__array_interface__["data"][0]


def span_of(array: Any, shift: int, nbytes: int) -> Any:
    """The bytes that start `shift` bytes from an array's first element. They keep its memory alive."""
    if type(array) is DeviceArray:
        return array.part(shift, (nbytes,), np.dtype(np.uint8))
    return bytes_at(shared(array), address_of(array) + shift, nbytes, array.flags.writeable)
