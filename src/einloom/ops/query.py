"""Questions about dtypes and tensors that need no computation."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from einloom.core.convert import operand
from einloom.core.kind import is_kind
from einloom.core.tensor import Tensor
from einloom.ir.dtype import as_dtype, float32

__all__ = ["finfo", "iinfo", "is_floating_point", "is_tensor", "numel"]


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    tiny: float
    smallest_normal: float


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int


def finfo(type: Any = float32) -> FloatInfo:
    """The `bits`, `eps`, `max`, `min` and `tiny` of a floating-point dtype."""
    if not (dtype := as_dtype(type)).is_floating_point:
        raise TypeError(f"finfo needs a floating-point dtype, not {dtype.name}; see iinfo")
    one, largest = np.ones((), dtype.numpy), dtype.largest_finite
    eps = float(np.nextafter(one, one + one)) - 1
    tiny = 2 * (2 - eps) / largest
    return FloatInfo(dtype.bits, eps, largest, -largest, tiny, tiny)


def iinfo(type: Any) -> IntegerInfo:
    """The `bits`, `max` and `min` of an integer dtype."""
    if not (dtype := as_dtype(type)).is_integer:
        raise TypeError(f"iinfo needs an integer dtype, not {dtype.name}; see finfo")
    return IntegerInfo(dtype.bits, int(dtype.highest), int(dtype.lowest))


def is_tensor(obj: Any) -> bool:
    """Whether an object is an einloom tensor of any kind."""
    return isinstance(obj, Tensor) or is_kind(obj)


def is_floating_point(input: Tensor) -> bool:
    """Whether a tensor's dtype is a floating-point one."""
    return (input if is_kind(input) else operand(input)).dtype.is_floating_point


def numel(input: Tensor) -> int:
    """The number of elements in a tensor."""
    return (input if is_kind(input) else operand(input)).numel()
