"""Batch, layer, group, RMS and weight normalisation, and the pieces of a batch norm that spans several shards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from einloom.core.convert import operand
from einloom.core.jit import operator
from einloom.core.ordering import channels_last, follows
from einloom.core.tensor import Tensor
from einloom.ir.dtype import float64
from einloom.ops.create import full, to, zeros
from einloom.ops.norm import norm, norm_except_dim, real
from einloom.ops.pad import pad
from einloom.ops.pointwise import where
from einloom.ops.statistics import moments, standardised

__all__ = [
    "batch_norm_backward_elemt", "batch_norm_backward_reduce", "batch_norm_elemt", "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts", "batch_norm_stats", "batch_norm_update_stats", "native_batch_norm",
]  # fmt: skip

Optional = Tensor | None


def _wide(input: Any) -> Tensor:
    input = real(input, "normalisation")
    return to(input, input.dtype.compute)


def _affine(normal: Tensor, weight: Optional, bias: Optional, like: Any) -> Tensor:
    scaled = normal if weight is None else normal * weight
    return to(scaled if bias is None else scaled + bias, operand(like).dtype)


def _beside_channels(input: Tensor) -> list[int]:
    if input.ndim < 2:
        raise ValueError(f"expected a batch and channels, not shape {input.shape}")
    return [0, *range(2, input.ndim)]


def _per_channel(input: Tensor, *vectors: Optional) -> list[Any]:
    """Vectors with one value for each channel, shaped to broadcast against `input`."""
    spare = len(_beside_channels(input)) - 1
    for vector in vectors:
        if vector is not None and operand(vector).numel() != input.shape[1]:
            raise ValueError(
                f"a tensor of shape {vector.shape} does not have one value for each of {input.shape[1]} channels"
            )
    return [None if vector is None else _wide(vector).reshape(input.shape[1], *[1] * spare) for vector in vectors]


def _track(
    running_mean: Optional, running_var: Optional, mean: Tensor, variance: Tensor, count: Any, momentum: float
) -> None:
    for running, value in ((running_mean, mean), (running_var, variance * count / (count - 1))):
        if running is not None:
            running.copy_(running * (1 - momentum) + value.detach().reshape(running.shape) * momentum)


def _batch_moments(x: Tensor, running_mean: Optional, running_var: Optional, momentum: float) -> tuple[Tensor, Tensor]:
    mean, variance = moments(x, _beside_channels(x))
    _per_channel(x, running_mean, running_var)
    if x.numel():
        _track(running_mean, running_var, mean, variance, x.numel() // x.shape[1], momentum)
    return mean, variance


def _vectors(like: Tensor, *statistics: Tensor) -> list[Tensor]:
    return [to(each.flatten(), operand(like).dtype.compute) for each in statistics]


@operator
def batch_norm_update_stats(
    input: Tensor, running_mean: Optional, running_var: Optional, momentum: float
) -> tuple[Tensor, ...]:
    """The mean and the biased variance of each channel. The running statistics move towards them, in place."""
    return tuple(_vectors(input, *_batch_moments(_wide(input), running_mean, running_var, momentum)))


@operator
def batch_norm_stats(input: Tensor, eps: float) -> tuple[Tensor, ...]:
    """The mean and the inverse standard deviation of each channel."""
    mean, variance = _batch_moments(_wide(input), None, None, 0.0)
    return tuple(_vectors(input, mean, (variance + eps).rsqrt()))


@operator
def batch_norm_elemt(
    input: Tensor, weight: Optional, bias: Optional, mean: Tensor, invstd: Tensor, eps: float = 0.0
) -> Tensor:
    """Normalises with given statistics."""
    x = _wide(input)
    weight, bias, mean, invstd = _per_channel(x, weight, bias, mean, invstd)
    return _affine(x - mean, invstd if weight is None else invstd * weight, bias, input)


@operator
def native_batch_norm(
    input: Tensor,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_var: Optional,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """`batch_norm`, with the batch's mean and inverse standard deviation. Those are empty unless `training`."""
    x = _wide(input)
    kept = next(operand(each).dtype for each in (weight, bias, running_mean, input) if each is not None)
    if not training:
        if running_mean is None or running_var is None:
            raise ValueError("outside training, batch norm needs a running mean and a running variance")
        normal = batch_norm_elemt(input, weight, bias, running_mean, (_wide(running_var) + eps).rsqrt())
        return normal, zeros(0, dtype=kept), zeros(0, dtype=kept)
    mean, variance = _batch_moments(x, running_mean, running_var, momentum)
    invstd, (weight, bias) = (variance + eps).rsqrt(), _per_channel(x, weight, bias)
    normal = standardised(x, mean, invstd if weight is None else invstd * weight)
    return _affine(normal, None, bias, input), *(to(each.flatten(), kept) for each in (mean, invstd))


@operator
@follows(channels_last)
def batch_norm(
    input: Tensor,
    running_mean: Optional,
    running_var: Optional,
    weight: Optional = None,
    bias: Optional = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel, by the batch's statistics in `training` and otherwise by the running ones."""
    input = operand(input)
    if eps < 0 or (training and math.prod(input.shape[dim] for dim in _beside_channels(input)) == 1):
        raise ValueError(
            f"batch norm needs eps >= 0, and in training two values a channel; got {eps} and {input.shape}"
        )
    return native_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)[0]


@operator
def normalised_by(
    input: Tensor,
    mean: Tensor,
    variance: Tensor,
    count: Tensor,
    running_mean: Optional,
    running_var: Optional,
    weight: Optional,
    bias: Optional,
    momentum: float,
    eps: float,
) -> Tensor:
    """`batch_norm` in training, given the float64 moments of `count` values a channel."""
    x = _wide(input)
    _track(running_mean, running_var, mean, variance, count, momentum)
    mean, variance, weight, bias = _per_channel(x, mean, variance, weight, bias)
    return _affine(standardised(x, mean, (variance + eps).rsqrt()), weight, bias, input)


@operator
def batch_norm_gather_stats_with_counts(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Optional,
    running_var: Optional,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """Merges rows of `batch_norm_stats`, from shards with `counts` values a channel, and tracks the result."""
    mean, invstd = _wide(mean), _wide(invstd)
    if mean.ndim != 2 or invstd.shape != mean.shape or operand(counts).numel() != len(mean):
        raise ValueError(
            f"statistics of shapes {mean.shape} and {invstd.shape} do not fit counts of shape {counts.shape}"
        )
    sizes = to(operand(counts), mean.dtype).reshape(-1, 1)

    def average(values: Tensor) -> Tensor:  # an empty shard's statistics mean nothing
        return (where(sizes > 0, values, 0) * sizes).sum(0) / sizes.sum()

    rough = average(mean).detach()
    overall = rough + average(mean - rough)
    variance = average((invstd**-2 - eps).clamp(min=0) + (mean - overall).square())
    _track(running_mean, running_var, overall, variance, sizes.sum(), momentum)
    return overall, (variance + eps).rsqrt()


@operator
def batch_norm_gather_stats(
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    running_mean: Optional,
    running_var: Optional,
    momentum: float,
    eps: float,
    count: int,
) -> tuple[Tensor, Tensor]:
    """`batch_norm_gather_stats_with_counts`, for shards that each have `count` values a channel."""
    counts = full(operand(mean).shape[:1], count)
    return batch_norm_gather_stats_with_counts(input, mean, invstd, running_mean, running_var, momentum, eps, counts)


@operator
def batch_norm_backward_reduce(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Optional,
    input_g: bool,
    weight_g: bool,
    bias_g: bool,
) -> tuple[Any, ...]:
    """A shard's sums of `grad_out` and of `grad_out * (input - mean)`, and its gradients of the weight and the bias."""
    x, gradient = _wide(input), _wide(grad_out)
    dims, (centre,) = _beside_channels(x), _per_channel(x, mean)
    plain, moment = gradient.sum(dims), (gradient * (x - centre)).sum(dims)
    found = ((plain, input_g), (moment, input_g), (moment * invstd, weight_g), (plain.clone(), bias_g))
    return tuple(value if wanted else None for value, wanted in found)


@operator
def batch_norm_backward_elemt(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Optional,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    """A shard's gradient of the input, given the sums over all shards and each shard's `count`."""
    x, total = _wide(input), operand(count).sum()
    mean, invstd, weight, plain, moment = _per_channel(x, mean, invstd, weight, sum_dy, sum_dy_xmu)
    centred_gradient = _wide(grad_out) - plain / total - (x - mean) * (moment / total * invstd.square())
    return _affine(centred_gradient, invstd if weight is None else invstd * weight, None, input)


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
    return _affine(
        _normalised(_wide(input), _trailing(operand(input), normalized_shape, weight, bias), eps), weight, bias, input
    )


@operator
def rms_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Optional = None, eps: float | None = None
) -> Tensor:
    """Divides by the root mean square over the last dimensions. `eps` defaults to that of the compute type."""
    x = _wide(input)
    square = to(x, float64).square().mean(_trailing(x, normalized_shape, weight), True)
    eps = float(np.finfo(x.dtype.numpy).eps) if eps is None else eps
    return _affine(x * to((square + eps).rsqrt(), x.dtype), weight, None, input)


@operator
@follows(channels_last)
def group_norm(
    input: Tensor, num_groups: int, weight: Optional = None, bias: Optional = None, eps: float = 1e-5
) -> Tensor:
    """Normalises each sample over groups of its channels."""
    x = _wide(input)
    weight, bias = _per_channel(x, weight, bias)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"{x.shape[1]} channels do not divide into {num_groups} groups")
    groups = x.unflatten(1, (num_groups, x.shape[1] // num_groups))
    return _affine(_normalised(groups, list(range(2, groups.ndim)), eps).reshape(x.shape), weight, bias, input)


@operator
def normalize(input: Tensor, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    """Divides by the `p`-norm along `dim`, or by `eps` if that is larger."""
    return _affine(_wide(input) / norm(_wide(input), p, dim, True).clamp(min=eps), None, None, input)


@operator
def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The direction of each slice of `v` along `dim`, with the length `g`."""
    return _affine(_wide(v), _wide(g) / norm_except_dim(_wide(v), 2, dim), None, v)


@operator
def instance_norm(
    input: Tensor,
    running_mean: Optional = None,
    running_var: Optional = None,
    weight: Optional = None,
    bias: Optional = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel of each sample, by its own statistics or by the running ones."""
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    x = _wide(input)
    if (count := math.prod(x.shape[2:])) == 1:
        raise ValueError(f"instance norm needs two values in each channel of a sample, not shape {x.shape}")
    weight, bias, *_ = _per_channel(x, weight, bias, running_mean, running_var)
    mean, variance = moments(x, list(range(2, x.ndim)))
    if x.numel():
        _track(running_mean, running_var, mean.mean(0), variance.mean(0), count, momentum)
    return _affine(standardised(x, mean, (variance + eps).rsqrt()), weight, bias, input)


@operator
def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """Divides by `(k + alpha * m) ** beta`, where `m` is the mean square over `size` neighbouring channels."""
    x = _wide(input)
    if x.ndim < 3 or size < 1:
        raise ValueError(f"local response norm needs three dimensions and a positive size, not {x.shape} and {size}")
    squares = pad(x.square(), (*[0, 0] * (x.ndim - 2), size // 2, (size - 1) // 2))
    return _affine(x / (squares.unfold(1, size, 1).mean(-1) * alpha + k) ** beta, None, None, input)
