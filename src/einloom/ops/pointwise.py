"""Arithmetic and elementary functions. Operands broadcast and promote as in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from einloom.core.convert import operand
from einloom.core.formula import broadcast, define, element, elementwise, floating, is_number, refuse, result_type
from einloom.core.operators import pointwise_operator
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir.dtype import DType, bool_, int64
from einloom.ir.expr import Expr
from einloom.ir.index import Index

__all__ = [
    "abs", "add", "ceil", "clamp", "cos", "div", "erf", "exp", "expm1", "floor", "floor_divide", "fma",
    "fmod", "log", "log1p", "log2", "logaddexp", "masked_fill", "maximum", "minimum", "mul", "neg", "pow",
    "reciprocal", "remainder", "round", "rsqrt", "sat01", "sign", "sin", "sqrt", "square", "sub", "tanh",
    "trunc",
]  # fmt: skip

Operand = Any  # a tensor, an array or a Python number


def _function(name: str, input: Operand) -> Tensor:
    return elementwise(lambda x: x.apply(name), input, promote=floating)


def numeric(dtype: DType) -> DType:
    if dtype is bool_:
        raise TypeError("this operation is not defined on bools; use a logical operator, or convert them")
    return dtype


def check_fits(value: Operand, dtype: DType) -> None:
    """Refuses a Python number that would wrap around as an element of `dtype`."""
    if not (is_number(value) and dtype.is_integer) or (dtype is int64 and not isinstance(value, float)):
        return  # `element` checks ints against int64 anyway
    if not dtype.lowest - 1 < value < dtype.highest + 1:
        raise OverflowError(f"{value} does not fit in {dtype.name}")


@pointwise_operator
def add(input: Operand, other: Operand, *, alpha: Operand = None) -> Tensor:
    """`input + alpha * other`."""
    if alpha is None:
        return elementwise(lambda a, b: a + b, input, other)
    return elementwise(lambda a, b, factor: a + b * factor, input, other, alpha)


@pointwise_operator
def sub(input: Operand, other: Operand, *, alpha: Operand = None) -> Tensor:
    """`input - alpha * other`."""
    if alpha is None:
        return elementwise(lambda a, b: a - b, input, other, promote=numeric)
    return elementwise(lambda a, b, factor: a - b * factor, input, other, alpha, promote=numeric)


@pointwise_operator
def mul(input: Operand, other: Operand) -> Tensor:
    """`input * other`."""
    return elementwise(lambda a, b: a * b, input, other)


def _truncated(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The quotient towards zero, and what it leaves."""
    if a.dtype.is_floating_point:
        rest = a.apply("fmod", b)
        return b.eq(0).where(a / b, ((a - rest) / b).apply("round")), rest
    refuse(b.eq(0), ZeroDivisionError("integer division by zero"))
    return a.apply("quotient", b), a.apply("fmod", b)


def _floored(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    quotient, rest = _truncated(a, b)
    overshot = rest.ne(0) & ((rest < 0) ^ (b < 0)) & b.ne(0)
    return overshot.where(quotient - 1, quotient), overshot.where(rest + b, rest)


@pointwise_operator
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """`input / other`, exactly, or rounded by "trunc" or "floor"."""
    if rounding_mode is None:
        return elementwise(lambda a, b: a / b, input, other, promote=floating)
    if rounding_mode not in ("trunc", "floor"):
        raise ValueError(f"rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}")
    if rounding_mode == "trunc" and result_type(input, other).is_floating_point:
        return trunc(div(input, other))
    divide = _floored if rounding_mode == "floor" else _truncated
    return elementwise(lambda a, b: divide(a, b)[0].apply("detach"), input, other, promote=numeric)


@pointwise_operator
def floor_divide(input: Operand, other: Operand) -> Tensor:
    """`input // other`."""
    return div(input, other, rounding_mode="floor")


@pointwise_operator
def remainder(input: Operand, other: Operand) -> Tensor:
    """`input % other`, with the sign of `other`."""
    return elementwise(lambda a, b: _floored(a, b)[1], input, other, promote=numeric)


@pointwise_operator
def fmod(input: Operand, other: Operand) -> Tensor:
    """The remainder with the sign of `input`."""
    return elementwise(lambda a, b: _truncated(a, b)[1], input, other, promote=numeric)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    result: Expr = ex.const(1, base.dtype)
    square = base
    for bit in range(base.dtype.bits - base.dtype.is_signed):
        result = ((exponent >> bit) & 1).ne(0).where(result * square, result)
        square = square * square
    return ((exponent < 0) & base.apply("abs").ne(1)).where(0, result)


_EXACT_POWERS: dict[float, Callable[[Expr], Expr]] = {
    2: lambda x: x * x,
    1: lambda x: x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.apply("sqrt"),
    -0.5: lambda x: 1 / x.apply("sqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


@pointwise_operator
def pow(input: Operand, exponent: Operand) -> Tensor:
    """`input ** exponent`."""
    broadcast(input, exponent)
    whole = not result_type(input, exponent).is_floating_point
    if is_number(exponent):
        if whole and exponent < 0:
            raise ValueError("integers cannot be raised to a negative power; convert them to floating point")
        for power, function in _EXACT_POWERS.items():
            if exponent == power:
                return elementwise(lambda x, _: function(x), input, exponent)  # noqa: B023
    if whole:
        return elementwise(_integer_power, input, exponent, promote=numeric)
    return elementwise(lambda x, y: x.apply("pow", y), input, exponent)


@pointwise_operator
def fma(input: Operand, other: Operand, addend: Operand) -> Tensor:
    """`input * other + addend`, rounded once."""
    return elementwise(
        lambda a, b, c: a.apply("fma", b, c) if a.dtype.is_floating_point else a * b + c, input, other, addend
    )


@pointwise_operator
def neg(input: Operand) -> Tensor:
    """`-input`."""
    return elementwise(lambda x: -x, input, promote=numeric)


@pointwise_operator
def abs(input: Operand) -> Tensor:
    """The absolute value."""
    return elementwise(lambda x: x.apply("abs"), input)


@pointwise_operator
def sign(input: Operand) -> Tensor:
    """-1, 0 or 1."""
    return elementwise(lambda x: x if x.dtype is bool_ else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype), input)


@pointwise_operator
def square(input: Operand) -> Tensor:
    """`input ** 2`."""
    return pow(input, 2)


@pointwise_operator
def reciprocal(input: Operand) -> Tensor:
    """`1 / input`."""
    return div(1, input)


@pointwise_operator
def sqrt(input: Operand) -> Tensor:
    """The square root."""
    return _function("sqrt", input)


@pointwise_operator
def rsqrt(input: Operand) -> Tensor:
    """`1 / sqrt(input)`."""
    return pow(input, -0.5)


@pointwise_operator
def exp(input: Operand) -> Tensor:
    """The exponential."""
    return _function("exp", input)


@pointwise_operator
def expm1(input: Operand) -> Tensor:
    """`exp(input) - 1`, accurate near 0."""
    return _function("expm1", input)


@pointwise_operator
def log(input: Operand) -> Tensor:
    """The natural logarithm."""
    return _function("log", input)


@pointwise_operator
def log2(input: Operand) -> Tensor:
    """The logarithm to base 2."""
    return _function("log2", input)


@pointwise_operator
def log1p(input: Operand) -> Tensor:
    """`log(1 + input)`, accurate near 0."""
    return _function("log1p", input)


@pointwise_operator
def sin(input: Operand) -> Tensor:
    """The sine of radians."""
    return _function("sin", input)


@pointwise_operator
def cos(input: Operand) -> Tensor:
    """The cosine of radians."""
    return _function("cos", input)


@pointwise_operator
def tanh(input: Operand) -> Tensor:
    """The hyperbolic tangent."""
    return _function("tanh", input)


@pointwise_operator
def erf(input: Operand) -> Tensor:
    """The error function."""
    return _function("erf", input)


@pointwise_operator
def logaddexp(input: Operand, other: Operand) -> Tensor:
    """`log(exp(input) + exp(other))`, without overflow."""

    def formula(a: Expr, b: Expr) -> Expr:
        high, low = (a < b).where(b, a), (a < b).where(a, b)
        gap = (low.eq(-math.inf) | high.eq(math.inf) & low.eq(low)).where(-math.inf, low - high)
        return high.eq(-math.inf).where(low.apply("detach"), high + gap.apply("decay").apply("log1p_unit"))

    return elementwise(formula, input, other, promote=floating)


def _rounded(name: str, input: Operand) -> Tensor:
    return elementwise(lambda x: x.apply(name) if x.dtype.is_floating_point else x, input)


@pointwise_operator
def floor(input: Operand) -> Tensor:
    """Rounds down."""
    return _rounded("floor", input)


@pointwise_operator
def ceil(input: Operand) -> Tensor:
    """Rounds up."""
    return _rounded("ceil", input)


@pointwise_operator
def trunc(input: Operand) -> Tensor:
    """Rounds towards zero."""
    return _rounded("trunc", input)


@pointwise_operator
def round(input: Operand, *, decimals: int = 0) -> Tensor:
    """Rounds to the nearest integer, or to `decimals` places after the point. Ties go to the even digit."""
    if not decimals:
        return _rounded("round", input)
    if not result_type(input).is_floating_point:
        raise TypeError(f"rounding to decimals needs a floating-point tensor, not {result_type(input).name}")

    def formula(x: Expr, scale: Expr) -> Expr:
        return (x * scale).apply("round") / scale if decimals > 0 else (x / scale).apply("round") * scale

    return elementwise(formula, input, 10.0 ** math.fabs(decimals))


@pointwise_operator
def maximum(input: Operand, other: Operand) -> Tensor:
    """The larger of the two, or NaN if either is."""
    return elementwise(Expr.maximum, input, other)


@pointwise_operator
def minimum(input: Operand, other: Operand) -> Tensor:
    """The smaller of the two, or NaN if either is."""
    return elementwise(Expr.minimum, input, other)


@pointwise_operator
def clamp(input: Operand, min: Operand = None, max: Operand = None) -> Tensor:
    """Holds values between `min` and `max`. The gradient passes at the bounds too."""
    if min is None and max is None:
        raise ValueError("clamp needs `min` or `max`")
    dtype = result_type(input, *(bound for bound in (min, max) if bound is not None))
    if dtype.is_integer and dtype is not int64:  # a bound beyond the dtype holds nothing back
        min = dtype.lowest if is_number(min) and min < dtype.lowest else min
        max = dtype.highest if is_number(max) and max > dtype.highest else max
        check_fits(min, dtype)
        check_fits(max, dtype)

    def formula(x: Expr, *bounds: Expr) -> Expr:
        x = x if min is None else ((x < bounds[0]) | bounds[0].isnan()).where(bounds[0], x)
        return x if max is None else ((x > bounds[-1]) | bounds[-1].isnan()).where(bounds[-1], x)

    return elementwise(formula, input, *(bound for bound in (min, max) if bound is not None))


@pointwise_operator
def sat01(input: Operand) -> Tensor:
    """Clamps to [0, 1]. The gradient passes only strictly inside."""
    return elementwise(lambda x: (x <= 0).where(0, (x >= 1).where(1, x)), input)


@pointwise_operator
def where(condition: Operand, input: Operand, other: Operand) -> Tensor:
    """`input` where `condition` is true, and `other` elsewhere."""
    shape, (condition, input, other) = broadcast(condition, input, other)
    if result_type(condition) is not bool_:
        raise TypeError(f"the condition of where must be bool, not {result_type(condition).name}")
    dtype = result_type(input, other)
    check_fits(input, dtype)
    check_fits(other, dtype)

    def body(*index: Index) -> Expr:
        return element(condition, index).where(element(input, index, dtype), element(other, index, dtype))

    return define(shape, body, dtype)


@pointwise_operator
def masked_fill(input: Tensor, mask: Operand, value: Operand) -> Tensor:
    """`value` where `mask` is true, and `input` elsewhere, in the dtype of `input`."""
    input = operand(input)
    if not is_number(value) and operand(value).shape:
        raise ValueError(f"a fill value is a number or a 0-d tensor, not a tensor of shape {operand(value).shape}")
    check_fits(value, input.dtype)
    return where(mask, define((), lambda: element(value, (), input.dtype), input.dtype), input).to(input.dtype)
