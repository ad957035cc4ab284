"""Normalisation layers. Where the number of features is None, the first input sets it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from einloom.core.convert import operand
from einloom.core.tensor import Tensor
from einloom.ir.dtype import float64, int64
from einloom.nn import functional as F
from einloom.nn.module import Module
from einloom.nn.parameter import Statistic, declared, infer, restart, size_of
from einloom.nn.stateless import Stateless
from einloom.ops.create import zeros

__all__ = [
    "BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "GroupNorm", "InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d",
    "LayerNorm", "LocalResponseNorm", "RMSNorm",
]  # fmt: skip


class _Affine(Module):
    def __init__(self, shape: tuple[int | None, ...], weight: bool, bias: bool, device: Any, dtype: Any) -> None:
        super().__init__()
        self._shape = shape
        self.weight = declared(shape, 1.0, 1, device, dtype) if weight else None
        self.bias = declared(shape, 0.0, 1, device, dtype) if weight and bias else None

    def reset_parameters(self) -> None:
        restart(1.0, 1, self.weight)
        restart(0.0, 1, self.bias)

    def _features(self) -> Any:
        sized = (each for each in (self.weight, vars(self).get("running_mean")) if each is not None)
        return next((size_of(each, 0) for each in sized), self._shape[0])


class TrackingNorm(_Affine):
    """A layer that normalises each channel, and can keep running statistics of it."""

    ranks: ClassVar[tuple[int, ...]]
    _optional = ("num_batches_tracked",)
    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def __init__(
        self,
        num_features: int | None,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__((num_features,), affine, bias, device, dtype)
        self.eps, self.momentum, self.affine, self.track_running_stats = eps, momentum, affine, track_running_stats
        new = partial(declared, (num_features,), device=device, dtype=dtype, kind=Statistic)
        tracks = track_running_stats
        self.register_buffer("running_mean", new(0.0) if tracks else None)
        self.register_buffer("running_var", new(1.0) if tracks else None)
        self.register_buffer("num_batches_tracked", zeros((), dtype=int64, device=device) if tracks else None)

    @property
    def num_features(self) -> int | None:
        return self._features()

    def reset_running_stats(self) -> None:
        restart(0, 1, self.running_mean, self.num_batches_tracked)
        restart(1, 1, self.running_var)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.reset_running_stats()

    def _prepare(self, input: Tensor, channels: int) -> tuple[Any, Any, bool]:
        """The running statistics to read or to update, and whether to normalise by the input's own."""
        if input.ndim not in self.ranks:
            ranks = " or ".join(map(str, self.ranks))
            raise ValueError(f"{type(self).__name__} takes {ranks} dimensions, not shape {input.shape}")
        infer(input.shape[channels], 1, self.weight, self.bias, self.running_mean, self.running_var)
        if self.training and not self.track_running_stats:
            return None, None, True
        return self.running_mean, self.running_var, self.training or self.running_mean is None

    def extra_repr(self) -> str:
        settings = ", ".join(f"{n}={getattr(self, n)}" for n in ("eps", "momentum", "affine", "track_running_stats"))
        return f"{self.num_features}, {settings}"


class BatchNorm(TrackingNorm):
    """Batch normalisation for any rank. With `momentum=None`, the running statistics are plain averages."""

    def _momentum(self) -> Any:
        """Counts a batch in training, and gives its weight in the running statistics."""
        if not (self.training and self.track_running_stats) or self.num_batches_tracked is None:
            return 0.0
        count = self.num_batches_tracked.add_(1)
        return 1 / count.to(float64) if self.momentum is None else self.momentum

    def forward(self, input: Tensor) -> Tensor:
        mean, variance, own = self._prepare(input, 1)
        return F.batch_norm(input, mean, variance, self.weight, self.bias, own, self._momentum(), self.eps)


class _InstanceNorm(TrackingNorm):
    def __init__(
        self,
        num_features: int | None,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        mean, variance, own = self._prepare(input, -self.ranks[0])
        batch = input[None] if input.ndim == self.ranks[0] else input
        momentum = 0.0 if self.momentum is None else self.momentum
        normal = F.instance_norm(batch, mean, variance, self.weight, self.bias, own, momentum, self.eps)
        return normal if batch is input else normal[0]


class GroupNorm(_Affine):
    """Normalises each sample over groups of its channels."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int | None,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups < 1 or (num_channels or 0) % num_groups:
            raise ValueError(f"{num_channels} channels do not divide into {num_groups} groups")
        super().__init__((num_channels,), affine, bias, device, dtype)
        self.num_groups, self.eps, self.affine = num_groups, eps, affine

    @property
    def num_channels(self) -> int | None:
        return self._features()

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim > 1:
            infer(input.shape[1], 1, self.weight, self.bias)
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"


class _TrailingNorm(_Affine):
    def __init__(self, shape: Any, eps: Any, affine: bool, bias: bool, device: Any, dtype: Any) -> None:
        super().__init__(tuple(shape) if isinstance(shape, Sequence) else (shape,), affine, bias, device, dtype)
        self.eps, self.elementwise_affine = eps, affine

    @property
    def normalized_shape(self) -> tuple[Any, ...]:
        return (self._features(),) if self._shape == (None,) else self._shape

    def _shape_for(self, input: Tensor) -> tuple[Any, ...]:
        if (input := operand(input)).shape:
            infer(input.shape[-1], 1, self.weight, self.bias)
        return input.shape[-1:] if self._shape == (None,) else self._shape

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class LayerNorm(_TrailingNorm):
    """Normalises over the last dimensions, whose sizes are `normalized_shape`. None stands for the last one."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self._shape_for(input), self.weight, self.bias, self.eps)


class RMSNorm(_TrailingNorm):
    """Divides by the root mean square over the last dimensions, whose sizes are `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, False, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self._shape_for(input), self.weight, self.eps)


class BatchNorm1d(BatchNorm):
    """Batch normalisation of `(batch, channels, length)`, or of `(batch, channels)`."""

    ranks = (2, 3)


class BatchNorm2d(BatchNorm):
    """Batch normalisation of `(batch, channels, height, width)`."""

    ranks = (4,)


class BatchNorm3d(BatchNorm):
    """Batch normalisation of `(batch, channels, depth, height, width)`."""

    ranks = (5,)


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of each sample of `(batch, channels, length)`."""

    ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Normalises each channel of each sample of `(batch, channels, height, width)`."""

    ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Normalises each channel of each sample of `(batch, channels, depth, height, width)`."""

    ranks = (4, 5)


class LocalResponseNorm(Stateless):
    """`functional.local_response_norm` as a layer."""

    function = F.local_response_norm
