"""Element types, and PyTorch's rules for promoting them."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np


class DType:
    """An element type. `kind` is "b", "u", "i" or "f", as in NumPy."""

    def __init__(self, name: str, kind: str, numpy: Any) -> None:
        self.name = name
        self.kind = kind
        self.numpy: np.dtype[Any] = np.dtype(numpy)
        self.itemsize: int = self.numpy.itemsize
        self.bits = 8 * self.itemsize
        self.is_floating_point = kind == "f"
        self.is_integer = kind in "iu"
        self.is_signed = kind in "if"
        self.category = {"b": 0, "u": 1, "i": 1, "f": 2}[kind]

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
        return as_dtype, (self.numpy,)


bool_ = DType("bool", "b", np.bool_)
uint8 = DType("uint8", "u", np.uint8)
int8 = DType("int8", "i", np.int8)
int16 = DType("int16", "i", np.int16)
int32 = DType("int32", "i", np.int32)
int64 = DType("int64", "i", np.int64)
uint32 = DType("uint32", "u", np.uint32)
uint64 = DType("uint64", "u", np.uint64)
float16 = DType("float16", "f", np.float16)
bfloat16 = DType("bfloat16", "f", ml_dtypes.bfloat16)
float32 = DType("float32", "f", np.float32)
float64 = DType("float64", "f", np.float64)

DTYPES = (bool_, uint8, int8, int16, int32, int64, uint32, uint64, float16, bfloat16, float32, float64)
SIGNED = {8: int8, 16: int16, 32: int32, 64: int64}

_FROM_NUMPY = {dtype.numpy: dtype for dtype in DTYPES}


def as_dtype(dtype: Any) -> DType:
    """The `DType` that an einloom dtype, a NumPy dtype or a Python number type stands for."""
    if isinstance(dtype, DType):
        return dtype
    native = np.dtype(dtype).newbyteorder("=")
    if native not in _FROM_NUMPY:
        names = ", ".join(known.name for known in DTYPES)
        raise TypeError(f"einloom has no dtype for {native}; its dtypes are {names}")
    return _FROM_NUMPY[native]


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
