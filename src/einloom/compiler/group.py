"""Gathers stages into kernels, so that what passes between them stays in cache and needs no full-size buffer.

Two groups merge along the axes that every load between them reads unchanged. A pairwise intermediate that would
still cross between kernels is computed again inside each kernel that reads it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from einloom.compiler.access import Schedule
from einloom.compiler.dag import Dag
from einloom.compiler.schedule import choose_schedule
from einloom.compiler.stage import Opaque, Program, Stage, Step, nbytes, new_buffer
from einloom.compiler.target import Target
from einloom.compiler.tiling import TASK_CYCLES, Group, Shared, Tiler, alone, footprint
from einloom.ir.expr import Expr, Load
from einloom.ir.graph import Node
from einloom.ir.index import volume
from einloom.ir.rewrite import Rewriter

MAX_STAGES = 16
KEPT = 8  # a product that many kernels would each compute is stored, up to this many times any ordinary buffer
Unit = Group | Opaque


def _pairwise(program: Program, schedules: dict[Stage, Schedule], kept: set[Node], target: Target) -> set[Node]:
    """The large buffers that are much larger than what they are computed from, and cheap to compute."""
    found: set[Node] = set()
    for stage, schedule in schedules.items():
        size = volume(stage.axes)
        spans = [access.span for access in schedule.accesses if not access.is_store]
        expands = 64 < 64 * max(spans, default=1) <= size
        if schedule.panels:
            sides = [sum(access.span for access in side) for side in (schedule.panels, schedule.broadcast)]
            expands = size >= 4 * sum(sides) and min(sides) >= 128 * volume(stage.over) and volume(stage.over) <= 256
        expands |= any(load.source in found and load.source.size == size for load in stage.loads)
        if expands and not stage.updates:
            found.update(node for node in stage.writes if nbytes(node) > target.level2 and node not in kept)
    return found - program.visible


def common_axes(first: Group, second: Group) -> list[Shared]:
    stores = {each.target: (stage, each) for stage in first.stages for each in stage.stores}
    edges = [
        (*stores[load.source], stage, load) for stage in second.stages for load in stage.loads if load.source in stores
    ]

    def aligned(early: Shared, late: Shared) -> bool:
        return all(
            early[writer].extent == late[reader].extent
            and any(w.atom is early[writer] and r.atom is late[reader] for w, r in zip(store.index, load.index))
            for writer, store, reader, load in edges
        )

    found: list[Shared] = []
    taken = set()
    for early in first.shared:
        for place, late in enumerate(second.shared):
            if place not in taken and aligned(early, late):
                found.append({**early, **late})
                taken.add(place)
                break
    return found


def merge_along_edges(
    dag: Dag[Unit], movable: Collection[Stage], rule: Callable[[Group, Group, Node], Group | None]
) -> list[Unit]:
    """Merges the groups of `movable` stages, across the largest buffers first, and returns the units in order.

    `rule` takes a buffer's writer, its reader and the buffer. It returns the two as one group, or refuses.
    """
    written = {node for stage in movable for node in stage.writes}
    edges = [(node, stage) for stage in movable for node in stage.reads if node in written]
    edges.sort(key=lambda edge: -nbytes(edge[0]))
    refused = set()
    for _ in range(3):  # a merge can clear the way for one that came before it
        for node, reader in edges:
            first, second = dag.writer[node], dag.writer[reader.writes[0]]
            assert isinstance(first, Group) and isinstance(second, Group)
            if first is second or (first, second) in refused or dag.separated(first, second):
                continue
            if merged := rule(first, second, node):
                dag.merge(first, second, merged)
            else:
                refused.add((first, second))
    return dag.items()


def _stream_apart(first: Group, second: Group, target: Target) -> bool:
    """Whether both groups only reduce, and each reads large buffers that the other does not."""
    if not all(stage.over for stage in (*first.stages, *second.stages)):
        return False
    large = [{node for node in group.reads if nbytes(node) > 2 * target.level2} for group in (first, second)]
    return all(large) and large[0].isdisjoint(large[1])


def _merged(first: Group, second: Group, via: Node, pairwise: bool, target: Target) -> Group | None:
    if len(first.stages) + len(second.stages) > MAX_STAGES:
        return None
    follows = first.has_panels and not any(stage.over for stage in second.stages) and second.cycles > 2 * TASK_CYCLES
    near = nbytes(via) <= target.level2 // 2 and not pairwise and not follows
    if near and (first.has_panels or second.has_panels or _stream_apart(first, second, target)):
        return None  # it stays in cache anyway, and a product prefers its own tiles
    if first.has_panels and second.has_panels and first.cycles + second.cycles > 8 * nbytes(via) and not pairwise:
        return None  # the trip through memory is nothing beside two long products
    merged = Group({**first.schedules, **second.schedules}, common_axes(first, second))
    tiler = Tiler(merged, target)
    before = min(Tiler(max(first, second, key=lambda group: group.cycles), target).most_tasks(), tiler.wanted, 8)
    if not merged.shared or tiler.most_tasks() < before:
        return None
    if pairwise:  # anything is better than storing it
        return merged if footprint(tiler.resident, lambda tile: tile.least) <= 64 * target.level2 else None
    # A product that is cut into short pieces of its reduction spends its time on the partial sums.
    packs = any(schedule.panels and volume(schedule.over) >= 128 for schedule in merged.schedules.values())
    smallest = footprint(tiler.resident, lambda tile: tile.extent if packs and tile.reduces else tile.least)
    return merged if smallest <= target.level2 * 0.6 else None


def _gather(program: Program, schedules: dict[Stage, Schedule], pairwise: set[Node], target: Target) -> list[Unit]:
    dag: Dag[Unit] = Dag(alone(step, schedules[step]) if isinstance(step, Stage) else step for step in program.steps)
    return merge_along_edges(
        dag, program.movable, lambda first, second, via: _merged(first, second, via, via in pairwise, target)
    )


def _recomputed(program: Program, units: Sequence[Unit], pairwise: set[Node]) -> tuple[Program, Counter[Stage]]:
    """The program in which each group has its own copy of the stages behind the pairwise buffers it reads.

    It comes with the number of copies of each stage.
    """
    copied: Counter[Stage] = Counter()
    writer = {node: step for step in program.steps for node in step.writes if isinstance(step, Stage)}
    strides = dict(program.strides)
    steps: list[Step] = []
    for unit in units:
        if isinstance(unit, Opaque):
            steps.append(unit)
            continue
        copies: dict[Node, Node] = {node: node for node in unit.writes}

        def private(load: Load, copies: dict[Node, Node] = copies) -> Expr:
            if load.source in pairwise and load.source not in copies:
                original = writer[load.source]
                copied[original] += 1
                for node in original.writes:
                    copies[node] = new_buffer(node.shape, node.dtype)
                    if node in strides:
                        strides[copies[node]] = strides[node]
                steps.append(original.rewritten(Rewriter(on_load=private)))
            return Load(copies.get(load.source, load.source), load.index)

        for stage in unit.stages:
            steps.append(stage.rewritten(Rewriter(on_load=private)))
    return replace(program, strides=strides).pruned(steps), copied


def form_groups(program: Program, target: Target, recompute: bool = True) -> tuple[Program, list[Unit]]:
    stages = [step for step in program.steps if isinstance(step, Stage)]
    schedules = {stage: choose_schedule(stage, program.strides, target) for stage in stages}
    kept: set[Node] = set()
    while True:
        pairwise = _pairwise(program, schedules, kept, target)
        units = _gather(program, schedules, pairwise, target)
        if not recompute or all(pairwise.isdisjoint(unit.reads) for unit in units if isinstance(unit, Group)):
            return program, units
        separate, copied = _recomputed(program, units, pairwise)
        largest = max(map(nbytes, {node for stage in stages for node in stage.reads} - pairwise - kept), default=0)
        costly = [stage for stage, count in copied.items() if count > 2 and schedules[stage].panels]
        if not (more := {node for stage in costly for node in stage.writes if nbytes(node) <= KEPT * largest} - kept):
            return form_groups(separate, target, recompute=False)
        kept |= more
