"""Initialisers. Each overwrites a tensor and returns it. On an open parameter, it waits for the shape."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from einloom.core.dlpack import from_dlpack
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir.dtype import float64
from einloom.nn.parameter import declaration_of, redeclare
from einloom.ops.create import eye
from einloom.ops.pointwise import where
from einloom.ops.random import Generator, rand, randn

__all__ = [
    "calculate_gain", "constant_", "dirac_", "eye_", "kaiming_normal_", "kaiming_uniform_", "normal_", "ones_",
    "orthogonal_", "sparse_", "trunc_normal_", "uniform_", "xavier_normal_", "xavier_uniform_", "zeros_",
]  # fmt: skip

F = TypeVar("F", bound=Callable[..., Tensor])

_LINEAR = ("linear", "sigmoid", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)))
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def _later(function: Callable[..., Tensor], args: Any, kwargs: Any, tensor: Tensor) -> None:
    function(tensor, *args, **kwargs)


def _initialiser(function: F) -> F:
    @functools.wraps(function)
    def call(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if declaration := declaration_of(tensor):
            redeclare(tensor, later=(*declaration.later, functools.partial(_later, call, args, kwargs)))
        elif (target := from_dlpack(tensor)).numel():
            function(target, *args, **kwargs)
        return tensor

    return call  # type: ignore[return-value]


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance through a nonlinearity. `param` is the slope of "leaky_relu"."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"the nonlinearity must be 'leaky_relu' or one of {tuple(_GAINS)}, not {nonlinearity!r}")
    return _GAINS[nonlinearity]


@_initialiser
def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fills with one value."""
    return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fills with zeros."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fills with ones."""
    return constant_(tensor, 1)


@_initialiser
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fills with uniform samples from `a` to `b`."""
    return tensor.uniform_(a, b, generator=generator)


@_initialiser
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fills with normal samples."""
    return tensor.normal_(mean, std, generator=generator)


@_initialiser
def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Fills with normal samples that lie between `a` and `b`."""
    if not (std > 0 and a < b):
        raise ValueError(f"a truncated normal needs std > 0 and a < b, not std={std}, a={a} and b={b}")
    sign = -1 if a + b > 2 * mean else 1  # only the lower tail keeps its digits
    low, high = sorted(sign * (bound - mean) / std for bound in (a, b))
    low, high = (math.erfc(-bound / math.sqrt(2)) / 2 for bound in (low, high))
    if not low < high:
        raise ValueError(f"a normal with mean {mean} and std {std} has no measurable mass between {a} and {b}")
    shares = rand(tensor.shape, generator=generator, dtype=float64) * (high - low) + low
    return tensor.copy_((_normal_quantile(shares.clamp(1e-300, 1 - 2**-53)) * (sign * std) + mean).clamp(a, b))


@operator
def _normal_quantile(share: Tensor) -> Tensor:
    """Newton's method on the logarithm of the tail, which is concave, so that it converges from the left."""
    tail = share.minimum(1 - share).log()
    x = -(tail * -2).sqrt()
    for _ in range(6):
        mass = (x * -math.sqrt(0.5)).erfc() / 2
        x = x - (mass.log() - tail) * mass * (x * x / 2).exp() * math.sqrt(2 * math.pi)
    return where(share < 0.5, x, -x)


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """It has PyTorch's name, by which many layers call it."""
    if tensor.ndim < 2:
        raise ValueError(f"a fan-in and a fan-out need two dimensions or more, not shape {tensor.shape}")
    area = math.prod(tensor.shape[2:])
    return tensor.shape[1] * area, tensor.shape[0] * area


def _xavier(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_calculate_fan_in_and_fan_out(tensor)))


def _kaiming(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    if mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    fan_in, fan_out = _calculate_fan_in_and_fan_out(tensor)
    return calculate_gain(nonlinearity, slope) / math.sqrt(fan_in if mode.lower() == "fan_in" else fan_out)


def _uniform_with_std(tensor: Tensor, std: float, generator: Generator | None) -> Tensor:
    return uniform_(tensor, -std * math.sqrt(3), std * math.sqrt(3), generator)


@_initialiser
def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Uniform, with variance `2 gain² / (fan-in + fan-out)` (Glorot and Bengio, 2010)."""
    return _uniform_with_std(tensor, _xavier(tensor, gain), generator)


@_initialiser
def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal, with variance `2 gain² / (fan-in + fan-out)`."""
    return normal_(tensor, 0.0, _xavier(tensor, gain), generator)


@_initialiser
def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Uniform, with variance `gain² / fan` (He et al., 2015)."""
    return _uniform_with_std(tensor, _kaiming(tensor, a, mode, nonlinearity), generator)


@_initialiser
def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal, with variance `gain² / fan`."""
    return normal_(tensor, 0.0, _kaiming(tensor, a, mode, nonlinearity), generator)


def _matrix(name: str, tensor: Tensor) -> tuple[int, ...]:
    if tensor.ndim != 2:
        raise ValueError(f"{name} fills a matrix, not shape {tensor.shape}")
    return tensor.shape


@_initialiser
def eye_(tensor: Tensor) -> Tensor:
    """Fills a matrix with the identity."""
    return tensor.copy_(eye(*_matrix("eye_", tensor)))


@_initialiser
def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Fills the weight of a convolution so that it passes on as many channels as it can."""
    if tensor.ndim not in (3, 4, 5) or len(tensor) % groups:
        raise ValueError(f"shape {tensor.shape} is not that of a convolution's weight in {groups} group(s)")
    centre = tensor.zero_()[(..., *(size // 2 for size in tensor.shape[2:]))]
    centre.copy_(eye(len(tensor) // groups, tensor.shape[1]).repeat(groups, 1))
    return tensor


@_initialiser
def orthogonal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fills with a random matrix whose rows or columns are orthonormal. Dimensions after the first count as one."""
    if tensor.ndim < 2:
        raise ValueError(f"orthogonal_ needs two dimensions or more, not shape {tensor.shape}")
    rows, columns = len(tensor), tensor.numel() // len(tensor)
    q, r = np.linalg.qr(randn(max(rows, columns), min(rows, columns), generator=generator, dtype=float64).numpy())
    q = q * np.sign(np.diag(r)) * gain  # without the signs, the distribution would not be uniform
    return tensor.copy_((q.T if rows < columns else q).reshape(tensor.shape))


@_initialiser
def sparse_(tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None) -> Tensor:
    """Fills a matrix with normal samples, but for a share `sparsity` of zeros in each column."""
    order = rand(_matrix("sparse_", tensor), generator=generator, device=tensor.device).argsort(0)
    return normal_(tensor, 0.0, std, generator).masked_fill_(order < math.ceil(sparsity * len(tensor)), 0)
