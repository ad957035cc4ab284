"""The exact remainder of floats. LLVM's own, for GPUs, is `x - trunc(x / y) * y`, which fails for large quotients."""

from __future__ import annotations

import math

import numpy as np

from einloom.ir.dtype import SIGNED
from einloom.ir.loops import Value


def remainder(x: Value, y: Value) -> Value:
    """Each turn divides by `y` times a power of two, chosen so that the quotient is a whole float."""
    builder, dtype, bits = x.builder, x.dtype, SIGNED[x.dtype.bits]
    limits, divisor = np.finfo(dtype.numpy), abs(y)
    unit = 1 << int(limits.nmant)
    normal = (divisor < float(limits.tiny)).where(divisor * float(unit), divisor)
    mantissa = normal.bitcast(bits) & (unit - 1)
    rest = builder.var(((abs(x) < math.inf) & (divisor > 0)).where(abs(x), math.nan))
    with builder.when(rest.get() >= divisor), builder.repeat() as turns:
        left = rest.get()
        level = (left.bitcast(bits) & -unit).maximum(unit)
        multiple = ((level | mantissa).bitcast(dtype) * (1 / unit)).maximum(divisor)
        left = (-(left / multiple).apply("trunc")).apply("fma", multiple, left)
        left = (left < 0).where(left + multiple, left)  # the quotient was rounded up to a whole number
        rest.set(left)
        turns.again = left >= divisor
    return rest.get().apply("copysign", x)
