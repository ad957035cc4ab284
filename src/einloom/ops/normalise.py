"""Layer, group, RMS, weight and local normalisation, and what batch norm shares with them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from einloom.core.convert import operand
from einloom.core.operators import operator
from einloom.core.ordering import channels_last, follows
from einloom.core.tensor import Tensor
from einloom.ir.dtype import float64
from einloom.ops.cast import real, to
from einloom.ops.norm import norm, norm_except_dim
from einloom.ops.pad import pad
from einloom.ops.statistics import moments, standardised

Optional = Tensor | None


def widened(input: Any) -> Tensor:
    input = real(input, "normalisation")
    return to(input, input.dtype.compute)


def affine(normal: Tensor, weight: Optional, bias: Optional, like: Any) -> Tensor:
    scaled = normal if weight is None else normal * weight
    return to(scaled if bias is None else scaled + bias, operand(like).dtype)


def beside_channels(input: Tensor) -> list[int]:
    if input.ndim < 2:
        raise ValueError(f"expected a batch and channels, not shape {input.shape}")
    return [0, *range(2, input.ndim)]


def per_channel(input: Tensor, *vectors: Optional) -> list[Any]:
    """Vectors with one value for each channel, shaped to broadcast against `input`."""
    spare = len(beside_channels(input)) - 1
    for vector in vectors:
        if vector is not None and operand(vector).numel() != input.shape[1]:
            raise ValueError(
                f"a tensor of shape {vector.shape} does not have one value for each of {input.shape[1]} channels"
            )
    return [None if vector is None else widened(vector).reshape(input.shape[1], *[1] * spare) for vector in vectors]


def _normalised(x: Tensor, dims: Sequence[int], eps: float) -> Tensor:
    mean, variance = moments(x, dims)
    return standardised(x, mean, (variance + eps).rsqrt())


def _trailing(input: Tensor, normalized_shape: int | Sequence[int], *parameters: Optional) -> list[int]:
    shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    if not shape or input.shape[-len(shape) :] != shape or any(p is not None and p.shape != shape for p in parameters):
        raise ValueError(f"the weight, the bias and the end of the input's shape {input.shape} must all be {shape}")
    return list(range(-len(shape), 0))


@operator
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Optional = None,
    bias: Optional = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises over the last dimensions, whose sizes are `normalized_shape`."""
    return affine(
        _normalised(widened(input), _trailing(operand(input), normalized_shape, weight, bias), eps), weight, bias, input
    )


@operator
def rms_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Optional = None, eps: float | None = None
) -> Tensor:
    """Divides by the root mean square over the last dimensions. `eps` defaults to that of the compute type."""
    x = widened(input)
    square = to(x, float64).square().mean(_trailing(x, normalized_shape, weight), True)
    eps = float(np.finfo(x.dtype.numpy).eps) if eps is None else eps
    return affine(x * to((square + eps).rsqrt(), x.dtype), weight, None, input)


@operator
@follows(channels_last)
def group_norm(
    input: Tensor, num_groups: int, weight: Optional = None, bias: Optional = None, eps: float = 1e-5
) -> Tensor:
    """Normalises each sample over groups of its channels."""
    x = widened(input)
    weight, bias = per_channel(x, weight, bias)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"{x.shape[1]} channels do not divide into {num_groups} groups")
    groups = x.unflatten(1, (num_groups, x.shape[1] // num_groups))
    return affine(_normalised(groups, list(range(2, groups.ndim)), eps).reshape(x.shape), weight, bias, input)


@operator
def normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    """Divides by the `p`-norm along `dim`, or by `eps` if that is larger."""
    return affine(widened(input) / norm(widened(input), p, dim, True).clamp(min=eps), None, None, input)


@operator
def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The direction of each slice of `v` along `dim`, with the length `g`."""
    return affine(widened(v), widened(g) / norm_except_dim(widened(v), 2, dim), None, v)


@operator
def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """Divides by `(k + alpha * m) ** beta`, where `m` is the mean square over `size` neighbouring channels."""
    x = widened(input)
    if x.ndim < 3 or size < 1:
        raise ValueError(f"local response norm needs three dimensions and a positive size, not {x.shape} and {size}")
    squares = pad(x.square(), (*[0, 0] * (x.ndim - 2), size // 2, (size - 1) // 2))
    return affine(x / (squares.unfold(1, size, 1).mean(-1) * alpha + k) ** beta, None, None, input)
