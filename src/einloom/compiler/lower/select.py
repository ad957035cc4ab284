"""Selection: the positions of the best values of a row, in order.

Entries are kept as a heap in the row of the result, with the worst on top. Vectors of values are compared with that
one, so most are dismissed at once. An entry is a position; where there is room, its key is packed above it.
"""

from __future__ import annotations

from dataclasses import replace

from einloom.compiler.kernel import Nest
from einloom.compiler.lower.point import Point
from einloom.compiler.lower.reduce import across_lanes, tail_mask
from einloom.ir.dtype import SIGNED, bool_, int64
from einloom.ir.expr import Reduce
from einloom.ir.loops import Value
from einloom.ir.reduction import MAX_SELECTED_FROM, REDUCTIONS

_LOW = MAX_SELECTED_FROM - 1


class Selector:
    def __init__(self, nest: Nest, selection: Reduce, point: Point) -> None:
        self.nest, self.selection, self.point = nest, selection, point
        self.builder = point.frame.builder
        self.dtype = SIGNED[selection.term[0].dtype.bits]
        self.packed = self.dtype is not int64

    def key(self, point: Point) -> Value:
        """A signed integer that is larger for a better value."""
        key = point.value(self.selection.term[0]).order_key()
        return key if self.selection.op == "largest" else ~key

    def key_at(self, position: Value) -> Value:
        return self.key(self.point.moved(self.nest.over[0].axis, position))

    def entry(self, position: Value) -> Value:
        return (self.key_at(position).cast(int64) << 32) | (position ^ _LOW) if self.packed else position

    def key_of(self, entry: Value) -> Value:
        return (entry >> 32).cast(self.dtype) if self.packed else self.key_at(entry)

    def worse(self, a: Value, b: Value) -> Value:
        if self.packed:
            return a < b
        return (self.key_at(a) < self.key_at(b)) | (self.key_at(a).eq(self.key_at(b)) & (a > b))

    def slot(self, rank: Value) -> Value:
        return self.point.moved(self.nest.loops[-1].axis, rank).address(self.nest.stores[0].place)

    def held(self, rank: Value) -> Value:
        return self.builder.load(self.slot(rank), int64, changing=True)

    def sink(self, entry: Value, start: Value, size: Value) -> None:
        """Puts `entry` in the heap of `size` slots, at `start` or below."""
        b, here = self.builder, self.builder.var(start)
        with b.repeat() as sinking:
            moved, left = b.var(b.const(False, bool_)), here.get() * 2 + 1
            with b.when(left < size):
                right = (left + 1).minimum(size - 1)
                first, second = self.held(left), self.held(right)
                to_right = self.worse(second, first)
                below = to_right.where(second, first)
                with b.when(self.worse(below, entry)):
                    b.store(self.slot(here.get()), below)
                    here.set(left + to_right.cast(int64))
                    moved.set(True)
            sinking.again = moved.get()
        b.store(self.slot(here.get()), entry)

    def keys(self, start: Value, length: Value) -> Value:
        """A vector of keys, with the lowest past the end."""
        point = replace(self.point.moved(self.nest.over[0].axis, start), vector=self.nest.vector, lanes=self.nest.lanes)
        point.tail = tail_mask(point, length - start)
        return point.tail.where(self.key(point), self.dtype.lowest)

    def floor(self, count: Value, length: Value) -> Value:
        """A key that `count` values beat, from the best in each lane. It spares the heap most of its changes."""
        b, lanes, dtype = self.builder, self.nest.lanes, self.dtype
        best = b.var(b.const(dtype.lowest, dtype, lanes))
        with b.when(count <= lanes), b.loop(0, length, lanes) as loop:
            best.set(best.get().maximum(self.keys(loop.counter, length)))
        keys = best.get()
        reaching = sum((keys.shuffle(keys, [lane] * lanes) >= keys).cast(dtype) for lane in range(lanes))
        keys = (reaching >= count.minimum(lanes).cast(dtype)).where(keys, dtype.lowest)
        (found,) = across_lanes(REDUCTIONS["max"].merge, (keys,))
        return found.maximum(dtype.lowest + 1) - 1

    def run(self) -> None:
        b, nest, top = self.builder, self.nest, self.builder.const(0)
        count, length = self.point.first(nest.loops[-1].extent), self.point.first(nest.over[0].extent)
        with b.loop(0, count) as loop:
            self.sink(self.entry(count - 1 - loop.counter), count - 1 - loop.counter, count)
        floor = self.floor(count, length)
        needed = b.var(self.key_of(self.held(top)).maximum(floor))
        with b.loop(count, length, nest.lanes) as loop:
            hits = b.var((self.keys(loop.counter, length) > needed.get()).lane_bits())
            with b.when(hits.get().ne(0)), b.repeat() as each:
                entry = self.entry(loop.counter + hits.get().apply("trailing_zeros"))
                with b.when(self.key_of(entry) > needed.get()):
                    self.sink(entry, top, count)
                    needed.set(self.key_of(self.held(top)).maximum(floor))
                hits.set(hits.get() & (hits.get() - 1))
                each.again = hits.get().ne(0)
        with b.loop(0, count) as loop:
            last = count - 1 - loop.counter
            worst = self.held(top)
            self.sink(self.held(last), top, last)
            b.store(self.slot(last), ~worst & _LOW if self.packed else worst)
