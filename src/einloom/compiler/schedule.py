"""Chooses how one stage runs: its vector axis, register tile and loop order.

The choice rests on which axes each access depends on, and with what stride, so any formula with the structure
of a matrix product gets the schedule of one. Costs are rough cycles; they only have to rank the candidates.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

from einloom.compiler.access import (
    SHUFFLED_STRIDE,
    TRANSPOSE_COST,
    UNROLLED_TERMS,
    Access,
    Schedule,
    is_far,
    last_passes,
    transposed,
    vector_cost,
    worth_copying,
)
from einloom.compiler.segment import conditions_of
from einloom.compiler.stage import Stage, address, moves
from einloom.compiler.target import Target
from einloom.ir import expr as ex
from einloom.ir.expr import Apply
from einloom.ir.graph import Node
from einloom.ir.index import Axis, Conditions, volume


class _Scheduler:
    def __init__(self, stage: Stage, strides: Mapping[Node, tuple[int, ...]], target: Target, free: bool) -> None:
        self.stage, self.target = stage, target
        reduction = stage.reduction
        inner = set(ex.walk(reduction.children)) if reduction else set()
        self.loads = [Access(load, address(load, strides), load in inner) for load in stage.loads]
        self.stores = [Access(each.place, address(each.place, strides), False, True) for each in stage.stores]
        self.fixed = self.loads if free else self.loads + self.stores
        self.free = free
        self.outputs, self.terms = volume(stage.axes), volume(axis for axis in stage.over if axis not in stage.ordered)
        self.terms = max(self.terms // volume(stage.ragged), 1)
        self.term_cost, self.fused = 0, False
        if reduction:
            self.fused = (
                reduction.op == "sum" and isinstance(reduction.term[0], Apply) and reduction.term[0].op == "mul"
            )
            self.term_cost = ex.cost(reduction.term) + (0 if self.fused else 1 if len(reduction.term) == 1 else 6)
        self.output_cost = max(ex.cost(stage.exprs) - self.term_cost, 0)
        self.conditions = conditions_of(stage)
        dtypes = [access.load.dtype for access in self.loads + self.stores if access.address.axes or access.is_store]
        if reduction and (stage.selects or reduction.term[0].dtype.is_floating_point):
            dtypes = [reduction.term[0].dtype]
        elif all(moves(each.value, each.target.dtype) and not each.accumulate for each in stage.stores):
            dtypes = [each.target.dtype for each in stage.stores]
        widths = [dtype.itemsize for dtype in dtypes if dtype.is_floating_point] or [d.itemsize for d in dtypes]
        self.lanes = min(target.vector_bytes // max(widths), 32)
        self.largest = max(self.loads + self.stores, key=lambda access: (access.span, access.is_store and not free))

    def points(self, access: Access) -> int:
        return self.outputs * (self.terms if access.repeated else 1)

    def interior(self, axis: Axis) -> tuple[int, Conditions]:
        """How much of an axis satisfies the conditions on it whatever the other axes are, and those conditions."""
        low, high, peeled = 0, axis.extent, []
        for condition in self.conditions:
            if condition.is_affine and (scale := condition.stride(axis)):
                worst = condition.without(axis).low
                start, stop = (-(worst // scale), high) if scale > 0 else (low, worst // -scale + 1)
                if min(stop, high) - max(start, low) >= axis.extent / 3:
                    low, high = max(start, low), min(stop, high)
                    peeled.append(condition)
        return high - low, tuple(peeled)

    def masked(self, axis: Axis, peeled: Conditions) -> int:
        return sum(axis in condition.axes and condition not in peeled for condition in self.conditions)

    def run(self, axis: Axis) -> int:
        """The length of `axis`, once the axes that continue it in every access have merged with it."""
        siblings = self.stage.over if axis in self.stage.over else self.stage.axes
        others = [other for other in siblings if not any(other in each.axes for each in self.conditions)]
        steps = [access.step(axis) for access in self.fixed]
        length = axis.extent
        while axis in others and any(steps):
            wanted = [step * length for step in steps]
            following = [other for other in others if [access.step(other) for access in self.fixed] == wanted]
            if not following or math.inf in steps:
                break
            length *= following[0].extent
        return length

    def by_stride(self, axes: tuple[Axis, ...], access: Access) -> list[Axis]:
        """Outermost in memory first. An axis that the access lacks keeps its place in the stores' order."""
        if self.stage.updates and self.stage.ordered:
            return list(axes)
        guide = access if all(axis in access for axis in axes) else self.stores[0]

        def reach(axis: Axis) -> float:
            step = guide.step(axis)
            if step == math.inf:
                return max(abs(scale) for atom, scale in guide.address.terms if axis in atom.axes)
            return step or access.step(axis)

        return sorted(axes, key=reach, reverse=True)

    def woven(self, vector: Axis) -> Axis | None:
        """A short axis that fills the gaps in strided stores. Unrolled, its vectors are shuffled into plain ones."""
        if self.free or self.stage.over or any(each.accumulate or each.conditions for each in self.stage.stores):
            return None
        short = [axis for axis in self.stage.axes if axis.extent <= SHUFFLED_STRIDE and axis not in self.stage.ordered]
        fits = (
            a
            for a in short
            if all((s.address.stride(a), s.address.stride(vector)) == (1, a.extent) for s in self.stores)
        )
        return next(fits, None)

    def plain(self, vector: Axis | None) -> Schedule:
        stage, lanes = self.stage, self.lanes if vector else 1
        loops = [axis for axis in self.by_stride(stage.axes, self.largest) if axis is not vector]
        over = [axis for axis in self.by_stride(stage.over, self.largest) if axis is not vector]
        every = self.loads + self.stores
        if vector is None:
            cycles = self.outputs * (1 + self.output_cost / 2 + self.terms * (self.term_cost / 2 + 2 * bool(over)))
            return Schedule(cycles + sum(map(self.points, every)) / 2, tuple(loops), tuple(over))

        across, woven = vector in stage.over, self.woven(vector)
        run = self.terms if across and stage.is_ragged else self.run(vector)
        share = -(-run // lanes) / run  # vector steps for each point
        length, peeled = (run, ()) if across else self.interior(vector)
        cycles = self.outputs * self.terms * (share * (self.term_cost / 2 + self.masked(vector, peeled)) + 3 / run)
        cycles += self.outputs * ((10 + self.output_cost / 2) if across else share * self.output_cost / 2)
        for access in every:
            points = self.points(access)
            if across and not access.repeated:
                cycles += points
            elif access.is_store and self.free:
                cycles += points * share * 1.2
            elif access.is_store and woven:
                cycles += points * share * 2.5
            elif worth_copying(access, vector, points, lanes):
                # The copy is a stage of its own, and a later one will probably have to turn the result back.
                cycles += points * share * 1.2 + access.span * TRANSPOSE_COST / lanes * 2 + 500
            else:
                cycles += points * share * vector_cost(access, vector, lanes)

        work = self.term_cost + self.output_cost + 2 * len(every)
        vectors = 4 if work <= 56 else 2 if work <= 200 else 1
        if stage.over and not across and length < 8 * lanes:
            # Each pass runs the whole reduction, so take as few passes as possible.
            vectors = min(range(1, vectors + 1), key=lambda count: sum(divmod(length // lanes, count)))
        if stage.is_ragged and not across and work <= 24 and run <= (self.target.registers - 4) * lanes:
            vectors = -(-run // lanes)  # one pass over the row's terms, whose number the CPU cannot predict
        elif not stage.over and not self.output_cost and run < vectors * lanes:
            vectors = 1  # a short copy would otherwise be all edges
        unroll = {vector: vectors}
        shared = [axis for axis in loops if any(a.repeated and vector in a and axis not in a for a in self.loads)]
        if shared and work <= 24 and self.terms > UNROLLED_TERMS and not self.masked(shared[-1], ()):
            # Rows that share a load, as in a matrix-vector product.
            unroll = {vector: min(vectors, self.target.registers // 16), shared[-1]: min(4, shared[-1].extent)}
        elif woven:
            unroll = {vector: 1, woven: woven.extent}
        elif not stage.over:
            # Short axes that most of the arithmetic does not depend on, such as the words of a random block.
            for axis in reversed(loops):
                common = [part for part in stage.parts if axis not in part.axes and vector in part.axes]
                if math.prod(unroll.values()) * axis.extent <= 8 and ex.cost(common) > max(self.output_cost / 2, 40):
                    unroll[axis] = axis.extent
        (over if across else loops).append(vector)
        return Schedule(cycles, tuple(loops), tuple(over), vector, lanes, unroll, peeled, woven=bool(woven))

    def transposition(self) -> Iterator[Schedule]:
        if not self.stage.is_copy or self.free or len(self.loads) != 1:
            return
        (load,), (store,) = self.loads, self.stores
        rows = [axis for axis in self.stage.axes if load.step(axis) == 1 and store.step(axis) > 1]
        columns = [axis for axis in self.stage.axes if store.step(axis) == 1 and 1 < load.step(axis) < math.inf]
        if rows and columns and store.step(rows[0]) < math.inf and min(rows[0].extent, columns[0].extent) >= 4:
            yield transposed(
                self.by_stride(self.stage.axes, store),
                rows[0],
                columns[0],
                self.lanes,
                load.load.source.size > store.load.source.size,
            )

    def register_tiles(self) -> Iterator[Schedule]:
        streams = [access for access in self.loads if access.repeated]
        for vector in self.stage.axes:
            broadcast = [access for access in streams if vector not in access and access.address.axes]
            for row in self.stage.axes:
                panels = [access for access in streams if vector in access and row not in access]
                if panels and any(row in access for access in broadcast):
                    yield self.register_tile(vector, row, broadcast, panels)

    def register_tile(self, vector: Axis, row: Axis, broadcast: list[Access], panels: list[Access]) -> Schedule:
        assert self.stage.reduction is not None
        lanes, fields = self.lanes, len(self.stage.reduction.term)
        columns, peeled_columns = self.interior(vector)
        guide = max(broadcast, key=lambda access: access.span)
        over = sorted(self.stage.over, key=lambda axis: guide.step(axis) or math.inf, reverse=True)
        if over[-1].extent < 8:
            over.append(over.pop(over.index(max(reversed(over), key=lambda axis: axis.extent))))
        # Conditions on the rows cost little if they can be tested around a long innermost loop.
        on_rows = [each for each in self.conditions if row in each.axes]
        around = tuple(
            each
            for each in self.stage.reduction.conditions
            if each.stride(row) and each.axes.isdisjoint([vector, over[-1]]) and over[-1].extent >= 16
        )
        around = around if len(around) == len(on_rows) else ()
        rows, peeled_rows = (row.extent, ()) if around else self.interior(row)
        peeled = tuple(dict.fromkeys(peeled_columns + peeled_rows))
        # So do diagonals: one across the outputs is applied afterwards, and one across the rows bounds their loops.
        inside = all(access.is_inside for access in self.loads if access.repeated)
        diagonal = tuple(
            each
            for each in self.stage.reduction.conditions
            if (inside and each.axes.isdisjoint(over))
            or (vector not in each.axes and each.stride(over[-1]) and over[-1].extent >= 32)
        )
        work = self.term_cost + 2 * (
            self.masked(vector, peeled + diagonal) + self.masked(row, peeled + around + diagonal)
        )
        own = [a for a in self.loads if a.repeated and a not in (*broadcast, *panels)]
        held = sum(a.address.axes.isdisjoint(over) and row in a for a in own)  # in a register, beside each sum
        private = len(own) - held
        gathers = [access for access in panels if access.step(vector) > 1 and not access.copyable(vector)]
        panel_loads = len(panels) + sum(2 * vector_cost(access, vector, lanes) for access in gathers)
        panel_loads += 3 * len(peeled_columns)  # windows along the vector axis load unaligned

        # A broadcast that is near neither the next row's nor the next term's has a cache line to itself.
        scattered = sum(min(access.step(row), access.step(over[-1])) > 4 for access in broadcast)

        def step(height: int, width: int) -> float:
            loads = (len(broadcast) + 2 * scattered) * height + panel_loads * width + private * height * width
            # The bounds: arithmetic, loads, panels that stream from the second cache level, and latency.
            tile = max(work * height * width / 2, loads / 2, 1.8 * width, 4.5) + loads / 8 + 0.5
            tile += bool(around) * (height * width + 12) / over[-1].extent
            return tile + (height * width * (2 + self.output_cost / 2) + 20) / self.terms

        def shorter(height: int) -> int:
            """How many tiles give up a row. That doubles the code, so it is for the short sides of images."""
            spare = -rows % height
            return spare if len(over) > 1 and not peeled_rows and rows / 20 <= spare <= -(-rows // height) else 0

        def total(shape: tuple[int, int]) -> float:
            height, width = shape
            other = height - 1 if shorter(height) else 1
            tall, wide = rows // height if peeled_rows else -(-rows // height), columns // (width * lanes)
            if peeled_columns:
                last = (1,) * -(-(vector.extent - wide * width * lanes) // lanes)
            else:
                last = last_passes(columns, lanes, width)
                wide -= len(last) == 2
            whole, rest = (wide * step(h, width) + sum(1.05 * step(h, w) for w in last) for h in (height, other))
            return (tall - shorter(height)) * whole + (shorter(height) or max(row.extent - tall * height, 0)) * rest

        # Each row needs an address register, unless the rows are adjacent.
        adjacent = not around and all(access.step(row) <= 1 for access in broadcast)
        # Without mask registers and broadcast operands, a short term needs room for its tests and its constants.
        roomy = self.target.vector_bytes == 64 or (work == 2 and self.fused) or work > 6
        spare = self.target.registers - len(broadcast) - (work > 1) * (1 if roomy else 3)
        shapes = [
            (height, width)
            for width in range(1, 5)
            for height in range(1, min(12, rows) + 1)
            if (height <= 8 or (adjacent and (peeled_rows or rows % height == 0)))
            and (height * (fields + held) + len(panels)) * width <= spare
            and height * width * work <= 192
        ]
        height, width = min(shapes or [(1, 1)], key=total)
        cycles = total((height, width)) * self.terms * self.outputs / (vector.extent * row.extent)
        turned = [a.span for a in panels if a.step(vector) > 1 and not a.is_steady]
        turned += [a.span for a in broadcast if a.is_plain and is_far(a, over, self.target)]
        turned += [self.outputs for a in self.fixed if not a.repeated and a.step(vector) > 1]
        cycles += (sum(turned) * TRANSPOSE_COST + sum(a.span for a in panels if not a.is_steady)) / lanes

        others = self.by_stride(tuple(axis for axis in self.stage.axes if axis is not vector), guide)
        loops = sorted(others, key=lambda axis: not any(axis in access for access in panels))
        unroll = {vector: width, row: height}
        found = Schedule(cycles, (*loops, vector), tuple(over), vector, lanes, unroll, peeled)
        staggered = row if shorter(height) else None
        return replace(found, panels=tuple(panels), broadcast=tuple(broadcast), staggered=staggered)


def _cheapest(scheduler: _Scheduler, prefer: Axis | None) -> Schedule:
    stage = scheduler.stage
    vectors = [axis for axis in reversed(stage.axes + stage.over) if axis not in (*stage.ordered, *stage.ragged)]
    candidates = [*scheduler.transposition(), *map(scheduler.plain, [*vectors, None])]
    if stage.selects:
        (rank,), (along,) = stage.ordered, stage.over
        loops = (*(axis for axis in stage.axes if axis is not rank), rank)
        effort = volume(loops[:-1]) * (along.extent / 4 + 40 * rank.extent * math.log2(along.extent))
        candidates = [Schedule(effort, loops, stage.over, along, scheduler.lanes)]
    elif stage.running:  # each row is one chain of additions, so several run side by side
        rows = scheduler.by_stride(
            tuple(axis for axis in stage.axes if axis is not stage.running[0]), scheduler.largest
        )
        streams = [access for access in scheduler.loads if access.repeated]
        adjacent = [axis for axis in rows if axis.extent >= 4 and all(access.step(axis) <= 1 for access in streams)]
        vector, lanes = (adjacent[-1], scheduler.lanes) if adjacent else (None, 1)
        rows.sort(key=lambda axis: axis is vector)
        loops, unroll = (*rows, stage.running[0]), dict.fromkeys(rows[-1:], 4)
        candidates = [Schedule(scheduler.outputs * (0.7 if vector else 2), loops, stage.over, vector, lanes, unroll)]
    elif stage.reduction and not stage.ordered and not stage.is_ragged:
        candidates += scheduler.register_tiles()

    def cycles(schedule: Schedule) -> float:
        misplaced = (
            scheduler.free and schedule.vector in stage.axes and schedule.vector is not (prefer or stage.axes[-1])
        )
        return schedule.cycles + misplaced * scheduler.outputs * (TRANSPOSE_COST / schedule.lanes if prefer else 0.05)

    return replace(min(candidates, key=cycles), accesses=(*scheduler.loads, *scheduler.stores))


class _Problem:
    """A stage to schedule. It equals any that differs only in which buffers it names, as a model's layers do."""

    def __init__(self, stage: Stage, strides: Mapping[Node, tuple[int, ...]]) -> None:
        self.stage = stage
        self.strides = {place.source: strides[place.source] for place in stage.places if place.source in strides}
        self.key = (stage.pattern, *[strides.get(place.source) for place in stage.places])

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Problem) and self.key == other.key


@lru_cache(2048)
def _solved(problem: _Problem, target: Target, free: bool, prefer: Axis | None) -> Schedule:
    scheduler = _Scheduler(problem.stage, problem.strides, target, free)
    del problem.stage, problem.strides  # the cache keeps only its key
    return _cheapest(scheduler, prefer)


def choose_schedule(
    stage: Stage,
    strides: Mapping[Node, tuple[int, ...]],
    target: Target,
    *,
    free: bool = False,
    prefer: Axis | None = None,
) -> Schedule:
    """The cheapest schedule. If the stores are `free`, their layout will follow it; `prefer` is then the axis
    that their readers would like contiguous."""
    problem = _Problem(stage, strides)
    found = _solved(problem, target, free, prefer)
    own = {
        old: Access(load, old.address, old.repeated, old.is_store) for old, load in zip(found.accesses, stage.places)
    }
    panels, broadcast, accesses = (
        tuple(map(own.__getitem__, each)) for each in (found.panels, found.broadcast, found.accesses)
    )
    return replace(found, panels=panels, broadcast=broadcast, accesses=accesses)
