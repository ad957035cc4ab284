"""Convolution layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from einloom.core.tensor import Tensor
from einloom.nn import functional as F
from einloom.nn.module import Module
from einloom.nn.parameter import declared, fan_in_uniform, infer, restart, size_of
from einloom.ops.window import Sizes, check_rank, per_dimension

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class _Windowed(Module):
    rank: ClassVar[int]
    transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        modes = _PADDING_MODES[: 1 if self.transposed else None]
        if padding_mode not in modes:
            raise ValueError(f"padding_mode must be one of {modes}, not {padding_mode!r}")
        self.out_channels, self.groups, self.padding_mode = out_channels, groups, padding_mode
        self.kernel_size = per_dimension("kernel_size", kernel_size, self.rank)
        self.stride = per_dimension("stride", stride, self.rank)
        self.dilation = per_dimension("dilation", dilation, self.rank)
        named = padding == "valid" or (padding == "same" and set(self.stride) == {1})
        if isinstance(padding, str) and (self.transposed or not named):
            raise ValueError(
                f"padding must be sizes, or for a convolution 'valid' or with stride 1 'same': {padding!r}"
            )
        self.padding: Any = padding if isinstance(padding, str) else per_dimension("padding", padding, self.rank, 0)
        size, fan_in = self._sizes(in_channels)
        new = partial(declared, fan_in=fan_in, device=device, dtype=dtype)
        channels = (size, out_channels // groups) if self.transposed else (out_channels, size)
        self.weight = new((*channels, *self.kernel_size))
        self.bias = new((out_channels,)) if bias else None

    def _sizes(self, channels: int | None) -> tuple[Any, Any]:
        """The size of the weight that depends on the input's channels, and the fan-in."""
        groups, area = self.groups, math.prod(self.kernel_size)
        if groups < 1 or (channels or 0) % groups or self.out_channels % groups:
            raise ValueError(f"{groups} groups cannot divide {channels} input and {self.out_channels} output channels")
        if self.transposed:
            return channels, self.out_channels // groups * area
        return (None, None) if channels is None else (channels // groups, channels // groups * area)

    @property
    def in_channels(self) -> int | None:
        size = size_of(self.weight, 0 if self.transposed else 1)
        return size if self.transposed or size is None else size * self.groups

    def reset_parameters(self) -> None:
        restart(fan_in_uniform, self._sizes(self.in_channels)[1], self.weight, self.bias)

    def _weight_for(self, input: Tensor) -> Tensor:
        check_rank("conv_transpose" if self.transposed else "conv", input, self.rank)
        infer(*self._sizes(input.shape[-self.rank - 1]), weight := self.weight, self.bias)
        return weight

    def extra_repr(self) -> str:
        settings = f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding!r}"
        settings += f", dilation={self.dilation}" * (max(self.dilation) > 1)
        settings += f", groups={self.groups}" * (self.groups > 1)
        settings += ", bias=False" * (self.bias is None)
        return f"{self.in_channels}, {self.out_channels}, {settings}"


class _Conv(_Windowed):
    def _margins(self) -> list[int]:
        """The padding, in the order that `pad` takes it."""
        if isinstance(self.padding, str):
            totals = [d * (k - 1) * (self.padding == "same") for d, k in zip(self.dilation, self.kernel_size)]
        else:
            totals = [2 * margin for margin in self.padding]
        return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]

    def forward(self, input: Tensor) -> Tensor:
        weight, padding = self._weight_for(input), self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self._margins(), self.padding_mode), 0
        convolve = (F.conv1d, F.conv2d, F.conv3d)[self.rank - 1]
        return convolve(input, weight, self.bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(_Windowed):
    transposed = True

    def __init__(
        self,
        in_channels: int | None,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype
        )
        self.output_padding = per_dimension("output_padding", output_padding, self.rank, 0)

    def _extra_for(self, input: Tensor, output_size: Sequence[int]) -> tuple[int, ...]:
        steps = zip(input.shape[-self.rank :], self.kernel_size, self.stride, self.dilation, self.padding)
        least = [(size - 1) * s + d * (k - 1) + 1 - 2 * margin for size, k, s, d, margin in steps]
        extra = tuple(wanted - size for wanted, size in zip(output_size[-self.rank :], least))
        if len(output_size) not in (self.rank, input.ndim) or not all(0 <= e < s for e, s in zip(extra, self.stride)):
            raise ValueError(f"output_size {tuple(output_size)} must be from {least} to less than a stride more")
        return extra

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        weight = self._weight_for(input)
        extra = self.output_padding if output_size is None else self._extra_for(input, output_size)
        convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[self.rank - 1]
        return convolve(input, weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation)


class Conv1d(_Conv):
    """A convolution over `(batch, channels, length)`. `in_channels` may be None."""

    rank = 1


class Conv2d(_Conv):
    """A convolution over `(batch, channels, height, width)`. `in_channels` may be None."""

    rank = 2


class Conv3d(_Conv):
    """A convolution over `(batch, channels, depth, height, width)`. `in_channels` may be None."""

    rank = 3


class ConvTranspose1d(_ConvTranspose):
    """A transposed convolution over `(batch, channels, length)`. `in_channels` may be None."""

    rank = 1


class ConvTranspose2d(_ConvTranspose):
    """A transposed convolution over `(batch, channels, height, width)`. `in_channels` may be None."""

    rank = 2


class ConvTranspose3d(_ConvTranspose):
    """A transposed convolution over `(batch, channels, depth, height, width)`. `in_channels` may be None."""

    rank = 3
