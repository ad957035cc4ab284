"""Kernels for contractions, in any semiring: reductions in which rows share one operand and columns another.

A block takes a tile of the result. The parts of the term that depend on only one side pass through shared memory, a
few terms at a time, and each thread keeps a small tile of states in registers. Rows, columns and terms may each be
several axes, so a convolution is one too.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import combinations, product

from einloom.compiler.gpu.access import FULL_BLOCKS, MAX_COST, describe, outermost_first, reach, span
from einloom.compiler.gpu.team import Shape, Team, neutral, with_term
from einloom.compiler.gpu.thread import THREADS, Grid, Thread, Writes
from einloom.compiler.lower.point import both
from einloom.compiler.stage import Stage
from einloom.ir import expr as ex
from einloom.ir.expr import Apply, Expr, Guard, Reduce
from einloom.ir.index import Axis, Index, volume
from einloom.ir.loops import Value, Var
from einloom.ir.reduction import REDUCTIONS

At = dict[Axis, tuple[Value, int]]

SIDE = 16  # threads along each side of a tile
MIN_SIDE = 8
MAX_OPERANDS = 6
ENOUGH_BLOCKS = FULL_BLOCKS // 4  # these blocks are large, so few run at once


@dataclass
class Side:
    """The rows or the columns. A thread has `count` of them, in runs that one wide load can read."""

    axes: tuple[Axis, ...]
    operands: list[Expr]
    mask: Expr | None  # the operand that says whether the reduction's conditions on this side hold
    count: int = 2

    @property
    def length(self) -> int:
        return SIDE * self.count

    @property
    def run(self) -> int:
        return min(self.count, 4)

    @property
    def pitch(self) -> int:
        return self.length + 4  # threads that store the terms of one row then use different banks

    @property
    def tiles(self) -> int:
        return -(-volume(self.axes) // self.length)


@dataclass
class Tiles:
    """`mixed` are the conditions on both sides. With a `chunk` axis, a block takes only that part of the terms.

    With a `fold`, the values of the stage's stores are not stored. They are the terms of the fold's reduction, which
    runs over the columns of each tile. The fold's first axis counts those tiles.
    """

    stage: Stage
    batch: tuple[Axis, ...]
    sides: tuple[Side, Side]
    terms: tuple[Axis, ...]
    mixed: list[Index]
    chunk: Axis | None = None
    fold: Stage | None = None

    @property
    def blocks(self) -> int:
        return volume(self.batch) * self.sides[0].tiles * self.sides[1].tiles

    @property
    def depth(self) -> int:
        """How many terms shared memory holds."""
        operands = sum(len(side.operands) for side in self.sides)
        return 8 if operands > 2 or max(side.count for side in self.sides) == 8 else 16

    def chunks(self) -> int:
        """Into how many parts to split the terms, when the tiles alone would leave most of the GPU idle."""
        if self.blocks >= ENOUGH_BLOCKS:
            return 1
        return max(min(2 * ENOUGH_BLOCKS // self.blocks, volume(self.terms) // 128), 1)

    def write(self, grid: Grid) -> tuple[int, str]:
        _Writer(self, grid).write()
        rows, columns = self.sides
        assert self.stage.reduction is not None
        return self.blocks, (
            f"tiles {describe((*self.batch, *rows.axes, *columns.axes))} by {rows.length}x{columns.length}, "
            f"{rows.count}x{columns.count} in registers: {self.stage.reduction.op} over {describe(self.terms)}"
            + (f", then {self.fold.reduction.op} over the columns" if self.fold and self.fold.reduction else "")
        )


class _Writer:
    def __init__(self, tiles: Tiles, grid: Grid) -> None:
        self.tiles, self.grid, self.builder = tiles, grid, grid.builder
        numbers = [Axis(-1 - n, side.tiles) for n, side in enumerate(tiles.sides)]
        self.origin = Thread(grid, {}).placed([*tiles.batch, *numbers], grid.block)
        if tiles.fold:
            self.origin.at[tiles.fold.axes[0]] = self.origin.at[numbers[1]]
        self.corners = [self.origin.at[number][0] * side.length for number, side in zip(numbers, tiles.sides)]
        self.start, self.stop = self.builder.const(0), grid.size(volume(tiles.terms))
        if tiles.chunk:
            size = grid.size(-(-volume(tiles.terms) // (tiles.chunk.extent * tiles.depth)) * tiles.depth)
            self.start = self.origin.at[tiles.chunk][0] * size
            self.stop = self.stop.minimum(self.start + size)
        self.memories = [
            [grid.shared(tiles.depth * side.pitch, each.dtype) for each in side.operands] for side in tiles.sides
        ]
        # Where in the tile each of this thread's runs starts.
        self.runs = [
            [place * side.run + first * SIDE for first in range(0, side.count, side.run)]
            for place, side in zip((grid.thread >> 4, grid.thread & (SIDE - 1)), tiles.sides)
        ]

    def clamped(self, point: Thread, axes: tuple[Axis, ...], position: Value) -> Thread:
        return point.placed(axes, position.minimum(self.grid.size(volume(axes)) - 1))

    def fetch(self, first_term: Value) -> list[tuple[Value, Value]]:
        """This thread's share of the operands, each with its place in shared memory."""
        found, thread, depth = [], self.grid.thread, self.tiles.depth
        for side, corner, memories in zip(self.tiles.sides, self.corners, self.memories):
            for operand, memory in zip(side.operands, memories):
                guide = max(ex.loads([operand]), key=span, default=None)
                by_term = guide is not None and reach(guide, self.tiles.terms[-1]) < reach(guide, side.axes[-1])
                minor = depth if by_term else side.length
                for turn in range(side.length * depth // THREADS):
                    low, high = thread & (minor - 1), (thread >> (minor.bit_length() - 1)) + turn * THREADS // minor
                    term, line = (low, high) if by_term else (high, low)
                    point = self.clamped(self.origin, side.axes, corner + line)
                    value = self.clamped(point, self.tiles.terms, first_term + term).value(operand)
                    found.append((memory.offset(term * side.pitch + line, operand.dtype), value))
        return found

    def staged(self, number: int, term: Value) -> list[dict[Expr, Value]]:
        """The operands at each of this thread's rows or columns."""
        side, found = self.tiles.sides[number], []
        for start in self.runs[number]:
            vectors = [
                self.builder.load(
                    memory.offset(start, each.dtype).offset(term * side.pitch, each.dtype),
                    each.dtype,
                    side.run,
                    changing=True,
                )
                for each, memory in zip(side.operands, self.memories[number])
            ]
            found += [
                {each: v.shuffle(v, [lane]) for each, v in zip(side.operands, vectors)} for lane in range(side.run)
            ]
        return found

    def write(self) -> None:
        tiles, grid, builder, reduction = self.tiles, self.grid, self.builder, self.tiles.stage.reduction
        assert reduction is not None
        positions = [
            [corner + start + lane for start in runs for lane in range(side.run)]
            for side, corner, runs in zip(tiles.sides, self.corners, self.runs)
        ]
        lines = [
            [self.clamped(self.origin, side.axes, at).at for at in own] for side, own in zip(tiles.sides, positions)
        ]
        states = [[builder.var(part) for part in neutral(grid, reduction)] for _ in product(*lines)]
        places, values = zip(*self.fetch(self.start))
        waiting = [builder.var(value) for value in values]
        with builder.loop(self.start, self.stop, tiles.depth) as outer:
            for place, variable in zip(places, waiting):
                builder.store(place, variable.get())
            grid.barrier()
            # The next operands travel from memory while these are used.
            for variable, (_, value) in zip(waiting, self.fetch(outer.counter + tiles.depth)):
                variable.set(value)
            with builder.loop(0, (self.stop - outer.counter).minimum(tiles.depth)) as inner:
                term = self.origin.placed(tiles.terms, outer.counter + inner.counter).at
                operands = [list(zip(own, self.staged(number, inner.counter))) for number, own in enumerate(lines)]
                for state, ((row, left), (column, right)) in zip(states, product(*operands)):
                    point = replace(self.origin, at=row | column | term, values=left | right)
                    test = point.holds(tiles.mixed)
                    for side in tiles.sides:
                        test = both(test, point.value(side.mask) if side.mask else None)
                    old = tuple(variable.get() for variable in state)
                    for variable, part in zip(state, with_term(reduction, old, point, test)):
                        variable.set(part)
            grid.barrier()
        if tiles.fold and tiles.fold.reduction:
            self.fold(tiles.fold, tiles.fold.reduction, positions, lines, states)
        else:
            self.finish(positions, states)

    def fold(
        self, fold: Stage, outer: Reduce, positions: list[list[Value]], lines: list[list[At]], states: list[list[Var]]
    ) -> None:
        """The threads that share a row are neighbours in a warp, so shuffles merge their states."""
        stage, grid, merge, remaining = self.tiles.stage, self.grid, REDUCTIONS[outer.op].merge, iter(states)
        assert stage.reduction is not None
        team, (rows, columns) = Team(grid, Shape(SIDE, True), 1), (volume(side.axes) for side in self.tiles.sides)
        for down, row in zip(positions[0], lines[0]):
            total = neutral(grid, outer)
            for across, column, state in zip(positions[1], lines[1], remaining):
                known: dict[Expr, Value] = dict(zip(stage.reduction.fields, (variable.get() for variable in state)))
                point = replace(self.origin, at=row | column, values=known)
                new = merge(total, tuple(point.value(each.value) for each in stage.stores))
                total = tuple((across < grid.size(columns)).where(*pair) for pair in zip(new, total))
            last = replace(self.origin, at=row, values=dict(zip(outer.fields, team.merged(merge, total))))
            Writes([last], fold.stores).emit(team.lane.eq(0) & (down < grid.size(rows)))

    def finish(self, positions: list[list[Value]], states: list[list[Var]]) -> None:
        stage, (rows, columns), size = self.tiles.stage, self.tiles.sides, self.grid.size
        assert stage.reduction is not None
        width = columns.run if columns.axes[-1].extent % columns.run == 0 else 1
        remaining = iter(states)
        for down in positions[0]:
            row = self.origin.placed(rows.axes, down)
            for across in positions[1][::width]:
                strip = row.strip(columns.axes, across >> (width.bit_length() - 1), width)
                with self.builder.when((down < size(volume(rows.axes))) & (across < size(volume(columns.axes)))):
                    for point, state in zip(strip, remaining):
                        point.values.update(zip(stage.reduction.fields, (variable.get() for variable in state)))
                    Writes(strip, stage.stores).emit()


def _one_sided(expr: Expr, other: set[Axis], terms: set[Axis], found: dict[Expr, None]) -> None:
    """Gathers the largest parts of an expression that vary with the terms, and not with the `other` side."""
    if other.isdisjoint(expr.axes):
        if not terms.isdisjoint(expr.axes):
            found[expr] = None
    elif isinstance(expr, Apply | Guard):
        for operand in expr.operands if isinstance(expr, Apply) else [expr.body]:
            _one_sided(operand, other, terms, found)


def contraction(stage: Stage) -> Tiles | None:
    """The tiles for a reduction, if it has the structure of a matrix product that is large enough to gain by them."""
    reduction, own, terms = stage.reduction, set(stage.axes), set(stage.over)
    assert reduction is not None
    streams = [load for load in ex.loads(reduction.term) if not terms.isdisjoint(load.axes)]
    pairs = [((a.axes - b.axes) & own, (b.axes - a.axes) & own) for a, b in combinations(streams, 2)]
    pair = max(pairs, key=lambda pair: min(map(volume, pair)), default=None)
    if stage.ordered or stage.is_ragged or volume(terms) < 4 or not pair or min(map(volume, pair)) < MIN_SIDE:
        return None
    if ex.cost(reduction.term) > MAX_COST // 4:
        return None
    result = [stage.stores[0].place]
    groups = [outermost_first((axis for axis in stage.axes if axis in side), result) for side in pair]
    groups.sort(key=lambda axes: reach(result[0], axes[-1]), reverse=True)
    sides, mixed = [], list(reduction.conditions)
    taken: dict[Expr, None] = {}
    for axes, other in (groups, groups[::-1]):
        tests = [condition for condition in mixed if condition.axes.isdisjoint(other)]
        mixed, mask = [each for each in mixed if each not in tests], ex.holds(tests) if tests else None
        found: dict[Expr, None] = {mask: None} if mask else {}
        for part in reduction.term:
            _one_sided(part, set(other), terms, found)
        own_operands = [each for each in found if each is mask or (each not in taken and ex.loads([each]))]
        sides.append(Side(axes, own_operands, mask))
        taken |= found
    operands = [each for side in sides for each in side.operands]
    if len(operands) > MAX_OPERANDS or not all(side.operands for side in sides):
        return None
    batch = outermost_first((axis for axis in stage.axes if not any(axis in axes for axes in groups)), result)
    tiles = Tiles(stage, batch, (sides[0], sides[1]), outermost_first(stage.over, streams), mixed)
    _grow(tiles, reduction)
    return tiles


def _grow(tiles: Tiles, reduction: Reduce) -> None:
    """Enlarges the register tile while registers, code and the number of blocks allow."""
    sides, operands = tiles.sides, [each for side in tiles.sides for each in side.operands]
    words = sum(max(part.dtype.bits, 32) for part in reduction.term) // 32
    work = 1 + len(tiles.mixed) + ex.cost(tiles.stage.exprs) - ex.cost(operands)
    most = 4 if any(each.dtype.bits == 64 for each in operands) else 8
    while growing := [side for side in sides if side.count < most and volume(side.axes) > side.length]:
        side, cells = min(growing, key=lambda side: side.count), 2 * sides[0].count * sides[1].count
        busy = tiles.blocks * max(volume(tiles.terms) // 512, 1) >= 2 * ENOUGH_BLOCKS
        if cells * words > 64 or cells * work > 2 * MAX_COST or not (busy or cells <= 16):
            break
        side.count *= 2
