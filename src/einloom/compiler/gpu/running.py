"""The kernel for a sum of all terms up to each position: a warp walks along a row, or a thread down a column."""

from __future__ import annotations

from dataclasses import dataclass, replace

from einloom.compiler.gpu.access import cost, describe, outermost_first, places_of, power_above, reach, unrolling
from einloom.compiler.gpu.team import Shape, Team
from einloom.compiler.gpu.thread import WARP, Grid, Thread, Writes
from einloom.compiler.stage import Stage
from einloom.ir.dtype import float64
from einloom.ir.index import Axis, volume


@dataclass
class Running:
    """`direction` is 1 for the terms up to a position of `along`, and -1 for those from it on."""

    stage: Stage
    along: Axis
    direction: int

    def write(self, grid: Grid) -> tuple[int, str]:
        stage, along, builder, reduction = self.stage, self.along, grid.builder, self.stage.reduction
        assert reduction is not None
        rows = outermost_first((axis for axis in stage.axes if axis is not along), places_of(stage))
        result = stage.stores[0].place
        adjacent = all(reach(result, along) < reach(result, axis) for axis in rows)
        lanes = min(WARP, power_above(along.extent)) if adjacent else 1
        team, length = Team(grid, Shape(lanes, True), volume(rows)), grid.size(along.extent)
        row, unroll = Thread(grid, {}).placed(rows, team.row), unrolling(along.extent / lanes, 1, cost(stage.exprs))
        carry = builder.var(builder.const(0, float64 if reduction.dtype.is_floating_point else reduction.dtype))
        with builder.loop(0, length, lanes * unroll) as loop:
            writes = []
            for step in (loop.counter + team.lane + copy * lanes for copy in range(unroll)):
                at = step.minimum(length - 1) if self.direction > 0 else (length - 1 - step).maximum(0)
                point = row.placed(stage.over, at).placed([along], at)
                prefix, total = team.prefix_sum(point.value(reduction.term[0]))
                value = (carry.get() + prefix.cast(carry.dtype)).cast(reduction.dtype)
                carry.set(carry.get() + total.cast(carry.dtype))
                writes.append((Writes([replace(point, values={reduction: value})], stage.stores), step < length))
            for each, inside in writes:
                each.emit(team.valid & inside)
        return team.blocks, f"rows {describe(rows)}, {lanes} threads each: running sum over {describe([along])}"
