"""Arrays in a GPU's memory, and pinned arrays in the host's."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from einloom.runtime.buffers import Array, allocator
from einloom.runtime.cuda.driver import PORTABLE, call
from einloom.runtime.cuda.gpu import Gpu, block_size, gpu_of, opened
from einloom.runtime.device import CPU, Device, as_device


class DeviceArray:
    """An array's first element on a GPU, and the `base` that keeps it there. The host cannot read it.

    One that is a tensor's storage is row-major, and its shape and dtype say how large it is.
    """

    __slots__ = ("address", "base", "dtype", "gpu", "shape")

    def __init__(self, gpu: Gpu, address: int, shape: tuple[int, ...], dtype: np.dtype[Any], base: Any) -> None:
        self.gpu, self.address, self.shape, self.dtype, self.base = gpu, address, shape, dtype, base

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def part(self, shift: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        """The array that starts `shift` bytes on."""
        return DeviceArray(self.gpu, self.address + shift, shape, dtype, self.base)

    def to_host(self) -> Array:
        array = allocator(self.shape, self.dtype)()
        self.gpu.download(array.ctypes.data, self.address, array.nbytes)
        return array


class _Block:
    """Returns its address to the cache when the last array over it goes."""

    __slots__ = ("address", "free")

    def __init__(self, address: int, free: list[int]) -> None:
        self.address, self.free = address, free

    def __del__(self) -> None:
        self.free.append(self.address)


def allocator_on(device: Device, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], Any]:
    """A function that gives a fresh, uninitialised, row-major array on a device at each call."""
    if device is CPU:
        return allocator(shape, dtype)
    gpu, size = gpu_of(device), block_size(math.prod(shape) * dtype.itemsize)
    free = gpu.free[size]

    def allocate() -> DeviceArray:
        address = gpu.take(size)
        return DeviceArray(gpu, address, shape, dtype, _Block(address, free))

    return allocate


_pinned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_spare_pinned: dict[int, list[int]] = defaultdict(list)


def pinned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array in page-locked memory, which a GPU can read while the host goes on. Locking is slow, so it is cached."""
    size = block_size(math.prod(shape) * dtype.itemsize)
    with next(iter(opened.values()), None) or gpu_of(as_device("cuda")):
        address = _spare_pinned[size].pop() if _spare_pinned[size] else int(call("cuMemHostAlloc", size, PORTABLE))
    memory = _pinned[address] = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(memory, _spare_pinned[size].append, address)
    return np.ndarray(shape, dtype, np.ctypeslib.as_array(memory))


def is_pinned(address: int) -> bool:
    return any(0 <= address - start < ctypes.sizeof(memory) for start, memory in list(_pinned.items()))


def free_spare_pinned() -> None:
    for gpu in list(opened.values())[:1]:
        with gpu:
            for addresses in list(_spare_pinned.values()):
                while addresses:
                    call("cuMemFreeHost", addresses.pop())
