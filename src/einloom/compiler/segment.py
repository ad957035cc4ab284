"""Cuts a stage at the places where its conditions change, so that each part has fewer of them or none.

A concatenation becomes one copy for each piece, and a padded window an interior and its borders.
"""

from __future__ import annotations

from itertools import pairwise

from einloom.compiler.stage import Stage
from einloom.ir.expr import Guard, Reduce
from einloom.ir.index import Axis, Index
from einloom.ir.rewrite import Rewriter

MAX_PARTS = 9


def conditions_of(stage: Stage) -> list[Index]:
    guards = [part for part in stage.parts if isinstance(part, Guard | Reduce)]
    return list(dict.fromkeys(condition for part in guards for condition in part.conditions))


def _edges(stage: Stage, axis: Axis) -> list[int]:
    """Where along `axis` a condition starts or stops holding for every term of the reduction."""
    found = {0, axis.extent}
    for condition in conditions_of(stage):
        if condition.is_affine and (scale := condition.stride(axis)) and condition.axes <= {axis, *stage.over}:
            worst = condition.without(axis).low
            edge = -(worst // scale) if scale > 0 else worst // -scale + 1
            narrow = len(condition.axes) == 1 or (edge if scale > 0 else axis.extent - edge) <= axis.extent / 4
            found.update([edge] * (narrow and 0 < edge < axis.extent))
    return sorted(found)


def segments(stage: Stage, whole_axes: list[Axis]) -> list[Stage]:
    """The parts of a stage, cut along some of the axes that no tile divides."""
    parts = [stage]
    for axis in whole_axes if not stage.ordered else []:
        edges = _edges(stage, axis)
        if 2 < len(edges) <= MAX_PARTS // len(parts) + 1:
            moves = [Rewriter({axis: Axis(axis.id, end - start).index + start}) for start, end in pairwise(edges)]
            parts = [part.rewritten(move) for part in parts for move in moves]
    return parts
