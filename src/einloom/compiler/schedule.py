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
    MISPREDICTION,
    SHORT_RUN,
    SHUFFLED_STRIDE,
    TRANSPOSE_COST,
    UNROLLED_TERMS,
    Access,
    Schedule,
    transposed,
    vector_cost,
    worth_copying,
)
from einloom.compiler.products import register_tiles
from einloom.compiler.stage import Stage
from einloom.compiler.target import Target
from einloom.compiler.workload import Workload
from einloom.ir import expr as ex
from einloom.ir.graph import Node
from einloom.ir.index import Axis, volume


def _woven(job: Workload, vector: Axis) -> Axis | None:
    """A short axis that fills the gaps in strided stores. Unrolled, its vectors are shuffled into plain ones."""
    if job.free or job.stage.over or any(each.accumulate or each.conditions for each in job.stage.stores):
        return None
    short = [axis for axis in job.stage.axes if axis.extent <= SHUFFLED_STRIDE and axis not in job.stage.ordered]
    fits = (
        a for a in short if all((s.address.stride(a), s.address.stride(vector)) == (1, a.extent) for s in job.stores)
    )
    return next(fits, None)


def _plain(job: Workload, vector: Axis | None) -> Schedule:
    stage, lanes = job.stage, job.lanes if vector else 1
    loops = [axis for axis in job.by_stride(stage.axes, job.largest) if axis is not vector]
    over = [axis for axis in job.by_stride(stage.over, job.largest) if axis is not vector]
    every = job.loads + job.stores
    if vector is None:
        cycles = job.outputs * (1 + job.output_cost / 2 + job.terms * (job.term_cost / 2 + 2 * bool(over)))
        cycles += job.outputs * MISPREDICTION * stage.is_ragged
        return Schedule(cycles + sum(map(job.points, every)) / 2, tuple(loops), tuple(over))

    across, woven = vector in stage.over, _woven(job, vector)
    run = job.terms if across and stage.is_ragged else job.run(vector)
    share = -(-run // lanes) / run  # vector steps for each point
    length, peeled = (run, ()) if across else job.interior(vector)
    cycles = job.outputs * job.terms * (share * (job.term_cost / 2 + job.masked(vector, peeled)) + 3 / run)
    cycles += job.outputs * ((10 + job.output_cost / 2) if across else share * job.output_cost / 2)
    for access in every:
        points = job.points(access)
        if across and not access.repeated:
            cycles += points
        elif access.is_store and job.free:
            cycles += points * share * 1.2
        elif access.is_store and woven:
            cycles += points * share * 2.5
        elif worth_copying(access, vector, points, lanes):
            # The copy is a stage of its own, and a later one will probably have to turn the result back.
            cycles += points * share * 1.2 + access.span * TRANSPOSE_COST / lanes * 2 + 500
        else:
            cycles += points * share * vector_cost(access, vector, lanes)

    work = job.term_cost + job.output_cost + 2 * len(every)
    vectors = 4 if work <= 56 else 2 if work <= 200 else 1
    if stage.over and not across and length < 8 * lanes:
        # Each pass runs the whole reduction, so take as few passes as possible.
        vectors = min(range(1, vectors + 1), key=lambda count: sum(divmod(length // lanes, count)))
    if stage.is_ragged and across and run <= SHORT_RUN:
        vectors = min(vectors, -(-2 * run // lanes))  # enough for most rows, so that the CPU can predict one pass
    elif stage.is_ragged and not across and work <= 24 and run <= (job.target.registers - 4) * lanes:
        vectors = -(-run // lanes)  # one pass over the row's terms, whose number the CPU cannot predict
    elif not stage.over and not job.output_cost and run < vectors * lanes:
        vectors = 1  # a short copy would otherwise be all edges
    unroll = {vector: vectors}
    shared = [axis for axis in loops if any(a.repeated and vector in a and axis not in a for a in job.loads)]
    if shared and work <= 24 and job.terms > UNROLLED_TERMS and not job.masked(shared[-1], ()):
        # Rows that share a load, as in a matrix-vector product.
        unroll = {vector: min(vectors, job.target.registers // 16), shared[-1]: min(4, shared[-1].extent)}
    elif woven:
        unroll = {vector: 1, woven: woven.extent}
    elif not stage.over:
        # Short axes that most of the arithmetic does not depend on, such as the words of a random block.
        for axis in reversed(loops):
            common = [part for part in stage.parts if axis not in part.axes and vector in part.axes]
            if math.prod(unroll.values()) * axis.extent <= 8 and ex.cost(common) > max(job.output_cost / 2, 40):
                unroll[axis] = axis.extent
    (over if across else loops).append(vector)
    return Schedule(cycles, tuple(loops), tuple(over), vector, lanes, unroll, peeled, woven=bool(woven))


def _transposition(job: Workload) -> Iterator[Schedule]:
    if not job.stage.is_copy or job.free or len(job.loads) != 1:
        return
    (load,), (store,) = job.loads, job.stores
    rows = [axis for axis in job.stage.axes if load.step(axis) == 1 and store.step(axis) > 1]
    columns = [axis for axis in job.stage.axes if store.step(axis) == 1 and 1 < load.step(axis) < math.inf]
    if rows and columns and store.step(rows[0]) < math.inf and min(rows[0].extent, columns[0].extent) >= 4:
        yield transposed(
            job.by_stride(job.stage.axes, store),
            rows[0],
            columns[0],
            job.lanes,
            load.load.source.size > store.load.source.size,
        )


def _cheapest(job: Workload, prefer: Axis | None) -> Schedule:
    stage = job.stage
    vectors = [axis for axis in reversed(stage.axes + stage.over) if axis not in (*stage.ordered, *stage.ragged)]
    candidates = [*_transposition(job), *(_plain(job, vector) for vector in [*vectors, None])]
    if stage.selects:
        (rank,), (along,) = stage.ordered, stage.over
        loops = (*(axis for axis in stage.axes if axis is not rank), rank)
        effort = volume(loops[:-1]) * (along.extent / 4 + 40 * rank.extent * math.log2(along.extent))
        candidates = [Schedule(effort, loops, stage.over, along, job.lanes)]
    elif stage.running:  # each row is one chain of additions, so several run side by side
        rows = job.by_stride(tuple(axis for axis in stage.axes if axis is not stage.running[0]), job.largest)
        streams = [access for access in job.loads if access.repeated]
        adjacent = [axis for axis in rows if axis.extent >= 4 and all(access.step(axis) <= 1 for access in streams)]
        vector, lanes = (adjacent[-1], job.lanes) if adjacent else (None, 1)
        rows.sort(key=lambda axis: axis is vector)
        loops, unroll = (*rows, stage.running[0]), dict.fromkeys(rows[-1:], 4)
        candidates = [Schedule(job.outputs * (0.7 if vector else 2), loops, stage.over, vector, lanes, unroll)]
    elif stage.reduction and not stage.ordered and not stage.is_ragged:
        candidates += register_tiles(job)

    def cycles(schedule: Schedule) -> float:
        misplaced = job.free and schedule.vector in stage.axes and schedule.vector is not (prefer or stage.axes[-1])
        return schedule.cycles + misplaced * job.outputs * (TRANSPOSE_COST / schedule.lanes if prefer else 0.05)

    return replace(min(candidates, key=cycles), accesses=(*job.loads, *job.stores))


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
    job = Workload(problem.stage, problem.strides, target, free)
    del problem.stage, problem.strides  # the cache keeps only its key
    return _cheapest(job, prefer)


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
