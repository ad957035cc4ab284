"""The kernel for a selection: the positions of the best values of each row, in order.

Each thread of a team holds the best of its share of the row. The team merges those to find the next winner, and then
searches the winner's share together for its successor.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from einloom.compiler.gpu.access import describe, outermost_first, power_below
from einloom.compiler.gpu.team import Shape, Team
from einloom.compiler.gpu.thread import THREADS, Grid, Thread, Writes
from einloom.compiler.stage import Stage
from einloom.ir.dtype import SIGNED, int32, int64
from einloom.ir.index import volume
from einloom.ir.loops import Value
from einloom.ir.reduction import REDUCTIONS, State


@dataclass
class Selection:
    stage: Stage

    def write(self, grid: Grid) -> tuple[int, str]:
        stage, builder, selection, merge = self.stage, grid.builder, self.stage.reduction, REDUCTIONS["argmax"].merge
        assert selection is not None
        (rank,), (along,) = stage.ordered, stage.over
        rows = outermost_first((axis for axis in stage.axes if axis is not rank), stage.loads)
        lanes = min(power_below(along.extent / 4), THREADS)
        team = Team(grid, Shape(lanes, True), volume(rows))
        row = Thread(grid, {}).placed(rows, team.row)
        keys, places = SIGNED[max(selection.term[0].dtype.bits, 32)], int32 if along.extent < int32.highest else int64

        def search(start: Value, step: int, after: State | None) -> State:
            """The best entry at `start`, `start + step` and so on, among those that are worse than `after`."""
            best = [builder.var(builder.const(keys.lowest, keys)), builder.var(builder.const(places.highest, places))]
            with builder.loop(start, grid.size(along.extent), step) as loop:
                key = row.placed([along], loop.counter).value(selection.term[0]).order_key().cast(keys)
                entry = key if selection.op == "largest" else ~key, loop.counter.cast(places)
                old = tuple(variable.get() for variable in best)
                left = (entry[0] < after[0]) | (entry[0].eq(after[0]) & (entry[1] > after[1])) if after else None
                for variable, before, new in zip(best, old, merge(old, entry)):
                    variable.set(left.where(new, before) if left else new)
            return tuple(variable.get() for variable in best)

        own = [builder.var(part) for part in search(team.lane, lanes, None)]
        with builder.loop(0, grid.size(rank.extent)) as ranks:
            winner = team.merged(merge, tuple(variable.get() for variable in own))
            position = winner[1].cast(int64)
            with builder.when(team.leads):
                point = replace(row.placed([rank], ranks.counter), values={selection.pick(1): position})
                Writes([point], stage.stores).emit()
            share = position & (lanes - 1)
            # The two merges have their own shared memory, so each one's barrier also protects the other's reads.
            successor = team.merged(merge, search(share + team.lane * lanes, lanes * lanes, winner))
            for variable, part in zip(own, successor):
                variable.set(team.lane.eq(share).where(part, variable.get()))
        summary = f"rows {describe(rows)}, {lanes} threads each: {rank.extent} {selection.op} of {describe([along])}"
        return team.blocks, summary
