"""Memory for results. Large blocks are aligned and reused, since the first write to a fresh page is slow."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from sys import getrefcount
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

POOLED_BYTES = 16 << 10  # smaller blocks come from NumPy, which is quicker
MAX_BYTES = 1 << 30  # the pool forgets its oldest blocks past this total, or past this many of one size
MAX_BLOCKS = 32


class Block(np.ndarray[Any, Any]):
    """Pooled memory. `copies` are packed copies of it, which are right only while einloom sees every write."""

    is_shared: bool
    copies: dict[Any, Array]


def private_block(array: Array) -> Block | None:
    """The block that an array lies in, if only einloom can write it."""
    base = array.base
    while type(base) is np.ndarray:
        base = base.base
    return base if type(base) is Block and not base.is_shared else None


def before_write(array: Array) -> None:
    if (block := private_block(array)) is not None:
        block.copies.clear()


def shared(array: Array) -> Array:
    """Notes that other code may write an array from now on."""
    if (block := private_block(array)) is not None:
        block.is_shared = True
        block.copies.clear()
    return array


# By size, oldest first: blocks with the offset that aligns them. Every array over a block refers to it, so its
# reference count tells whether it is free. A thread that is looking at one holds a reference too, so none needs a lock.
_pool: dict[int, list[tuple[Block, int]]] = {}
_FREE = max(getrefcount(block) for block, _ in [(np.empty(0), 0)])  # the count that `_pooled` sees for a free block


def _pooled(shape: tuple[int, ...], dtype: np.dtype[Any], size: int) -> Array:
    for block, start in _pool.get(size, ()):
        if getrefcount(block) == _FREE:
            block.is_shared, block.copies = False, {}
            return np.ndarray(shape, dtype, block, start)
    peers = _pool.pop(size, [])[1 - MAX_BLOCKS :]
    room = MAX_BYTES - size
    peers = peers[max(len(peers) - room // size, 0) :]
    room -= size * len(peers)
    for other, blocks in reversed(list(_pool.items())):
        room -= other * len(blocks)
        if room < 0:
            _pool.pop(other, None)
    block = Block(size + 64, np.uint8)
    block.is_shared, block.copies = False, {}
    start = -block.ctypes.data % 64
    _pool[size] = [*peers, (block, start)] * (size <= MAX_BYTES)
    return np.ndarray(shape, dtype, block, start)


def allocator(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], Array]:
    """A function that gives a fresh, uninitialised, row-major array at each call."""
    size = math.prod(shape) * dtype.itemsize
    if size < POOLED_BYTES:
        return partial(np.empty, shape, dtype)
    if size >= 1 << 62:
        raise MemoryError(f"cannot allocate {size} bytes for a tensor of shape {shape}")
    unit = 1 << (size.bit_length() - 4)  # nearby sizes share blocks, at a cost of an eighth
    return partial(_pooled, shape, dtype, -(-size // unit) * unit)
