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
    out[...] = np.argsort(keys, -1, kind="stable")[..., slice(rank, None if rank is None else rank + 1)]
