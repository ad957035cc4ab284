"""Packs the panels of a register tile, so that it reads them in order: once in memory, or in each thread's scratch."""

from __future__ import annotations

import math
from typing import NamedTuple

from einloom.compiler.access import Access, Schedule, transposed
from einloom.compiler.flatten import Flat
from einloom.compiler.stage import Packed, Stage, stage, store
from einloom.compiler.target import Target
from einloom.compiler.tiled import TILE_IDS, Cut, Local, Tiled
from einloom.compiler.tiling import Group
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.expr import Load
from einloom.ir.graph import Input
from einloom.ir.index import (
    ZERO,
    Axis,
    Index,
    indices,
    make_axes,
    row_major,
    volume,
    weighted,
)
from einloom.ir.rewrite import Rewriter


class View(NamedTuple):
    """How a stage appears in a tile: the cut along some of its axes, the local twin of each, and its rewriter."""

    cuts: dict[Axis, Cut]
    axes: dict[Axis, Axis]
    to: Rewriter


def _needs_packing(access: Access, local: Local, ragged: bool, target: Target) -> bool:
    vector, axes = local.schedule.vector, [axis for axis in access.address.axes if axis.id < TILE_IDS]
    assert vector is not None
    if access.step(vector) != 1 or access.load.source.dtype is not access.load.dtype:
        return True
    if target.vector_bytes < 64 and ragged:  # with no mask registers, the last vector needs padding
        return True
    reach = 1 + sum(access.step(axis) * axis.high for axis in axes if axis in local.stage.over or axis is vector)
    one_panel = access.step(local.schedule.over[-1]) <= local.schedule.width(vector)
    return not one_panel and reach * access.load.dtype.itemsize > target.level1


def _repacked(tiled: Tiled, access: Access) -> bool:
    """Whether several tasks would each pack the same panels, since none can keep them."""
    stepped = any(cut.stepped and cut.origin in access for cut in tiled.cuts)
    return stepped and math.prod(cut.tile.tasks for cut in tiled.cuts if cut.origin not in access) >= 3


def _read_packed(whole: Access, access: Access, schedule: Schedule, user: Local, view: View) -> None:
    """Has `user` read a whole copy, in panels one vector wide: those suit a register tile of any shape."""
    cuts, local = view.cuts, view.axes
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


def _pack(tiled: Tiled, access: Access, user: Local, changes: bool) -> None:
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
    memory = tiled.new_scratch(math.prod(shape), access.load)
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
    used = [cut.origin in access for cut in tiled.cuts]
    if changes or any(cut.stepped and uses for cut, uses in zip(tiled.cuts, used)):
        tiled.body.append(packer)
    else:
        last = max((place for place, uses in enumerate(used) if uses), default=-1)
        packer.period = math.prod(cut.tile.tasks for cut in tiled.cuts[last + 1 :])
        tiled.prologue.append(packer)


def pack_panels(tiled: Tiled, group: Group, whole: Stage, user: Local, view: View, target: Target) -> None:
    """Has `user`, which is `whole` within a tile, read copies of the panels where that pays."""
    schedule = group.schedules[whole]
    vector, lanes = schedule.vector, schedule.lanes
    assert vector is not None
    aligned = view.axes[vector].extent % lanes == 0 or view.axes[vector].extent == vector.extent
    fits = len(schedule.panels) == 1 and aligned and not any(vector in each.axes for each in schedule.peeled)
    for before in schedule.panels:
        load = view.to(before.load)
        assert isinstance(load, Load)
        access, changes = Access(load, load.index[0], True), before.load.source in group.writes
        worth = access.step(view.axes[vector]) != 1 or volume(whole.axes + whole.over) >= 64 * volume(
            before.address.axes
        )
        once = before.is_steady or (before.is_plain and _repacked(tiled, access) and not changes)
        if fits and once and before.span > 1:
            _read_packed(before, access, schedule, user, view)
        elif before.is_plain and worth and _needs_packing(access, user, vector.extent % lanes > 0, target):
            _pack(tiled, access, user, changes)
