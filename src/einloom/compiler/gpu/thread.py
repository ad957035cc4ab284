"""What one thread of a GPU kernel sees: its place in the grid, the kernel's arguments, and the points it computes.

Extents and strides become arguments as the code is written, so that other sizes share it. An address that might
leave its buffer is clamped, which lets a thread load first and test its conditions afterwards.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from einloom.compiler.flatten import Flat
from einloom.compiler.gpu.remainder import remainder
from einloom.compiler.lower.halves import convert
from einloom.compiler.lower.point import Frame, Point
from einloom.compiler.plan import GridKernel
from einloom.compiler.stage import Store
from einloom.compiler.target import Target
from einloom.ir.dtype import SIGNED, DType, bool_, int32, int64, uint8, uint32, uint64
from einloom.ir.expr import Apply, Expr, Load
from einloom.ir.graph import Node
from einloom.ir.index import Atom, Axis, Div, Index, Mod, volume
from einloom.ir.loops import POINTER, Builder, Value

THREADS = 256  # in a block
WARP = 32
WIDE_BYTES = 16  # the widest load
SHARED_BYTES = 48 << 10  # what a block may have on any GPU without asking
_NARROW = (1 << 31) - 64  # an index below this is computed in 32 bits


class Grid(Frame):
    """A kernel that is being written. It takes a word for each of `memories`, and then `params`.

    The word of an input that is passed `by_value` is its one element, and that of any other memory its address.
    """

    kernel: Any

    def __init__(self, target: Target, by_value: Container[Node], aligned: bool) -> None:
        self.by_value, self.aligned = by_value, aligned
        self.builder = Builder("kernel", [])
        self.kernel = GridKernel(target, self.builder, THREADS)
        self.memories: dict[Flat, Value] = {}
        self.params: dict[int, Value] = {}
        self.local: dict[Node, Value] = {}  # memory in the block's own storage
        self.changing: set[Node] = set()  # memory that one stage writes and a later one reads
        self.shared_bytes = 0
        self.thread, self.block = (self.builder.effect(op, (), int64) for op in ("thread", "block"))

    def size(self, number: int) -> Value:
        if abs(number) <= 1:
            return self.builder.const(number)
        if number not in self.params:
            self.params[number] = self.builder.parameter(int64)
        return self.params[number]

    def word(self, memory: Node) -> Value:
        assert isinstance(memory, Flat)
        if memory not in self.memories and memory not in self.local:
            self.memories[memory] = self.builder.parameter(int64 if memory.buffer in self.by_value else POINTER)
        return self.local.get(memory) or self.memories[memory]

    def shared(self, count: int, dtype: DType) -> Value:
        """A pointer to memory that the threads of a block share."""
        start = self.shared_bytes
        self.shared_bytes += -(-count * dtype.itemsize // WIDE_BYTES) * WIDE_BYTES
        return self.builder.shared().offset(self.size(start) & -WIDE_BYTES, uint8)

    def barrier(self) -> None:
        self.builder.effect("barrier", ())

    def divided(self, value: Value, divisor: int, limit: int) -> tuple[Value, Value]:
        """The quotient and remainder of a value from 0 up to `limit`. Division is slow, so it multiplies if it can."""
        if divisor == 1:
            return value, self.builder.const(0)
        if limit < 1 << 31:
            shift = 31 + (divisor - 1).bit_length()
            factors = [each.cast(uint32).cast(int64) for each in (value, self.size(-(-(1 << shift) // divisor)))]
            quotient = (factors[0] * factors[1]) >> self.size(shift)
        else:
            quotient = value.apply("quotient", self.size(divisor))
        return quotient, value - quotient * self.size(divisor)

    def finished(self) -> GridKernel:
        self.builder.parameters = [*self.memories.values(), *self.params.values()]
        return self.kernel


def is_wide(index: Index, axis: Axis, width: int) -> bool:
    """Whether `width` neighbours along `axis`, from a multiple of it, are aligned neighbours in memory."""
    others = [scale for atom, scale in index.terms if atom is not axis]
    return index.stride(axis) == 1 and all(number % width == 0 for number in (index.const, *others))


def in_bounds(place: Load) -> bool:
    return place.index[0].low >= 0 and place.index[0].high < place.source.size


@dataclass
class Thread(Point):
    """One point. In a strip, it is one of `width` neighbours `along` an axis, which share their wide loads."""

    frame: Grid
    along: Axis | None = None
    width: int = 1
    fetched: dict[Value, Value] = field(default_factory=dict)

    def placed(self, axes: Sequence[Axis], flat: Value, width: int = 1) -> Thread:
        """The point at a row-major position among `axes`, where the last one counts in steps of `width`."""
        at = dict(self.at)
        for axis in reversed(axes):
            scale = width if axis is axes[-1] else 1
            if axis is axes[0]:
                at[axis] = flat * scale, 0
            else:
                flat, own = self.frame.divided(flat, axis.extent // scale, volume(axes))
                at[axis] = own * scale, 0
        return replace(self, at=at, values={}, along=None, width=1)

    def strip(self, axes: Sequence[Axis], flat: Value, width: int) -> list[Thread]:
        first = self.placed(axes, flat, width)
        if width == 1:
            return [first]
        along, fetched = axes[-1], dict[Value, Value]()
        places = [first.at | {along: (first.at[along][0], lane)} for lane in range(width)]
        return [replace(first, at=at, values={}, along=along, width=width, fetched=fetched) for at in places]

    def split(self, atom: Atom) -> tuple[Value, int]:
        if isinstance(atom, Div | Mod) and atom.inner.low >= 0 and atom.inner.high < _NARROW:
            inner = self.first(atom.inner).cast(uint32)
            return inner.apply("quotient" if isinstance(atom, Div) else "fmod", atom.divisor).cast(int64), 0
        return super().split(atom)

    def addends(self, index: Index) -> tuple[list[Value], int]:
        dtype = int32 if index.low > -_NARROW and index.high < _NARROW else int64
        parts, const = [self.frame.size(index.const).cast(dtype)], 0
        for atom, scale in index.terms:
            (value, offset), factor = self.split(atom), self.frame.size(scale).cast(dtype)
            parts.append(value.cast(dtype) * factor)
            if abs(scale) == 1:
                const += offset * scale
            elif offset:
                parts.append(factor * offset)
        parts.sort(key=lambda part: part.depth)
        return [sum(parts[1:], parts[0]).cast(int64)], const

    def address(self, place: Load) -> Value:
        ((position,), const), memory = self.addends(place.index[0]), place.source
        if not in_bounds(place):  # as an unsigned number, a negative position is past the end
            last = self.frame.size(memory.size - 1).cast(uint64)
            position, const = (position + const).cast(uint64).minimum(last).cast(int64), 0
        return self.frame.word(memory).offset(position, memory.dtype).offset(const, memory.dtype)

    def strip_address(self, place: Load) -> Value | None:
        """Where the whole strip lies, if one access can reach it."""
        along = self.along
        if along and self.frame.aligned and is_wide(place.index[0], along, self.width) and in_bounds(place):
            return self.moved(along, self.at[along][0]).address(place)
        return None

    def load(self, load: Load, changing: bool = False) -> Value:
        grid, memory = self.frame, load.source
        assert isinstance(memory, Flat)
        dtype, changing = memory.dtype, changing or memory in grid.changing
        if memory.buffer in grid.by_value:
            bits = grid.word(memory).cast(SIGNED[dtype.bits])
            value = bits.ne(0) if dtype is bool_ else bits.bitcast(dtype)
        elif address := self.strip_address(load):
            assert self.along is not None
            if address not in self.fetched:
                self.fetched[address] = grid.builder.load(address, dtype, self.width, changing=changing)
            value = self.fetched[address].shuffle(self.fetched[address], [self.at[self.along][1]])
        else:
            value = grid.builder.load(self.address(load), dtype, changing=changing)
        return convert(value, load.dtype, grid.kernel.target)

    def compute(self, expr: Expr) -> Value:
        if isinstance(expr, Apply) and expr.op == "fmod" and expr.dtype.is_floating_point:
            return remainder(*map(self.value, expr.operands))
        return super().compute(expr)


class Writes:
    """The stores of a strip. Making one computes its values, so that many can load before any of them stores.

    With `atomic`, which is "add" or "max", other threads may update the same cells.
    """

    def __init__(self, strip: Sequence[Thread], stores: Iterable[Store], atomic: str | None = None) -> None:
        self.builder, self.atomic = strip[0].frame.builder, atomic
        self.pending: list[tuple[Value, Value, Value | None]] = []
        for store in stores:
            values = [self._value(point, store) for point in strip]
            if not store.conditions and not atomic and (address := strip[0].strip_address(store.place)):
                self.pending.append((address, self.builder.vector(values), None))
            else:
                self.pending += [(p.address(store.place), v, p.holds(store.conditions)) for p, v in zip(strip, values)]

    def _value(self, point: Thread, store: Store) -> Value:
        value = point.value(store.value)
        if store.accumulate and not self.atomic:
            value += point.load(store.place, changing=True)
        return convert(value, store.target.dtype, point.frame.kernel.target)

    def emit(self, test: Value | None = None) -> None:
        with self.builder.when(test or True, sealed=False):
            for address, value, allowed in self.pending:
                with self.builder.when(allowed or True):
                    if self.atomic:
                        self.builder.effect("atomic", (address, value), detail=self.atomic)
                    else:
                        self.builder.store(address, value)
