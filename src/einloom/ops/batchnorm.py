"""The norms that keep running statistics, and the pieces of a batch norm that spans several shards."""

from __future__ import annotations

import math
from typing import Any

from einloom.core.convert import operand
from einloom.core.operators import operator
from einloom.core.ordering import channels_last, follows
from einloom.core.tensor import Tensor
from einloom.ops.cast import to
from einloom.ops.create import full, zeros
from einloom.ops.normalise import Optional, affine, beside_channels, per_channel, widened
from einloom.ops.pointwise import where
from einloom.ops.statistics import moments, standardised

__all__ = [
    "batch_norm_backward_elemt", "batch_norm_backward_reduce", "batch_norm_elemt", "batch_norm_gather_stats",
    "batch_norm_gather_stats_with_counts", "batch_norm_stats", "batch_norm_update_stats", "native_batch_norm",
]  # fmt: skip


def _track(
    running_mean: Optional, running_var: Optional, mean: Tensor, variance: Tensor, count: Any, momentum: float
) -> None:
    for running, value in ((running_mean, mean), (running_var, variance * count / (count - 1))):
        if running is not None:
            running.copy_(running * (1 - momentum) + value.detach().reshape(running.shape) * momentum)


def _batch_moments(x: Tensor, running_mean: Optional, running_var: Optional, momentum: float) -> tuple[Tensor, Tensor]:
    mean, variance = moments(x, beside_channels(x))
    per_channel(x, running_mean, running_var)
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
    return tuple(_vectors(input, *_batch_moments(widened(input), running_mean, running_var, momentum)))


@operator
def batch_norm_stats(input: Tensor, eps: float) -> tuple[Tensor, ...]:
    """The mean and the inverse standard deviation of each channel."""
    mean, variance = _batch_moments(widened(input), None, None, 0.0)
    return tuple(_vectors(input, mean, (variance + eps).rsqrt()))


@operator
def batch_norm_elemt(
    input: Tensor, weight: Optional, bias: Optional, mean: Tensor, invstd: Tensor, eps: float = 0.0
) -> Tensor:
    """Normalises with given statistics."""
    x = widened(input)
    weight, bias, mean, invstd = per_channel(x, weight, bias, mean, invstd)
    return affine(x - mean, invstd if weight is None else invstd * weight, bias, input)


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
    x = widened(input)
    kept = next(operand(each).dtype for each in (weight, bias, running_mean, input) if each is not None)
    if not training:
        if running_mean is None or running_var is None:
            raise ValueError("outside training, batch norm needs a running mean and a running variance")
        normal = batch_norm_elemt(input, weight, bias, running_mean, (widened(running_var) + eps).rsqrt())
        return normal, zeros(0, dtype=kept), zeros(0, dtype=kept)
    mean, variance = _batch_moments(x, running_mean, running_var, momentum)
    invstd, (weight, bias) = (variance + eps).rsqrt(), per_channel(x, weight, bias)
    normal = standardised(x, mean, invstd if weight is None else invstd * weight)
    return affine(normal, None, bias, input), *(to(each.flatten(), kept) for each in (mean, invstd))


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
    if eps < 0 or (training and math.prod(input.shape[dim] for dim in beside_channels(input)) == 1):
        raise ValueError(
            f"batch norm needs eps >= 0, and in training two values a channel; got {eps} and {input.shape}"
        )
    return native_batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps)[0]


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
    x = widened(input)
    if (count := math.prod(x.shape[2:])) == 1:
        raise ValueError(f"instance norm needs two values in each channel of a sample, not shape {x.shape}")
    weight, bias, *_ = per_channel(x, weight, bias, running_mean, running_var)
    mean, variance = moments(x, list(range(2, x.ndim)))
    if x.numel():
        _track(running_mean, running_var, mean.mean(0), variance.mean(0), count, momentum)
    return affine(standardised(x, mean, (variance + eps).rsqrt()), weight, bias, input)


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
    x = widened(input)
    _track(running_mean, running_var, mean, variance, count, momentum)
    mean, variance, weight, bias = per_channel(x, mean, variance, weight, bias)
    return affine(standardised(x, mean, (variance + eps).rsqrt()), weight, bias, input)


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
    mean, invstd = widened(mean), widened(invstd)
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
    x, gradient = widened(input), widened(grad_out)
    dims, (centre,) = beside_channels(x), per_channel(x, mean)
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
    x, total = widened(input), operand(count).sum()
    mean, invstd, weight, plain, moment = per_channel(x, mean, invstd, weight, sum_dy, sum_dy_xmu)
    centred_gradient = widened(grad_out) - plain / total - (x - mean) * (moment / total * invstd.square())
    return affine(centred_gradient, invstd if weight is None else invstd * weight, None, input)
