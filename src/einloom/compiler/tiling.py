"""Groups of stages, and the sizes of the tiles that they run in.

Tiles keep a group's working set in cache and divide its work into tasks. They depend on shapes alone, never on
the number of threads, which is why results do not either.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from einloom.compiler.access import Schedule
from einloom.compiler.stage import Stage, nbytes
from einloom.compiler.target import Target
from einloom.ir.index import Axis, volume

TASK_CYCLES = 8_000  # less than this is not worth handing to another thread
LONG_TASK_CYCLES = 400_000
MAX_CHUNKS = 64
STREAMS = 16  # rows that hardware can prefetch side by side
INTERRUPT_CYCLES = 200_000_000  # Ctrl-C waits for the end of a task

Shared = Mapping[Stage, Axis]  # one loop around a whole group: the axis that it is in each stage


@dataclass(eq=False)
class Group:
    """Stages that run as one kernel, tile by tile along some of the `shared` axes."""

    schedules: Mapping[Stage, Schedule]
    shared: Sequence[Shared]

    def __post_init__(self) -> None:
        self.stages = list(self.schedules)
        self.writes = [node for stage in self.stages for node in stage.writes]
        every = dict.fromkeys(node for stage in self.stages for node in stage.reads)
        self.reads = [node for node in every if node not in self.writes]
        self.passed = [node for node in self.writes if node in every]
        self.cycles = sum(schedule.cycles for schedule in self.schedules.values())
        self.has_panels = any(schedule.panels for schedule in self.schedules.values())

    def streams(self, stage: Stage, axis: Axis, step: int = 1) -> bool:
        """Whether a stage walks through memory along `axis`, so many elements at a time."""
        return any(a.step(axis) == step and a.load.source not in self.passed for a in self.schedules[stage].accesses)


def alone(stage: Stage, schedule: Schedule) -> Group:
    axes = (*schedule.loops, *(() if stage.selects or stage.is_ragged else schedule.over))
    whole = (stage.running[0], *stage.over) if stage.running else stage.ordered
    return Group({stage: schedule}, [{stage: axis} for axis in axes if axis not in whole])


@dataclass(eq=False)
class Tile:
    """A shared axis, cut into pieces of `size`. A task covers `chunk`, which is longer only if it `reduces`."""

    axes: Shared
    extent: int
    size: int
    chunk: int
    reduces: bool
    multiple: int = 1
    least: int = 1

    @property
    def tasks(self) -> int:
        return -(-self.extent // self.chunk)

    def cut(self, pieces: float) -> int:
        """The size of about `pieces` even parts."""
        pieces = max(1, min(math.ceil(pieces), self.extent // self.least))
        return min(self.extent, -(-self.extent // (pieces * self.multiple)) * self.multiple)

    def resize(self, size: int) -> None:
        self.size = min(size, self.size)
        self.chunk = self.chunk if self.reduces else self.size


def _tile(group: Group, axes: Shared, target: Target) -> Tile:
    extent = next(iter(axes.values())).extent
    tiles: list[int] = []
    vectors: list[int] = []
    rows, least = [], 1
    most = max(access.span for schedule in group.schedules.values() for access in schedule.accesses)
    for stage, axis in axes.items():
        schedule = group.schedules[stage]
        if axis is schedule.vector:
            if 32 * volume(stage.axes + stage.over) < most and not schedule.transposed:
                continue  # a little work for each row, as between a norm's passes, has no say in the tile
            (tiles if schedule.panels else vectors).append(schedule.width(axis))
            if group.streams(stage, axis) and not schedule.panels:  # main memory is slow in short runs
                least = max(least, 64 if schedule.transposed or (group.has_panels and not stage.over) else 256)
        elif axis in stage.over:
            least = max(least, (48 if schedule.panels else 16) * axis.extent // volume(stage.over))
        elif axis is schedule.staggered:
            least = extent
        elif axis in schedule.unroll:
            rows.append(schedule.width(axis))
            panel_bytes = sum(access.span * access.load.dtype.itemsize for access in schedule.panels)
            if schedule.transposed and group.streams(stage, axis):
                least = max(least, 64)
            if panel_bytes > target.level1 and len(group.stages) > 1:
                inner = schedule.loops[schedule.loops.index(axis) + 1 : -1]  # these reuse the panels as well
                least = max(least, 24 // volume(inner))
        elif schedule.vector in stage.axes and not group.has_panels:
            run = schedule.vector.extent  # an axis may continue it in memory, as pixels do their channels
            least = max(least, 1024 // run * group.streams(stage, axis, run))
    multiple = max(tiles or vectors or [math.lcm(*rows)])
    reduces = any(axis in stage.over for stage, axis in axes.items())
    return Tile(axes, extent, extent, extent, reduces, multiple, min(extent, max(least, multiple)))


class Resident(NamedTuple):
    """Memory that should stay in cache: its bytes in all, and the tiles that divide it."""

    nbytes: int
    tiles: Sequence[Tile]


def footprint(resident: Sequence[Resident], size_of: Callable[[Tile], int] = lambda tile: tile.size) -> float:
    return sum(each.nbytes * math.prod(size_of(tile) / tile.extent for tile in each.tiles) for each in resident)


class Tiler:
    def __init__(self, group: Group, target: Target) -> None:
        self.group, self.target = group, target
        self.block = target.level2 // 1024  # a register tile adds up at most twice this many terms at a time
        self.lead = max(group.stages, key=lambda stage: group.schedules[stage].cycles)
        self.schedule = schedule = group.schedules[self.lead]
        loops = [*schedule.loops, *schedule.over]
        tiles = [_tile(group, axes, target) for axes in group.shared]
        # Tasks that share a packed panel are neighbours, so that a thread packs it once.
        tiles.sort(key=lambda tile: (not self.in_panels(tile), loops.index(tile.axes[self.lead])))
        self.parallel = [tile for tile in tiles if not tile.reduces]
        reducing = [tile for tile in tiles if tile.reduces]
        enough = 8 if len(group.stages) == 1 else math.inf  # between stages, the finest cut needs the least scratch
        self.largest = max(schedule.accesses, key=lambda access: access.span)
        if schedule.panels and len(group.stages) == 1 and self.available() >= 16:
            # The cut only has to bound the panels, and should leave the innermost loop long.
            enough = math.ceil(volume(self.lead.over) / 2048)
        self.reducing = max(
            reducing,
            key=lambda tile: (min(tile.extent // tile.least, enough), self.outerness(tile)),
            default=None,
        )
        self.tiles = self.parallel + ([self.reducing] if self.reducing else [])

        self.passed = [Resident(nbytes(node), self.tiles) for node in group.passed]
        self.resident = self.passed + [
            Resident(access.span * access.load.dtype.itemsize, [t for t in self.tiles if t.axes[stage] in access])
            for stage, each in group.schedules.items()
            for access in each.panels
            if access.load.source not in group.passed
        ]
        wanted = max(min(group.cycles / TASK_CYCLES, 32), group.cycles / LONG_TASK_CYCLES, 1)
        self.wanted = 1 << int(math.log2(wanted))

    def outerness(self, tile: Tile) -> tuple[bool, float]:
        axis = tile.axes[self.lead]
        return bool(self.schedule.panels) and axis is not self.schedule.over[-1], self.largest.step(axis)

    def in_panels(self, tile: Tile) -> bool:
        return any(tile.axes[self.lead] in access for access in self.schedule.panels)

    @property
    def tasks(self) -> int:
        return math.prod(tile.tasks for tile in self.tiles)

    def available(self) -> int:
        """The most tasks that the axes with no reduction along them can give."""
        return math.prod(tile.extent // tile.least for tile in self.parallel)

    def most_tasks(self) -> int:
        return self.available() * self.most_chunks()

    def most_chunks(self) -> int:
        """Into how many parts the reduced axis may split, while their partial results stay cheap."""
        if self.reducing is None:
            return 1
        cut = [stage for stage, axis in self.reducing.axes.items() if axis in stage.over]
        partial, schedules = sum(volume(stage.axes) for stage in cut), [self.group.schedules[stage] for stage in cut]
        read = [access for schedule in schedules for access in schedule.accesses if access.repeated]
        traffic = sum(access.span for access in read if access.load.source not in self.group.passed)
        if 4 * partial <= self.target.level2:  # then only time counts, and not memory
            traffic = max(traffic, int(sum(schedule.cycles for schedule in schedules)) // 2)
        most = max(traffic // (8 * partial), 1) if partial > 256 else MAX_CHUNKS
        if partial > 1 << 16:  # only as many copies of a large result as a few threads need
            most = min(most, -(-8 // self.available()))
        most = min(most, 16 if partial > 1 << 14 else MAX_CHUNKS)
        short = min(int(2 * self.group.cycles / INTERRUPT_CYCLES) // self.available(), (1 << 22) // max(partial, 1))
        return min(max(most, short), self.reducing.extent // self.reducing.least)

    def split_reduction(self, tile: Tile) -> None:
        blocked = self.schedule.panels and tile.axes[self.lead] in self.lead.over
        if blocked and volume(self.lead.over) > 2 * self.block:
            for rows in self.parallel:  # each task packs its own panels, so it needs many rows to pay for them
                if rows.axes[self.lead] in self.schedule.unroll and not self.in_panels(rows):
                    rows.least = min(rows.extent, 256)
        steps = [self.largest.step(other.axes[self.lead]) for other in self.parallel]
        outermost = all(step < self.largest.step(tile.axes[self.lead]) for step in steps)
        outermost &= tile.axes[self.lead] in self.lead.over and self.largest.load.source not in self.group.passed
        chunks = self.wanted if outermost else self.wanted // min(self.available() * 2, self.wanted)
        tile.size = tile.chunk = tile.cut(1 << int(math.log2(min(chunks, self.most_chunks()))))
        terms = volume(self.lead.over) * tile.chunk // tile.extent
        if blocked and terms > 2 * self.block:
            tile.resize(tile.cut(tile.tasks * -(-terms // self.block)))
        elif outermost and not self.schedule.panels and len(self.group.stages) == 1 and self.reads_far_rows(tile):
            tile.resize(max(STREAMS, tile.chunk // 16))

    def reads_far_rows(self, tile: Tile) -> bool:
        """Whether each term is in a long row of its own, of an array that no near cache holds."""
        size = self.largest.load.dtype.itemsize
        row = self.largest.step(tile.axes[self.lead]) * size
        return (
            self.lead.over == (tile.axes[self.lead],)
            and row >= 1024
            and self.largest.span * size > 2 * self.target.level2
        )

    def fit(self, budget: int, resident: Sequence[Resident], tiles: Sequence[Tile]) -> None:
        """Shrinks `tiles`, outermost first, until `resident` fits."""
        for tile in tiles:
            whole, share = footprint(resident), footprint([each for each in resident if tile in each.tiles])
            if whole > budget and share:
                room = max(budget - (whole - share), share * tile.least / tile.size)
                largest = max(int(tile.size * room / share) // tile.multiple * tile.multiple, tile.least)
                size = tile.cut(tile.extent / largest)
                tile.resize(
                    min(size, -(-largest // tile.multiple) * tile.multiple)
                    if tile.reduces and size < tile.extent
                    else size
                )

    def reread(self) -> list[Resident]:
        """The inputs that several stages of a group without products read, a tile of each at a time."""
        if self.group.has_panels or len(self.group.stages) == 1:
            return []
        readers = [
            (stage, access)
            for stage, schedule in self.group.schedules.items()
            for access in schedule.accesses
            if access.load.source in self.group.reads and all(tile.axes[stage] in access for tile in self.parallel)
        ]
        counts = Counter(source for source, _ in {(access.load.source, stage) for stage, access in readers})
        return [Resident(nbytes(source), self.tiles) for source in self.group.reads if counts[source] > 1]

    def spread(self) -> None:
        order = list(self.parallel)
        if self.schedule.panels:
            shared, streamed = (sum(a.span for a in side) for side in (self.schedule.panels, self.schedule.broadcast))
            if streamed > 2 * shared:  # then each thread should read only its own part of the streamed operand
                order.sort(key=lambda tile: not any(tile.axes[self.lead] in a for a in self.schedule.broadcast))
        for tile in order:
            if self.tasks < self.wanted:
                tile.resize(tile.cut(tile.tasks * self.wanted / self.tasks))

    def choose(self) -> list[Tile]:
        """The axes to tile, outermost first. One that a task takes in steps comes last."""
        if self.reducing:
            self.split_reduction(self.reducing)
        # What passes between stages should fit the nearest cache, but not at the cost of a product's long inner loop.
        products = [stage for stage, schedule in self.group.schedules.items() if schedule.panels]
        free = [tile for tile in self.tiles if not any(tile.axes[stage] in stage.over for stage in products)]
        # Nor by packing the panels again at every step, or by reading all rows again for each strip of columns.
        costly = [t for t in free if self.in_panels(t) and (t.reduces or t.axes[self.lead] is self.schedule.vector)]
        self.fit(self.target.level1, self.passed, [tile for tile in free if tile not in costly])
        self.fit(self.target.level2 // 2, self.resident, self.tiles)
        self.fit(self.target.level2 // 4, self.reread(), self.parallel)
        self.spread()
        if (tile := self.reducing) and tile.size == tile.chunk and self.in_panels(tile):
            self.tiles.insert(0, self.tiles.pop())  # the tasks of one chunk share their operands
        # The first axis stays a tile even when it is whole, so that one kernel serves small and large inputs.
        return [tile for tile in self.tiles if tile.size < tile.extent or tile in self.parallel[:1]]
