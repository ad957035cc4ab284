"""Rewrites a group for one tile of work: local axes, scratch memory, packed panels and partial reductions."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace

from einloom.compiler.access import Access, Schedule, transposed
from einloom.compiler.flatten import Flat, flat_load, join_axes
from einloom.compiler.schedule import choose_schedule
from einloom.compiler.segment import Segment, conditions_of, segments
from einloom.compiler.stage import Packed, Stage, dense_strides, extent_of, new_buffer, stage, store
from einloom.compiler.target import Target
from einloom.compiler.tiling import Group, Tile, Tiler, alone
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.expr import Expr, Load
from einloom.ir.graph import Input, Node
from einloom.ir.index import (
    ZERO,
    Axis,
    Conditions,
    Index,
    clamp,
    fixed,
    indices,
    make_axes,
    next_id,
    row_major,
    volume,
    weighted,
)
from einloom.ir.reduction import REDUCTIONS
from einloom.ir.rewrite import Rewriter

SEGMENTED_POINTS = 1024  # a smaller stage is not worth the code of several parts
_TILE_IDS = 1000  # above the ids of any stage's own axes


class Cut:
    """The variables through which stages see a tile. `kernel.Span` explains them."""

    def __init__(self, tile: Tile, place: int) -> None:
        self.tile = tile
        first = _TILE_IDS + 5 * place
        self.number, self.origin = Axis(first, max(tile.tasks, 2)), Axis(first + 1, tile.extent)
        self.count = Axis(first + 2, tile.size + 1)
        self.before, self.after = Axis(first + 3, tile.extent), Axis(first + 4, tile.extent)
        self.stepped = tile.size < tile.chunk


@dataclass
class Local:
    """A stage within one tile. An axis with an entry in `extents` is shorter in the last tile."""

    stage: Stage
    schedule: Schedule
    extents: dict[Axis, Index]
    panel: int = 0
    period: int | None = None
    in_bounds: bool = False
    when: Conditions = ()
    padded: list[Flat] = field(default_factory=list)


@dataclass
class Tiled:
    """A group ready to be lifted. `finish` holds the stages that merge the chunks of its reductions."""

    cuts: list[Cut]
    cycles: float
    prologue: list[Local] = field(default_factory=list)
    body: list[Local] = field(default_factory=list)
    scratch: list[Flat] = field(default_factory=list)
    finish: list[Stage] = field(default_factory=list)

    @property
    def tasks(self) -> int:
        return math.prod(cut.tile.tasks for cut in self.cuts)

    def new_scratch(self, length: int, like: Expr | Node) -> Flat:
        self.scratch.append(Flat(new_buffer([length], like.dtype), length))
        return self.scratch[-1]


def _needs_packing(access: Access, local: Local, ragged: bool, target: Target) -> bool:
    vector, axes = local.schedule.vector, [axis for axis in access.address.axes if axis.id < _TILE_IDS]
    assert vector is not None
    if access.step(vector) != 1 or access.load.source.dtype is not access.load.dtype:
        return True
    if target.vector_bytes < 64 and ragged:  # with no mask registers, the last vector needs padding
        return True
    reach = 1 + sum(access.step(axis) * axis.high for axis in axes if axis in local.stage.over or axis is vector)
    one_panel = access.step(local.schedule.over[-1]) <= local.schedule.width(vector)
    return not one_panel and reach * access.load.dtype.itemsize > target.level1


class _Localiser:
    def __init__(
        self, group: Group, strides: Mapping[Node, tuple[int, ...]], outside: Container[Node], target: Target
    ) -> None:
        self.group, self.strides, self.target = group, strides, target
        tiles = Tiler(group, target).choose()
        self.tiled = Tiled([Cut(tile, place) for place, tile in enumerate(tiles)], group.cycles)
        self.private: dict[Node, tuple[Flat, tuple[int, ...], list[Cut | None]]] = {}
        for writer in group.stages:
            cuts: dict[object, Cut] = {cut.tile.axes[writer]: cut for cut in self.tiled.cuts}
            for each in writer.stores:
                if each.target in group.passed and each.target not in outside:
                    self.keep_in_scratch(each.target, [cuts.get(index.atom) for index in each.index])

    def keep_in_scratch(self, node: Node, cuts: list[Cut | None]) -> None:
        shape = [cut.tile.size if cut else extent for cut, extent in zip(cuts, node.shape)]
        whole = self.strides.get(node) or row_major(node.shape)
        order = sorted(range(len(shape)), key=lambda dim: (node.shape[dim] > 1, -whole[dim]))
        strides = dense_strides(shape, order, node.dtype.itemsize)
        self.private[node] = self.tiled.new_scratch(extent_of(shape, strides), node), strides, cuts

    def flat(self, load: Load) -> Expr:
        if load.source not in self.private:
            return flat_load(load, self.strides)
        memory, strides, cuts = self.private[load.source]
        local = [index.without(cut.origin) if cut else index for index, cut in zip(load.index, cuts)]
        return Load(memory, (weighted(local, strides),))

    def add(self, whole: Stage) -> None:
        schedule = self.group.schedules[whole]
        # An axis that is whole in its tile may as well be cut where a condition changes.
        tested = frozenset().union(*(condition.axes for condition in conditions_of(whole)))
        real = [c for c in self.tiled.cuts if c.tile.size < c.tile.extent or c.tile.axes[whole] not in tested]
        cuts = {cut.tile.axes[whole]: cut for cut in real}
        local = {
            axis: Axis(axis.id, cuts[axis].tile.size) if axis in cuts else axis for axis in whole.axes + whole.over
        }
        extents = {local[axis]: cut.count.index for axis, cut in cuts.items() if cut.tile.size > 1}
        to = _Shifter({axis: cut.origin.index + local[axis].index for axis, cut in cuts.items()}, self.flat)
        made = whole.rewritten(to)
        for axis, cut in cuts.items():
            if axis in whole.over:
                made = self.partial(whole, made, cut, to, local)

        def renamed(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
            return tuple(local[axis] for axis in axes if local[axis].extent > 1)

        if schedule.panels and made.reduction:
            assert schedule.vector is not None
            panels = [
                Access(load, load.index[0], True) for a in schedule.panels if isinstance(load := to(a.load), Load)
            ]
            moved = replace(
                schedule,
                loops=renamed(schedule.loops),
                over=renamed(schedule.over),
                vector=local[schedule.vector],
                unroll={local[axis]: factor for axis, factor in schedule.unroll.items()},
                peeled=to.indices(schedule.peeled),
                staggered=schedule.staggered and local[schedule.staggered],
            )
            safe = bool(made.reduction.conditions) and all(
                each.is_inside for each in schedule.accesses if each.repeated
            )
            result = Local(made, moved, extents, in_bounds=safe)
            ragged = schedule.vector.extent % schedule.lanes > 0
            for before, access in zip(schedule.panels, panels):
                reused = volume(whole.axes + whole.over) // volume(before.address.axes)
                worth = access.step(local[schedule.vector]) != 1 or reused >= 64
                aligned = all(
                    cut.tile.size % schedule.lanes == 0 or cut.tile.size == axis.extent
                    for axis, cut in cuts.items()
                    if axis is schedule.vector
                )
                fits = (
                    len(panels) == 1 and aligned and not any(schedule.vector in each.axes for each in schedule.peeled)
                )
                once = before.is_steady or (
                    before.is_plain and self.repacked(access) and before.load.source not in self.group.writes
                )
                if fits and once and before.span > 1:
                    self.read_packed(before, access, schedule, result, cuts, local)
                elif before.is_plain and worth and _needs_packing(access, result, ragged, self.target):
                    self.pack(access, result, before.load.source in self.group.writes)
            self.tiled.body.append(result)
            return
        divisible = [axis for axis in reversed(schedule.loops) if local[axis].extent > 1]
        for segment in segments(whole, divisible if volume(whole.axes) >= SEGMENTED_POINTS else []):
            self.add_segment(made, segment, cuts, local, dict(extents))

    def add_segment(
        self, made: Stage, segment: Segment, cuts: dict[Axis, Cut], local: dict[Axis, Axis], extents: dict[Axis, Index]
    ) -> None:
        """Adds what a tile has of a segment. Conditions simplify while its axes still have their true ranges."""
        into_segment, into_tile, when = {}, {}, []
        for axis, (start, end) in segment.items():
            along = Axis(axis.id, end - start)
            into_segment[local[axis]] = along.index + start
            if cut := cuts.get(axis):
                into_segment[local[axis]] -= cut.origin.index
                ahead, shared = cut.origin.index - start, Axis(axis.id, min(along.extent, cut.tile.size))
                first, last = (clamp(each, fixed(along.extent)) for each in (ahead, ahead + cut.count.index))
                into_tile[along], extents[shared] = first + shared.index, last - first
                when.append(last - first - 1)
        for move in filter(None, (into_segment, into_tile)):
            made = made.rewritten(_Shifter(move))
        made = join_axes(made, extents)
        self.tiled.body.append(Local(made, choose_schedule(made, {}, self.target), extents, when=tuple(when)))

    def repacked(self, access: Access) -> bool:
        """Whether several tasks would each pack the same panels, since none can keep them."""
        stepped = any(cut.stepped and cut.origin in access for cut in self.tiled.cuts)
        return stepped and math.prod(cut.tile.tasks for cut in self.tiled.cuts if cut.origin not in access) >= 3

    def read_packed(
        self,
        whole: Access,
        access: Access,
        schedule: Schedule,
        user: Local,
        cuts: dict[Axis, Cut],
        local: dict[Axis, Axis],
    ) -> None:
        """Has `user` read a whole copy, in panels one vector wide: those suit a register tile of any shape."""
        vector, lanes, source = schedule.vector, schedule.lanes, whole.load.source
        assert vector is not None
        outer = [axis for axis in schedule.loops if axis in whole and axis is not vector]
        terms = [axis for axis in schedule.over if axis in whole]
        shape = [*(axis.extent for axis in outer), -(-vector.extent // lanes), *(axis.extent for axis in terms), lanes]
        own, strides = make_axes(shape), row_major(shape)
        column = own[len(outer)].index * lanes + own[-1].index
        to = Rewriter(
            dict(zip([*outer, vector, *terms], [*indices(own[: len(outer)]), column, *indices(own[len(outer) + 1 :])]))
        )
        element = Input(0, (source.size,), source.dtype)[[to.index(whole.address)]]
        packing = graph.formula(own, ex.guard([vector.extent - 1 - column], element), source.dtype)
        copy = Packed(source.buffer if isinstance(source, Flat) else source, packing)

        def origin(axis: Axis) -> Index:
            return cuts[axis].origin.index if axis in cuts else ZERO

        panel, lane = divmod(local[vector].index, lanes)
        before, after = ([origin(axis) + local[axis].index for axis in axes] for axes in (outer, terms))
        place = weighted([*before, panel, *after, lane], strides) + origin(vector) * volume(terms)
        user.stage = user.stage.rewritten(Rewriter(known={access.load: Load(Flat(copy, copy.size), (place,))}))
        user.panel = lanes
        user.padded.append(Flat(copy, copy.size))

    def pack(self, access: Access, user: Local, changes: bool) -> None:
        """Has `user` read a load from a copy in which each register tile's terms are consecutive."""
        schedule, vector = user.schedule, user.schedule.vector
        assert vector is not None
        width = schedule.width(vector)
        outer = [axis for axis in schedule.loops if axis in access and axis is not vector]
        terms = [axis for axis in schedule.over if axis in access]
        if any(vector in condition.axes for condition in schedule.peeled):  # then vectors start anywhere
            panel, lane, width = ZERO, vector.index, vector.extent
        else:
            panel, lane = divmod(vector.index, width)
            user.panel = width
        shape = [*(axis.extent for axis in outer), panel.high + 1, *(axis.extent for axis in terms), width]
        memory = self.tiled.new_scratch(math.prod(shape), access.load)
        place = Load(memory, (weighted([*indices(outer), panel, *indices(terms), lane], row_major(shape)),))
        user.stage = user.stage.rewritten(Rewriter(known={access.load: place}))

        axes = sorted([*outer, *terms, vector], key=access.step, reverse=True)
        if access.step(vector) > 1 and access.step(axes[-1]) == 1 and axes[-1].extent >= 4:
            copying = transposed(axes, axes[-1], vector, schedule.lanes, along_source=True)
        else:
            loops = (*(axis for axis in axes if axis is not vector), vector)
            copying = Schedule(0, loops, (), vector, schedule.lanes, {vector: schedule.unroll[vector]})
        packer = Local(stage(axes, store(memory, place.index, access.load)), copying, user.extents, user.panel)
        if user.panel:
            user.padded.append(memory)
            packer.padded.append(memory)
        used = [cut.origin in access for cut in self.tiled.cuts]
        if changes or any(cut.stepped and uses for cut, uses in zip(self.tiled.cuts, used)):
            self.tiled.body.append(packer)
        else:
            last = max((place for place, uses in enumerate(used) if uses), default=-1)
            packer.period = math.prod(cut.tile.tasks for cut in self.tiled.cuts[last + 1 :])
            self.tiled.prologue.append(packer)

    def partial(self, whole: Stage, made: Stage, cut: Cut, to: Rewriter, local: dict[Axis, Axis]) -> Stage:
        """Rewrites a stage whose reduction is cut, so that it carries its state from one piece to the next."""
        reduction = whole.reduction
        assert reduction is not None
        loops = self.group.schedules[whole].loops
        state = piece = tuple(to(part) for part in reduction.fields)
        if cut.tile.tasks > 1:  # each chunk keeps its state in its own part of a buffer, for a later stage to merge
            chunk = Axis(next_id(whole.axes + whole.over), cut.tile.tasks)
            chunks = [new_buffer([chunk.extent, *(axis.extent for axis in loops)], part.dtype) for part in piece]
            homes = [to(buffer[indices([cut.number, *loops])]) for buffer in chunks]
            term = [buffer[indices([chunk, *loops])] for buffer in chunks]
            merged = {part: ex.reduce(part.op, [chunk], term, (), part.field) for part in reduction.fields}
            self.tiled.finish.append(whole.rewritten(Rewriter(known=dict(merged.items()))))
        else:
            axes = [local[axis] for axis in loops]
            place = weighted(indices(axes), row_major([axis.extent for axis in axes]))
            homes = [self.tiled.new_scratch(volume(axes), part)[[place]] for part in piece if cut.stepped]
        if cut.stepped:
            started = (cut.before.index - 1,)
            so_far = tuple(
                ex.holds(started).where(ex.guard(started, home), neutral)
                for home, neutral in zip(homes, ex.neutral(reduction.op, piece))
            )
            state = REDUCTIONS[reduction.op].merge(so_far, piece)
        unfinished = (cut.after.index - 1,) if cut.tile.tasks == 1 else ()
        stores = [
            store(at.source, at.index, part, unfinished) for at, part in zip(homes, state) if isinstance(at, Load)
        ]
        if cut.tile.tasks == 1:
            finish, last = Rewriter(known=dict(zip(piece, state))), (-cut.after.index,) if cut.stepped else ()
            stores += [store(each.target, each.index, finish(each.value), last) for each in made.stores]
        return Stage(made.axes, tuple(stores))


class _Shifter(Rewriter):
    """Moves axes to the origins of tiles. The origins are not loops of the stage."""

    def loops(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(axis for axis in super().loops(axes) if axis.id < _TILE_IDS)


def localise(group: Group, strides: Mapping[Node, tuple[int, ...]], outside: Container[Node], target: Target) -> Tiled:
    """`outside` holds the buffers that anything beyond the group reads."""
    if len(group.stages) == 1:  # with no neighbour to agree with, axes can join before they are tiled
        only = join_axes(group.stages[0].rewritten(Rewriter(on_load=lambda load: flat_load(load, strides))), {})
        group = alone(only, choose_schedule(only, {}, target))
    localiser = _Localiser(group, strides, outside, target)
    for each in group.stages:
        localiser.add(each)
    return localiser.tiled
