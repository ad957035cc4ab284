"""Kernels for stages without a reduction: a thread takes a few points, and its neighbours take the next ones."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product

from einloom.compiler.gpu.access import (
    FULL_BLOCKS,
    MAX_COST,
    cost,
    describe,
    outermost_first,
    places_of,
    span,
    strip_width,
    unrolling,
)
from einloom.compiler.gpu.thread import THREADS, WARP, Grid, Thread, Writes
from einloom.compiler.stage import Stage
from einloom.ir import expr as ex
from einloom.ir.expr import Load
from einloom.ir.index import Axis, volume

MAX_TURNED = 4  # tiles in shared memory


@dataclass
class Pointwise:
    """The grid covers the axes but the `serial` ones, which each thread runs through in order."""

    stage: Stage
    serial: tuple[Axis, ...] = ()
    atomic: str | None = None

    def _repeated(self, axes: tuple[Axis, ...]) -> list[Axis]:
        """A short axis that most of the arithmetic does not depend on, such as the words of a random block."""
        work = cost(self.stage.exprs)
        for axis in axes[:-1] if not self.serial else ():
            common = ex.cost(part for part in self.stage.parts if axis not in part.axes and axes[-1] in part.axes)
            if axis.extent <= 8 and common > max(work / 2, 40) and (work - common) * axis.extent <= MAX_COST:
                return [axis]
        return []

    def write(self, grid: Grid) -> tuple[int, str]:
        stage, builder, places = self.stage, grid.builder, places_of(self.stage)
        axes = outermost_first((axis for axis in stage.axes if axis not in self.serial), places)
        repeated, work = self._repeated(axes), cost(stage.exprs)
        axes = tuple(axis for axis in axes if axis not in repeated)
        plain = grid.aligned and not (self.serial or self.atomic or repeated)
        width = strip_width(axes, places, work) if plain else 1
        strips = volume(axes) // width
        unroll = 1 if self.serial or repeated else unrolling(strips / (2 * FULL_BLOCKS * THREADS), width, work)
        first, count = grid.block * (THREADS * unroll) + grid.thread, grid.size(strips)
        positions = [first + copy * THREADS for copy in range(unroll)]

        with builder.when(first < count):
            origin = Thread(grid, {})
            if self.serial:
                with builder.loop(0, grid.size(volume(self.serial))) as loop:
                    Writes([origin.placed(axes, first).placed(self.serial, loop.counter)], stage.stores).emit()
            else:
                writes = []
                for position, turn in product(positions, range(volume(repeated))):
                    start = origin.placed(repeated, builder.const(turn))
                    strip = start.strip(axes, position if position is first else position.minimum(count - 1), width)
                    writes.append((Writes(strip, stage.stores, self.atomic), position))
                for each, position in writes:
                    each.emit(None if position is first else position < count)
        kind = f"atomic {self.atomic}" if self.atomic else "pointwise"
        summary = f"{kind} {describe((*repeated, *axes))}, {unroll * volume(repeated)}x{width} points a thread"
        return -(-strips // (THREADS * unroll)), summary + f", each over {describe(self.serial)}" * bool(self.serial)


@dataclass
class Transposing:
    """Some loads are contiguous along `row` and the stores along `column`, so a tile of each turns in shared memory."""

    stage: Stage
    row: Axis
    column: Axis
    turned: list[Load]

    def write(self, grid: Grid) -> tuple[int, str]:
        builder, row, column, pitch = grid.builder, self.row, self.column, WARP + 1  # no two lanes share a bank
        others = outermost_first((a for a in self.stage.axes if a not in (row, column)), places_of(self.stage))
        tiles = [Axis(-1 - n, -(-axis.extent // WARP)) for n, axis in enumerate((row, column))]
        origin = Thread(grid, {}).placed([*others, *tiles], grid.block)
        top, left = (origin.at[tile][0] * WARP for tile in tiles)
        lane, lines = grid.thread & (WARP - 1), [(grid.thread >> 5) + n for n in range(0, WARP, THREADS // WARP)]
        rows, columns = grid.size(row.extent), grid.size(column.extent)
        memories = [grid.shared(WARP * pitch, load.dtype) for load in self.turned]

        def point(down: object, across: object) -> Thread:
            at = {row: ((top + down).minimum(rows - 1), 0), column: ((left + across).minimum(columns - 1), 0)}
            return replace(origin, at=origin.at | at, values={})

        for load, memory in zip(self.turned, memories):
            for line, value in [(line, point(lane, line).value(load)) for line in lines]:
                builder.store(memory.offset(lane * pitch + line, load.dtype), value)
        grid.barrier()
        writes = []
        for line in lines:
            here = point(line, lane)
            for load, memory in zip(self.turned, memories):
                address = memory.offset(line * pitch + lane, load.dtype)
                here.values[load] = builder.load(address, load.dtype, changing=True)
            writes.append(Writes([here], self.stage.stores))
        for line, each in zip(lines, writes):
            each.emit((top + line < rows) & (left + lane < columns))
        return volume([*others, *tiles]), f"transpose {describe((*others, row, column))} in tiles of {WARP}x{WARP}"


def pointwise(stage: Stage) -> Pointwise | Transposing:
    column = outermost_first(stage.axes, places_of(stage))[-1:]
    for row in stage.axes if not stage.ordered and 4 * cost(stage.exprs) <= MAX_COST else ():
        turned = [
            load
            for load in stage.loads
            if load.index[0].stride(row) == 1
            and abs(load.index[0].stride(column[0]) or 0) >= 8
            and 4 * span(load) >= volume(stage.axes)
        ]
        if turned and min(row.extent, column[0].extent) >= WARP // 2:
            return Transposing(stage, row, column[0], turned[:MAX_TURNED])
    return Pointwise(stage)
