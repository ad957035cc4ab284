"""Kernels that give each row to a team: one reduction, or stages that share their rows, such as those of a softmax.

What passes between the stages stays in shared memory where it fits.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

from einloom.compiler.flatten import Flat
from einloom.compiler.gpu.access import (
    FULL_BLOCKS,
    cost,
    describe,
    flattened,
    outermost_first,
    places_of,
    power_above,
    power_below,
    reach,
    span,
    strip_width,
    unrolling,
)
from einloom.compiler.gpu.team import Shape, Team, neutral, with_term
from einloom.compiler.gpu.thread import SHARED_BYTES, THREADS, WARP, Grid, Thread, Writes
from einloom.compiler.lower.point import floor_divide
from einloom.compiler.stage import Stage, new_buffer
from einloom.ir import expr as ex
from einloom.ir.dtype import float32, float64
from einloom.ir.expr import Expr, Load
from einloom.ir.graph import Node
from einloom.ir.index import Axis, ravel, volume
from einloom.ir.loops import Value
from einloom.ir.reduction import REDUCTIONS
from einloom.ir.rewrite import Rewriter

SUM_BLOCK = 32  # a thread that adds more float32 terms than this keeps its total in float64
SHORT = 16  # so few terms are one thread's work
_SLOT = -1  # the id of the axis that counts a block's teams


class Member:
    """A stage, whose `rows` are the kernel's. Its team runs through the `inner` axes, in strips of `width`."""

    def __init__(self, stage: Stage, rows: Sequence[Axis], aligned: bool) -> None:
        self.stage, self.rows, reduction = stage, tuple(rows), stage.reduction
        self.streams = ex.loads([reduction]) if reduction else places_of(stage)
        self.work = cost([reduction] if reduction else stage.exprs)
        self.inner = stage.over or tuple(axis for axis in stage.axes if axis not in rows)
        self.inner = self.inner if stage.ordered else outermost_first(self.inner, self.streams)
        plain = aligned and not stage.ordered and not (reduction and reduction.conditions)
        self.width = strip_width(self.inner, self.streams, self.work) if plain else 1
        self.strips = volume(self.inner) // self.width

    def shape(self) -> Shape:
        """Adjacent threads take whichever of rows and terms lie closer in memory."""
        rows, terms = volume(self.rows), max(volume(self.inner) // volume(self.stage.ragged), 1)
        if self.stage.ordered or terms <= SHORT:
            return Shape(1, False)
        steps, guide = max(terms // self.width, 1), max(self.streams, key=span, default=None)
        apart = [min(reach(guide, a) for a in axes) if guide and axes else None for axes in (self.rows, self.inner)]
        if apart[0] is None or apart[1] is None or apart[1] < apart[0]:
            wanted = max(WARP, steps // 4, FULL_BLOCKS * THREADS // rows)
            return Shape(min(THREADS, power_above(steps), power_below(wanted)), True)
        most = THREADS // min(WARP, power_above(rows))
        return Shape(power_below(min(most, steps // 4, 2 * FULL_BLOCKS * THREADS // rows)), False)


@dataclass
class Rows:
    """With a `chunk` axis, which is the first of the rows, each team takes only that part of the terms."""

    members: list[Member]
    shape: Shape
    chunk: Axis | None = None
    local: list[Flat] = field(default_factory=list)

    def write(self, grid: Grid) -> tuple[int, str]:
        rows = self.members[0].rows
        team = Team(grid, self.shape, volume(rows))
        grid.local.update({memory: grid.shared(memory.size, memory.dtype) for memory in self.local})
        origin = Thread(grid, {Axis(_SLOT, self.shape.teams): (team.slot, 0)})
        for member in self.members:
            if member is not self.members[0]:
                grid.barrier()
            write = self._reduce if member.stage.reduction else self._map
            with grid.builder.when(True):
                write(member, team, origin.placed(member.rows, team.row))
            grid.changing.update(member.stage.writes)
        stages = [
            f"{each.stage.reduction.op if each.stage.reduction else 'pointwise'} over {describe(each.inner)}"
            + f" by {each.width}" * (each.width > 1)
            for each in self.members
        ]
        kind = "rows" if self.shape.adjacent else "columns"
        return team.blocks, f"{kind} {describe(rows)}, {self.shape.lanes} threads each: {'; '.join(stages)}"

    def _sweep(
        self, member: Member, row: Thread, start: Value, stop: Value, body: Callable[[list[list[Thread]]], None]
    ) -> None:
        """Calls `body` for this thread's strips, from `start` on, several at a time while there are enough."""
        builder, lanes = row.frame.builder, self.shape.lanes
        steps = member.strips / lanes / (self.chunk.extent if self.chunk else 1)
        for unroll in sorted({unrolling(steps, member.width, member.work), 1}, reverse=True):
            with builder.loop(start, stop - (unroll - 1) * lanes, unroll * lanes) as loop:
                body([row.strip(member.inner, loop.counter + n * lanes, member.width) for n in range(unroll)])
            start = loop.end

    def _map(self, member: Member, team: Team, row: Thread) -> None:
        def body(strips: list[list[Thread]]) -> None:
            for writes in [Writes(strip, member.stage.stores) for strip in strips]:
                writes.emit()

        self._sweep(member, row, team.lane, team.valid.where(row.frame.size(member.strips), 0), body)

    def _reduce(self, member: Member, team: Team, row: Thread) -> None:
        grid, builder, reduction = row.frame, row.frame.builder, member.stage.reduction
        assert reduction is not None
        start, stop, steps = builder.const(0), team.valid.where(grid.size(member.strips), 0), member.strips
        if self.chunk:
            steps = -(-steps // (self.chunk.extent * self.shape.lanes)) * self.shape.lanes
            start = row.at[self.chunk][0] * grid.size(steps)
            stop = stop.minimum(start + grid.size(steps))
        conditions = []
        for condition in reduction.conditions:  # one that bounds the only axis shortens the loop
            scale = condition.stride(member.inner[0]) if len(member.inner) == 1 else None
            if not scale:
                conditions.append(condition)
                continue
            edge = floor_divide(row.first(condition.without(member.inner[0])), abs(scale))
            start, stop = (start.maximum(-edge), stop) if scale > 0 else (start, stop.minimum(edge + 1))

        rule, empty = REDUCTIONS[reduction.op], neutral(grid, reduction)
        is_long = reduction.op == "sum" and reduction.dtype is float32
        is_long &= steps * member.width > SUM_BLOCK * self.shape.lanes
        totals = [builder.var(part.cast(float64) if is_long else part) for part in empty]

        def body(strips: list[list[Thread]]) -> None:
            state = empty if is_long else tuple(total.get() for total in totals)
            for point in (point for strip in strips for point in strip):
                state = with_term(reduction, state, point, point.holds(conditions))
            for total, part in zip(totals, state):
                total.set(total.get() + part.cast(float64) if is_long else part)

        if rule.is_open:
            position = builder.var(start)
            with builder.when(start < stop), builder.repeat() as trials:
                here = position.get()
                body([[row.placed(member.inner, here)]])
                position.set(here + 1)
                trials.again = (here + 1 < stop) & rule.is_open(tuple(total.get() for total in totals))
        else:
            self._sweep(member, row, start + team.lane, stop, body)
        state = team.merged(rule.merge, tuple(total.get() for total in totals))
        with builder.when(team.leads):
            last = replace(row, values={part: value.cast(part.dtype) for part, value in zip(reduction.fields, state)})
            Writes([last], member.stage.stores).emit()


def lone_member(stage: Stage, aligned: bool) -> Member:
    assert stage.reduction is not None
    return Member(stage, outermost_first(stage.axes, [*ex.loads([stage.reduction]), *places_of(stage)]), aligned)


def chunks_for(member: Member) -> int:
    """Into how many parts to split a reduction whose rows alone would leave most of the GPU idle."""
    shape = member.shape()
    blocks = -(-volume(member.rows) // shape.teams)
    if member.stage.ordered or member.stage.is_ragged or 2 * blocks > FULL_BLOCKS:
        return 1
    return max(min(2 * FULL_BLOCKS // blocks, member.strips // (16 * shape.lanes)), 1)


def leading_member(rows: Mapping[Stage, Sequence[Axis]], aligned: bool) -> Member:
    lead = max(rows, key=lambda stage: volume(stage.axes + stage.over) + bool(stage.over))
    return Member(flattened(lead, rows[lead]), rows[lead], aligned)


def fused(rows: Mapping[Stage, Sequence[Axis]], outside: Container[Node], aligned: bool) -> Rows:
    """The kernel for stages, each given with its axes for the common rows. `outside` is what other kernels read."""
    shape = leading_member(rows, aligned).shape()
    slot = Axis(_SLOT, shape.teams).index
    room = SHARED_BYTES - sum(16 * THREADS for stage in rows if stage.reduction)
    homes: dict[Node, tuple[Flat, list[int]]] = {}
    for stage, each in sorted(((s, each) for s in rows for each in s.stores), key=lambda pair: pair[1].target.size):
        dims = [dim for dim, index in enumerate(each.index) if index.atom not in rows[stage]]
        size = each.target.size // volume(rows[stage]) * shape.teams
        needed = size * each.target.dtype.itemsize + 16
        if each.target not in outside and len(dims) + len(rows[stage]) == len(each.index) and needed <= room:
            homes[each.target], room = (Flat(new_buffer([size], each.target.dtype), size), dims), room - needed

    def moved(load: Load) -> Expr:
        if load.source not in homes:
            return load
        memory, dims = homes[load.source]
        place = ravel([load.index[dim] for dim in dims], [load.source.shape[dim] for dim in dims])
        row_size = memory.size // shape.teams
        return Load(memory, (slot * row_size + place if shape.adjacent else place * shape.teams + slot,))

    members = [Member(flattened(s.rewritten(Rewriter(on_load=moved)), own), own, aligned) for s, own in rows.items()]
    return Rows(members, shape, None, [memory for memory, _ in homes.values()])
