"""Evaluates expressions at one point of a loop nest, or at one vector of points."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from einloom.compiler.access import SHUFFLED_STRIDE
from einloom.compiler.kernel import Kernel, Level, Param, Pointer, Scaled
from einloom.compiler.lower.halves import convert
from einloom.compiler.lower.maths import FUNCTIONS
from einloom.compiler.stage import Store, moves
from einloom.ir.dtype import DType, bool_, int32, int64, uint8
from einloom.ir.expr import Apply, Const, Expr, Guard, Load, Position
from einloom.ir.graph import Node
from einloom.ir.index import Atom, Axis, Clamp, Div, Index, Lookup, Mod
from einloom.ir.loops import POINTER, Builder, Value

PAGE = 4096


class Frame:
    """A kernel's function. Its arguments are a base and an offset for each pointer, then the parameters."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.builder = Builder("kernel", [POINTER, POINTER, POINTER, int64, int64])
        self.bases, self.arguments, self.scratch, self.task, self.previous = self.builder.parameters

    def argument(self, place: int) -> Value:
        return self.builder.fetch(self.arguments.offset(place, int64), int64)

    def param(self, param: Param) -> Value:
        return self.argument(2 * self.kernel.pointers + param.number)

    def pointer(self, pointer: Pointer) -> Value:
        base = self.scratch
        if not pointer.in_scratch:
            base = self.builder.fetch(self.bases.offset(self.argument(2 * pointer.number), POINTER), POINTER)
        return base.offset(self.argument(2 * pointer.number + 1), uint8)


def floor_divide(value: Value, divisor: int) -> Value:
    if divisor & (divisor - 1) == 0:
        return value >> (divisor.bit_length() - 1) if divisor > 1 else value
    sign = value >> (value.dtype.bits - 1)
    return (value ^ sign).apply("quotient", divisor) ^ sign


def both(first: Value | None, second: Value | None) -> Value | None:
    return first & second if first and second else first or second


@dataclass(frozen=True)
class Row:
    """The row `offset` of the register tile that starts at `corner`. It may not be `present` in the last tile."""

    level: Level
    corner: Value
    offset: int
    present: Value | None = None


@dataclass
class Point:
    """Each axis is `at` a value plus a constant. Lanes count along `vector`; `tail` masks those past its end.

    Loads happen only where `predicate` holds. The conditions in `proved` are known to hold, those in `refuted` not to.
    """

    frame: Frame
    at: dict[Axis, tuple[Value, int]]
    panel: int = 0
    vector: Axis | None = None
    lanes: int = 1
    tail: Value | None = None
    predicate: Value | None = None
    proved: frozenset[Index] = frozenset()
    refuted: frozenset[Index] = frozenset()
    values: dict[Expr, Value] = field(default_factory=dict)
    row: Row | None = None
    padded: tuple[Pointer, ...] = ()

    def moved(self, axis: Axis, base: Value, offset: int = 0) -> Point:
        return replace(self, at={**self.at, axis: (base, offset)}, values={})

    def under(self, test: Value | None) -> Point:
        if test is None:
            return self
        return replace(self, predicate=both(self.predicate, test), values=dict(self.values))

    def within(self, memory: Node) -> Point:
        """This point, with no tail if `memory` has room for whole vectors. A mask would take up a register."""
        return replace(self, tail=None) if self.tail and memory in self.padded else self

    def lane_numbers(self, step: int, dtype: DType) -> Value:
        return self.frame.builder.const(tuple(step * lane for lane in range(self.lanes)), dtype, self.lanes)

    def in_panel(self, atom: Atom) -> bool:
        return isinstance(atom, Div | Mod) and atom.divisor == self.panel and atom.inner.atom is self.vector

    def lane_step(self, index: Index) -> int | None:
        """How far `index` moves from one lane to the next, if that is a constant."""
        step = 0
        for atom, scale in index.terms:
            inner = atom.atom if isinstance(atom, Scaled) else atom
            if self.vector not in atom.axes or (self.in_panel(inner) and isinstance(inner, Div)):
                continue
            if atom is not self.vector and not self.in_panel(atom):
                return None
            step += scale
        return step

    def split(self, atom: Atom) -> tuple[Value, int]:
        """An atom in the first lane, or in all if it is not affine along them: a value, and a constant to add."""
        match atom:
            case Axis():
                return self.at[atom]
            case Param():
                return self.frame.param(atom), 0
            case Div() | Mod() if self.vector is not None and self.in_panel(atom):
                base, offset = self.at[self.vector]
                panel = floor_divide(base, self.panel)
                whole, rest = divmod(offset, self.panel)
                return (panel, whole) if isinstance(atom, Div) else (base - panel * self.panel, rest)
            case Div() | Mod():
                inner = self.index(atom.inner)
                quotient = floor_divide(inner, atom.divisor)
                return quotient if isinstance(atom, Div) else inner - quotient * atom.divisor, 0
            case Clamp():
                return self.index(atom.inner).minimum(self.index(atom.limit)).maximum(0), 0
        assert isinstance(atom, Lookup)
        return self.value(atom.expr), 0

    def addends(self, index: Index) -> tuple[list[Value], int]:
        """The terms of an index with the loop invariants first, which lets their sum move out of the loops."""
        builder, parts, const = self.frame.builder, [], index.const
        for atom, scale in index.terms:
            inner = atom.atom if isinstance(atom, Scaled) else atom
            factor = self.frame.param(atom.factor) if isinstance(atom, Scaled) else builder.const(scale)
            value, offset = self.split(inner)
            parts.append(value * factor)
            if inner is atom:
                const += offset * scale
            elif offset:
                parts.append(factor * offset)
            if self.lane_step(index) is None and (
                inner is self.vector or (self.in_panel(inner) and isinstance(inner, Mod))
            ):
                parts.append(self.lane_numbers(1, int64) * factor)
        return sorted(parts, key=lambda part: (part.lanes, part.depth)), const

    def first(self, index: Index) -> Value:
        parts, const = self.addends(index)
        return sum(parts, self.frame.builder.const(const))

    def index(self, index: Index, dtype: DType = int64) -> Value:
        step = self.lane_step(index)
        value = self.first(index).cast(dtype)
        return value + self.lane_numbers(step, dtype) if step else value

    def holds(self, conditions: Iterable[Index]) -> Value | None:
        test = None
        for condition in conditions:
            if condition in self.proved:
                continue
            if step := self.lane_step(condition):  # in 32 bits, which takes half the vectors
                margin = (-self.first(condition)).maximum(-(1 << 30)).minimum(1 << 30).cast(int32)
                test = both(test, self.lane_numbers(step, int32) >= margin)
            else:
                test = both(test, self.first(condition) >= 0)
        return test

    def address(self, place: Load) -> Value:
        assert isinstance(place.source, Pointer)
        parts, const = self.addends(place.index[0])
        address = self.frame.pointer(place.source)
        for part in parts:
            address = address.offset(part, place.source.dtype)
        return address.offset(const, place.source.dtype)

    def read(self, address: Value, dtype: DType, lanes: int, mask: Value | None, changing: bool) -> Value:
        """Consecutive elements. Where the target would load masked ones singly, all are loaded if that is safe:
        within one page, on which the caller has a lane."""
        builder, size = self.frame.builder, self.frame.kernel.target.vector_bytes
        if mask is None or size == 64 or (size == 32 and dtype.itemsize >= 4):
            return builder.load(address, dtype, lanes, mask, changing=changing)
        value = builder.var(builder.const(0, dtype, lanes))
        whole = mask.any() & ((address.cast(int64) & PAGE - 1) <= PAGE - lanes * dtype.itemsize)
        with builder.when(whole):
            value.set(builder.load(address, dtype, lanes, changing=changing))
        with builder.when(~whole):
            value.set(builder.load(address, dtype, lanes, mask, changing=changing))
        return value.get()

    def load(self, load: Load, changing: bool = False) -> Value:
        return convert(self.elements(load, changing), load.dtype, self.frame.kernel.target)

    def elements(self, load: Load, changing: bool = False) -> Value:
        """What a load reads, as it is stored."""
        assert isinstance(load.source, Pointer)
        builder, dtype, lanes = self.frame.builder, load.source.dtype, self.lanes
        step, mask = self.lane_step(load.index[0]), both(self.within(load.source).tail, self.predicate)
        if mask is None and (step is None or abs(step) > SHUFFLED_STRIDE) and self.gathers_by_lane(load):
            assert self.vector is not None
            base, offset = self.at[self.vector]
            singles = [replace(self.moved(self.vector, base, offset + n), vector=None, lanes=1) for n in range(lanes)]
            return builder.vector([point.elements(load, changing) for point in singles])
        address = self.address(load)
        if self.predicate and mask and address.lanes == 1:
            # The start of the buffer is always there to read. Even a masked load is slow from an unmapped page.
            address = mask.any().where(address, self.frame.pointer(load.source))
        if step == 0 or (step is None and address.lanes == 1):
            value = builder.load(address, dtype, changing=changing)
        elif step == 1:
            value = self.read(address, dtype, lanes, mask, changing)
        elif step is not None and abs(step) <= SHUFFLED_STRIDE:
            size, lowest = abs(step), min(0, step * (lanes - 1))
            picks = [step * lane - lowest for lane in range(lanes)]
            active, absent = (mask or builder.const(True, bool_)).spread(lanes), builder.const(False, bool_, lanes)
            wanted = [picks.index(place) if place in picks else lanes for place in range(lanes * size)]
            wide_mask = active.shuffle(absent, wanted) if mask or size > 1 else None
            wide = self.read(address.offset(lowest, dtype), dtype, lanes * size, wide_mask, changing)
            value = wide.shuffle(wide, picks)
        else:
            address = address.offset(self.lane_numbers(step, int64), dtype) if step else address
            value = builder.load(address, dtype, lanes, mask, changing=changing)
        return value

    def gathers_by_lane(self, load: Load) -> bool:
        """Whether to work out each lane's address alone. Before AVX-512, LLVM would take a vector of them apart."""
        simple = self.vector in load.axes and not self.panel and not load.children
        return simple and self.lanes > 1 and self.frame.kernel.target.vector_bytes < 64

    def value(self, expr: Expr) -> Value:
        if expr not in self.values:
            self.values[expr] = self.compute(expr)
        return self.values[expr]

    def compute(self, expr: Expr) -> Value:
        builder, target = self.frame.builder, self.frame.kernel.target
        match expr:
            case Apply(op="cast"):
                return convert(self.value(expr.operands[0]), expr.dtype, target)
            case Apply(op="ahead", operands=(here, Load() as later)):
                self.prefetch(later)
                return self.value(here)
            case Apply(op="bitcast"):
                return self.value(expr.operands[0]).bitcast(expr.dtype)
            case Apply():
                operands = [self.value(operand) for operand in expr.operands]
                return (
                    FUNCTIONS[expr.op](target, *operands) if expr.op in FUNCTIONS else builder.apply(expr.op, *operands)
                )
            case Load():
                return self.load(expr)
            case Const():
                return builder.const(expr.value, expr.dtype)
            case Position():
                return self.index(expr.index, expr.dtype)
        assert isinstance(expr, Guard)
        return self.guarded(expr, expr.dtype, Point.value)

    def guarded(self, guard: Guard, dtype: DType, evaluate: Callable[[Point, Expr], Value]) -> Value:
        if not self.refuted.isdisjoint(guard.conditions):
            return self.frame.builder.const(0, dtype)
        test = self.holds(guard.conditions)
        inside = evaluate(self.under(test), guard.body)
        return inside if test is None else test.where(inside, 0)

    def prefetch(self, place: Load) -> None:
        if self.vector is None or self.at[self.vector][1] * place.source.dtype.itemsize % 64 == 0:
            self.frame.builder.effect("prefetch", [self.address(place)])

    def narrow(self, expr: Expr, dtype: DType) -> Value:
        """A value that `moves`, in the half type that it is stored in."""
        match expr:
            case Load() if expr.source.dtype is dtype:
                return self.elements(expr)
            case Guard():
                return self.guarded(expr, dtype, lambda point, body: point.narrow(body, dtype))
            case Apply(op="where", operands=(test, chosen, otherwise)):
                return self.value(test).where(self.narrow(chosen, dtype), self.narrow(otherwise, dtype))
            case Apply(op="ahead", operands=(here, Load() as later)):
                self.prefetch(later)
                return self.narrow(here, dtype)
            case Apply(op="cast", operands=(Apply(op="cast", operands=(inner,)) as rounding,)) if (
                rounding.dtype is dtype
            ):
                return self.narrow(inner, dtype)
        return convert(self.value(expr), dtype, self.frame.kernel.target)

    def stored(self, store: Store) -> Value:
        dtype = store.target.dtype
        if isinstance(copied := store.value, Load) and copied.source.dtype is dtype is bool_ and not store.accumulate:
            # Bytes move as they are, since a copy of a strided view's memory takes in its gaps.
            assert isinstance(copied.source, Pointer)
            as_bytes = Load(Pointer(copied.source.number, uint8, copied.source.in_scratch), copied.index)
            return self.elements(as_bytes).spread(self.lanes)
        if dtype is not dtype.compute and not store.accumulate and moves(store.value, dtype):
            return self.narrow(store.value, dtype).spread(self.lanes)
        value = self.value(store.value)
        if store.accumulate:
            value += self.load(store.place, changing=True)
        return convert(value, store.target.dtype, self.frame.kernel.target).spread(self.lanes)

    def store(self, stores: Iterable[Store]) -> None:
        builder = self.frame.builder
        pending = [(each, self.under(test := self.holds(each.conditions)).stored(each), test) for each in stores]
        for store, value, test in pending:
            step, address = self.lane_step(store.index[0]), self.address(store.place)
            if step not in (1, None) and self.lanes > 1:
                address = address.offset(self.lane_numbers(step, int64), value.dtype)
            if test and test.lanes > 1:
                builder.store(address, value, both(self.tail, test))
            elif test:
                with builder.when(test):
                    self.write(address, value)
            else:
                self.within(store.target).write(address, value)

    def write(self, address: Value, value: Value) -> None:
        """Stores the lanes up to the tail. Without mask registers, a few plain stores beat a masked one."""
        builder = self.frame.builder
        if not self.tail or address.lanes > 1 or self.frame.kernel.target.vector_bytes == 64:
            builder.store(address, value, self.tail)
            return
        count = (~self.tail.lane_bits()).apply("trailing_zeros")
        with builder.when(count.eq(value.lanes)):
            builder.store(address, value)
        with builder.when(count < value.lanes, sealed=False):
            while half := value.lanes // 2:
                low, high = (value.shuffle(value, range(at, at + half)) for at in (0, half))
                with builder.when((count & half).ne(0)):
                    builder.store(address, low)
                address, value = address.offset(count & half, value.dtype), (count & half).ne(0).where(high, low)
