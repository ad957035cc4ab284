"""The product of two CSR matrices, row by row (Gustavson, 1978), written in the loop IR.

One pass counts each row's columns. The next adds up the row in a dense array, and marks its columns in a tree of
bitmaps, from which they come out in order with no sort.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from einloom.compiler.lower.point import Frame
from einloom.ir.dtype import int64
from einloom.ir.loops import Cells, Value
from einloom.runtime import routines
from einloom.runtime.buffers import Array, allocator
from einloom.sparse.structure import index_dtype

_LEVELS = 3
_TASK_PRODUCTS = 50_000


@contextmanager
def _rows(frame: Frame, bounds: Cells, words: Value) -> Iterator[Value]:
    """The rows of a task. Scratch is cleared before a thread's first one."""
    b = frame.builder
    with b.when(frame.previous < 0), b.loop(0, words) as word:
        Cells(frame.scratch)[word.counter] = 0
    with b.loop(bounds[frame.task], bounds[frame.task + 1]) as row:
        yield row.counter


@contextmanager
def _products(row: Value, a_offsets: Cells, a_columns: Cells, b_offsets: Cells) -> Iterator[tuple[Value, Value]]:
    with row.builder.loop(a_offsets[row], a_offsets[row + 1]) as left:
        inner = a_columns[left.counter]
        with row.builder.loop(b_offsets[inner], b_offsets[inner + 1]) as right:
            yield left.counter, right.counter


def _count(
    frame: Frame,
    bounds: Cells,
    a_offsets: Cells,
    a_columns: Cells,
    b_offsets: Cells,
    b_columns: Cells,
    counts: Cells,
    words: Value,
) -> None:
    seen = Cells(frame.scratch, counts.dtype)
    with _rows(frame, bounds, words) as row:
        count = frame.builder.var(frame.builder.const(0))
        with _products(row, a_offsets, a_columns, b_offsets) as (_, right):
            column = b_columns[right]
            count.set(count.get() + seen[column].ne(row + 1).cast(int64))
            seen[column] = row + 1
        counts[row + 1] = count.get()


@contextmanager
def _marked(bitmaps: list[Cells], word: Value) -> Iterator[Value]:
    """Each column under a word of the first bitmap, in order. It clears what it visits."""
    b, bits = word.builder, word.builder.var(bitmaps[0][word])
    bitmaps[0][word] = 0
    with b.when(bits.get().ne(0)), b.repeat() as each:
        child = (word << 6) + bits.get().apply("trailing_zeros")
        if len(bitmaps) == 1:
            yield child
        else:
            with _marked(bitmaps[1:], child) as column:
                yield column
        bits.set(bits.get() & (bits.get() - 1))
        each.again = bits.get().ne(0)


def _fill(
    frame: Frame,
    bounds: Cells,
    a_offsets: Cells,
    a_columns: Cells,
    a_values: Cells,
    b_offsets: Cells,
    b_columns: Cells,
    b_values: Cells,
    offsets: Cells,
    rows: Cells,
    columns: Cells,
    values: Cells,
    width: Value,
    words: Value,
) -> None:
    b, totals, start, bitmaps = frame.builder, Cells(frame.scratch, values.dtype), width, []
    for level in range(1, _LEVELS + 1):
        bitmaps.append(Cells(frame.scratch.offset(start, int64)))
        start += (width >> 6 * level) + 1
    with _rows(frame, bounds, words) as row:
        with _products(row, a_offsets, a_columns, b_offsets) as (left, right):
            column = b_columns[right]
            totals[column] += a_values[left] * b_values[right]
            for level, bitmap in enumerate(bitmaps):
                bitmap[column >> 6 * level + 6] |= b.const(1) << (column >> 6 * level & 63)
        place = b.var(offsets[row])
        with b.loop(0, (width >> 6 * _LEVELS) + 1) as top, _marked(bitmaps[::-1], top.counter) as column:
            rows[place.get()], columns[place.get()], values[place.get()] = row, column, totals[column]
            totals[column] = 0
            place.set(place.get() + 1)


def multiply(*arrays: Array, columns: int) -> tuple[Array, Array, Array]:
    """The product's coordinates, values and offsets, from the offsets, columns and values of each operand."""
    a_offsets, a_columns, a_values, b_offsets, b_columns, _ = arrays
    height = len(a_offsets) - 1
    products = len(a_columns) * len(b_columns) // max(len(b_offsets) - 1, 1) + height
    tasks = min(products // _TASK_PRODUCTS + 1, 1024)
    bounds = np.searchsorted(a_offsets, np.linspace(0, len(a_columns), tasks + 1).astype(a_offsets.dtype))
    bounds[-1], coordinate = height, index_dtype(height + 1, columns).numpy
    counts, words = np.zeros(height + 1, coordinate), columns + columns // 32 + _LEVELS
    routines.run(
        _count, [bounds, a_offsets, a_columns, b_offsets, b_columns, counts], [words], tasks, 8 * words, 4 * products
    )
    total = int(counts.sum(dtype=np.int64))
    offsets = np.cumsum(counts, dtype=index_dtype(total).numpy)
    coordinates = allocator((2, total), index_dtype(height, columns).numpy)()
    values = allocator((total,), a_values.dtype)()
    routines.run(
        _fill, [bounds, *arrays, offsets, *coordinates, values], [columns, words], tasks, 8 * words, 16 * products
    )
    return coordinates, values, offsets
