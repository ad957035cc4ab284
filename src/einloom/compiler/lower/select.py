"""Selection: the positions of the best values of a row, in order.

The positions are kept as a heap in the row of the result, with the worst on top. Vectors of values are compared
with that one, so most are dismissed at once.
"""

from __future__ import annotations

from dataclasses import replace

from einloom.compiler.kernel import Nest
from einloom.compiler.lower.point import Point
from einloom.compiler.lower.reduce import tail_mask
from einloom.ir.dtype import SIGNED, bool_, int64
from einloom.ir.expr import Reduce
from einloom.ir.loops import Value


class Selector:
    def __init__(self, nest: Nest, selection: Reduce, point: Point) -> None:
        self.nest, self.selection, self.point = nest, selection, point
        self.builder = point.frame.builder

    def key(self, point: Point) -> Value:
        """A signed integer that is larger for a better value."""
        value = point.value(self.selection.term[0])
        signed = SIGNED[value.dtype.bits]
        if value.dtype.is_floating_point:
            bits = (value + 0.0).bitcast(signed)  # the addition turns -0.0 into 0.0
            key = value.isnan().where(signed.highest, (bits < 0).where(bits ^ signed.highest, bits))
        else:
            key = value.cast(signed) if value.dtype.is_signed else value.cast(signed) ^ signed.lowest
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

    def run(self) -> None:
        b, nest, top = self.builder, self.nest, self.builder.const(0)
        count, length = self.point.first(nest.loops[-1].extent), self.point.first(nest.over[0].extent)
        with b.loop(0, count) as loop:
            self.sink(count - 1 - loop.counter, count - 1 - loop.counter, count)
        bar = b.var(self.key_at(self.held(top)))
        with b.loop(count, length, nest.lanes) as loop:
            vector = replace(self.point.moved(nest.over[0].axis, loop.counter), vector=nest.vector, lanes=nest.lanes)
            vector.tail = tail_mask(vector, length - loop.counter)
            promising = ((self.key(vector) > bar.get()) & vector.tail).any()
            with b.when(promising), b.loop(loop.counter, (loop.counter + nest.lanes).minimum(length)) as each:
                with b.when(self.key_at(each.counter) > bar.get()):
                    self.sink(each.counter, top, count)
                    bar.set(self.key_at(self.held(top)))
        with b.loop(1, count) as loop:
            last = count - loop.counter
            position = self.held(last)
            b.store(self.slot(last), self.held(top))
            self.sink(position, top, last)
