"""Formulas over the coordinates of a sparse tensor: a matrix with a row for each sparse dimension."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from einloom.core.convert import copied
from einloom.core.formula import define, element, known, refuse
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir.dtype import DType, bool_, int32, int64
from einloom.ir.index import Index, fixed, make_axes, row_major
from einloom.ops.cast import clone, to
from einloom.ops.create import arange, full, ones, zeros
from einloom.ops.join import cat, stack
from einloom.ops.pointwise import where
from einloom.ops.positions import checked_index
from einloom.ops.segments import Segments, looked_up, summed_at
from einloom.ops.sort import lexical_order, sorted_integers


def index_dtype(*sizes: int) -> DType:
    return int32 if max(sizes, default=0) < 1 << 31 else int64


def stacked(rows: Sequence[Tensor], sizes: Sequence[int], count: int) -> Tensor:
    dtype = index_dtype(*sizes)
    return stack([to(row, dtype) for row in rows]) if rows else zeros(0, count, dtype=dtype)


def places(coordinates: Tensor, sizes: Sequence[int], entry: Index) -> list[Index]:
    return [looked_up(coordinates, [fixed(dim), entry], size) for dim, size in enumerate(sizes)]


@operator
def validated(indices: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """A private copy, so that no later write can undo the check."""
    (entry,) = axes = make_axes(indices.shape[1:])
    for dim, size in enumerate(sizes if entry.extent else ()):
        checked_index(element(indices, [fixed(dim), entry.index]), axes, dim, size, wraps=False)
    return to(indices, index_dtype(*sizes), copy=True)


@operator
def ascends(coordinates: Tensor) -> Tensor:
    """Whether each entry comes strictly after the one before it."""
    later = zeros(max(coordinates.shape[1] - 1, 0), dtype=bool_)
    for row in reversed(list(coordinates)):
        later = where(row[1:] == row[:-1], later, row[1:] > row[:-1])
    return later.all()


@operator
def require_ascending(coordinates: Tensor) -> None:
    complaint = ValueError("these sparse indices are said to be coalesced, but are not sorted and distinct")
    refuse(~element(ascends(coordinates), ()), complaint)


def _keys(coordinates: Tensor, sizes: Sequence[int]) -> Tensor:
    keys = zeros(coordinates.shape[1], dtype=int64)
    for row, stride in zip(coordinates, row_major(sizes)):
        keys = keys + to(row, int64) * stride
    return keys


def run_starts(coordinates: Tensor) -> Tensor:
    count = coordinates.shape[1]
    return cat([ones(min(count, 1), dtype=bool_), (coordinates[:, 1:] != coordinates[:, :-1]).any(0)])


@operator
def in_order(coordinates: Tensor, sizes: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """The stable order of the entries, their coordinates in it, and where each run of equal ones starts."""
    count = coordinates.shape[1]
    widths, spare = [max(size - 1, 0).bit_length() for size in sizes], count.bit_length()
    if sum(widths) + spare > 63:
        order = lexical_order(coordinates.T)
        return order, (moved := coordinates[:, order]), run_starts(moved)
    # Everything fits in one word, and sorting plain integers is several times quicker than sorting positions.
    words = sorted_integers((_keys(coordinates, [1 << width for width in widths]) << spare) | arange(count))
    rows = [(words >> spare + sum(widths[dim + 1 :])) & (1 << width) - 1 for dim, width in enumerate(widths)]
    order = to(words & (1 << spare) - 1, index_dtype(count))
    return order, stacked(rows, sizes, count), run_starts(words[None] >> spare)


def run_offsets(starts: Tensor) -> Tensor:
    edges = known(cat([starts, ones(1, dtype=bool_)]), "the number of distinct sparse indices")
    return copied(np.flatnonzero(edges), index_dtype(len(starts)))


def runs(starts: Tensor, most: int) -> Segments:
    """The runs, and then empty segments up to `most`: unlike `run_offsets`, no size depends on the data."""
    count = len(starts)
    ids = to(starts.cumsum(0) - 1, index_dtype(count))
    return Segments(offsets_of(ids, most), ids)


@operator
def offsets_of(ids: Tensor, count: int) -> Tensor:
    """Where each of `count` segments starts, and where the last ends, given the sorted segment of each entry."""
    dtype = index_dtype(len(ids))
    sizes = summed_at([count], ids, lambda entry: ex.const(1, dtype), dtype)
    return cat([full((1,), 0, dtype=dtype), sizes.cumsum(0, dtype=dtype)])


@operator
def row_numbers(coordinates: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """The row of each entry, counting on through a batch of matrices."""
    return clone(coordinates[0]) if len(sizes) == 2 else _keys(coordinates[:-1], sizes[:-1])


@operator
def from_compressed(crow: Tensor, columns: Tensor, sizes: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Checked coordinates, and offsets that count on through the batch."""
    *batch, rows, _ = sizes
    matrices, each = math.prod(batch), columns.shape[-1]
    crow, count = to(crow.reshape(matrices, rows + 1), int64), matrices * each
    wrong = (crow[:, 0] != 0).any() | (crow[:, -1] != each).any() | (crow[:, 1:] < crow[:, :-1]).any()
    refuse(element(wrong, ()), ValueError(f"crow_indices must rise from 0 to the number of values, {each}"))
    offsets = cat([(crow[:, :-1] + arange(matrices)[:, None] * each).flatten(), full((1,), count)])
    row = summed_at([count + 1], offsets[1:], lambda entry: ex.const(1, int64), int64).cumsum(0)[:count]
    steps = zip(sizes, row_major(sizes[:-1]))
    leading = [
        define([count], lambda p, n=n, s=s: element(row, [p]).apply("quotient", s).apply("fmod", n)) for n, s in steps
    ]
    return validated(stack([*leading, to(columns.flatten(), int64)]), sizes), to(offsets, index_dtype(count))
