"""Data parallelism: every rank holds the whole model, and a share of each batch."""

from __future__ import annotations

import math
from typing import Any

from einloom.core import tree
from einloom.core.convert import operand
from einloom.core.formula import with_derivative
from einloom.core.kind import stored
from einloom.core.operators import operator
from einloom.core.tensor import Tensor, active
from einloom.distributed.collectives import checked_rank, gathered
from einloom.distributed.exchange import exchanged
from einloom.distributed.group import get_world_size, is_initialized
from einloom.ir.dtype import float64
from einloom.nn.module import Module
from einloom.nn.normalisation import BatchNorm, BatchNorm1d, BatchNorm2d, BatchNorm3d
from einloom.ops.batchnorm import normalised_by
from einloom.ops.create import full, tensor
from einloom.ops.join import stack
from einloom.ops.pointwise import where
from einloom.ops.statistics import moments

__all__ = ["SyncBatchNorm", "all_reduce_gradients", "broadcast_module", "mean_loss"]


@operator
def _broadcast_all(tensors: list[Tensor], src: int) -> None:
    for target, value in zip(tensors, exchanged(tensors, f"broadcast_module from {checked_rank(src)}", None, src)):
        target.copy_(value)


def broadcast_module(module: Module, src: int = 0) -> None:
    """Gives every rank the parameters and buffers that the module has on rank `src`."""
    module.state_dict()  # raises if a parameter is still open
    _broadcast_all([*module.parameters(), *module.buffers()], src)


@operator
def _average_all(gradients: list[Tensor], bucket_bytes: int) -> None:
    totals = exchanged(gradients, "all_reduce_gradients", "SUM", bucket_bytes=bucket_bytes)
    for gradient, total in zip(gradients, totals):
        gradient.copy_(total / get_world_size())


def all_reduce_gradients(grads: Any, bucket_cap_mb: float = 25) -> None:
    """Replaces each gradient by its mean over the ranks. They travel together, in buckets of at most the given size."""
    if not bucket_cap_mb > 0:
        raise ValueError(f"bucket_cap_mb must be positive, not {bucket_cap_mb}")
    gradients = [each for each in tree.leaves(stored(grads)) if each is not None]
    _average_all(gradients, math.ceil(min(bucket_cap_mb, 1024) * 2**20))


@operator
def mean_loss(loss: Tensor, weight: Tensor | float) -> Tensor:
    """The loss of the whole batch, from the mean loss of this rank's share and the size of that share.

    This rank gets its own part of the gradient, scaled so that `all_reduce_gradients` then gives that of the whole.
    """
    loss, weight = operand(loss), tensor(weight, float64).detach()
    if loss.shape or weight.shape or not loss.is_floating_point():
        raise ValueError(f"expected one floating-point loss and one weight, not {loss.shape} and {weight.shape}")
    part = where(weight > 0, loss.to(float64), 0) * weight  # the mean of an empty share is NaN
    total, weights = (each.detach() for each in exchanged([part.detach(), weight], "mean_loss", "SUM"))
    return with_derivative(total / weights, part * get_world_size() / weights).to(loss.dtype)


@operator
def _pooled_moments(input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the biased variance and the number of each channel's values on all ranks."""
    if not input.numel():  # the compiler would drop this rank's part in the gradient
        raise ValueError(f"SyncBatchNorm needs at least one sample on each rank, not shape {input.shape}")
    mean, variance = (each.flatten() for each in moments(input.to(input.dtype.compute), [0, *range(2, input.ndim)]))
    count = full(mean.shape, input.numel() // input.shape[1], dtype=float64, device=input.device)
    means, variances, counts = gathered(stack([mean, variance, count]), "SyncBatchNorm").unbind(1)
    total = (counts := counts.detach()).sum(0)
    overall = (means * counts).sum(0) / total
    return overall, ((variances + (means - overall).square()) * counts).sum(0) / total, total


class SyncBatchNorm(BatchNorm):
    """Batch normalisation that in training uses the statistics of the whole batch, over all ranks."""

    ranks = (2, 3, 4, 5)

    def forward(self, input: Tensor) -> Tensor:
        if (trace := active.get()) and not trace.is_eager:
            trace.script.require(f"{trace.script.constant(is_initialized)}() is {is_initialized()}")
        if not (self.training and is_initialized() and get_world_size() > 1):
            return super().forward(input)
        *running, _ = self._prepare(input, 1)
        statistics = _pooled_moments(input)
        return normalised_by(input, *statistics, *running, self.weight, self.bias, self._momentum(), self.eps)

    @classmethod
    def convert_sync_batchnorm(cls, module: Module) -> Module:
        """Turns each batch norm of a module into a synchronised one, in place, and returns the module."""
        for each in module.modules():
            if type(each) in (BatchNorm1d, BatchNorm2d, BatchNorm3d):
                vars(each)["ranks"] = each.ranks  # compiled functions notice the new attribute, but not the class
                each.__class__ = cls
            elif isinstance(each, BatchNorm) and not isinstance(each, cls):
                raise TypeError(f"cannot convert {type(each).__name__}; derive it from SyncBatchNorm instead")
        return module
