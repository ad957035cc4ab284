"""The loop IR: structured control flow over scalar and vector values, with a builder to write it.

The builder numbers values, so a repeated computation is emitted once, and places each one in the outermost
block where its operands exist. Schedules can therefore unroll by plain repetition.

Beside the scalar table's operations it has "muladd", "trailing_zeros", "ordered" (neither operand is NaN) and
"scale" (the first operand times two to the power of the second).

A GPU kernel is the code of one thread. It also has "thread" and "block" (its numbers), "barrier", and "exchange"
(a value from another thread of the warp).
"""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from einloom.ir.arithmetic import Arithmetic, operand_dtype
from einloom.ir.dtype import DType, bool_, int64
from einloom.ir.scalar import OPS

POINTER = DType("pointer", "u", 64)
_FOLDED = ("add", "sub", "mul", "lt", "le", "eq", "ne")


@dataclass(eq=False)
class Block:
    """A list of statements. Nothing moves out of a `sealed` block, and no load out of a `guarded` one."""

    depth: int
    sealed: bool = False
    guarded: bool = False
    statements: list[Statement] = field(default_factory=list)
    known: dict[tuple[Any, ...], Value] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Value(Arithmetic):
    """The result of one instruction. `detail` is its part that is not a value, such as a constant's number."""

    builder: Builder
    op: str
    operands: tuple[Value, ...]
    dtype: DType
    lanes: int
    detail: Any
    depth: int

    def call(self, name: str, *operands: Any) -> Any:
        return self.builder.apply(name, *operands)

    def cast(self, dtype: DType) -> Any:
        if dtype is self.dtype:
            return self
        if self.op == "const" and not isinstance(self.detail, tuple):
            return self.builder.const(self.detail, dtype, self.lanes)
        return self.builder.pure("cast", (self,), dtype, self.lanes)

    def bitcast(self, dtype: DType) -> Value:
        return self.builder.pure("bitcast", (self,), dtype, self.lanes)

    def muladd(self, factor: Any, addend: Any) -> Value:
        """`self * factor + addend`, rounded once or twice, whichever is faster."""
        return self.apply("muladd", factor, addend)

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        if self.op == "const":
            return self.builder.const(self.detail, self.dtype, lanes)
        return self.builder.pure("splat", (self,), self.dtype, lanes)

    def shuffle(self, other: Value, picks: Sequence[int]) -> Value:
        """Lanes of this vector followed by `other`. A single pick gives a scalar."""
        return self.builder.pure("shuffle", (self, other), self.dtype, len(picks), tuple(picks))

    def any(self) -> Value:
        if self.lanes >= 64:  # more than an integer has bits for
            half = -(-self.lanes // 2)
            return (self.shuffle(self, range(half)) | self.shuffle(self, range(self.lanes - half, self.lanes))).any()
        return self if self.lanes == 1 else self.lane_bits().ne(0)

    def lane_bits(self) -> Value:
        """A vector of bools as the low bits of an integer."""
        return self.builder.pure("lane_bits", (self,), int64, 1)

    def offset(self, count: Value | int, dtype: DType) -> Value:
        """This pointer, `count` elements on. A vector of counts gives a vector of pointers."""
        if isinstance(count, int):
            count = self.builder.const(count)
        if count.op == "const" and count.detail == 0:
            return self
        return self.builder.pure("offset", (self, count), POINTER, max(self.lanes, count.lanes), dtype)


@dataclass(eq=False)
class Var:
    """A mutable register."""

    cell: Value
    dtype: DType
    lanes: int

    def get(self) -> Value:
        return self.cell.builder.effect("get", (self.cell,), self.dtype, self.lanes)

    def set(self, value: Value | float) -> None:
        builder = self.cell.builder
        builder.effect("set", (self.cell, builder.value(value, self.dtype).spread(self.lanes)))


class Cells:
    """An array in memory that changes. Integers are read as int64."""

    def __init__(self, pointer: Value, dtype: DType = int64) -> None:
        self.pointer, self.dtype, self.builder = pointer, dtype, pointer.builder

    def at(self, place: Value | int) -> Value:
        return self.pointer.offset(place, self.dtype)

    def __getitem__(self, place: Value | int) -> Value:
        value = self.builder.load(self.at(place), self.dtype, changing=True)
        return value if self.dtype.is_floating_point else value.cast(int64)

    def __setitem__(self, place: Value | int, value: Value | int) -> None:
        self.builder.store(self.at(place), self.builder.value(value).cast(self.dtype))


@dataclass(eq=False)
class Loop:
    """Runs `body` with `counter` from `start` by `step` while it is below `stop`; `end` is where it stopped."""

    counter: Value
    start: Value
    stop: Value
    step: int
    body: Block
    end: Value


@dataclass(eq=False)
class Repeat:
    """Runs `body`, and again while the value `again`, which `body` computes, is true."""

    body: Block
    again: Value | None = None


@dataclass(eq=False)
class When:
    test: Value
    body: Block


Statement = Value | Loop | Repeat | When


class Builder:
    """Writes one function."""

    def __init__(self, name: str, parameters: Sequence[DType]) -> None:
        self.name = name
        self.body = Block(0, sealed=True)
        self.blocks = [self.body]
        self.cells: list[Value] = []
        self.result: Value | None = None
        self.parameters = [self._loose("parameter", dtype, 0) for dtype in parameters]

    def _loose(self, op: str, dtype: DType, depth: int, lanes: int = 1, detail: Any = None) -> Value:
        """A value that no statement defines."""
        return Value(self, op, (), dtype, lanes, detail, depth)

    def const(self, number: Any, dtype: DType = int64, lanes: int = 1) -> Value:
        """A constant: one number for all lanes, or a tuple with a number for each."""
        key = (repr(number), dtype, lanes)
        if key not in self.body.known:
            detail = tuple(map(dtype.convert, number)) if isinstance(number, tuple) else dtype.convert(number)
            self.body.known[key] = self._loose("const", dtype, 0, lanes, detail)
        return self.body.known[key]

    def table(self, numbers: Sequence[float], dtype: DType) -> Value:
        """A pointer to constant memory."""
        return self._loose("table", POINTER, 0, 1, (tuple(numbers), dtype))

    def symbol(self, name: str) -> Value:
        """The address of a global of this process."""
        return self._loose("symbol", POINTER, 0, 1, name)

    def parameter(self, dtype: DType) -> Value:
        """One more parameter."""
        self.parameters.append(self._loose("parameter", dtype, 0))
        return self.parameters[-1]

    def shared(self) -> Value:
        """The start of the memory that the threads of a GPU's block share."""
        return self.body.known.setdefault(("shared",), self._loose("shared", POINTER, 0))

    def vector(self, lanes: Sequence[Value]) -> Value:
        return self.pure("vector", tuple(lanes), lanes[0].dtype, len(lanes))

    def value(self, operand: Value | float, dtype: DType = int64) -> Value:
        return operand if isinstance(operand, Value) else self.const(operand, dtype)

    def pure(self, op: str, operands: tuple[Value, ...], dtype: DType, lanes: int, detail: Any = None) -> Value:
        key = (op, operands, dtype, lanes, detail)
        depth = max([operand.depth for operand in operands])
        home = None
        for block in reversed(self.blocks[depth:]):
            if key in block.known:
                return block.known[key]
            if home is None and (block.sealed or (block.guarded and op == "load")):
                home = block
        home = home or self.blocks[depth]
        value = home.known[key] = Value(self, op, operands, dtype, lanes, detail, home.depth)
        home.statements.append(value)
        return value

    def effect(
        self, op: str, operands: Sequence[Value], dtype: DType = bool_, lanes: int = 1, detail: Any = None
    ) -> Value:
        """An instruction that happens exactly here."""
        value = Value(self, op, tuple(operands), dtype, lanes, detail, self.blocks[-1].depth)
        self.blocks[-1].statements.append(value)
        return value

    def apply(self, name: str, *operands: Any) -> Value:
        dtype = operand_dtype(name, operands)
        values = [self.value(operand, dtype) for operand in operands]
        lanes = max([value.lanes for value in values])
        if dtype.is_integer and name in ("add", "mul"):
            for kept, other in (values, values[::-1]):
                if other.op == "const" and other.detail == (name == "mul"):
                    return kept.spread(lanes)
        result = bool_ if name == "ordered" or (name in OPS and OPS[name].is_predicate) else dtype
        numbers = [value.detail for value in values if value.op == "const" and not isinstance(value.detail, tuple)]
        if name == "where" and values[0].op == "const":
            return values[1 if values[0].detail else 2].spread(lanes)
        if len(numbers) == len(values) and dtype.is_integer and name in _FOLDED:
            return self.const(getattr(operator, name)(*numbers), result, lanes)
        return self.pure(name, tuple([value.spread(lanes) for value in values]), result, lanes)

    def load(
        self, address: Value, dtype: DType, lanes: int = 1, mask: Value | None = None, *, changing: bool = False
    ) -> Value:
        """Consecutive elements from a pointer, or one from each of a vector of pointers. Masked lanes are 0.

        Unless it is `changing`, the memory must keep its value throughout the enclosing sealed block.
        """
        operands = (address,) if mask is None else (address, mask.spread(lanes))
        return (self.effect if changing else self.pure)("load", operands, dtype, lanes)

    def fetch(self, address: Value, dtype: DType) -> Value:
        """A load of constant memory that is valid wherever its address can be computed."""
        return self.pure("fetch", (address,), dtype, address.lanes)

    def store(self, address: Value, value: Value, mask: Value | None = None) -> None:
        self.effect("store", (address, value) if mask is None else (address, value, mask.spread(value.lanes)))

    def var(self, initial: Value) -> Var:
        cell = self._loose("cell", POINTER, 0, 1, (initial.dtype, initial.lanes))
        self.cells.append(cell)
        variable = Var(cell, initial.dtype, initial.lanes)
        variable.set(initial)
        return variable

    @contextmanager
    def _block(self, sealed: bool = False, guarded: bool = False) -> Iterator[Block]:
        block = Block(len(self.blocks), sealed, guarded)
        self.blocks.append(block)
        yield block
        self.blocks.pop()

    # A compound statement joins its parent only once it is complete, and so after all that was moved out of it.

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: int = 1, guarded: bool = False) -> Iterator[Loop]:
        with self._block(guarded=guarded) as body:
            counter, end = self._loose("counter", int64, body.depth), self._loose("end", int64, body.depth - 1)
            loop = Loop(counter, self.value(start), self.value(stop), step, body, end)
            yield loop
        self.blocks[-1].statements.append(loop)

    @contextmanager
    def repeat(self) -> Iterator[Repeat]:
        with self._block() as body:
            repeat = Repeat(body)
            yield repeat
        self.blocks[-1].statements.append(repeat)

    @contextmanager
    def when(self, test: Value | bool, sealed: bool = True) -> Iterator[None]:
        with self._block(sealed, guarded=True) as body:
            yield
        self.blocks[-1].statements.append(When(self.value(test, bool_), body))
