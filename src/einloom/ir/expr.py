"""Scalar expressions over indices. Build them with the functions here, which fold what they can."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from einloom.ir.arithmetic import Arithmetic, operand_dtype
from einloom.ir.dtype import DType, bool_, int64
from einloom.ir.index import Axis, Conditions, Index, Lookup, clamp, fixed, undecided
from einloom.ir.interned import Interned
from einloom.ir.reduction import SELECTIONS, identity
from einloom.ir.scalar import OPS

if TYPE_CHECKING:
    from einloom.ir.graph import Node


class Expr(Interned, Arithmetic):
    """A scalar with free variables `axes`. `children` includes the expressions that its indices look up."""

    axes: frozenset[Axis]
    children: tuple[Expr, ...]

    def derive(self, operands: tuple[Expr, ...], indices: Sequence[Index] = ()) -> None:
        axes: frozenset[Axis] = frozenset()
        for operand in operands:
            axes |= operand.axes
        for index in indices:
            axes |= index.axes
            operands += index.lookups
        self.children, self.axes = operands, axes

    def call(self, name: str, *operands: Any) -> Any:
        return apply(name, *operands)

    def cast(self, dtype: DType) -> Any:
        if dtype is self.dtype:
            return self
        if isinstance(self, Const):
            return const(self.value, dtype)
        if isinstance(self, Apply) and self.op == "cast":  # what was loaded from a half type is rounded already
            (inner,) = self.operands
            if isinstance(inner, Load) and inner.dtype is dtype and inner.source.dtype is self.dtype:
                return inner
        return Apply("cast", (self,), dtype)

    def bitcast(self, dtype: DType) -> Expr:
        """The same bits as another type of the same width. No derivative passes."""
        return Apply("bitcast", (self,), dtype)


@dataclass(eq=False)
class Const(Expr):
    """`literal` is hexadecimal text for a float, which tells -0.0 from 0.0 and lets NaN equal itself."""

    dtype: DType
    literal: int | str

    def __post_init__(self) -> None:
        self.derive(())
        self.value = float.fromhex(self.literal) if isinstance(self.literal, str) else self.literal


@dataclass(eq=False)
class Load(Expr):
    """An element of a node, widened to its compute type. The index is in range wherever it is evaluated."""

    source: Node
    index: tuple[Index, ...]

    def __post_init__(self) -> None:
        self.derive((), self.index)
        self.dtype = self.source.dtype.compute


@dataclass(eq=False)
class Position(Expr):
    """An index as an integer value."""

    index: Index
    dtype: DType

    def __post_init__(self) -> None:
        self.derive((), (self.index,))


@dataclass(eq=False)
class Apply(Expr):
    """An operation from the scalar table, "cast" or "bitcast"."""

    op: str
    operands: tuple[Expr, ...]
    dtype: DType

    def __post_init__(self) -> None:
        self.derive(self.operands)


@dataclass(eq=False)
class Guard(Expr):
    """`body` where the conditions hold, and zero elsewhere. Elsewhere, the loads in `body` do not happen."""

    conditions: Conditions
    body: Expr

    def __post_init__(self) -> None:
        self.derive((self.body,), self.conditions)
        self.dtype = self.body.dtype


@dataclass(eq=False)
class Reduce(Expr):
    """One field of the reduction of the state `term` over `over`, at the points where the conditions hold."""

    op: str
    over: tuple[Axis, ...]
    term: tuple[Expr, ...]
    conditions: Conditions
    field: int

    def __post_init__(self) -> None:
        self.derive(self.term, self.conditions)
        self.axes -= frozenset(self.over)
        self.dtype = self.term[self.field].dtype

    def pick(self, field: int) -> Reduce:
        return Reduce(self.op, self.over, self.term, self.conditions, field)

    @property
    def fields(self) -> tuple[Reduce, ...]:
        return tuple(self.pick(field) for field in range(len(self.term)))


def const(value: Any, dtype: DType) -> Const:
    value = dtype.convert(value)
    return Const(dtype, value.hex() if dtype.is_floating_point else int(value))


def load(source: Node, index: Iterable[Index]) -> Expr:
    return Load(source, tuple(index)) if source.size else const(0, source.dtype.compute)


def position(index: Index, dtype: DType = int64) -> Expr:
    return Position(index, dtype) if index.terms else const(index.const, dtype)


def lookup(value: Expr, extent: int) -> Index:
    """An integer value as an index, clamped to an axis so that it can never reach out of bounds."""
    value = value.cast(int64)
    return clamp(fixed(int(value.value)) if isinstance(value, Const) else Lookup(value).index, fixed(extent - 1))


def apply(name: str, *operands: Any) -> Expr:
    dtype = operand_dtype(name, operands)
    args = tuple([operand if isinstance(operand, Expr) else const(operand, dtype) for operand in operands])
    result = bool_ if OPS[name].is_predicate else dtype
    if name == "where" and isinstance(args[0], Const):
        return args[1] if args[0].value else args[2]
    values = [arg for arg in args if isinstance(arg, Const)]
    if len(values) == len(args) and OPS[name].cost < 10 and name != "fma":  # only exact operations fold
        with np.errstate(all="ignore"):
            folded = OPS[name].reference(*(np.array(arg.value, arg.dtype.numpy) for arg in values))
        return const(folded.item(), result)
    if dtype is bool_ and name in ("add", "mul"):
        return apply("or" if name == "add" else "and", *args)
    if name in ("mul", "div") and _is_one(args[1]):
        return args[0]
    if name == "mul" and _is_one(args[0]):
        return args[1]
    if name == "ne" and args[0] is args[1] and not dtype.is_floating_point:
        return const(False, bool_)
    return Apply(name, args, result)


def _is_one(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr.value == 1


def guard(conditions: Iterable[Index], body: Expr) -> Expr:
    open_conditions = undecided(conditions)
    if open_conditions is None:
        return const(0, body.dtype)
    return Guard(open_conditions, body) if open_conditions else body


def holds(conditions: Iterable[Index]) -> Expr:
    return guard(conditions, const(True, bool_))


def neutral(op: str, term: Sequence[Expr]) -> tuple[Expr, ...]:
    dtypes = [part.dtype for part in term]
    return tuple(map(const, identity(op, dtypes), dtypes))


def reduce(
    op: str, over: Iterable[Axis], term: Sequence[Expr], conditions: Iterable[Index] = (), field: int = 0
) -> Expr:
    over = tuple(axis for axis in over if axis.extent != 1)
    open_conditions = undecided(conditions)
    if open_conditions is None or any(axis.extent == 0 for axis in over):
        return const(0, int64) if op in SELECTIONS else neutral(op, term)[field]
    if over:
        return Reduce(op, over, tuple(term), open_conditions, field)
    value = guard(open_conditions, term[field])
    return (
        value if op == "sum" or not open_conditions else holds(open_conditions).where(value, neutral(op, term)[field])
    )


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every distinct subexpression, children first."""
    seen: dict[Expr, None] = {}
    for root in roots:
        _visit(root, seen)
    return list(seen)


def _visit(expr: Expr, seen: dict[Expr, None]) -> None:
    for child in expr.children:
        if child not in seen:
            _visit(child, seen)
    seen[expr] = None


def loads(roots: Iterable[Expr]) -> list[Load]:
    return [expr for expr in walk(roots) if isinstance(expr, Load)]


def cost(roots: Iterable[Expr]) -> int:
    """Roughly how many vector instructions the arithmetic takes."""
    return sum(OPS[expr.op].cost if expr.op in OPS else 1 for expr in walk(roots) if isinstance(expr, Apply))
