"""The two host functions that put integers in order. A GPU has kernels of its own for them.

Each works along the last axis, and with a `rank` gives only that one place of the order.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def sort(keys: NDArray[Any], out: NDArray[Any], rank: int | None) -> None:
    if rank is None:
        out[...] = keys
        out.sort(-1)
    else:
        out[..., 0] = np.partition(keys, rank, -1)[..., rank]


def argsort(keys: NDArray[Any], out: NDArray[Any], rank: int | None) -> None:
    """NumPy sorts integers with vector code, but only while it need not keep equal ones in order."""
    if rank is not None:
        found = keys == np.partition(keys, rank, -1)[..., rank, None]
        if np.count_nonzero(found) == out.size:  # no ties
            out[..., 0] = found.argmax(-1)
            return
    # Positions replace the lowest bits. That leaves the order so nearly right that a stable sort has little to do.
    low = (1 << keys.shape[-1].bit_length()) - 1
    order = np.sort(keys & ~low | np.arange(keys.shape[-1]), -1) & low
    order = np.take_along_axis(order, np.argsort(np.take_along_axis(keys, order, -1), -1, kind="stable"), -1)
    out[...] = order[..., slice(rank, None if rank is None else rank + 1)]
