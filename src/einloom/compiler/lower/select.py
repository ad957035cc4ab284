"""Selection: the positions of the best values of a row, in order.

The positions are kept as a heap in the row of the result, with the worst on top. Vectors of values are compared
with that one, so most are dismissed at once.
"""

from __future__ import annotations

from dataclasses import replace

from einloom.compiler.kernel import Nest
from einloom.compiler.lower.point import Point
from einloom.compiler.lower.reduce import across_lanes, tail_mask
from einloom.ir.dtype import SIGNED, bool_, int64
from einloom.ir.expr import Reduce
from einloom.ir.loops import Value
from einloom.ir.reduction import REDUCTIONS


class Selector:
    def __init__(self, nest: Nest, selection: Reduce, point: Point) -> None:
        self.nest, self.selection, self.point = nest, selection, point
        self.builder = point.frame.builder

    def key(self, point: Point) -> Value:
        """A signed integer that is larger for a better value."""
        key = point.value(self.selection.term[0]).order_key()
        return key if self.selection.op == "largest" else ~key

    def key_at(self, position: Value) -> Value:
        return self.key(self.point.moved(self.nest.over[0].axis, position))

    def slot(self, rank: Value) -> Value:
        return self.point.moved(self.nest.loops[-1].axis, rank).address(self.nest.stores[0].place)

    def held(self, rank: Value) -> Value:
        return self.builder.load(self.slot(rank), int64, changing=True)

    def worse(self, a: Value, b: Value) -> Value:
        first, second = self.key_at(a), self.key_at(b)
        return (first < second) | (first.eq(second) & (a > b))

    def sink(self, position: Value, start: Value, size: Value) -> None:
        """Puts `position` in the heap of `size` slots, at `start` or below."""
        b, here = self.builder, self.builder.var(start)
        with b.repeat() as sinking:
            moved, left = b.var(b.const(False, bool_)), here.get() * 2 + 1
            with b.when(left < size):
                right = (left + 1).minimum(size - 1)
                child = self.worse(self.held(right), self.held(left)).where(right, left)
                below = self.held(child)
                with b.when(self.worse(below, position)):
                    b.store(self.slot(here.get()), below)
                    here.set(child)
                    moved.set(True)
            sinking.again = moved.get()
        b.store(self.slot(here.get()), position)

    def vector(self, start: Value, length: Value) -> Point:
        point = replace(self.point.moved(self.nest.over[0].axis, start), vector=self.nest.vector, lanes=self.nest.lanes)
        return replace(point, tail=tail_mask(point, length - start))

    def floor(self, count: Value, length: Value) -> Value:
        """A key that `count` values beat, from the best in each lane. It spares the heap most of its changes."""
        b, lanes, dtype = self.builder, self.nest.lanes, SIGNED[self.selection.term[0].dtype.bits]
        best = b.var(b.const(dtype.lowest, dtype, lanes))
        with b.when(count <= lanes), b.loop(0, length, lanes) as loop:
            vector = self.vector(loop.counter, length)
            assert vector.tail is not None
            best.set(vector.tail.where(best.get().maximum(self.key(vector)), best.get()))
        keys = best.get()
        reaching = sum((keys.shuffle(keys, [lane] * lanes) >= keys).cast(dtype) for lane in range(lanes))
        keys = (reaching >= count.minimum(lanes).cast(dtype)).where(keys, dtype.lowest)
        (found,) = across_lanes(REDUCTIONS["max"].merge, (keys,))
        return found.maximum(dtype.lowest + 1) - 1

    def run(self) -> None:
        b, nest, top = self.builder, self.nest, self.builder.const(0)
        count, length = self.point.first(nest.loops[-1].extent), self.point.first(nest.over[0].extent)
        with b.loop(0, count) as loop:
            self.sink(count - 1 - loop.counter, count - 1 - loop.counter, count)
        floor = self.floor(count, length)

        def bar() -> Value:
            return self.key_at(self.held(top)).maximum(floor)

        needed = b.var(bar())
        with b.loop(count, length, nest.lanes) as loop:
            vector = self.vector(loop.counter, length)
            hits = b.var(((self.key(vector) > needed.get()) & vector.tail).lane_bits())
            with b.when(hits.get().ne(0)), b.repeat() as each:
                position = loop.counter + hits.get().apply("trailing_zeros")
                with b.when(self.key_at(position) > needed.get()):
                    self.sink(position, top, count)
                    needed.set(bar())
                hits.set(hits.get() & (hits.get() - 1))
                each.again = hits.get().ne(0)
        with b.loop(1, count) as loop:
            last = count - loop.counter
            position = self.held(last)
            b.store(self.slot(last), self.held(top))
            self.sink(position, top, last)
