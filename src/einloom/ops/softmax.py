"""Softmax."""

from __future__ import annotations

from typing import Any

from einloom.core.convert import operand
from einloom.core.formula import elementwise, floating
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ops.cast import to

__all__ = ["log_softmax", "softmax"]


def decay(shifted: Tensor) -> Tensor:
    """`exp` of values that are never above 0, which is quicker."""
    return elementwise(lambda x: x.apply("decay"), shifted)


def _shifted(input: Tensor, dim: int, dtype: Any) -> tuple[Tensor, Any]:
    """The input less its maximum, in the compute type; and the dtype of the result."""
    input = to(operand(input), dtype=dtype)
    wide = to(input, floating(input.dtype).compute)
    return wide - wide.amax(dim, True).detach() if input.numel() else wide, floating(input.dtype)


@operator
def softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """`exp(input)`, normalised to sum to 1 along `dim`."""
    shifted, dtype = _shifted(input, dim, dtype)
    weights = decay(shifted)
    return to(weights * weights.sum(dim, True).reciprocal(), dtype)


@operator
def log_softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """The logarithm of `softmax`, computed without underflow."""
    shifted, dtype = _shifted(input, dim, dtype)
    return to(shifted - decay(shifted).sum(dim, True).log(), dtype)
