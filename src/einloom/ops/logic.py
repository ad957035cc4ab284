"""Comparisons, and logical and bitwise operations."""

from __future__ import annotations

import math

from einloom.core.formula import broadcast, define, element, elementwise, floating, is_number, result_type
from einloom.core.operators import pointwise_operator
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir.dtype import DType, bool_, int64, uint64
from einloom.ir.expr import Expr
from einloom.ir.index import Index
from einloom.ops.pointwise import Operand, numeric

__all__ = [
    "bitwise_and", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift",
    "bitwise_xor", "eq", "ge", "gt", "isfinite", "isinf", "isnan", "le", "logical_and", "logical_not",
    "logical_or", "logical_xor", "lt", "ne",
]  # fmt: skip


def _integral(dtype: DType) -> DType:
    if dtype.is_floating_point:
        raise TypeError(f"bitwise operations need integers or bools, not {dtype.name}")
    return dtype


def _compare(name: str, a: Operand, b: Operand) -> Tensor:
    shape, (a, b) = broadcast(a, b)
    dtype = result_type(a, b)
    if dtype.is_integer and dtype is not uint64 and any(is_number(x) or not x.shape for x in (a, b)):
        dtype = int64  # so that a number beyond a narrow type does not wrap

    def rounded(value: Operand, index: tuple[Index, ...]) -> Expr:
        found = element(value, index, dtype)
        return found if getattr(value, "dtype", None) is dtype else found.cast(dtype).cast(dtype.compute)

    return define(shape, lambda *index: rounded(a, index).apply(name, rounded(b, index)))


@pointwise_operator
def eq(input: Operand, other: Operand) -> Tensor:
    """`input == other`."""
    return _compare("eq", input, other)


@pointwise_operator
def ne(input: Operand, other: Operand) -> Tensor:
    """`input != other`."""
    return _compare("ne", input, other)


@pointwise_operator
def lt(input: Operand, other: Operand) -> Tensor:
    """`input < other`."""
    return _compare("lt", input, other)


@pointwise_operator
def le(input: Operand, other: Operand) -> Tensor:
    """`input <= other`."""
    return _compare("le", input, other)


@pointwise_operator
def gt(input: Operand, other: Operand) -> Tensor:
    """`input > other`."""
    return _compare("lt", other, input)


@pointwise_operator
def ge(input: Operand, other: Operand) -> Tensor:
    """`input >= other`."""
    return _compare("le", other, input)


@pointwise_operator
def isnan(input: Operand) -> Tensor:
    """Whether each element is NaN."""
    return elementwise(Expr.isnan, input)


@pointwise_operator
def isinf(input: Operand) -> Tensor:
    """Whether each element is infinite."""
    return elementwise(lambda x: x.apply("abs").eq(math.inf), input, promote=floating)


@pointwise_operator
def isfinite(input: Operand) -> Tensor:
    """Whether each element is neither infinite nor NaN."""
    return elementwise(lambda x: x.apply("abs") < math.inf, input, promote=floating)


def _logical(name: str, *operands: Operand) -> Tensor:
    return elementwise(lambda *values: ex.apply(name, *values), *operands, promote=lambda dtype: bool_)


@pointwise_operator
def logical_not(input: Operand) -> Tensor:
    """Whether each element is zero."""
    return _logical("not", input)


@pointwise_operator
def logical_and(input: Operand, other: Operand) -> Tensor:
    """Whether both are non-zero."""
    return _logical("and", input, other)


@pointwise_operator
def logical_or(input: Operand, other: Operand) -> Tensor:
    """Whether either is non-zero."""
    return _logical("or", input, other)


@pointwise_operator
def logical_xor(input: Operand, other: Operand) -> Tensor:
    """Whether exactly one is non-zero."""
    return _logical("xor", input, other)


@pointwise_operator
def bitwise_not(input: Operand) -> Tensor:
    """`~input`."""
    return elementwise(lambda x: ~x, input, promote=_integral)


@pointwise_operator
def bitwise_and(input: Operand, other: Operand) -> Tensor:
    """`input & other`."""
    return elementwise(lambda a, b: a & b, input, other, promote=_integral)


@pointwise_operator
def bitwise_or(input: Operand, other: Operand) -> Tensor:
    """`input | other`."""
    return elementwise(lambda a, b: a | b, input, other, promote=_integral)


@pointwise_operator
def bitwise_xor(input: Operand, other: Operand) -> Tensor:
    """`input ^ other`."""
    return elementwise(lambda a, b: a ^ b, input, other, promote=_integral)


def _shifted(name: str, input: Operand, count: Operand) -> Tensor:
    def formula(x: Expr, n: Expr) -> Expr:
        last = x.dtype.bits - 1
        gone = x >> last if name == "shr" and x.dtype.is_signed else 0
        return ((n < 0) | (n > last)).where(gone, x.apply(name, n & last))

    return elementwise(formula, input, count, promote=lambda dtype: numeric(_integral(dtype)))


@pointwise_operator
def bitwise_left_shift(input: Operand, other: Operand) -> Tensor:
    """`input << other`."""
    return _shifted("shl", input, other)


@pointwise_operator
def bitwise_right_shift(input: Operand, other: Operand) -> Tensor:
    """`input >> other`."""
    return _shifted("shr", input, other)
