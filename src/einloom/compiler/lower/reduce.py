"""The reduction loops of a nest, run for a whole register tile of outputs at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import reduce

from einloom.compiler.kernel import Level, Nest
from einloom.compiler.lower.interleave import interleaved
from einloom.compiler.lower.point import Point, Row, both, floor_divide
from einloom.ir.dtype import SIGNED, bool_, float64, int32
from einloom.ir.expr import Apply, Reduce, walk
from einloom.ir.index import Axis, Index
from einloom.ir.loops import Value, Var
from einloom.ir.reduction import REDUCTIONS, State, identity

Accumulator = list[Var]


def bounds(point: Point, level: Level, limits: Sequence[tuple[int, Value]]) -> tuple[Value, Value]:
    """The part of a level where `scale * axis + rest >= 0`, for each pair of a scale and a rest."""
    start, stop = point.frame.builder.const(0), point.first(level.extent)
    for scale, rest in limits:
        if scale > 0:
            start = start.maximum(-floor_divide(rest, scale))
        else:
            stop = stop.minimum(floor_divide(rest, -scale) + 1)
    return start, stop


def limits(point: Point, axis: Axis, conditions: Sequence[Index]) -> list[tuple[int, Value]]:
    return [(each.stride(axis) or 0, point.first(each.without(axis))) for each in conditions]


def tail_mask(point: Point, remaining: Value) -> Value:
    return point.lane_numbers(1, int32) < remaining.minimum(point.lanes).cast(int32)


def _tree(merge: Callable[[State, State], State], states: list[State]) -> State:
    while len(states) > 1:
        pairs = [merge(a, b) for a, b in zip(states[::2], states[1::2])]
        states = pairs + states[2 * len(pairs) :]
    return states[0]


def across_lanes(merge: Callable[[State, State], State], state: State) -> State:
    while (half := state[0].lanes // 2) >= 1:
        low, high = (tuple(part.shuffle(part, range(at, at + half)) for part in state) for at in (0, half))
        state = merge(low, high)
    return state


class Reducer:
    """Emits a reduction for `points`, which differ only along the axes in `varying`."""

    def __init__(self, nest: Nest, reduction: Reduce, points: list[Point], varying: frozenset[Axis]) -> None:
        self.nest, self.reduction, self.points, self.varying = nest, reduction, points, varying
        self.builder = points[0].frame.builder
        self.merge = REDUCTIONS[reduction.op].merge
        self.append = (nest.in_order and REDUCTIONS[reduction.op].append) or self.merge
        self.across = nest.vector in reduction.over
        self.limits: dict[Axis, list[Index]] = {level.axis: [] for level in nest.over}
        self.predicates: list[Index] = []
        self.row_limits: list[Index] = []
        self.diagonals: list[Index] = []
        row = points[0].row
        for condition in reduction.conditions:
            if condition in points[0].proved:
                continue
            axis = next((level.axis for level in reversed(nest.over) if level.axis in condition.axes), None)
            if axis and condition.stride(axis) and condition.axes.isdisjoint(varying):
                self.limits[axis].append(condition)
            elif (
                row
                and condition.stride(row.level.axis)
                and condition.axes.isdisjoint([nest.vector, nest.over[-1].axis])
            ):
                self.row_limits.append(condition)
            elif row and nest.vector not in condition.axes and condition.stride(nest.over[-1].axis):
                self.diagonals.append(condition)
            else:
                self.predicates.append(condition)
        copies = nest.over[-1].unroll if self.across else 1
        self.accumulators = [
            [[self.builder.var(part) for part in self.neutral()] for _ in range(copies)] for _ in points
        ]
        self.totals: list[Var] = []
        self.drops_nan = False
        self.saw_nan: Var | None = None
        # Where a term keeps the adders busy, the sum goes to the multipliers, by a 1 that LLVM cannot see through.
        adds = any(isinstance(part, Apply) and part.op in ("add", "sub") for part in walk(reduction.term))
        frame, self.one = points[0].frame, None
        term = reduction.term[0]
        self.witness = term.operands[1] if isinstance(term, Apply) and term.op == "vouched" else None
        if nest.tiled and adds and (reduction.op == "sum" or self.witness) and reduction.dtype.is_floating_point:
            self.one = (frame.task >= 0).cast(reduction.dtype) if frame.kernel.target.vector_bytes > 16 else None

    def neutral(self) -> list[Value]:
        dtypes = [part.dtype for part in self.reduction.term]
        return [self.builder.const(*pair, self.nest.lanes) for pair in zip(identity(self.reduction.op, dtypes), dtypes)]

    def reset(self) -> None:
        for copies in self.accumulators:
            for accumulator in copies:
                for variable, part in zip(accumulator, self.neutral()):
                    variable.set(part)

    def gathered(self, copies: list[Accumulator]) -> State:
        return _tree(self.merge, [tuple(variable.get() for variable in accumulator) for accumulator in copies])

    def run(self) -> list[State]:
        """The final state at each point."""
        reduction, builder = self.reduction, self.builder
        if any(level.block for level in self.nest.over):
            self.totals = [builder.var(builder.const(0, float64, self.nest.lanes)) for _ in self.points]
        # A condition on the outputs alone, such as a causal mask, spares whole tiles.
        outright = [each for each in self.predicates if each.axes.isdisjoint(reduction.over)]
        tests = [test.any() for point in self.points if (test := point.holds(outright))]
        self.predicates = [
            each
            for each in self.predicates
            if each not in outright or (each.axes & self.varying and not self.nest.in_bounds)
        ]
        with builder.when(reduce(Value.__or__, tests)) if tests else nullcontext():
            self.reduce_all()
        states = [(total.get(),) for total in self.totals] or [self.gathered(copies) for copies in self.accumulators]
        if self.across:
            states = [across_lanes(self.merge, state) for state in states]
        elif tests and self.nest.in_bounds:  # the loops ran untested
            counts = [point.holds(outright) for point in self.points]
            states = [
                tuple(test.where(value, neutral.cast(value.dtype)) for value, neutral in zip(state, self.neutral()))
                for test, state in zip(counts, states)
                if test
            ]
        return [tuple(value.cast(part.dtype) for value, part in zip(state, reduction.term)) for state in states]

    def reduce_all(self) -> None:
        reduction, builder = self.reduction, self.builder
        if self.witness:
            doubtful = self.points[0].value(self.witness).isnan().any()
            for drops_nan, test in ((True, ~doubtful), (False, doubtful)):
                self.drops_nan = drops_nan
                with builder.when(test):
                    self.descend(0, self.points)
        elif self.nest.tiled and reduction.op in ("max", "min") and reduction.dtype.is_floating_point:
            # The one-instruction maximum drops NaN, so look for it on the side, and redo the tile if it shows.
            # Mask registers make tests cheap to combine. Without them, the marks stay in a vector.
            masks = self.points[0].frame.kernel.target.vector_bytes == 64
            blank = (
                builder.const(False, bool_)
                if masks
                else builder.const(0, SIGNED[reduction.dtype.bits], self.nest.lanes)
            )
            saw_nan = builder.var(blank)
            self.drops_nan, self.saw_nan = True, saw_nan
            self.descend(0, self.points)
            self.drops_nan, self.saw_nan = False, None
            with builder.when(saw_nan.get().cast(bool_).any()):
                self.descend(0, self.points)
        else:
            self.descend(0, self.points)

    def descend(self, depth: int, points: list[Point]) -> None:
        if depth == len(self.nest.over):
            self.accumulate(points, self.copy(0))
        elif depth == len(self.nest.over) - 1 and self.row_limits:
            self.within_rows(depth, points)
        else:
            self.reduce_along(depth, points)

    def within_rows(self, depth: int, points: list[Point]) -> None:
        """Runs the innermost loop with no test in it, where some rows of a tile may be left out, as at the border of
        a convolution. Those rows repeat the work of one that is not, and then get their old state back."""
        first, rows = points[0], [point.row for point in points if point.row]
        level, corner = rows[0].level, rows[0].corner
        start, stop = bounds(first, level, limits(first, level.axis, self.row_limits))
        whole = (start <= corner) & (corner + level.unroll <= stop)
        with self.builder.when(whole, sealed=False):
            self.reduce_along(depth, [point.moved(level.axis, corner, row.offset) for point, row in zip(points, rows)])
        with self.builder.when(~whole & (start.maximum(corner) < stop.minimum(corner + level.unroll))):
            places = [(corner + row.offset).maximum(start).minimum(stop - 1) for row in rows]
            before = [[variable.get() for variable in copies[0]] for copies in self.accumulators]
            self.reduce_along(depth, [point.moved(level.axis, place) for point, place in zip(points, places)])
            for row, place, copies, state in zip(rows, places, self.accumulators, before):
                for variable, old in zip(copies[0], state):
                    variable.set(place.eq(corner + row.offset).where(variable.get(), old))

    def reduce_along(self, depth: int, points: list[Point]) -> None:
        level, builder, first = self.nest.over[depth], self.builder, points[0]
        start, stop = bounds(first, level, limits(first, level.axis, self.limits[level.axis]))
        if level.block is None:
            self.sweep(depth, points, start, stop)
            return
        block, position = first.first(level.block), builder.var(start)
        with builder.repeat() as blocks:
            here = position.get()
            self.reset()
            self.sweep(depth, points, here, stop.minimum(here + block))
            for total, copies in zip(self.totals, self.accumulators):
                total.set(total.get() + self.gathered(copies)[0].cast(float64))
            position.set(here + block)
            blocks.again = here + block < stop

    def sweep(self, depth: int, points: list[Point], start: Value, stop: Value) -> None:
        level, builder, lanes = self.nest.over[depth], self.builder, self.nest.lanes
        axis, guarded = level.axis, bool(self.limits[level.axis])
        if axis is self.nest.vector:
            points = [replace(point, vector=axis, lanes=lanes) for point in points]
            width = lanes * level.unroll
            if not level.interior:
                self.masked_passes(level, points, start, stop)
                return
            with builder.loop(start, stop - (width - 1), width, guarded) as loop:
                for copy in interleaved(builder, range(level.unroll)):
                    self.accumulate(
                        [point.moved(axis, loop.counter, copy * lanes) for point in points], self.copy(copy)
                    )
            with builder.loop(loop.end, stop, lanes, guarded) as loop:
                tail = tail_mask(points[0], stop - loop.counter)
                self.accumulate([replace(point.moved(axis, loop.counter), tail=tail) for point in points], self.copy(0))
        elif is_open := REDUCTIONS[self.reduction.op].is_open:
            position = builder.var(start)
            with builder.repeat() as trials:
                here = position.get()
                self.descend(depth + 1, [point.moved(axis, here) for point in points])
                position.set(here + 1)
                waiting = [
                    is_open(self.gathered(copies)) & (point.tail or True)
                    for point, copies in zip(points, self.accumulators)
                ]
                trials.again = (here + 1 < stop) & reduce(Value.__or__, waiting).any()
        elif level.unroll > 1:
            for offset in range(level.unroll):
                self.descend(depth + 1, [point.moved(axis, start, offset) for point in points])
        elif self.diagonals and level is self.nest.over[-1]:
            self.around_diagonal(points, start, stop)
        else:
            with builder.loop(start, stop, 1, guarded) as loop:
                self.descend(depth + 1, [point.moved(axis, loop.counter) for point in points])

    def masked_passes(self, level: Level, points: list[Point], start: Value, stop: Value) -> None:
        lanes = self.nest.lanes
        with self.builder.loop(start, stop, lanes * level.unroll, guarded=True) as loop:
            for copy in range(level.unroll):
                tail = tail_mask(points[0], stop - loop.counter - copy * lanes)
                moved = [replace(point.moved(level.axis, loop.counter, copy * lanes), tail=tail) for point in points]
                self.accumulate(moved, self.copy(copy))

    def around_diagonal(self, points: list[Point], start: Value, stop: Value) -> None:
        """Runs the terms that all rows of a tile have together, and each row's few others alone."""
        level, builder = self.nest.over[-1], self.builder
        rows: dict[Row | None, list[int]] = {}
        for place, point in enumerate(points):
            rows.setdefault(point.row, []).append(place)

        def run(places: Sequence[int], begin: Value, end: Value) -> None:
            with builder.loop(begin, end, 1, True) as loop:
                moved = [points[place].moved(level.axis, loop.counter) for place in places]
                self.accumulate(moved, [self.accumulators[place][0] for place in places])

        own = [
            bounds(points[places[0]], level, limits(points[places[0]], level.axis, self.diagonals))
            for places in rows.values()
        ]
        first = reduce(Value.maximum, [begin for begin, _ in own], start)
        last = reduce(Value.minimum, [end for _, end in own], stop).maximum(first)
        for places, (begin, end) in zip(rows.values(), own):
            if any(scale > 0 for scale, _ in limits(points[0], level.axis, self.diagonals)):
                run(places, begin.maximum(start), end.minimum(stop).minimum(first))
        run(range(len(points)), first, last)
        for places, (_, end) in zip(rows.values(), own):
            if any(scale < 0 for scale, _ in limits(points[0], level.axis, self.diagonals)):
                run(places, last, end.minimum(stop))

    def copy(self, number: int) -> list[Accumulator]:
        return [copies[number] for copies in self.accumulators]

    def accumulate(self, points: list[Point], accumulators: list[Accumulator]) -> None:
        reduction, term = self.reduction, self.reduction.term[0]
        fused = reduction.op == "sum" and term.dtype.is_floating_point and isinstance(term, Apply) and term.op == "mul"
        unchecked: list[Value] = []
        ordered: list[Value] = []
        pairs = zip(points, accumulators)
        for point, accumulator in pairs if self.saw_nan else interleaved(self.builder, pairs):
            test = point.holds(self.predicates)
            inside, old = point.under(test), tuple(variable.get() for variable in accumulator)
            new: State
            if fused:
                new = (inside.value(term.children[0]).muladd(inside.value(term.children[1]), old[0]),)
            elif self.one and reduction.op == "sum":
                new = (inside.value(term).muladd(self.one, old[0]),)
            elif self.drops_nan:
                value = inside.value(term)
                if self.one and value.op in ("add", "sub"):  # a maximum needs the adders too
                    value = value.operands[1].muladd(self.one if value.op == "add" else -self.one, value.operands[0])
                new = (((value > old[0]) if reduction.op == "max" else (value < old[0])).where(value, old[0]),)
                unchecked.append(value)
                if self.saw_nan and (len(unchecked) == 2 or point is points[-1]):
                    ordered.append(unchecked[0].apply("ordered", unchecked[-1]))
                    unchecked.clear()
                    if self.saw_nan.lanes > 1:
                        self.saw_nan.set(ordered.pop().where(self.saw_nan.get(), -1))
            else:
                new = self.append(old, tuple(inside.value(part) for part in reduction.term))
            mask = both(test, point.tail if self.across else None)
            for variable, before, after in zip(accumulator, old, new):
                variable.set(mask.where(after, before) if mask else after)
        if self.saw_nan and ordered:
            self.saw_nan.set(self.saw_nan.get() | (~reduce(Value.__and__, ordered)).any())
