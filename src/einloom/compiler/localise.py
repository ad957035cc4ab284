"""Rewrites a group for one tile of work: local axes, scratch memory, segments and partial reductions."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace

from einloom.compiler.flatten import Flat, flat_load, join_axes
from einloom.compiler.panels import View, pack_panels
from einloom.compiler.schedule import choose_schedule
from einloom.compiler.segment import Segment, conditions_of, segments
from einloom.compiler.stage import Stage, dense_strides, extent_of, is_inside, new_buffer, store
from einloom.compiler.target import Target
from einloom.compiler.tiled import TILE_IDS, Cut, Local, Tiled
from einloom.compiler.tiling import Group, Tiler, alone
from einloom.ir import expr as ex
from einloom.ir.expr import Expr, Load
from einloom.ir.graph import Node
from einloom.ir.index import (
    Axis,
    Index,
    clamp,
    fixed,
    indices,
    next_id,
    row_major,
    volume,
    weighted,
)
from einloom.ir.reduction import REDUCTIONS
from einloom.ir.rewrite import Rewriter

SEGMENTED_POINTS = 1024  # a smaller stage is not worth the code of several parts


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
            moved = replace(
                schedule,
                loops=renamed(schedule.loops),
                over=renamed(schedule.over),
                vector=local[schedule.vector],
                unroll={local[axis]: factor for axis, factor in schedule.unroll.items()},
                peeled=to.indices(schedule.peeled),
                staggered=schedule.staggered and local[schedule.staggered],
            )
            inside = all(is_inside(each.load) for each in schedule.accesses if each.repeated)
            product = Local(made, moved, extents, in_bounds=inside and bool(made.reduction.conditions))
            pack_panels(self.tiled, self.group, whole, product, View(cuts, local, to), self.target)
            self.tiled.body.append(product)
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
        return tuple(axis for axis in super().loops(axes) if axis.id < TILE_IDS)


def localise(group: Group, strides: Mapping[Node, tuple[int, ...]], outside: Container[Node], target: Target) -> Tiled:
    """`outside` holds the buffers that anything beyond the group reads."""
    if len(group.stages) == 1:  # with no neighbour to agree with, axes can join before they are tiled
        only = join_axes(group.stages[0].rewritten(Rewriter(on_load=lambda load: flat_load(load, strides))), {})
        group = alone(only, choose_schedule(only, {}, target))
    localiser = _Localiser(group, strides, outside, target)
    for each in group.stages:
        localiser.add(each)
    return localiser.tiled
