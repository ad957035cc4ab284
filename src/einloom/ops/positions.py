"""Positions along a dimension, checked at once or when the program runs."""

from __future__ import annotations

import operator as builtin
from collections.abc import Sequence
from typing import Any

from einloom.core.formula import element, require
from einloom.core.tensor import Tensor, active
from einloom.ir import expr as ex
from einloom.ir.dtype import int64
from einloom.ir.index import Index


def _index_error(value: int, dim: int, size: int, length: int = 1) -> IndexError:
    what = f"index {value}" if length == 1 else f"a slice of length {length} from index {value}"
    return IndexError(f"{what} is out of range for dimension {dim} of size {size}")


def checked_index(
    value: ex.Expr, axes: Sequence[Any], dim: int, size: int, length: int = 1, wraps: bool = True
) -> Index:
    """A run-time integer as a position that leaves room for `length` elements. A bad one raises an IndexError."""
    if size < length:
        raise _index_error(0, dim, size, length)
    word = value.cast(int64)
    start = (word < 0).where(word + size, word) if wraps and value.dtype.is_signed else word
    require(axes, (start < 0) | (start > size - length), word, lambda found: _index_error(found, dim, size, length))
    return ex.lookup(start, size - length + 1)


def position_in(index: Any, dim: int, size: int, length: int = 1) -> Index | int:
    """An integer or a 0-d tensor as a checked position. Under a trace, a tensor stays a run-time value."""
    if isinstance(index, Tensor) and active.get() and index.dtype.is_integer and not index.shape:
        return checked_index(element(index, ()), (), dim, size, length)
    value = builtin.index(index)
    if not 0 <= value + size * (value < 0) <= size - length:
        raise _index_error(value, dim, size, length)
    return value + size * (value < 0)
