"""A kernel as loops: finds the task's tile, then emits each nest with its unrolled interior and its edges."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from itertools import accumulate, pairwise

from einloom.compiler.kernel import Kernel, Level, Nest, Param, Pointer, Routine, Span
from einloom.compiler.lower.interleave import interleaved
from einloom.compiler.lower.point import Frame, Point, Row
from einloom.compiler.lower.reduce import Reducer, bounds, tail_mask
from einloom.compiler.lower.select import Selector
from einloom.compiler.lower.shuffles import transpose, weave, woven
from einloom.ir import expr as ex
from einloom.ir.dtype import float64
from einloom.ir.expr import Guard, Reduce
from einloom.ir.index import Axis, Index
from einloom.ir.loops import Builder, Cells, Value
from einloom.ir.reduction import SELECTIONS


class _NestEmitter:
    def __init__(self, nest: Nest, origin: Point) -> None:
        self.nest, self.builder = nest, origin.frame.builder
        parts = ex.walk(each.value for each in nest.stores)
        self.reduction = next((part for part in parts if isinstance(part, Reduce)), None)
        self.rows: Value | None = None
        self.extents = {level.axis: level.extent for level in nest.loops + nest.over}

    def descend(self, depth: int, points: list[Point], varying: frozenset[Axis]) -> None:
        """`points` are the unrolled copies so far; they and their lanes differ along the axes in `varying`."""
        nest, builder = self.nest, self.builder
        if depth == len(nest.loops):
            if nest.transposed:
                transpose(nest, points[0], self.rows)
            else:
                self.compute(points, varying)
            return
        if self.reduction and self.reduction.op in SELECTIONS and depth == len(nest.loops) - 1:
            Selector(nest, self.reduction, points[0]).run()
            return
        if nest.running and depth == len(nest.loops) - 1:
            self.run_along(nest.loops[depth], points)
            return
        level = nest.loops[depth]
        axis, extent, lanes = level.axis, points[0].first(level.extent), 1
        if axis is nest.vector:
            lanes, varying = nest.lanes, varying | {axis}
            points = [replace(point, vector=axis, lanes=lanes) for point in points]
        width = lanes * level.unroll
        peeled = [
            condition for condition in nest.peeled if axis in condition.axes and condition not in points[0].proved
        ]

        opposites = {nest.opposites[nest.peeled.index(condition)] for condition in peeled}

        def interior(at: Value) -> None:
            proved = [replace(p, proved=p.proved | set(peeled), refuted=p.refuted | opposites) for p in points]
            copies = [point.moved(axis, at, copy * lanes) for point in proved for copy in range(level.unroll)]
            self.descend(depth + 1, copies, varying | {axis} if width > 1 else varying)

        def edge(at: Value) -> None:
            tail = points[0].tail
            if lanes > 1 and nest.overlaps:
                at = at.minimum(extent - lanes)
            elif lanes > 1:
                tail = tail_mask(points[0], extent - at)
            self.descend(depth + 1, [replace(point.moved(axis, at), tail=tail) for point in points], varying)

        if nest.transposed and level.unroll > 1:
            self.block_rows(depth, points[0], extent)
        elif nest.tiled and level.unroll > 1 and axis is not nest.vector and not peeled:
            self.tile_rows(depth, points[0], varying | {axis})
        elif level.last:
            held_back = extent.apply("fmod", width).minimum(1) * width if len(level.last) > 1 else 0
            with builder.loop(0, extent - (width - 1) - held_back, width) as loop:
                if level.interior:
                    interior(loop.counter)
            with builder.when(loop.end < extent):
                self.last_passes(depth, points, varying, loop.end)
        elif width == 1 or not level.interior:
            with builder.loop(0, extent, lanes) as loop:
                edge(loop.counter)
        elif not level.extent.terms:
            interior(builder.const(0))
        elif not peeled:
            with builder.loop(0, extent - (width - 1), width) as loop:
                interior(loop.counter)
            if level.edges:
                with builder.loop(loop.end, extent, lanes) as loop:
                    edge(loop.counter)
        else:
            start, stop = bounds(points[0], level, [self.worst_case(each, level, points) for each in peeled])
            position = builder.var(builder.const(0))
            with builder.repeat() as repeat:
                here = position.get()
                with builder.loop(here, (here >= start).where(stop - (width - 1), here), width, True) as loop:
                    interior(loop.counter)
                with builder.when(loop.end < extent):
                    edge(loop.end)
                position.set(loop.end + lanes)
                repeat.again = loop.end + lanes < extent

    def last_passes(self, depth: int, points: list[Point], varying: frozenset[Axis], start: Value) -> None:
        level, lanes = self.nest.loops[depth], self.nest.lanes
        partial = (sum(level.last) - 1) * lanes
        tail = tail_mask(points[0], points[0].first(level.extent) - start - partial)
        for first, end in pairwise(accumulate(level.last, initial=0)):
            copies = [
                replace(point.moved(level.axis, start, at), tail=tail if at == partial else None)
                for point in points
                for at in range(first * lanes, end * lanes, lanes)
            ]
            self.descend(depth + 1, copies, varying)

    def run_along(self, level: Level, points: list[Point]) -> None:
        assert self.reduction is not None
        (term,), (inner,), extent = self.reduction.term, self.reduction.over, points[0].first(level.extent)
        wide = float64 if term.dtype.is_floating_point else term.dtype
        totals = [self.builder.var(self.builder.const(0, wide, self.nest.lanes)) for _ in points]
        with self.builder.loop(0, extent) as loop:
            at = loop.counter if self.nest.running > 0 else extent - 1 - loop.counter
            for row, total in zip(points, totals):
                point = row.moved(level.axis, at).moved(inner, at)
                total.set(total.get() + point.value(term).cast(wide))
                point.values[self.reduction] = total.get().cast(term.dtype)
                point.store(self.nest.stores)

    def tile_rows(self, depth: int, point: Point, varying: frozenset[Axis]) -> None:
        """The rows of a register tile. A short last tile repeats its last row, and does not store the repeats."""
        level = self.nest.loops[depth]
        extent = point.first(level.extent)
        if not level.last:
            self.tiles_between(depth, level, point, varying, 0, extent)
            return
        (height,), spare = level.last, level.unroll - 1 - (extent - 1).apply("fmod", level.unroll)
        self.tiles_between(depth, level, point, varying, 0, extent - spare * height)
        self.tiles_between(
            depth,
            Level(level.axis, level.extent, height, True, False, (), None),
            point,
            varying,
            extent - spare * height,
            extent,
        )

    def tiles_between(
        self, depth: int, level: Level, point: Point, varying: frozenset[Axis], start: Value | int, extent: Value
    ) -> None:
        with self.builder.loop(start, extent, level.unroll) as loop:
            rows = []
            for offset in range(level.unroll):
                row = Row(level, loop.counter, offset)
                if offset and level.edges:
                    row = replace(row, present=loop.counter + offset < extent)
                    rows.append(replace(point.moved(level.axis, (loop.counter + offset).minimum(extent - 1)), row=row))
                else:
                    rows.append(replace(point.moved(level.axis, loop.counter, offset), row=row))
            self.descend(depth + 1, rows, varying)

    def worst_case(self, condition: Index, level: Level, points: list[Point]) -> tuple[int, Value]:
        """The scale of a level's axis in a condition, and the least that the other terms can add."""
        point, rest = points[0], condition.without(level.axis)
        least = self.builder.const(0)
        for atom, scale in rest.terms:
            unrolled = len(points) > 1 or atom is point.vector
            if isinstance(atom, Axis) and atom in self.extents and (unrolled or atom not in point.at):
                rest = rest.without(atom)
                least += (point.first(self.extents[atom]) - 1) * min(scale, 0)
        return condition.stride(level.axis) or 0, least + point.first(rest)

    def compute(self, points: list[Point], varying: frozenset[Axis]) -> None:
        if self.reduction:
            for point in points:
                for place in self.nest.prefetched:
                    self.builder.effect("prefetch", [point.address(place)])
            for point, state in zip(points, Reducer(self.nest, self.reduction, points, varying).run()):
                point.values.update(zip(self.reduction.fields, state))
        elif (groups := woven(self.nest, points)) is not None:
            for group in groups:
                weave(self.nest, group)
            return
        elif guard := self.costly_guard(points[0]):
            self.unless_refuted(guard, points)
            return
        self.store(points)

    def costly_guard(self, point: Point) -> Guard | None:
        """A guard that leaves out long runs of the vectors, and enough work to be worth a branch."""
        for part in ex.walk(each.value for each in self.nest.stores):
            if isinstance(part, Guard) and len(part.conditions) == 1 and ex.cost([part]) >= 16:
                (condition,) = part.conditions
                if condition not in point.proved and point.lane_step(condition):
                    return part
        return None

    def unless_refuted(self, guard: Guard, points: list[Point]) -> None:
        needed = reduce(Value.__or__, [test.any() for point in points if (test := point.holds(guard.conditions))])
        with self.builder.when(needed):
            self.store([replace(point, values={}) for point in points])
        with self.builder.when(~needed):
            self.store([replace(point, values={}, refuted=point.refuted | {*guard.conditions}) for point in points])

    def store(self, points: list[Point]) -> None:
        for point in points if self.nest.tiled else interleaved(self.builder, points):
            if point.row and point.row.present:
                with self.builder.when(point.row.present):
                    point.store(self.nest.stores)
            else:
                point.store(self.nest.stores)

    def block_rows(self, depth: int, point: Point, extent: Value) -> None:
        """The rows of a transposition, a block at a time. `self.rows` counts those of a last, short block."""
        level = self.nest.loops[depth]
        with self.builder.loop(0, extent - (level.unroll - 1), level.unroll) as loop:
            if level.interior:
                self.descend(depth + 1, [point.moved(level.axis, loop.counter)], frozenset())
        if level.edges:
            with self.builder.when(loop.end < extent):
                self.rows = extent - loop.end
                self.descend(depth + 1, [point.moved(level.axis, loop.end)], frozenset())
                self.rows = None


def _emit(nest: Nest, origin: Point) -> None:
    frame = origin.frame
    runs: Value | bool = origin.holds(nest.when) or True
    if nest.period:
        period = origin.first(nest.period)
        runs = (frame.previous < 0) | frame.task.apply("quotient", period).ne(frame.previous.apply("quotient", period))
    with frame.builder.when(runs):
        _NestEmitter(nest, origin).descend(
            0, [replace(origin, panel=nest.panel, padded=nest.padded, values={})], frozenset()
        )


def _piece(point: Point, span: Span, begin: Value, end: Value, origin: Value, count: Value) -> Point:
    for axis, value in (
        (span.origin, origin),
        (span.count, count),
        (span.before, origin - begin),
        (span.after, end - origin - count),
    ):
        point = point.moved(axis, value)
    return point


def lower(kernel: Kernel) -> Builder:
    """The function `kernel(bases, arguments, scratch, task, previous task on this thread or -1)`."""
    frame = Frame(kernel)
    builder, point, task = frame.builder, Point(frame, {}), frame.task
    if isinstance(kernel, Routine):
        arrays = [Cells(frame.pointer(Pointer(n, dtype, False)), dtype) for n, dtype in enumerate(kernel.dtypes)]
        kernel.write(frame, *arrays, *(frame.param(Param(n)) for n in range(kernel.numbers)))
    for span in reversed(kernel.spans):
        number = task
        if span is not kernel.spans[0]:
            task = task.apply("quotient", point.first(span.tasks))
            number -= task * point.first(span.tasks)
        begin = number * point.first(span.chunk)
        end = (begin + point.first(span.chunk)).minimum(point.first(span.extent))
        point = _piece(point.moved(span.number, number), span, begin, end, begin, end - begin)

    for nest in kernel.prologue:
        _emit(nest, point)
    if kernel.spans and (step_index := (span := kernel.spans[-1]).step):
        step, begin = point.first(step_index), point.first(span.origin.index)
        end, position = begin + point.first(span.count.index), builder.var(begin)
        with builder.repeat() as repeat:
            origin = position.get()
            piece = _piece(point, span, begin, end, origin, step.minimum(end - origin))
            for nest in kernel.body:
                _emit(nest, piece)
            position.set(origin + step)
            repeat.again = origin + step < end
    else:
        for nest in kernel.body:
            _emit(nest, point)
    return builder
