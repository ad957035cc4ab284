"""Variances and standard deviations."""

from __future__ import annotations

import math

from einloom.core.formula import elementwise
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir.dtype import float64
from einloom.ir.index import volume
from einloom.ops.cast import real, to
from einloom.ops.reduce import Dims, split_axes

__all__ = ["std", "std_mean", "var", "var_mean"]


def moments(input: Tensor, dim: Dims) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, which keep `dim`. They are float64, where no float32 square overflows."""
    wide = to(input, float64)
    rough = wide.mean(dim, True).detach()
    # For float64 input, the mean of the deviations is the rounding error of the mean. Otherwise it is zero.
    error = (wide - rough).mean(dim, True) if input.dtype is float64 else wide.mean(dim, True) - rough
    return rough + error, ((wide - rough).square().mean(dim, True) - error.square()).clamp(min=0)


def standardised(input: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """`(input - mean) * scale` in the dtype of `input`, without the error of rounding a float64 mean."""
    rounded = to(mean.detach(), input.dtype)
    return (input - rounded - to(mean - rounded, input.dtype)) * to(scale, input.dtype)


def _spread(
    input: Tensor, dim: Dims, unbiased: bool | None, keepdim: bool, correction: float | None, root: bool
) -> tuple[Tensor, Tensor]:
    input = real(input, "the variance")
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    kept, over, _ = split_axes(input, dim, keepdim)
    mean, square = moments(input, dim)
    freedom = volume(over) - (unbiased is not False if correction is None else correction)
    spread = square * (volume(over) / freedom if freedom > 0 else math.inf)
    if root:
        spread = elementwise(lambda x: x.eq(0).where(0, x.eq(0).where(1, x).apply("sqrt")), spread)
    shape = [axis.extent for axis in kept]
    return to(spread, input.dtype).reshape(shape), to(mean, input.dtype).reshape(shape)


@operator
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The variance, with `correction` (1 by default) taken from the count."""
    return _spread(input, dim, unbiased, keepdim, correction, root=False)[0]


@operator
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The standard deviation. Where it is 0, so is its gradient."""
    return _spread(input, dim, unbiased, keepdim, correction, root=True)[0]


@operator
def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`var` and the mean."""
    return _spread(input, dim, unbiased, keepdim, correction, root=False)


@operator
def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`std` and the mean."""
    return _spread(input, dim, unbiased, keepdim, correction, root=True)
