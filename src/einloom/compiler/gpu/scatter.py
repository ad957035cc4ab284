"""The kernels for a scatter, in which several points may reach one cell."""

from __future__ import annotations

from dataclasses import replace

from einloom.compiler.gpu.access import FULL_BLOCKS, flattened
from einloom.compiler.gpu.pointwise import Pointwise, Transposing, pointwise
from einloom.compiler.gpu.thread import THREADS
from einloom.compiler.stage import Stage, new_buffer, store
from einloom.ir import expr as ex
from einloom.ir.dtype import int32, int64
from einloom.ir.index import Lookup, indices, ravel, volume

SERIAL_POINTS = 32


def scatter(stage: Stage) -> list[Pointwise | Transposing]:
    """Points that may collide run in order on one thread, if they are few or other axes fill the GPU.

    Otherwise sums are atomic, and of several writes the last one wins, as on the CPU: the points first settle which
    of them that is for each cell.
    """
    (only,), ordered = stage.stores, stage.ordered
    if not ordered:
        return [pointwise(flattened(stage))]
    if volume(ordered) <= SERIAL_POINTS or volume(stage.axes) // volume(ordered) >= FULL_BLOCKS * THREADS:
        return [Pointwise(flattened(stage), serial=ordered)]
    if only.accumulate:
        return [Pointwise(flattened(stage), atomic="add")]

    # A dimension whose axis plays no other part has the same winners at each of its positions.
    tests = only.index + only.conditions
    plain = [a for a in stage.axes if [index.atom for index in tests if a in index.axes] == [a] and a not in ordered]
    dims = [dim for dim, index in enumerate(only.index) if index.atom not in plain]
    axes, cell = tuple(axis for axis in stage.axes if axis not in plain), [only.index[dim] for dim in dims]
    winners = new_buffer([only.target.shape[dim] for dim in dims], int32 if volume(ordered) < 1 << 31 else int64)
    rank = ravel(indices(ordered), [axis.extent for axis in ordered])
    clear, claim = (
        flattened(Stage(axes, (store(winners, cell, value, only.conditions),)))
        for value in (ex.const(0, winners.dtype), ex.position(rank, winners.dtype))
    )
    won = rank - Lookup(winners[cell].cast(int64)).index
    write = replace(stage, stores=(store(only.target, only.index, only.value, (*only.conditions, won)),), ordered=())
    return [Pointwise(clear), Pointwise(claim, atomic="max"), Pointwise(flattened(write))]
