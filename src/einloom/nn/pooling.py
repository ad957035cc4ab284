"""Pooling layers."""

from __future__ import annotations

from collections.abc import Sequence

from einloom.core.tensor import Tensor
from einloom.nn import functional as F
from einloom.nn.stateless import Stateless

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AdaptiveMaxPool1d", "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d", "AvgPool1d", "AvgPool2d", "AvgPool3d", "FractionalMaxPool2d", "FractionalMaxPool3d",
    "LPPool1d", "LPPool2d", "LPPool3d", "MaxPool1d", "MaxPool2d", "MaxPool3d", "MaxUnpool1d", "MaxUnpool2d",
    "MaxUnpool3d",
]  # fmt: skip


class _MaxPool(Stateless):
    order = "kernel_size stride padding dilation return_indices ceil_mode"


class _MaxUnpool(Stateless):
    order = "kernel_size stride padding"

    def forward(self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        return super().forward(input, indices, output_size=output_size)


class MaxPool1d(_MaxPool):
    """`functional.max_pool1d` as a layer."""

    function = F.max_pool1d


class MaxPool2d(_MaxPool):
    """`functional.max_pool2d` as a layer."""

    function = F.max_pool2d


class MaxPool3d(_MaxPool):
    """`functional.max_pool3d` as a layer."""

    function = F.max_pool3d


class MaxUnpool1d(_MaxUnpool):
    """`functional.max_unpool1d` as a layer."""

    function = F.max_unpool1d


class MaxUnpool2d(_MaxUnpool):
    """`functional.max_unpool2d` as a layer."""

    function = F.max_unpool2d


class MaxUnpool3d(_MaxUnpool):
    """`functional.max_unpool3d` as a layer."""

    function = F.max_unpool3d


class AvgPool1d(Stateless):
    """`functional.avg_pool1d` as a layer."""

    function = F.avg_pool1d


class AvgPool2d(Stateless):
    """`functional.avg_pool2d` as a layer."""

    function = F.avg_pool2d


class AvgPool3d(Stateless):
    """`functional.avg_pool3d` as a layer."""

    function = F.avg_pool3d


class AdaptiveAvgPool1d(Stateless):
    """`functional.adaptive_avg_pool1d` as a layer."""

    function = F.adaptive_avg_pool1d


class AdaptiveAvgPool2d(Stateless):
    """`functional.adaptive_avg_pool2d` as a layer."""

    function = F.adaptive_avg_pool2d


class AdaptiveAvgPool3d(Stateless):
    """`functional.adaptive_avg_pool3d` as a layer."""

    function = F.adaptive_avg_pool3d


class AdaptiveMaxPool1d(Stateless):
    """`functional.adaptive_max_pool1d` as a layer."""

    function = F.adaptive_max_pool1d


class AdaptiveMaxPool2d(Stateless):
    """`functional.adaptive_max_pool2d` as a layer."""

    function = F.adaptive_max_pool2d


class AdaptiveMaxPool3d(Stateless):
    """`functional.adaptive_max_pool3d` as a layer."""

    function = F.adaptive_max_pool3d


class FractionalMaxPool2d(Stateless):
    """`functional.fractional_max_pool2d` as a layer."""

    function = F.fractional_max_pool2d


class FractionalMaxPool3d(Stateless):
    """`functional.fractional_max_pool3d` as a layer."""

    function = F.fractional_max_pool3d


class LPPool1d(Stateless):
    """`functional.lp_pool1d` as a layer."""

    function = F.lp_pool1d


class LPPool2d(Stateless):
    """`functional.lp_pool2d` as a layer."""

    function = F.lp_pool2d


class LPPool3d(Stateless):
    """`functional.lp_pool3d` as a layer."""

    function = F.lp_pool3d
