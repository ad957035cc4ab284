"""Element types, and PyTorch's rules for promoting them."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np


class DType:
    """An element type. `kind` is "b", "u", "i" or "f", as in NumPy."""

    def __init__(self, name: str, kind: str, bits: int) -> None:
        self.name = name
        self.kind = kind
        self.bits = bits
        self.itemsize = bits // 8
        self.is_floating_point = kind == "f"
        self.is_integer = kind in "iu"
        self.is_signed = kind in "if"
        self.category = {"b": 0, "u": 1, "i": 1, "f": 2}[kind]

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is bfloat16:
            import ml_dtypes  # noqa: F401  (late, since it takes longer to import than all of einloom)

        return np.dtype(self.name)

    @property
    def compute(self) -> DType:
        """The type that arithmetic runs in: half types are only a storage format."""
        return float32 if self.is_floating_point and self.bits == 16 else self

    @property
    def lowest(self) -> float:
        if self.is_floating_point:
            return -math.inf
        return -(1 << self.bits - 1) if self.is_signed else 0

    @property
    def highest(self) -> float:
        if self.is_floating_point:
            return math.inf
        return 1 if self is bool_ else (1 << self.bits - self.is_signed) - 1

    @property
    def largest_finite(self) -> float:
        return float.fromhex("0x1.fep127") if self is bfloat16 else float(np.finfo(self.numpy).max)

    def convert(self, value: Any) -> Any:
        """The Python number that `value` becomes in this type. Integers wrap."""
        if self is bool_:
            return bool(value)
        if self.is_integer:
            whole = int(value) if isinstance(value, int) or math.isfinite(value) else self.lowest
            return (whole - self.lowest) % (1 << self.bits) + self.lowest
        if self is float64:
            return float(value)
        with np.errstate(over="ignore"):
            return float(self.numpy.type(value))

    def __repr__(self) -> str:
        return f"einloom.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


bool_ = DType("bool", "b", 8)
uint8 = DType("uint8", "u", 8)
int8 = DType("int8", "i", 8)
int16 = DType("int16", "i", 16)
int32 = DType("int32", "i", 32)
int64 = DType("int64", "i", 64)
uint32 = DType("uint32", "u", 32)
uint64 = DType("uint64", "u", 64)
float16 = DType("float16", "f", 16)
bfloat16 = DType("bfloat16", "f", 16)
float32 = DType("float32", "f", 32)
float64 = DType("float64", "f", 64)

DTYPES = (bool_, uint8, int8, int16, int32, int64, uint32, uint64, float16, bfloat16, float32, float64)
SIGNED = {8: int8, 16: int16, 32: int32, 64: int64}

_BY_NAME = {dtype.name: dtype for dtype in DTYPES}


def _named(name: str) -> DType:
    return _BY_NAME[name]


def as_dtype(dtype: Any) -> DType:
    """The `DType` that an einloom dtype, a NumPy dtype or a Python number type stands for."""
    if isinstance(dtype, DType):
        return dtype
    name = np.dtype(dtype).name
    if name not in _BY_NAME:
        raise TypeError(f"einloom has no dtype for {name}; its dtypes are {', '.join(_BY_NAME)}")
    return _named(name)


def promote_types(a: DType, b: DType) -> DType:
    """The smallest dtype that PyTorch's rules give to an operation on both."""
    if a is b:
        return a
    if a.category != b.category:
        return a if a.category > b.category else b
    if a.kind == b.kind:
        return float32 if a.bits == b.bits else a if a.bits > b.bits else b
    unsigned, signed = (a, b) if a.kind == "u" else (b, a)
    if unsigned is uint64:
        raise TypeError(f"no dtype holds both uint64 and {signed.name}; convert one with .to(dtype)")
    return SIGNED[max(signed.bits, 2 * unsigned.bits)]
