"""How a stage meets memory, what that costs, and the record of how its loops run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from einloom.compiler.stage import is_inside
from einloom.compiler.target import Target
from einloom.ir.expr import Load
from einloom.ir.index import Axis, Conditions, Index, volume

SHUFFLED_STRIDE = 4  # the longest stride that wide loads and a shuffle serve better than a gather
TRANSPOSE_COST = 5  # for each vector
UNROLLED_TERMS = 9
MISPREDICTION = 20  # at the end of a loop whose length the data decide
SHORT_RUN = 16  # the average length up to which that matters


@dataclass(frozen=True)
class Access:
    load: Load
    address: Index
    repeated: bool  # once for each term of the reduction, not once for each output
    is_store: bool = False

    @cached_property
    def span(self) -> int:
        return min(volume(self.address.axes), self.load.source.size)

    def __contains__(self, axis: Axis) -> bool:
        return axis in self.address.axes

    def step(self, axis: Axis) -> float:
        stride = self.address.stride(axis)
        return math.inf if stride is None else abs(stride)

    @property
    def is_steady(self) -> bool:
        """Whether a packed copy of what it reads can be kept from call to call."""
        return self.load.source.is_steady and self.is_plain

    @cached_property
    def is_plain(self) -> bool:
        """Whether each point of its axes reads an element of its own, in bounds: a copy is then no larger."""
        reach = self.address.high - self.address.low + 1
        return self.address.is_affine and is_inside(self.load) and volume(self.address.axes) <= reach

    def has_dimension(self, axis: Axis) -> bool:
        """Whether `axis` is one dimension of the source, so that permuting the source can make it contiguous."""
        return [index.atom for index in self.load.index if axis in index.axes] == [axis]

    def copyable(self, axis: Axis) -> bool:
        """Whether a copy in another order, and not much larger, would make `axis` contiguous."""
        compact = self.address.is_affine and volume(self.address.axes) <= 2 * self.load.source.size
        return compact or self.has_dimension(axis)


@dataclass(frozen=True)
class Schedule:
    """`unroll` counts vectors for the `vector` axis, and rows for any other.

    `peeled` conditions are left out of the loop's interior. In a register tile, `panels` are the loads that the
    rows share. A `transposed` stage copies square blocks through registers, and a `woven` one shuffles
    its unrolled rows together. The last tiles along a `staggered` axis have one row fewer, so that none is left short.
    """

    cycles: float
    loops: tuple[Axis, ...]
    over: tuple[Axis, ...] = ()
    vector: Axis | None = None
    lanes: int = 1
    unroll: Mapping[Axis, int] = field(default_factory=dict)
    peeled: Conditions = ()
    panels: tuple[Access, ...] = ()
    broadcast: tuple[Access, ...] = ()
    transposed: bool = False
    accesses: tuple[Access, ...] = ()
    woven: bool = False
    staggered: Axis | None = None

    def width(self, axis: Axis) -> int:
        """How many positions of `axis` one pass of the loop covers."""
        return self.unroll.get(axis, 1) * (self.lanes if axis is self.vector else 1)


def last_passes(length: int, lanes: int, unroll: int) -> tuple[int, ...]:
    """How many vectors each pass takes that ends a row of register tiles.

    A lone vector has too few sums to hide their latency, so it shares with the pass before.
    """
    left = -(-(length % (unroll * lanes)) // lanes)
    if left == 1 and unroll > 2 and length > unroll * lanes:
        return (unroll + 2) // 2, (unroll + 1) // 2
    return (left,) if left else ()


def vector_cost(access: Access, axis: Axis, lanes: int) -> float:
    step = access.step(axis)
    if step <= 1:
        return 1.2 if step else 0.2
    return 1.5 * step if step <= SHUFFLED_STRIDE and not access.is_store else 1.5 * lanes


def worth_copying(access: Access, axis: Axis, points: int, lanes: int) -> bool:
    """Whether to transpose a load or a store in a stage of its own, where `points` touch it."""
    contiguous = [other for other in access.address.axes if access.step(other) == 1]
    if access.step(axis) <= 1 or not access.copyable(axis) or access.span < 256:
        return False
    blockwise = access.is_plain and any(other.extent >= 4 for other in contiguous) and axis.extent >= 4
    copy = access.span * (TRANSPOSE_COST / lanes if blockwise else 1.5)
    return copy + points * 1.2 / lanes < points * vector_cost(access, axis, lanes) / lanes


def is_far(access: Access, over: Sequence[Axis], target: Target) -> bool:
    """Whether a broadcast load meets a new cache line for each term, and lines that share cache sets."""
    size = access.load.dtype.itemsize
    return access.step(over[-1]) * size >= 256 and access.span * size > target.level2 // 2 and volume(over) >= 128


def is_scattered_window(access: Access, schedule: Schedule, points: int) -> bool:
    """Whether a register tile's windows crowd the cache with a line for each term, so that a copy pays."""
    inner = schedule.over[-1]
    if access.is_plain or not access.has_dimension(inner) or points < 128 * access.load.source.size:
        return False
    stride = int(access.step(inner)) * access.load.dtype.itemsize
    sharing = max(math.gcd(stride, 4096) // 64, 1)  # such strides reach only some of the cache's sets
    return stride >= 256 and inner.extent >= 16 and inner.extent * sharing >= 128


def transposed(axes: list[Axis], row: Axis, vector: Axis, lanes: int, along_source: bool) -> Schedule:
    """The copy of an array that is contiguous along `row` to one that is contiguous along `vector`.

    Only one side can be streamed in long runs, and that should be the one that is farther from the cache.
    """
    lanes = min(lanes, 16, 1 << (max(row.extent, vector.extent) - 1).bit_length())
    loops = (*(axis for axis in axes if axis not in (row, vector)), *((vector, row) if along_source else (row, vector)))
    blocks = volume(loops[:-2]) * -(-row.extent // lanes) * -(-vector.extent // lanes)
    return Schedule(blocks * lanes * 3.0, loops, (), vector, lanes, {vector: 1, row: lanes}, transposed=True)
