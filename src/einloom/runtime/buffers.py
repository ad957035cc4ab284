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
Form = tuple[tuple[int, ...], np.dtype[Any]]

POOLED_BYTES = 16 << 10  # smaller blocks come from NumPy, which is quicker
MAX_BYTES = 1 << 30  # the pool forgets its oldest blocks past this total, or past this many of one size
MAX_BLOCKS = 32


class Block(np.ndarray[Any, Any]):
    """Pooled memory. `copies` are packed copies of it, which are right only while einloom sees every write."""

    __slots__ = ("copies", "is_shared")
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


class _Slot:
    """A block in the pool, with the last array that was made over it, from the offset `start` that aligns it.

    Every other array over the block refers to that one, so its reference count tells whether the block is free.
    A thread that is looking at it holds a reference too, so none needs a lock.
    """

    __slots__ = ("array", "block", "form", "start")

    def __init__(self, size: int, form: Form) -> None:
        self.block = Block(size + 64, np.uint8)
        self.start = -self.block.ctypes.data % 64
        self.renew(form)

    def renew(self, form: Form) -> Array:
        self.block.is_shared, self.block.copies, self.form = False, {}, form
        self.array = array = np.ndarray(*form, self.block, self.start)
        return array


def _free_count() -> int:
    """The reference count that `_pooled` sees for a free block's array."""
    slot = _Slot(0, ((0,), np.dtype(np.uint8)))
    array = slot.array
    return getrefcount(array)


_FREE = _free_count()
_pool: dict[int, list[_Slot]] = {}  # by size, oldest first


def _make_room(size: int) -> list[_Slot]:
    """Forgets the oldest blocks until one more of a size fits. It takes out and returns the others of that size."""
    peers, room = _pool.pop(size, [])[1 - MAX_BLOCKS :], MAX_BYTES - size
    peers = peers[max(len(peers) - room // size, 0) :]
    room -= size * len(peers)
    for other, slots in reversed(list(_pool.items())):
        room -= other * len(slots)
        if room < 0:
            _pool.pop(other, None)
    return peers


def _pooled(form: Form, size: int) -> Array:
    for slot in _pool.get(size, ()):
        array = slot.array
        if getrefcount(array) == _FREE and slot.array is array:  # or else another thread has just taken the block
            block = slot.block
            return array if slot.form == form and not (block.is_shared or block.copies) else slot.renew(form)
    peers = _make_room(size)
    slot = _Slot(size, form)
    array = slot.array
    if size <= MAX_BYTES:
        _pool[size] = [*peers, slot]
    return array


def empty_pool() -> None:
    """Forgets every block. Each is freed as soon as nothing uses it."""
    _pool.clear()


def allocator(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], Array]:
    """A function that gives a fresh, uninitialised, row-major array at each call."""
    size = math.prod(shape) * dtype.itemsize
    if size < POOLED_BYTES:
        return partial(np.empty, shape, dtype)
    if size >= 1 << 62:
        raise MemoryError(f"cannot allocate {size} bytes for a tensor of shape {shape}")
    unit = 1 << (size.bit_length() - 4)  # nearby sizes share blocks, at a cost of an eighth
    return partial(_pooled, (shape, dtype), -(-size // unit) * unit)
