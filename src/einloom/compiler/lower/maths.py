"""Elementary functions as branch-free vector code, within 2 ulp over their whole range.

LLVM turns its own vector intrinsics into scalar library calls, and has none at all on some targets.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from einloom.compiler.lower import coefficients as fit
from einloom.compiler.target import Target
from einloom.ir.dtype import SIGNED, float32, float64, int64, uint32, uint64
from einloom.ir.loops import Value
from einloom.ir.scalar import threefry

_MANTISSA = {32: 23, 64: 52}
_BIAS = {32: 127, 64: 1023}
_LN2 = Fraction(fit.LOG_TWO, 1 << 160)
_HALF_PI = Fraction(1 << 1216, fit.TWO_OVER_PI)
_EXP_RANGE = {32: (-104, 89), 64: (-746, 710)}
_LARGE_ANGLE = 2.0**20


def _pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """Floats that sum to `number`. All but the last have `bits` bits, so small multiples of them are exact."""
    pieces = []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(number)[1] - bits)
        pieces.append(round(number / unit) * unit)
        number -= pieces[-1]
    return [*map(float, pieces), float(number)]


_LN2_PIECES = {32: _pieces(_LN2, 15, 2), 64: _pieces(_LN2, 40, 2)}


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.muladd(coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        total = total.muladd(x, coefficient)
    return total


def _clamped(x: Value, low: float, high: float) -> Value:
    x = (x < low).where(low, x)
    return (x > high).where(high, x)


def _nearest(x: Value, factor: float) -> tuple[Value, Value]:
    """`x * factor` rounded, as a float and as an integer. Adding a large constant pushes the fraction out."""
    integer = SIGNED[x.dtype.bits]
    magic = x.builder.const(1.5 * 2.0 ** _MANTISSA[x.dtype.bits], x.dtype)
    shifted = x.muladd(factor, magic)
    return shifted - magic, shifted.bitcast(integer) - magic.bitcast(integer)


def _power_of_two(exponent: Value) -> Value:
    bits = exponent.dtype.bits
    return ((exponent + _BIAS[bits]) << _MANTISSA[bits]).bitcast(float32 if bits == 32 else float64)


def _two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _two_product(a: Value, b: Value | float) -> tuple[Value, Value]:
    product = a * b
    return product, a.apply("fma", b, -product)


def _exp_parts(x: Value, bias: int, factor: float = 1, correction: Value | None = None) -> tuple[Value, Value, Value]:
    """With `exp(x) = 2**n * rest`: `rest * factor`, `n`, and an integer whose lowest bits are `n + bias`."""
    bits = x.dtype.bits
    (high, low), magic = _LN2_PIECES[bits], 1.5 * 2.0 ** _MANTISSA[bits] + bias
    shifted = x.muladd(1 / math.log(2), magic)
    count = shifted - magic
    r = count.muladd(-high, x)
    r = count.muladd(-low, r) if correction is None else r + count.muladd(-low, correction)
    return _polynomial(r, [each * factor for each in (*fit.EXP[bits], 1, 1)]), count, shifted.bitcast(SIGNED[bits])


def _scales(target: Target, x: Value) -> bool:
    """Whether one instruction multiplies by any power of two."""
    return x.lanes * x.dtype.itemsize == target.vector_bytes == 64


def exp(target: Target, x: Value, correction: Value | None = None) -> Value:
    bits = x.dtype.bits
    rest, count, biased = _exp_parts(_clamped(x, *_EXP_RANGE[bits]), 2 * _BIAS[bits], correction=correction)
    if _scales(target, x):
        return rest.apply("scale", count)
    half = (biased.cast(uint32 if bits == 32 else uint64) >> 1).cast(biased.dtype) << _MANTISSA[bits]
    other = (biased << _MANTISSA[bits]) - half  # in two steps, to reach subnormals and infinity
    return rest * half.bitcast(x.dtype) * other.bitcast(x.dtype)


def _moderate_exp(target: Target, x: Value) -> Value:
    """`exp`, from the bottom of its range up to 43. Raised by 64, the power of two is then always a normal number."""
    bits = x.dtype.bits
    if _scales(target, x):
        rest, count, _ = _exp_parts(x, 0)
        return rest.apply("scale", count)
    rest, _, biased = _exp_parts(x, _BIAS[bits] + 64, 2.0**-64)
    return rest * (biased << _MANTISSA[bits]).bitcast(x.dtype)


def decay(target: Target, x: Value) -> Value:
    lowest = _EXP_RANGE[x.dtype.bits][0]
    return _moderate_exp(target, (x < lowest).where(lowest, x))


def expm1(target: Target, x: Value) -> Value:
    bits = x.dtype.bits
    bounded = _clamped(x, -40, 89 if bits == 32 else 710)
    count, exponent = _nearest(bounded, 1 / math.log(2))
    high, low = _LN2_PIECES[bits]
    coarse = count.muladd(-high, bounded)
    r = count.muladd(-low, coarse)
    tail = (r * r).muladd(_polynomial(r, fit.EXPM1[bits]), count.muladd(-low, coarse - r))
    half = _power_of_two(exponent - 1)  # the whole power may overflow
    return (abs(x) < 2.0**-60).where(x, half.muladd(tail, half.muladd(r, half - 0.5)) * 2)


def tanh(target: Target, x: Value) -> Value:
    square = x * x
    small = (x * square).muladd(_polynomial(square, fit.TANH[x.dtype.bits]), x)
    large = 1 - 2 / (_moderate_exp(target, (abs(x) > 20).where(20, abs(x)) * 2) + 1)
    return (abs(x) < 0.625).where(small, large).apply("copysign", x)


def atan(target: Target, x: Value) -> Value:
    large = abs(x) > 1
    t = large.where(-1 / abs(x), abs(x))
    tail = (t * (t * t)) * _polynomial(t * t, fit.ATAN[x.dtype.bits])
    high, low = _pieces(_HALF_PI, _MANTISSA[x.dtype.bits], 2)
    return large.where(((tail + low) + t) + high, tail + t).apply("copysign", x)


def erf(target: Target, x: Value) -> Value:
    bits = x.dtype.bits
    small = x.muladd(_polynomial(x * x, fit.ERF[bits]), x)
    size = _clamped(abs(x), 1, 6)
    large = (-_moderate_exp(target, -size * size)).muladd(_polynomial(1 / size - 0.5, fit.ERFC[bits]), 1)
    return (abs(x) < 1).where(small, large.apply("copysign", x))


def _raised_gaussian(x: Value) -> Value:
    """`exp(-x * x / 2) * 2**64`, where NaN counts as infinity. That neither overflows nor is subnormal, so its power
    of two can go straight into its exponent."""
    square, limit = x * x, 210 if x.dtype is float32 else 1492
    rest, _, biased = _exp_parts((square < limit).where(square, limit) * -0.5, 64)
    return (rest.bitcast(biased.dtype) + (biased << _MANTISSA[x.dtype.bits])).bitcast(x.dtype)


def normal_pdf(target: Target, x: Value) -> Value:
    return x.isnan().where(x, _raised_gaussian(x) * (2.0**-64 / math.sqrt(2 * math.pi)))


def normal_tail(target: Target, x: Value) -> Value:
    t = 4 / (4 - x)
    return t * _polynomial(t - 0.5, [each * 2.0**-64 for each in fit.NORMAL[x.dtype.bits]]) * _raised_gaussian(x)


def _decompose(x: Value) -> tuple[Value, Value]:
    """`e` and `f` with `x = 2**e * (1 + f)`, and `1 + f` between the square roots of 1/2 and 2."""
    bits, builder = x.dtype.bits, x.builder
    integer, mantissa = SIGNED[bits], _MANTISSA[bits]
    subnormal = x < 2.0 ** (1 - _BIAS[bits])
    raw = subnormal.where(x * 2.0**mantissa, x).bitcast(integer)
    exponent = (raw - builder.const(math.sqrt(0.5), x.dtype).bitcast(integer)) >> mantissa
    fraction = (raw - (exponent << mantissa)).bitcast(x.dtype) - 1
    return subnormal.where(exponent - mantissa, exponent).cast(SIGNED[32]).cast(x.dtype), fraction


def _log_tail(f: Value) -> Value:
    """`log(1 + f) - f`, by the series of atanh."""
    s, half_square = f / (f + 2), f * f * 0.5
    return s.muladd((s * s).muladd(_polynomial(s * s, fit.LOG[f.dtype.bits]), half_square), -half_square)


def _log_limits(x: Value, result: Value) -> Value:
    outside = x.eq(0).where(-math.inf, (x < 0).where(math.nan, x))
    return ((x > 0) & (x < math.inf)).where(result, outside)


def log(target: Target, x: Value, correction: Value | None = None) -> Value:
    exponent, f = _decompose(x)
    high, low = _LN2_PIECES[x.dtype.bits]
    tail = _log_tail(f) if correction is None else _log_tail(f) + correction
    return _log_limits(x, exponent.muladd(high, exponent.muladd(low, tail) + f))


def log2(target: Target, x: Value) -> Value:
    exponent, f = _decompose(x)
    factor = 1 / _LN2
    tail = _log_tail(f).muladd(float(factor), f * float(factor - 1))
    return _log_limits(x, (f + tail) + exponent)


def log1p(target: Target, x: Value) -> Value:
    total = x + 1
    return total.eq(1).where(x, log(target, total, (x - (total - 1)) / total))


def _large_angle(x: Value) -> tuple[Value, Value]:
    """Payne and Hanek's reduction: multiplies the mantissa by just the 192 bits of 2/pi that matter."""
    builder, word = x.builder, (1 << 32) - 1
    raw = abs(x).bitcast(uint64)
    mantissa = (raw & ((1 << 52) - 1)) | (1 << 52)
    first_bit = (raw >> 52).maximum(1013) - 1013
    table = builder.table([fit.TWO_OVER_PI >> (1216 - 32 * place) & (1 << 64) - 1 for place in range(39)], uint64)
    start = table.offset((first_bit >> 5).cast(int64), uint64)
    window = [(builder.fetch(start.offset(j, uint64), uint64) >> (-(first_bit & 31) + 32)) & word for j in range(6)]
    limbs = [builder.const(0, uint64)] * 6
    for shift, factor in enumerate((mantissa & word, mantissa >> 32)):
        carry = builder.const(0, uint64)
        for j in reversed(range(6 - shift)):
            total = window[j + shift] * factor + limbs[j] + carry
            limbs[j], carry = total & word, total >> 32
    top = (limbs[0] << 32) | limbs[1]
    quadrant = (top + (1 << 61)) >> 62
    fraction = (top - (quadrant << 62)).cast(int64)
    high = fraction.cast(float64)
    low = (fraction - high.cast(int64)).cast(float64) + ((limbs[2] << 32) | limbs[3]).cast(float64) * 2.0**-64
    unit, unit_low = _pieces(_HALF_PI / (1 << 62), 53, 2)
    r = high.apply("fma", unit, high.muladd(unit_low, low * unit)) + (x - x)
    return (x < 0).where(-r, r), (x < 0).where(-quadrant.cast(int64), quadrant.cast(int64))


def _sine(x: Value, quarter_turns: int) -> Value:
    builder, bits, wide = x.builder, x.dtype.bits, x.cast(float64)
    count, quadrant = _nearest(wide, 2 / math.pi)
    if bits == 32:
        first, second = _pieces(_HALF_PI, 33, 2)
        r = count.muladd(-second, count.muladd(-first, wide))
    else:
        first, second, third, fourth = _pieces(_HALF_PI, 33, 4)
        r, error = _two_sum(count.muladd(-first, wide), count * -second)
        r, more = _two_sum(r, count * -third)
        r += count.muladd(-fourth, error + more)
    reduced, turns = builder.var(r.cast(x.dtype)), builder.var(quadrant.cast(SIGNED[bits]))
    large = abs(x) >= _LARGE_ANGLE
    with builder.when(large.any()):
        for variable, exact in zip((reduced, turns), _large_angle(wide)):
            variable.set(large.where(exact.cast(variable.dtype), variable.get()))
    r, quadrant = reduced.get(), turns.get() + quarter_turns
    square = r * r
    sine = (r * square).muladd(_polynomial(square, fit.SIN[bits]), r)
    cosine = square.muladd(square.muladd(_polynomial(square, fit.COS[bits]), -0.5), 1)
    value = (quadrant & 1).eq(0).where(sine, cosine)
    return (quadrant & 2).eq(0).where(value, -value)


def _double_log(x: Value) -> tuple[Value, Value]:
    """The logarithm as the sum of two float64 values, to about 63 bits."""
    exponent, f = _decompose(x)
    bottom, bottom_low = _two_sum(f, f.builder.const(2, float64))
    s = f / bottom
    s_low = (-s).muladd(bottom_low, (-s).apply("fma", bottom, f)) / bottom
    square, square_low = _two_product(s, s)
    cube, cube_low = _two_product(square, s)
    two_thirds, two_thirds_low = _pieces(Fraction(2, 3), 53, 2)
    third, third_low = _two_product(cube, two_thirds)
    third_low += cube.muladd(two_thirds_low, square_low.muladd(s, cube_low) * two_thirds)
    rest = cube * square * _polynomial(square, [2 / power for power in range(25, 3, -2)])
    high, low = _LN2_PIECES[64]
    total, error = _two_sum(exponent * high, s * 2)
    total, more = _two_sum(total, third)
    return _two_sum(total, exponent.muladd(low, s_low * 2 / (1 - square) + third_low + rest) + error + more)


def power(target: Target, x: Value, y: Value) -> Value:
    x, y = x.spread(max(x.lanes, y.lanes)), y.spread(max(x.lanes, y.lanes))
    size = abs(x)
    if x.dtype is float32:
        magnitude = exp(target, log(target, size.cast(float64)) * y.cast(float64)).cast(float32)
    else:
        high, low = _double_log(size)
        product, error = _two_product(_log_limits(size, high), y)
        magnitude = exp(target, product, (abs(product) < 746).where(low.muladd(y, error), 0))
    whole = y.apply("floor").eq(y)
    odd = whole & (y * 0.5).apply("floor").ne(y * 0.5)
    result = odd.where(magnitude.apply("copysign", x), magnitude)
    result = ((x < 0) & (x > -math.inf) & ~whole).where(math.nan, result)
    return (y.eq(0) | x.eq(1) | (size.eq(1) & abs(y).eq(math.inf))).where(1, result)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "relu": lambda target, x: (x < 0).where(0, x),
    "exp": exp,
    "decay": decay,
    "vouched": lambda target, x, witness: x,
    "expm1": expm1,
    "tanh": tanh,
    "atan": atan,
    "erf": erf,
    "normal_pdf": normal_pdf,
    "normal_tail": normal_tail,
    "log": log,
    "log2": log2,
    "log1p": log1p,
    "log1p_unit": lambda target, x: (x * x).muladd(_polynomial(x - 0.5, fit.LOG1P[x.dtype.bits]), x),
    "sin": lambda target, x: x.eq(0).where(x, _sine(x, 0)),
    "cos": lambda target, x: _sine(x, 1),
    "pow": power,
    **{f"threefry{n}": lambda target, *words, n=n: threefry(n, *words) for n in range(4)},
}
