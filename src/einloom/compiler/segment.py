"""Cuts a stage at the places where its conditions change, so that each part has fewer of them or none.

A concatenation becomes one copy for each piece, and a padded window an interior and its borders.
"""

from __future__ import annotations

from itertools import pairwise

from einloom.compiler.stage import Stage
from einloom.ir.expr import Guard, Reduce
from einloom.ir.index import Axis, Index

MAX_PARTS = 9

Segment = dict[Axis, tuple[int, int]]  # where it starts and ends, along the axes that are cut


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


def segments(stage: Stage, axes: list[Axis]) -> list[Segment]:
    """The parts of a stage, cut along some of `axes`."""
    parts: list[Segment] = [{}]
    for axis in axes if not stage.ordered else []:
        edges = _edges(stage, axis)
        if 2 < len(edges) <= MAX_PARTS // len(parts) + 1:
            parts = [{**part, axis: piece} for part in parts for piece in pairwise(edges)]
    return parts
