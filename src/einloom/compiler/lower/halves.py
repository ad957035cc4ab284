"""Conversions to and from the 16-bit floats, as integer code: LLVM would call helpers that are not linked."""

from __future__ import annotations

from einloom.compiler.target import Target
from einloom.ir.dtype import DType, bfloat16, float32, int16, int32, uint32
from einloom.ir.loops import Value


def _widen(value: Value, target: Target) -> Value:
    bits = value.bitcast(int16).cast(int32)
    if value.dtype is bfloat16:
        return (bits << 16).bitcast(float32)
    if target.converts_float16:
        return value.cast(float32)
    size = (bits & 0x7FFF) << 13
    finite = (size.bitcast(float32) * 2.0**112).bitcast(int32)  # this moves the exponent, subnormals included
    return ((size >= 0x7C00 << 13).where(size | 0x7F800000, finite) | (bits & -(1 << 31))).bitcast(float32)


def _narrow(value: Value, dtype: DType, target: Target) -> Value:
    bits = value.bitcast(uint32)
    if dtype is bfloat16:
        half = value.isnan().where(0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    elif target.converts_float16:
        return value.cast(dtype)
    else:
        size = abs(value)
        raw = size.bitcast(uint32)
        normal = (raw - (112 << 23) + 0xFFF + ((raw >> 13) & 1)) >> 13
        subnormal = (size + 0.5).bitcast(uint32) - (126 << 23)  # the addition rounds at the right bit
        half = (size < 2.0**-14).where(subnormal, (size >= 65536).where(0x7C00, normal))
        half = value.isnan().where(0x7E00, half) | ((bits >> 16) & 0x8000)
    return half.cast(int16).bitcast(dtype)


def convert(value: Value, dtype: DType, target: Target) -> Value:
    """A cast between any two dtypes."""
    if value.dtype is dtype:
        return value
    if value.dtype.compute is not value.dtype:
        value = _widen(value, target)
    return value.cast(dtype) if dtype.compute is dtype else _narrow(value.cast(float32), dtype, target)
