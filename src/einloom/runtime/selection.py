"""Finds the key of a given rank in each row, by halving the range of values that it may have.

Each halving counts the keys above the middle. That is all vector code and moves no key, so for a row that fits in the
cache it is several times as quick as partitioning. No input takes more halvings than a key has bits.
"""

from __future__ import annotations

from collections.abc import Callable

from einloom.compiler.lower.point import Frame
from einloom.ir.dtype import int64
from einloom.ir.loops import Cells, Value
from einloom.runtime.vectors import before, folded

MAX_LENGTH = 1 << 16
CYCLES = 3  # for each key
_STEP_BYTES = 128


class _Row:
    def __init__(self, keys: Cells, length: Value) -> None:
        self.b, self.keys, self.lanes = keys.builder, keys, _STEP_BYTES // keys.dtype.itemsize
        self.whole = length & -self.lanes
        self.in_tail = before(self.whole, length, self.lanes)
        self.tail = self.b.load(keys.at(self.whole), keys.dtype, self.lanes, self.in_tail)

    def vector(self, place: Value) -> Value:
        return self.b.load(self.keys.at(place), self.keys.dtype, self.lanes)

    def reduce(self, op: str, term: Callable[[Value], Value], identity: float) -> Value:
        total = self.b.var(self.in_tail.where(term(self.tail), identity))
        with self.b.loop(0, self.whole, self.lanes) as loop:
            total.set(total.get().apply(op, term(self.vector(loop.counter))))
        return folded(total.get(), op)

    def find(self, low: Value, high: Value, skipped: Value) -> Value:
        """The position of a key from `low` to `high`, after `skipped` others in that range."""
        b = self.b
        left, found = b.var(skipped), b.var(b.const(0))

        def search(place: Value, keys: Value) -> None:
            bits = b.var(((keys >= low) & (keys <= high)).lane_bits())
            with b.when(bits.get().ne(0) & (left.get() >= 0)), b.repeat() as matches:
                found.set(place + bits.get().apply("trailing_zeros"))
                bits.set(bits.get() & (bits.get() - 1))
                left.set(left.get() - 1)
                matches.again = bits.get().ne(0) & (left.get() >= 0)

        with b.loop(0, self.whole, self.lanes) as loop:
            search(loop.counter, self.vector(loop.counter))
        search(self.whole, self.tail)  # it stops before the lanes that are past the end
        return found.get()


def routine(frame: Frame, keys: Cells, out: Cells, rows: Value, share: Value, length: Value, rank: Value) -> None:
    """`order.argsort` with a rank, for a task's `share` of the rows."""
    b, dtype = frame.builder, keys.dtype
    with b.loop(frame.task * share, ((frame.task + 1) * share).minimum(rows)) as number:
        row = _Row(Cells(keys.at(number.counter * length), dtype), length)
        low = b.var(row.reduce("minimum", lambda keys: keys, dtype.highest))
        high = b.var(row.reduce("maximum", lambda keys: keys, dtype.lowest))
        below, through = b.var(b.const(0)), b.var(length)  # how many keys are under `low`, and not over `high`
        with b.repeat() as halvings:
            middle = (low.get() & high.get()) + ((low.get() ^ high.get()) >> 1)
            count = length - row.reduce("add", lambda keys: (keys > middle).cast(dtype), 0).cast(int64)
            is_lower = rank < count
            high.set(is_lower.where(middle, high.get()))
            through.set(is_lower.where(count, through.get()))
            low.set(is_lower.where(low.get(), middle + 1))
            below.set(is_lower.where(below.get(), count))
            halvings.again = (through.get() - below.get() > 1) & (low.get() < high.get())
        out[number.counter] = row.find(low.get(), high.get(), rank - below.get())
