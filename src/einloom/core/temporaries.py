"""NumPy arrays that a `jit` function makes itself.

Its Python code runs only while it is traced, so one such array serves every call. That is right as long as nothing
writes it: neither the function, nor a caller who got it as a result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from einloom.core import tree
from einloom.core.tensor import Tensor, TraceError
from einloom.core.trace import Cell, Trace
from einloom.runtime.buffers import Array


class Copied:
    """A result that is a new copy of an array at each call."""

    def __init__(self, array: Array) -> None:
        self.array = array


def _overlaps(array: Any, others: Sequence[Array]) -> bool:
    return type(array) is np.ndarray and any(np.may_share_memory(array, other) for other in others)


def without_temporaries(result: Any, trace: Trace, lasting: Sequence[Array]) -> Any:
    """A function's result, with copies in place of its temporaries. It can reach the `lasting` arrays by itself."""
    temporaries = [array for array in trace.borrowed if not _overlaps(array, lasting)]

    def is_temporary(cell: Cell) -> bool:
        return cell.region is not None and _overlaps(cell.region.owner._array, temporaries)

    if any(cell.written and is_temporary(cell) for cell in trace.regions):
        raise TraceError(
            "a `jit` function cannot write to a NumPy array that it makes itself, since its Python code runs only "
            "while it is traced. Write to a copy, such as `einloom.tensor(array)`, or pass the array as an argument"
        )

    def fresh(leaf: Any) -> Any:
        if type(leaf) is np.ndarray and not _overlaps(leaf, lasting):
            return Copied(leaf)
        if isinstance(leaf, Tensor) and (
            is_temporary(trace.locate(leaf)[0])
            if isinstance(leaf._storage, Cell)
            else _overlaps(leaf._array, temporaries)
        ):
            return trace.wrap(trace.read(leaf))
        return leaf

    leaves = tree.leaves(result)
    new = list(map(fresh, leaves))
    return result if all(old is each for old, each in zip(leaves, new)) else tree.refill(result, new)
