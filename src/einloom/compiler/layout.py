"""Chooses the memory order of each intermediate, and inserts copies where a fixed order would be slow.

An intermediate is laid out as its producer's loops run, so a choice carries on through later stages.
Guarantees that inputs, outputs and the buffers of scatters and scans stay row-major.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einloom.compiler.access import UNROLLED_TERMS, Access, Schedule, is_far, is_scattered_window, worth_copying
from einloom.compiler.schedule import choose_schedule
from einloom.compiler.stage import (
    Opaque,
    Program,
    Stage,
    Step,
    address,
    dense_strides,
    new_buffer,
    stage,
    store,
)
from einloom.compiler.target import Target
from einloom.ir.expr import Expr, Load, guard
from einloom.ir.graph import Input, Node
from einloom.ir.index import Axis, Index, indices, make_axes, volume, within
from einloom.ir.rewrite import Rewriter


def _innermost(index: Index) -> Axis | None:
    return next((atom for atom, scale in index.terms if isinstance(atom, Axis) and scale == 1), None)


def _preferred_axis(step: Stage, wanted: dict[Node, int]) -> Axis | None:
    return next((_innermost(each.index[wanted[each.target]]) for each in step.stores if each.target in wanted), None)


def _channels(load: Load, step: Stage) -> int | None:
    """If a load reads short windows, the one dimension that the reduction runs along whole."""
    whole = [dim for dim, index in enumerate(load.index) if index.atom in step.over]
    slides = any(1 < volume(index.axes & {*step.over}) < volume(index.axes - {*step.over}) for index in load.index)
    return whole[0] if slides and len(whole) == 1 and load.source.shape[whole[0]] >= 8 else None


def _wanted_dims(steps: Sequence[Step], pinned: set[Node]) -> dict[Node, int]:
    """The dimension to keep contiguous, for buffers that meet a row-major one or a convolution through light stages."""
    wanted = {}
    for node in pinned:
        if long := [dim for dim, extent in enumerate(node.shape) if extent > 1]:
            wanted[node] = long[-1]
    for step in reversed(steps):
        if not isinstance(step, Stage):
            continue
        if volume(step.over) > UNROLLED_TERMS:
            for load in step.loads:
                if (dim := _channels(load, step)) is not None:
                    wanted.setdefault(load.source, dim)
            continue
        inputs = [load for load in step.loads if isinstance(load.source, Input) and len(load.axes) > 1]
        along = (_innermost(address(load, {})) for load in sorted(inputs, key=lambda load: -volume(load.axes)))
        if axis := _preferred_axis(step, wanted) or next(along, None):
            for load in step.loads:
                dims = [dim for dim, index in enumerate(load.index) if index.atom is axis]
                if dims and 4 * load.source.size >= volume(step.axes):
                    wanted.setdefault(load.source, dims[0])
    return wanted


def _order(index: Sequence[Index], loops: Sequence[Axis]) -> list[int]:
    """The dimensions of `index`, in the order of the innermost loop that moves each."""
    depth = {axis: place for place, axis in enumerate(loops)}
    return sorted(range(len(index)), key=lambda dim: max((depth[axis] for axis in index[dim].axes), default=-1))


class _Layouts:
    def __init__(self, program: Program, target: Target) -> None:
        self.target = target
        self.pinned = program.visible
        for step in program.steps:
            if isinstance(step, Opaque):
                self.pinned.update(step.reads + step.writes)
            elif step.updates:
                self.pinned.update([step.updates, *step.writes])
        self.wanted = _wanted_dims(program.steps, self.pinned)
        self.strides: dict[Node, tuple[int, ...]] = {}
        self.steps: list[Step] = []
        self.copies: dict[tuple[object, ...], Node] = {}

    def copied(self, access: Access, loops: Sequence[Axis], padded: bool = False) -> Expr:
        """The same element, from a copy in the order of `loops`."""
        load = access.load
        if access.is_plain or not access.has_dimension(loops[-1]):
            used = [axis for axis in loops if axis in access]
            index, axes = indices(used), make_axes(axis.extent for axis in used)
            inside = [condition for pair in zip(load.index, load.source.shape) for condition in within(*pair)]
            value = Rewriter(dict(zip(used, indices(axes))))(guard(inside, load))
        else:
            order = _order(load.index, loops)
            index, axes = tuple(load.index[dim] for dim in order), make_axes(load.source.shape[d] for d in order)
            value = load.source[[axes[order.index(dim)].index for dim in range(len(order))]]
        if (axes, value) not in self.copies:
            copy = self.copies[axes, value] = new_buffer([axis.extent for axis in axes], load.dtype)
            self.strides[copy] = dense_strides(copy.shape, range(len(axes)), copy.dtype.itemsize * padded)
            self.steps.append(stage(axes, store(copy, indices(axes), value)))
        return self.copies[axes, value][index]

    def reordered_loads(self, step: Stage, schedule: Schedule) -> dict[Expr, Expr]:
        vector, loops = schedule.vector, (*schedule.loops, *schedule.over)
        found: dict[Expr, Expr] = {}
        if vector is None or step.is_copy:
            return found
        for access in schedule.accesses:
            points = volume(step.axes) * (volume(step.over) if access.repeated else 1)
            if access.is_store or (access in schedule.panels and access.is_plain):
                continue  # plain panels are packed tile by tile
            reread = access in schedule.broadcast and access.is_plain and vector.extent >= 8 * schedule.lanes
            if worth_copying(access, vector, points, schedule.lanes):
                found[access.load] = self.copied(access, [*(axis for axis in loops if axis is not vector), vector])
            elif reread and (
                is_far(access, schedule.over, self.target) or access.load.source.dtype is not access.load.dtype
            ):
                found[access.load] = self.copied(access, loops, padded=True)
            elif access in schedule.broadcast and is_scattered_window(access, schedule, points):
                found[access.load] = self.copied(access, loops)
        return found

    def place(self, step: Stage) -> None:
        free = self.pinned.isdisjoint(step.writes)
        prefer = (
            _preferred_axis(step, self.wanted)
            if free and (step.reduction or any(load.children for load in step.loads))
            else None
        )
        schedule = choose_schedule(step, self.strides, self.target, free=free, prefer=prefer)
        if copies := self.reordered_loads(step, schedule):
            step = step.rewritten(Rewriter(known=copies))

        later: list[Step] = []
        stores = list(step.stores)
        for place, (each, access) in enumerate(zip(step.stores, schedule.accesses[-len(stores) :])):
            vector = schedule.vector
            if each.target not in self.pinned:
                self.strides[each.target] = dense_strides(each.target.shape, _order(each.index, schedule.loops))
            elif step.updates or step.is_copy or schedule.woven or vector is None or vector in step.over:
                continue
            elif worth_copying(access, vector, access.span, schedule.lanes):
                staging = new_buffer([axis.extent for axis in schedule.loops], each.value.dtype)
                stores[place] = store(staging, indices(schedule.loops), each.value)
                later.append(stage(step.axes, store(each.target, each.index, staging[indices(schedule.loops)])))
        self.steps += [replace(step, stores=tuple(stores)) if later else step, *later]


def choose_layouts(program: Program, target: Target) -> Program:
    layouts = _Layouts(program, target)
    for step in program.steps:
        if isinstance(step, Stage):
            layouts.place(step)
        else:
            layouts.steps.append(step)
    return replace(program, steps=tuple(layouts.steps), strides=layouts.strides)
