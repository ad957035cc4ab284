"""Shares a large sort among threads. NumPy sorts on one, but lets go of the GIL."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from einloom.ir import order
from einloom.runtime import threads
from einloom.runtime.buffers import Array

PIECE = 1 << 16  # fewer keys are not worth starting a thread for


def _around_pivots(keys: Array, count: int) -> list[Array]:
    """Moves the keys into runs that each lie wholly below the next."""
    if count < 2:
        return [keys]
    middle = len(keys) * (count // 2) // count
    keys.partition(middle)
    return _around_pivots(keys[:middle], count // 2) + _around_pivots(keys[middle:], count - count // 2)


def run(function: Callable[..., None], keys: Array, out: Array, rank: int | None) -> None:
    """`function(keys, out, rank)`, for either function of `order`."""
    count, rows = min(threads.wanted, keys.size // PIECE), keys.size // keys.shape[-1]
    if count > 1 and rows > 1:
        pieces = [np.array_split(each.reshape(rows, -1), min(count, rows)) for each in (keys, out)]
    elif count > 1 and function is order.sort and rank is None:
        out[...] = keys
        pieces = [_around_pivots(out.reshape(-1), count)] * 2
    else:
        return function(keys, out, rank)
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda part, result: function(part, result, rank), *pieces))
    return None
