"""Gathers the stages that share their rows into one kernel, so that a row is read from main memory only once."""

from __future__ import annotations

from einloom.compiler.access import Schedule
from einloom.compiler.dag import Dag
from einloom.compiler.gpu.access import FULL_BLOCKS, flattened, outermost_first, places_of
from einloom.compiler.gpu.fold import folded
from einloom.compiler.gpu.rows import leading_member
from einloom.compiler.gpu.tiles import contraction
from einloom.compiler.group import Unit, common_axes, merge_along_edges
from einloom.compiler.stage import Program, Stage
from einloom.compiler.tiling import Group
from einloom.ir.index import Axis, volume

MAX_STAGES = 8
MAX_LOADS = 80  # each brings its own arguments, and a kernel takes at most 512
FEW_POINTS = 1 << 15  # one block does this many in about the time of a launch


class Fold(Group):
    """A contraction and the reduction of its columns."""


def rows_of(group: Group) -> dict[Stage, list[Axis]]:
    """Each stage's axes for the rows of a group, in the order of the first stage's memory."""
    first = group.stages[0]
    by_axis = {shared[first]: shared for shared in group.shared}
    order = outermost_first(by_axis, places_of(flattened(first, list(by_axis))))
    return {stage: [by_axis[axis][stage] for axis in order] for stage in group.stages}


def _merged(first: Group, second: Group) -> Group | None:
    merged = Group({**first.schedules, **second.schedules}, common_axes(first, second))
    reductions = [stage for stage in merged.stages if stage.reduction]
    if not reductions or len(merged.stages) > MAX_STAGES or any(len(s.axes) != len(merged.shared) for s in reductions):
        return None
    if sum(len(stage.loads) for stage in merged.stages) > MAX_LOADS:
        return None
    lead = leading_member(rows_of(merged), aligned=True)
    shape, points = lead.shape(), volume(lead.rows + lead.inner)
    blocks = -(-volume(lead.rows) // shape.teams)
    return merged if blocks >= FULL_BLOCKS // 8 or points <= FEW_POINTS * blocks else None


def form_groups(program: Program) -> list[Unit]:
    dag: Dag[Unit] = Dag(
        Group({step: Schedule(0, step.axes)}, [{step: axis} for axis in step.axes]) if isinstance(step, Stage) else step
        for step in program.steps
    )
    plain = [s for s in program.movable if not (s.ordered or s.is_ragged or s.running)]
    products = {stage: None for stage in plain if stage.reduction and contraction(flattened(stage))}
    movable = {stage: None for stage in plain if stage not in products}
    for product in products:
        first = dag.writer[product.writes[0]]
        if len(dag.children[first]) == 1 and program.visible.isdisjoint(product.writes):
            (second,) = dag.children[first]
            if isinstance(second, Group) and second.stages[0] in movable and folded(product, *second.stages):
                assert isinstance(first, Group)
                dag.merge(first, second, Fold({**first.schedules, **second.schedules}, []))
                del movable[second.stages[0]]
    return merge_along_edges(dag, movable, lambda first, second, _: _merged(first, second))
