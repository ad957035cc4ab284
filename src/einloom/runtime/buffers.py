"""Memory for results. Large blocks are aligned and reused, since the first write to a fresh page is slow."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

POOLED_BYTES = 16 << 10  # smaller blocks come from NumPy, which is quicker
IDLE_BYTES = 1 << 30  # the most that the pool keeps unused
IDLE_BLOCKS = 256


class _Block:
    def __init__(self, size: int) -> None:
        self.size = size
        self.memory = np.empty(size + 64, np.uint8)
        start = -self.memory.ctypes.data % 64
        self.interface = self.memory[start : start + size].__array_interface__


_idle: list[_Block] = []  # oldest first. Only single list operations touch it, so it needs no lock


class _Lease:
    """The base of every array over a block. When the last of them goes, the block returns to the pool."""

    __slots__ = ("__array_interface__", "block")

    def __init__(self, block: _Block) -> None:
        self.block, self.__array_interface__ = block, block.interface

    def __del__(self, release: Callable[[_Block], None] = _idle.append) -> None:
        release(self.block)


def _take(size: int) -> _Block:
    for block in reversed(_idle):
        if block.size == size:
            try:
                _idle.remove(block)
            except ValueError:  # another thread took it
                continue
            return block
    stale = _idle[:]
    total = sum(block.size for block in stale)
    for count, block in enumerate(stale):
        if total + size > IDLE_BYTES or len(stale) - count > IDLE_BLOCKS:
            total -= block.size
            with suppress(ValueError):
                _idle.remove(block)
    return _Block(size)


def _pooled(shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
    return np.ndarray(shape, dtype, np.asarray(_Lease(_take(size))))


def allocator(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], Array]:
    """A function that gives a fresh, uninitialised, row-major array at each call."""
    size = math.prod(shape) * dtype.itemsize
    if size < POOLED_BYTES:
        return partial(np.empty, shape, dtype)
    if size >= 1 << 62:
        raise MemoryError(f"cannot allocate {size} bytes for a tensor of shape {shape}")
    unit = 1 << (size.bit_length() - 4)  # nearby sizes share blocks, at a cost of an eighth
    return partial(_pooled, shape, dtype, -(-size // unit) * unit)
