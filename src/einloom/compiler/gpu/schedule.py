"""Chooses the kernels for a group. As on the CPU, the choice rests on a stage's structure and never on a name."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import replace
from typing import Protocol

from einloom.compiler.flatten import Flat
from einloom.compiler.gpu.access import flattened
from einloom.compiler.gpu.fold import folded
from einloom.compiler.gpu.group import Fold, rows_of
from einloom.compiler.gpu.pointwise import pointwise
from einloom.compiler.gpu.rows import Member, Rows, chunks_for, fused, lone_member
from einloom.compiler.gpu.running import Running
from einloom.compiler.gpu.scatter import scatter
from einloom.compiler.gpu.select import Selection
from einloom.compiler.gpu.thread import Grid
from einloom.compiler.gpu.tiles import contraction
from einloom.compiler.stage import Stage, new_buffer, store
from einloom.compiler.tiling import Group
from einloom.ir import expr as ex
from einloom.ir.graph import Node
from einloom.ir.index import Axis, indices, next_id, ravel, volume
from einloom.ir.rewrite import Rewriter


class Schedule(Protocol):
    def write(self, grid: Grid) -> tuple[int, str]:
        """Writes the kernel. Gives its number of blocks, and a line for `explain`."""


def _in_chunks(stage: Stage, axes: tuple[Axis, ...], count: int) -> tuple[Axis, Stage, Stage]:
    """A new axis, the stage that stores a partial result at each position of it, and the stage that merges those."""
    reduction, chunk = stage.reduction, Axis(next_id(stage.axes + stage.over), count)
    assert reduction is not None
    place, size = ravel(indices([chunk, *axes]), [each.extent for each in (chunk, *axes)]), count * volume(axes)
    memories = [Flat(new_buffer([size], part.dtype), size) for part in reduction.fields]
    partial = Stage((chunk, *stage.axes), tuple(store(m, [place], part) for m, part in zip(memories, reduction.fields)))
    term = [memory[[place]] for memory in memories]
    merged = {part: ex.reduce(part.op, [chunk], term, (), part.field) for part in reduction.fields}
    return chunk, partial, stage.rewritten(Rewriter(known=dict(merged.items())))


def _reduction(stage: Stage, aligned: bool) -> Iterator[Schedule]:
    """A split reduction merges its parts in a second kernel, in a fixed order, so its bits are the same each time."""
    if tiles := contraction(stage):
        if (count := tiles.chunks()) == 1:
            yield tiles
            return
        chunk, partial, finish = _in_chunks(stage, (*tiles.batch, *tiles.sides[0].axes, *tiles.sides[1].axes), count)
        yield replace(tiles, stage=partial, batch=(chunk, *tiles.batch), chunk=chunk)
    else:
        member = lone_member(stage, aligned)
        if (count := chunks_for(member)) == 1:
            yield Rows([member], member.shape())
            return
        chunk, partial, finish = _in_chunks(stage, member.rows, count)
        yield Rows([Member(partial, (chunk, *member.rows), aligned)], member.shape(), chunk)
    yield _merging(finish, aligned)


def _merging(stage: Stage, aligned: bool) -> Schedule:
    if not stage.reduction:  # there was only one part
        return pointwise(flattened(stage))
    member = lone_member(flattened(stage), aligned)
    return Rows([member], member.shape())


def schedules(group: Group, outside: Container[Node], aligned: bool) -> list[Schedule]:
    """The kernels, in order. `outside` holds the buffers that anything beyond the group reads."""
    if isinstance(group, Fold) and (found := folded(*group.stages)):
        tiles, reader = found
        _, partial, finish = _in_chunks(reader, (*tiles.batch, *tiles.sides[0].axes), tiles.sides[1].tiles)
        return [replace(tiles, fold=partial), _merging(finish, aligned)]
    if len(group.stages) > 1:
        return [fused(rows_of(group), outside, aligned)]
    if group.stages[0].updates:
        return [*scatter(group.stages[0])]
    stage = flattened(group.stages[0])
    if stage.running:
        return [Running(stage, *stage.running)]
    if stage.selects:
        return [Selection(stage)]
    return list(_reduction(stage, aligned)) if stage.reduction else [pointwise(stage)]
