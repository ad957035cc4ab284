"""The singular values of float64 matrices with no more columns than rows, and their right singular vectors.

Narrow matrices have a routine in the loop IR, since a call of NumPy costs more than their arithmetic. Householder
reflections make a matrix bidiagonal, and shifted QR steps make that diagonal (Golub and Kahan, 1965). A tall matrix is
first made triangular, a block of rows at a time. Each value is right to within a few roundings of the largest.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from einloom.compiler.lower.point import Frame
from einloom.ir.dtype import float64, int64
from einloom.ir.loops import Builder, Cells, Value
from einloom.runtime.buffers import Array
from einloom.runtime.vectors import before, folded

MAX_COLUMNS = 160  # past it, LAPACK's blocked code is quicker
BLOCK = 40  # rows that join the triangle at once
LANES = 8  # rows are padded with zeros to a multiple of this
MAX_STEPS = 100  # for one value, which takes about two
_TINY = 1e-280  # a sum of squares that is nothing beside a largest element near 1


def decompose(matrices: Array, out: Array, vectors: bool) -> None:
    """Writes the values, in any order. If `vectors` are wanted they are the rows before that, in the same order.

    A matrix that is not finite gives NaN.
    """
    finite = np.asarray(np.isfinite(matrices).all((-2, -1)))
    clean = np.where(finite[..., None, None], matrices, 0)
    if vectors:
        _, values, rows = np.linalg.svd(clean, full_matrices=False)
        np.concatenate([rows, values[..., None, :]], -2, out=out)
    else:
        out[...] = np.linalg.svd(clean, compute_uv=False)
    out[~finite] = np.nan


def scratch_bytes(columns: int) -> int:
    """For a matrix with a block under it, the vectors, and three rows. The reflector's needs a place for each row."""
    return 8 * ((2 * columns + BLOCK + 3) * (columns + LANES) + BLOCK + 3 * LANES)


def cycles(rows: int, columns: int) -> int:
    return columns**2 * (rows // 4 + columns + 100)


def _rotation(y: Value, z: Value) -> tuple[Value, Value, Value]:
    """The cosine and the sine that take `(y, z)` to `(length, 0)`, and that length."""
    square = y * y + z * z
    length, turns = square.apply("sqrt"), square > _TINY
    return turns.where(y / length, 1), turns.where(z / length, 0), turns.where(length, y)


class _Decomposition:
    """Emits the work on one matrix. `work` is that matrix, `basis` the vectors; their rows are `width` apart."""

    def __init__(self, b: Builder, scratch: Value, columns: Value, vectors: Value) -> None:
        self.b, self.columns, self.vectors = b, columns, vectors
        self.width = width = (columns + (LANES - 1)) & -LANES
        self.work = Cells(scratch, float64)
        self.basis = Cells(self.work.at((columns + BLOCK) * width), float64)
        self.diagonal = Cells(self.basis.at(columns * width), float64)
        self.upper = Cells(self.diagonal.at(width + LANES), float64)  # it has a zero before its start
        self.reflector = Cells(self.upper.at(width), float64)
        self.zero = b.const(0, float64)

    def get(self, cells: Cells, place: Value) -> Value:
        return self.b.load(cells.at(place), float64, LANES, changing=True)

    def put(self, cells: Cells, place: Value, vector: Value) -> None:
        self.b.store(cells.at(place), vector)

    @contextmanager
    def each(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        with self.b.loop(start, stop, step) as loop:
            yield loop.counter

    def clear(self, cells: Cells, count: Value) -> None:
        with self.each(0, count, LANES) as place:
            self.put(cells, place, self.zero.spread(LANES))

    def scale_of(self, matrix: Cells, size: Value) -> Value:
        """A power of two that brings the largest element near 1, or NaN if any element is not finite."""
        largest = self.b.var(self.b.const(0, int64, LANES))  # magnitudes have the order of their bits
        with self.each(0, size, LANES) as place:
            elements = self.b.load(matrix.at(place), float64, LANES, before(place, size, LANES), changing=True)
            largest.set(largest.get().maximum(abs(elements).bitcast(int64)))
        exponent = folded(largest.get(), "maximum") >> 52
        return (exponent < 2047).where(((2046 - exponent.minimum(2045)) << 52).bitcast(float64), math.nan)

    def load(self, matrix: Cells, start: Value | int, count: Value, to: Value | int, scale: Value) -> None:
        """Copies `count` rows from `start` on into `work`, from its row `to` on."""
        with self.each(0, count) as row, self.each(0, self.width, LANES) as column:
            address, mask = matrix.at((row + start) * self.columns + column), before(column, self.columns, LANES)
            elements = self.b.load(address, float64, LANES, mask, changing=True)
            self.put(self.work, (row + to) * self.width + column, elements * scale)

    def householder(self, lead: Value, start: Value, stop: Value, place: Value, stride: Value | int) -> Value:
        """Makes the reflector that clears `work[place + n * stride]`, for `n` from `start` to `stop`, into `n = lead`.

        It returns the `factor` for which the reflection of `x` is `x - factor * (x . reflector) * reflector`.
        """
        tail = self.b.var(self.zero)
        with self.each(start, stop) as n:
            self.reflector[n] = element = self.work[place + n * stride]
            tail.set(element.muladd(element, tail.get()))
        head = self.work[place + lead * stride]
        length = head.muladd(head, tail.get()).apply("sqrt").apply("copysign", head)
        self.reflector[lead] = head + length
        return (tail.get() > _TINY).where(1 / (length * (head + length)), 0)

    def reflect_columns(self, cells: Cells, lead: Value, start: Value, stop: Value, column: Value, by: Value) -> None:
        """Reflects each column from `column` on. Its elements are in row `lead` and the rows `start` to `stop`."""

        def panel(first: Value, vectors: int) -> None:
            def places(row: Value) -> list[Value]:
                return [row * self.width + first + n * LANES for n in range(vectors)]

            totals = [self.b.var(self.get(cells, place) * self.reflector[lead]) for place in places(lead)]
            with self.each(start, stop) as row:
                weight = self.reflector[row]
                for total, place in zip(totals, places(row)):
                    total.set(self.get(cells, place).muladd(weight, total.get()))
            changes = [total.get() * -by for total in totals]

            def update(row: Value) -> None:
                weight = self.reflector[row]
                for change, place in zip(changes, places(row)):
                    self.put(cells, place, change.muladd(weight, self.get(cells, place)))

            update(lead)
            with self.each(start, stop) as row:
                update(row)

        # Three vectors at a time give the sums enough independent chains.
        with self.b.loop(column & -LANES, self.width - 2 * LANES, 3 * LANES) as wide:
            panel(wide.counter, 3)
        for vectors in (1, 2):
            with self.b.when((self.width - wide.end).eq(vectors * LANES)):
                panel(wide.end, vectors)

    def reflect_rows(self, start: Value, stop: Value, column: Value, by: Value) -> None:
        """Reflects rows of `work`. The reflector must be zero outside the columns from `column` on."""
        with self.each(start, stop) as row:
            total = self.b.var(self.zero.spread(LANES))
            with self.each(column & -LANES, self.width, LANES) as n:
                total.set(self.get(self.work, row * self.width + n).muladd(self.get(self.reflector, n), total.get()))
            change = folded(total.get(), "add") * -by
            with self.each(column & -LANES, self.width, LANES) as n:
                place = row * self.width + n
                self.put(self.work, place, self.get(self.reflector, n).muladd(change, self.get(self.work, place)))

    def clear_column(self, k: Value, start: Value, stop: Value) -> None:
        self.reflect_columns(self.work, k, start, stop, k, self.householder(k, start, stop, k, self.width))

    def reduce(self, matrix: Cells, rows: Value, scale: Value) -> Value:
        """Fills `work` with few rows that have the matrix's singular values and vectors. It returns how many."""
        columns, is_tall = self.columns, rows > self.columns + BLOCK
        with self.b.when(~is_tall):
            self.load(matrix, 0, rows, 0, scale)
        with self.b.when(is_tall):
            self.clear(self.work, columns * self.width)
            with self.each(0, rows, BLOCK) as start:
                count = (rows - start).minimum(BLOCK)
                self.load(matrix, start, count, columns, scale)
                with self.each(0, columns) as k:
                    self.clear_column(k, columns, columns + count)
        return is_tall.where(columns, rows)

    def bidiagonalise(self, rows: Value) -> None:
        columns, width = self.columns, self.width
        with self.b.when(self.vectors):
            self.clear(self.basis, columns * width)
            with self.each(0, columns) as k:
                self.basis[k * width + k] = self.zero + 1
        with self.each(0, columns) as k:
            self.clear_column(k, k + 1, rows)
            self.diagonal[k] = self.work[k * width + k]
            with self.b.when(k + 1 < columns):
                self.clear(self.reflector, width)
                factor = self.householder(k + 1, k + 2, columns, k * width, 1)
                self.reflect_rows(k, rows, k + 1, factor)
                self.upper[k] = self.work[k * width + k + 1]
                with self.b.when(self.vectors):
                    self.reflect_columns(self.basis, k + 1, k + 2, columns, self.b.const(0), factor)
        self.upper[-1] = self.upper[columns - 1] = self.zero

    def chase_from_zero(self, row: Value, last: Value) -> None:
        """Clears the rest of a row whose diagonal element is zero, by rotations with the rows below, up to `last`."""
        d, e = self.diagonal, self.upper
        bulge = self.b.var(e[row])
        e[row] = self.zero
        with self.each(row + 1, last + 1) as i:
            cosine, sine, d[i] = _rotation(d[i], bulge.get())
            bulge.set(-sine * e[i])
            e[i] *= cosine

    def qr_step(self, first: Value, last: Value) -> None:
        """One implicit step on the block from `first` to `last`, with Wilkinson's shift."""
        d, e = self.diagonal, self.upper
        top, corner = d[last - 1] * d[last - 1] + e[last - 2] * e[last - 2], d[last - 1] * e[last - 1]
        bottom = d[last] * d[last] + e[last - 1] * e[last - 1]
        gap = (top - bottom) * 0.5
        shift = bottom - corner * corner / (gap + (gap * gap + corner * corner).apply("sqrt").apply("copysign", gap))
        kept, bulge = self.b.var(d[first] * d[first] - shift), self.b.var(d[first] * e[first])
        with self.each(first, last) as i:
            cosine, sine, e[i - 1] = _rotation(kept.get(), bulge.get())  # of two columns
            here, beside, below = cosine * d[i] + sine * e[i], cosine * e[i] - sine * d[i], d[i + 1]
            with self.b.when(self.vectors), self.each(i * self.width, (i + 1) * self.width, LANES) as place:
                x, y = self.get(self.basis, place), self.get(self.basis, place + self.width)
                self.put(self.basis, place, x.muladd(cosine, y * sine))
                self.put(self.basis, place + self.width, y.muladd(cosine, x * -sine))
            under, below = sine * below, cosine * below
            cosine, sine, d[i] = _rotation(here, under)  # of two rows
            kept.set(cosine * beside + sine * below)
            d[i + 1] = cosine * below - sine * beside
            bulge.set(sine * e[i + 1])
            e[i + 1] *= cosine
        e[first - 1], e[last - 1] = self.zero, kept.get()

    def diagonalise(self) -> None:
        """Deflates from the bottom. A value that failed to converge would be NaN."""
        b, d, e = self.b, self.diagonal, self.upper
        largest = b.var(self.zero)
        with self.each(0, self.columns) as k:
            largest.set(largest.get().maximum(abs(d[k]) + abs(e[k])))
        noise = largest.get() * 2.0**-53
        with self.each(0, self.columns) as done:
            last, steps = self.columns - 1 - done, b.var(b.const(0))
            with b.repeat() as iteration:
                above = b.var(last)  # the row above the last block that does not split
                with b.repeat() as search:
                    above.set(above.get() - 1)
                    is_joined = abs(e[above.get()]) > noise
                    search.again = is_joined & (abs(d[above.get().maximum(0)]) > noise)
                first = above.get() + 1
                with b.when(abs(e[first - 1]) > noise):
                    self.chase_from_zero(first - 1, last)
                e[first - 1] = self.zero
                with b.when(first < last):
                    self.qr_step(first, last)
                steps.set(steps.get() + 1)
                iteration.again = (first < last) & (steps.get() < MAX_STEPS)
            d[last] = (steps.get() < MAX_STEPS).where(d[last], math.nan)

    def store(self, out: Cells, scale: Value) -> None:
        """A `scale` that is NaN reaches every result."""
        count = self.vectors.where(self.columns, 0)
        with self.each(0, count) as row, self.each(0, self.columns) as column:
            out[row * self.columns + column] = self.basis[row * self.width + column] + scale * 0
        with self.each(0, self.columns) as k:
            out[count * self.columns + k] = abs(self.diagonal[k]) / scale


def routine(
    frame: Frame, matrices: Cells, out: Cells, count: Value, share: Value, rows: Value, columns: Value, vectors: Value
) -> None:
    """`decompose`, for a task's `share` of `count` matrices."""
    own = _Decomposition(frame.builder, frame.scratch, columns, vectors.ne(0))
    with own.each(frame.task * share, ((frame.task + 1) * share).minimum(count)) as number:
        matrix = Cells(matrices.at(number * rows * columns), float64)
        scale = own.scale_of(matrix, rows * columns)
        own.bidiagonalise(own.reduce(matrix, rows, scale))
        own.diagonalise()
        own.store(Cells(out.at(number * (vectors * columns + 1) * columns), float64), scale)
