"""Register tiles, for any reduction in which one load is shared by the rows and another by the columns."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from einloom.compiler.access import (
    TRANSPOSE_COST,
    Access,
    Schedule,
    is_far,
    last_passes,
    vector_cost,
)
from einloom.compiler.stage import is_inside
from einloom.compiler.workload import Workload
from einloom.ir.index import Axis, Conditions


def register_tiles(job: Workload) -> Iterator[Schedule]:
    streams = [access for access in job.loads if access.repeated]
    for vector in job.stage.axes:
        broadcast = [access for access in streams if vector not in access and access.address.axes]
        for row in job.stage.axes:
            panels = [access for access in streams if vector in access and row not in access]
            if panels and any(row in access for access in broadcast):
                yield _register_tile(job, vector, row, broadcast, panels)


def _term_order(job: Workload, guide: Access) -> list[Axis]:
    """The reduced axes in the order of the largest broadcast load, unless that leaves a short loop innermost."""
    over = sorted(job.stage.over, key=lambda axis: guide.step(axis) or math.inf, reverse=True)
    if over[-1].extent < 8:
        over.append(over.pop(over.index(max(reversed(over), key=lambda axis: axis.extent))))
    return over


def _around(job: Workload, vector: Axis, row: Axis, over: list[Axis]) -> Conditions:
    """The conditions on the rows, if all can be tested around a long innermost loop, where they cost little."""
    assert job.stage.reduction is not None
    found = tuple(
        each
        for each in job.stage.reduction.conditions
        if each.stride(row) and each.axes.isdisjoint([vector, over[-1]]) and over[-1].extent >= 16
    )
    return found if len(found) == sum(row in each.axes for each in job.conditions) else ()


def _diagonals(job: Workload, vector: Axis, over: list[Axis]) -> Conditions:
    """Diagonals are cheap: one across the outputs is applied afterwards, and one across the rows bounds their loops."""
    assert job.stage.reduction is not None
    inside = all(is_inside(access.load) for access in job.loads if access.repeated)
    return tuple(
        each
        for each in job.stage.reduction.conditions
        if (inside and each.axes.isdisjoint(over))
        or (vector not in each.axes and each.stride(over[-1]) and over[-1].extent >= 32)
    )


def _register_tile(job: Workload, vector: Axis, row: Axis, broadcast: list[Access], panels: list[Access]) -> Schedule:
    assert job.stage.reduction is not None
    lanes, fields = job.lanes, len(job.stage.reduction.term)
    columns, peeled_columns = job.interior(vector)
    guide = max(broadcast, key=lambda access: access.span)
    over = _term_order(job, guide)
    around = _around(job, vector, row, over)
    rows, peeled_rows = (row.extent, ()) if around else job.interior(row)
    peeled = tuple(dict.fromkeys(peeled_columns + peeled_rows))
    diagonal = _diagonals(job, vector, over)
    work = job.term_cost + 2 * (job.masked(vector, peeled + diagonal) + job.masked(row, peeled + around + diagonal))
    own = [a for a in job.loads if a.repeated and a not in (*broadcast, *panels) and a.address.axes]
    held = sum(a.address.axes.isdisjoint(over) and row in a for a in own)  # in a register, beside each sum
    private = len(own) - held
    gathers = [access for access in panels if access.step(vector) > 1 and not access.copyable(vector)]
    panel_loads = len(panels) + sum(2 * vector_cost(access, vector, lanes) for access in gathers)
    panel_loads += 3 * len(peeled_columns)  # windows along the vector axis load unaligned

    # A broadcast that is near neither the next row's nor the next term's has a cache line to itself.
    scattered = sum(min(access.step(row), access.step(over[-1])) > 4 for access in broadcast)

    def step(height: int, width: int) -> float:
        loads = (len(broadcast) + 2 * scattered) * height + panel_loads * width + private * height * width
        # The bounds: arithmetic, loads, panels that stream from the second cache level, and latency.
        tile = max(work * height * width / 2, loads / 2, 1.8 * width, 4.5) + loads / 8 + 0.5
        tile += bool(around) * (height * width + 12) / over[-1].extent
        return tile + (height * width * (2 + job.output_cost / 2) + 20) / job.terms

    def shorter(height: int) -> int:
        """How many tiles give up a row. That doubles the code, so it is for the short sides of images."""
        spare = -rows % height
        return spare if len(over) > 1 and not peeled_rows and rows / 20 <= spare <= -(-rows // height) else 0

    def total(shape: tuple[int, int]) -> float:
        height, width = shape
        other = height - 1 if shorter(height) else 1
        tall, wide = rows // height if peeled_rows else -(-rows // height), columns // (width * lanes)
        if peeled_columns:
            last = (1,) * -(-(vector.extent - wide * width * lanes) // lanes)
        else:
            last = last_passes(columns, lanes, width)
            wide -= len(last) == 2
        whole, rest = (wide * step(h, width) + sum(1.05 * step(h, w) for w in last) for h in (height, other))
        return (tall - shorter(height)) * whole + (shorter(height) or max(row.extent - tall * height, 0)) * rest

    # Each row needs an address register, unless the rows are adjacent.
    adjacent = not around and all(access.step(row) <= 1 for access in broadcast)
    # Without mask registers and broadcast operands, a short term needs room for its tests and its constants.
    roomy = job.target.vector_bytes == 64 or (work == 2 and job.fused) or work > 6
    spare = job.target.registers - len(broadcast) - (work > 1) * (1 if roomy else 3)
    shapes = [
        (height, width)
        for width in range(1, 5)
        for height in range(1, min(12, rows) + 1)
        if (height <= 8 or (adjacent and (peeled_rows or rows % height == 0)))
        and (height * (fields + held) + len(panels)) * width <= spare
        and height * width * work <= 192
    ]
    height, width = min(shapes or [(1, 1)], key=total)
    cycles = total((height, width)) * job.terms * job.outputs / (vector.extent * row.extent)
    turned = [a.span for a in panels if a.step(vector) > 1 and not a.is_steady]
    turned += [a.span for a in broadcast if a.is_plain and is_far(a, over, job.target)]
    turned += [job.outputs for a in job.fixed if not a.repeated and a.step(vector) > 1]
    cycles += (sum(turned) * TRANSPOSE_COST + sum(a.span for a in panels if not a.is_steady)) / lanes

    others = job.by_stride(tuple(axis for axis in job.stage.axes if axis is not vector), guide)
    loops = sorted(others, key=lambda axis: not any(axis in access for access in panels))
    unroll = {vector: width, row: height}
    found = Schedule(cycles, (*loops, vector), tuple(over), vector, lanes, unroll, peeled)
    staggered = row if shorter(height) else None
    return replace(found, panels=tuple(panels), broadcast=tuple(broadcast), staggered=staggered)
