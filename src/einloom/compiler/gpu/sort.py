"""The kernels that sort rows: a bitonic network, whose near exchanges happen in shared memory.

Every comparison puts the smaller entry first, because the first step of each merge mirrors one half. A row can then
be taken as padded to a power of two with entries that never move, and so need no memory.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from einloom.compiler.flatten import Flat
from einloom.compiler.gpu.access import power_above
from einloom.compiler.gpu.pointwise import Pointwise
from einloom.compiler.gpu.thread import THREADS, Grid
from einloom.compiler.stage import new_buffer, stage, store
from einloom.ir import order
from einloom.ir.dtype import bool_, int64
from einloom.ir.graph import Host, Node
from einloom.ir.index import Axis
from einloom.ir.loops import Value

PIECE = 2048  # the entries that a block sorts in shared memory


@dataclass(frozen=True)
class _Pass:
    """`fields` hold the keys and, to make the order stable, perhaps their positions."""

    rows: int
    length: int
    fields: tuple[Flat, ...]

    @property
    def padded(self) -> int:
        return power_above(self.length)

    def place(self, grid: Grid, number: Value) -> tuple[Value, Value, Value]:
        """For an entry of the padded rows: whether it is there, its position in its row, and its place in memory."""
        row, position = number >> grid.size(self.padded.bit_length() - 1), number & grid.size(self.padded - 1)
        present = (row < grid.size(self.rows)) & (position < grid.size(self.length))
        return present, position, row * grid.size(self.length) + position

    def exchange(self, grid: Grid, memories: list[Value], first: Value, second: Value) -> None:
        builder, dtypes = grid.builder, [each.dtype for each in self.fields]
        cells = [[memory.offset(at, dtype) for memory, dtype in zip(memories, dtypes)] for at in (first, second)]
        a, b = ([builder.load(cell, dtype, changing=True) for cell, dtype in zip(own, dtypes)] for own in cells)
        with builder.when((b[0] < a[0]) | (b[0].eq(a[0]) & (b[-1] < a[-1]))):
            for cell, value in zip(cells[0] + cells[1], b + a):
                builder.store(cell, value)


def _pair(number: Value, distance: Value, mirrors: Value) -> tuple[Value, Value]:
    first = number + (number & -distance)
    return first, first ^ mirrors.where(2 * distance - 1, distance)


@dataclass(frozen=True)
class Near(_Pass):
    """With a `source`, sorts each piece of it. Without, finishes a merge whose far steps are done."""

    source: Flat | None = None

    def write(self, grid: Grid) -> tuple[int, str]:
        builder, piece = grid.builder, min(PIECE, max(self.padded, 2 * THREADS))
        local, size = [grid.shared(piece, each.dtype) for each in self.fields], grid.size(piece)
        with builder.loop(grid.thread, size, THREADS) as loop:
            present, position, place = self.place(grid, grid.block * size + loop.counter)
            for each, memory in zip(self.fields, local):
                value = position
                if not self.source or each is self.fields[0]:
                    address = grid.word(self.source or each).offset(present.where(place, 0), each.dtype)
                    value = builder.load(address, each.dtype, changing=True)
                builder.store(memory.offset(loop.counter, each.dtype), present.where(value, each.dtype.highest))
        grid.barrier()
        levels = min(piece, self.padded).bit_length() - 1
        with builder.loop(0 if self.source else grid.size(levels - 1), grid.size(levels)) as merges:  # noqa: SIM117
            with builder.loop(0, merges.counter + 1) as steps:
                distance = builder.const(1) << (merges.counter - steps.counter)
                mirrors = steps.counter.eq(0) & bool(self.source)
                with builder.loop(grid.thread, size >> 1, THREADS) as pairs:
                    self.exchange(grid, local, *_pair(pairs.counter, distance, mirrors))
                grid.barrier()
        with builder.loop(grid.thread, size, THREADS) as loop:
            present, _, place = self.place(grid, grid.block * size + loop.counter)
            with builder.when(present):
                for each, memory in zip(self.fields, local):
                    value = builder.load(memory.offset(loop.counter, each.dtype), each.dtype, changing=True)
                    builder.store(grid.word(each).offset(place, each.dtype), value)
        summary = f"{'sort' if self.source else 'merge'} [{self.rows}, {self.length}] in pieces of {piece}"
        return -(-self.rows * self.padded // piece), summary


@dataclass(frozen=True)
class Far(_Pass):
    """One step of a merge, between entries of different pieces."""

    distance: int
    mirrors: bool

    def write(self, grid: Grid) -> tuple[int, str]:
        number, mirrors = grid.block * THREADS + grid.thread, grid.builder.const(self.mirrors, bool_)
        (_, _, first), (present, _, second) = (
            self.place(grid, each) for each in _pair(number, grid.size(self.distance), mirrors)
        )
        with grid.builder.when(present):
            self.exchange(grid, [grid.word(each) for each in self.fields], first, second)
        return self.rows * self.padded // (2 * THREADS), f"merge [{self.rows}, {self.length}] at {self.distance} apart"


def sorting(host: Host, operand: Node, result: Node) -> list[Near | Far | Pointwise] | None:
    """The kernels for a host call, if it is one that sorts."""
    if host.function not in (order.sort, order.argsort) or operand.dtype is bool_:
        return None
    (rank,), length, size = host.options, operand.shape[-1], operand.size
    dtypes = [operand.dtype, int64] if host.function is order.argsort else [operand.dtype]
    fields = [Flat(new_buffer([size], dtype), size) for dtype in dtypes]
    if rank is None:
        fields[-1] = Flat(result, size)
    near = Near(size // length, length, tuple(fields))
    passes: list[Near | Far | Pointwise] = [replace(near, source=Flat(operand, size))]
    for top in range(PIECE.bit_length() - 1, near.padded.bit_length() - 1):
        distances = [1 << level for level in range(top, PIECE.bit_length() - 2, -1)]
        passes += [*(Far(near.rows, length, near.fields, each, each == 1 << top) for each in distances), near]
    if rank is not None:
        row = Axis(0, near.rows)
        chosen = store(Flat(result, near.rows), [row.index], fields[-1][[row.index * length + rank]])
        passes.append(Pointwise(stage([row], chosen)))
    return passes
