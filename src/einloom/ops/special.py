"""More pointwise mathematics, composed from the elementary functions.

Where a composition would lose digits in float32, it runs in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from einloom.core.convert import operand
from einloom.core.formula import elementwise, floating, result_type
from einloom.core.operators import pointwise_operator
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir.dtype import SIGNED, float64, int32
from einloom.ir.expr import Expr
from einloom.ops.pointwise import Operand, numeric, sub, trunc

__all__ = [
    "acos", "acosh", "addcdiv", "addcmul", "asin", "asinh", "atan", "atan2", "atanh", "copysign", "cosh", "deg2rad",
    "erfc", "exp2", "fmax", "fmin", "frac", "frexp", "heaviside", "hypot", "lerp", "log10", "logit", "nan_to_num",
    "positive", "rad2deg", "rsub", "signbit", "sinh", "tan", "xlogy",
]  # fmt: skip


def _wide(function: Callable[..., Expr], *operands: Operand) -> Tensor:
    return elementwise(
        lambda *xs: function(*(x.cast(float64) for x in xs)).cast(xs[0].dtype), *operands, promote=floating
    )


def _odd(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    """The odd function that is `function` on the right. Unlike `abs`, the choice leaves no kink at 0."""
    return lambda x: (x < 0).where(-function((x < 0).where(-x, x)), function((x < 0).where(-x, x)))


def _sign(x: Expr) -> Expr:
    return ex.apply("copysign", 1, x).apply("detach")


def _angle(y: Expr, x: Expr) -> Expr:
    steep = abs(y) > abs(x)
    top, bottom = steep.where(x, y), steep.where(y, x)
    infinite = abs(top).eq(math.inf) & ~bottom.isnan()
    slope = (infinite.where(_sign(top), top) / (infinite | bottom.eq(0)).where(_sign(bottom), bottom)).apply("atan")
    half_turn = _sign(y) * math.pi
    return steep.where(half_turn / 2 - slope, (_sign(x) < 0).where(slope + half_turn, slope))


def _cosine_of_arcsine(x: Expr) -> Expr:
    return ((1 - x) * (1 + x)).apply("sqrt")


@pointwise_operator
def tan(input: Operand) -> Tensor:
    """The tangent of radians."""
    return _wide(lambda x: x.apply("sin") / x.apply("cos"), input)


@pointwise_operator
def atan(input: Operand) -> Tensor:
    """The arctangent."""
    return elementwise(lambda x: x.apply("atan"), input, promote=floating)


@pointwise_operator
def atan2(input: Operand, other: Operand) -> Tensor:
    """The angle of the point `(other, input)`."""
    return _wide(_angle, input, other)


@pointwise_operator
def asin(input: Operand) -> Tensor:
    """The arcsine."""
    return _wide(lambda x: _angle(x, _cosine_of_arcsine(x)), input)


@pointwise_operator
def acos(input: Operand) -> Tensor:
    """The arccosine."""
    return _wide(lambda x: _angle(_cosine_of_arcsine(x), x), input)


def _half_exp(x: Expr) -> Expr:
    """`exp(x) / 2`, which is finite a little further than `exp(x)`."""
    root = (x * 0.5).apply("exp")
    return root * 0.5 * root


@pointwise_operator
def sinh(input: Operand) -> Tensor:
    """The hyperbolic sine."""

    def right(x: Expr) -> Expr:
        grown = (x > 700).where(0, x).apply("expm1")
        return (x > 700).where(_half_exp(x), (grown + grown / (grown + 1)) * 0.5)

    return _wide(_odd(right), input)


@pointwise_operator
def cosh(input: Operand) -> Tensor:
    """The hyperbolic cosine."""

    def formula(x: Expr) -> Expr:
        grown = (abs(x) > 700).where(0, x).apply("exp")
        return (abs(x) > 700).where(_half_exp(abs(x)), (grown + 1 / grown) * 0.5)

    return _wide(formula, input)


def _far_log(x: Expr, near: Callable[[Expr], Expr]) -> Expr:
    """`log1p(near(x))`, which tends to `log(2 * x)`."""
    far = x > 1e9
    return far.where(far.where(x, 1).apply("log") + math.log(2), near(far.where(2, x)).apply("log1p"))


@pointwise_operator
def asinh(input: Operand) -> Tensor:
    """The inverse hyperbolic sine."""
    return _wide(_odd(lambda x: _far_log(x, lambda x: x + x * x / (1 + (1 + x * x).apply("sqrt")))), input)


@pointwise_operator
def acosh(input: Operand) -> Tensor:
    """The inverse hyperbolic cosine."""
    return _wide(lambda x: _far_log(x, lambda x: (x - 1) + (x - 1).apply("sqrt") * (x + 1).apply("sqrt")), input)


@pointwise_operator
def atanh(input: Operand) -> Tensor:
    """The inverse hyperbolic tangent."""
    return _wide(_odd(lambda x: (x * 2 / (1 - x)).apply("log1p") * 0.5), input)


@pointwise_operator
def exp2(input: Operand) -> Tensor:
    """`2 ** input`."""
    return elementwise(lambda two, x: two.apply("pow", x), 2, input, promote=floating)


@pointwise_operator
def log10(input: Operand) -> Tensor:
    """The logarithm to base 10."""
    return _wide(lambda x: x.apply("log2") * math.log10(2), input)


@pointwise_operator
def erfc(input: Operand) -> Tensor:
    """`1 - erf(input)`, accurate far to the right."""

    def formula(x: Expr) -> Expr:
        tail = ((x < 0).where(x, -x) * math.sqrt(2)).apply("normal_tail") * 2
        return (x < 0).where(2 - tail, tail)

    return _wide(formula, input)


@pointwise_operator
def logit(input: Operand, eps: float | None = None) -> Tensor:
    """`log(input / (1 - input))`. With `eps`, the input is first clamped to `[eps, 1 - eps]`."""
    return _wide(lambda x: (x / (1 - x)).apply("log"), input if eps is None else operand(input).clamp(eps, 1 - eps))


@pointwise_operator
def xlogy(input: Operand, other: Operand) -> Tensor:
    """`input * log(other)`, which is 0 where `input` is."""
    return elementwise(
        lambda x, y: x * (x.eq(0) & ((y <= 0) | y.eq(math.inf))).where(1, y).apply("log"),
        input,
        other,
        promote=floating,
    )


@pointwise_operator
def hypot(input: Operand, other: Operand) -> Tensor:
    """`sqrt(input**2 + other**2)`, without overflow."""

    def formula(x: Expr, y: Expr) -> Expr:
        size = abs(x).maximum(abs(y))
        scale = (size > 2.0**500).where(2.0**-600, (size < 2.0**-500).where(2.0**600, ex.const(1, float64)))
        square = (x * scale) * (x * scale) + (y * scale) * (y * scale)
        length = square.eq(0).where(0, square.eq(0).where(1, square).apply("sqrt") / scale)
        return (abs(x).eq(math.inf) | abs(y).eq(math.inf)).where(math.inf, length)

    return _wide(formula, input, other)


@pointwise_operator
def copysign(input: Operand, other: Operand) -> Tensor:
    """The size of `input` with the sign of `other`."""
    return elementwise(lambda x, y: x.apply("copysign", y), input, other, promote=floating)


@pointwise_operator
def signbit(input: Operand) -> Tensor:
    """Whether the sign bit is set, as it is for -0.0."""
    return (copysign(1.0, input) if result_type(input).is_floating_point else operand(input)) < 0


@pointwise_operator
def deg2rad(input: Operand) -> Tensor:
    """Degrees as radians."""
    return elementwise(lambda x: x * (math.pi / 180), input, promote=floating)


@pointwise_operator
def rad2deg(input: Operand) -> Tensor:
    """Radians as degrees."""
    return elementwise(lambda x: x * (180 / math.pi), input, promote=floating)


@pointwise_operator
def fmax(input: Operand, other: Operand) -> Tensor:
    """The larger of the two, ignoring NaN."""
    return elementwise(lambda x, y: ((x >= y) | y.isnan()).where(x, y), input, other)


@pointwise_operator
def fmin(input: Operand, other: Operand) -> Tensor:
    """The smaller of the two, ignoring NaN."""
    return elementwise(lambda x, y: ((x <= y) | y.isnan()).where(x, y), input, other)


@pointwise_operator
def frac(input: Operand) -> Tensor:
    """The part after the point, with the sign of `input`."""
    return sub(input, trunc(input))


class Frexp(NamedTuple):
    mantissa: Tensor
    exponent: Tensor


@pointwise_operator
def frexp(input: Tensor) -> Frexp:
    """A mantissa with size in [0.5, 1) and an int32 exponent, such that `input = mantissa * 2**exponent`."""
    if not result_type(input).is_floating_point:
        raise TypeError(f"frexp needs a floating-point tensor, not {result_type(input).name}")
    bits = result_type(input).compute.bits
    fraction, bias = (23, 127) if bits == 32 else (52, 1023)

    def exponent(x: Expr) -> Expr:
        subnormal = abs(x) < 2.0 ** (1 - bias)
        field = abs(subnormal.where(x * 2.0**fraction, x)).bitcast(SIGNED[bits]) >> fraction
        return (x.ne(0) & (abs(x) < math.inf)).where(subnormal.where(field - fraction, field) - (bias - 1), 0)

    def mantissa(x: Expr) -> Expr:
        half = exponent(x) >> 1  # in two steps, since the whole power may be out of range
        first, second = (((bias - part) << fraction).bitcast(x.dtype) for part in (half, exponent(x) - half))
        return x * first * second

    return Frexp(elementwise(mantissa, input), elementwise(lambda x: exponent(x).cast(int32), input))


@pointwise_operator
def heaviside(input: Operand, values: Operand) -> Tensor:
    """0 where `input` is negative, 1 where it is positive, and `values` where it is 0."""
    return elementwise(lambda x, value: x.eq(0).where(value, (x > 0).cast(x.dtype)), input, values)


@pointwise_operator
def lerp(input: Operand, end: Operand, weight: Operand) -> Tensor:
    """`input + weight * (end - input)`, exact at both ends."""
    return elementwise(
        lambda a, b, w: (abs(w) < 0.5).where(a + w * (b - a), b - (b - a) * (1 - w)),
        input,
        end,
        weight,
        promote=floating,
    )


@pointwise_operator
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replaces NaN and the infinities, the latter by default with the largest finite values."""
    dtype = result_type(input)
    if not dtype.is_floating_point:
        return operand(input).clone()
    top = dtype.largest_finite
    values = (0.0 if nan is None else nan, top if posinf is None else posinf, -top if neginf is None else neginf)
    return elementwise(
        lambda x, n, p, m: x.isnan().where(n, x.eq(math.inf).where(p, x.eq(-math.inf).where(m, x))), input, *values
    )


@pointwise_operator
def addcmul(input: Operand, tensor1: Operand, tensor2: Operand, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    return elementwise(lambda x, a, b, factor: x + factor * a * b, input, tensor1, tensor2, value)


@pointwise_operator
def addcdiv(input: Operand, tensor1: Operand, tensor2: Operand, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    return elementwise(lambda x, a, b, factor: x + factor * a / b, input, tensor1, tensor2, value, promote=floating)


@pointwise_operator
def rsub(input: Operand, other: Operand, alpha: Operand = None) -> Tensor:
    """`other - alpha * input`."""
    return sub(other, input, alpha=alpha)


def positive(input: Tensor) -> Tensor:
    """`+input`: the tensor itself."""
    numeric(operand(input).dtype)
    return operand(input)
