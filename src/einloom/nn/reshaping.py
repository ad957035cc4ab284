"""Layers that reshape, pad or resample."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from einloom.core.tensor import Tensor
from einloom.nn import functional as F
from einloom.nn.module import Module
from einloom.nn.stateless import Stateless
from einloom.ops.view import flatten, unflatten
from einloom.ops.window import Sizes

__all__ = [
    "ChannelShuffle", "CircularPad1d", "CircularPad2d", "CircularPad3d", "ConstantPad1d", "ConstantPad2d",
    "ConstantPad3d", "Flatten", "Fold", "PixelShuffle", "PixelUnshuffle", "ReflectionPad1d", "ReflectionPad2d",
    "ReflectionPad3d", "ReplicationPad1d", "ReplicationPad2d", "ReplicationPad3d", "Unflatten", "Unfold", "Upsample",
    "ZeroPad1d", "ZeroPad2d", "ZeroPad3d",
]  # fmt: skip


class Flatten(Stateless):
    """Merges dimensions, by default all but the batch."""

    function = flatten

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__(start_dim, end_dim)


class Unflatten(Module):
    """Splits a dimension into several."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, tuple(unflattened_size)

    def forward(self, input: Tensor) -> Tensor:
        return unflatten(input, self.dim, self.unflattened_size)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, unflattened_size={self.unflattened_size}"


class Upsample(Stateless):
    """`functional.interpolate` as a layer."""

    function = F.interpolate


class PixelShuffle(Stateless):
    """`functional.pixel_shuffle` as a layer."""

    function = F.pixel_shuffle


class PixelUnshuffle(Stateless):
    """`functional.pixel_unshuffle` as a layer."""

    function = F.pixel_unshuffle


class ChannelShuffle(Stateless):
    """`functional.channel_shuffle` as a layer."""

    function = F.channel_shuffle


class _Pad(Module):
    rank: ClassVar[int]
    mode: ClassVar[str] = "constant"
    value: float | None = None

    def __init__(self, padding: Sizes) -> None:
        super().__init__()
        self.padding = tuple(padding) if isinstance(padding, Sequence) else (padding,) * (2 * self.rank)
        if len(self.padding) != 2 * self.rank:
            raise ValueError(f"{type(self).__name__} takes one integer or {2 * self.rank} of them, not {padding!r}")

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self.mode, self.value)

    def extra_repr(self) -> str:
        return str(self.padding) + f", value={self.value}" * (self.value is not None)


class _ConstantPad(_Pad):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value


class ZeroPad1d(_Pad):
    """Pads the last dimension with zeros."""

    rank = 1


class ZeroPad2d(_Pad):
    """Pads the last two dimensions with zeros."""

    rank = 2


class ZeroPad3d(_Pad):
    """Pads the last three dimensions with zeros."""

    rank = 3


class ConstantPad1d(_ConstantPad):
    """Pads the last dimension with a value."""

    rank = 1


class ConstantPad2d(_ConstantPad):
    """Pads the last two dimensions with a value."""

    rank = 2


class ConstantPad3d(_ConstantPad):
    """Pads the last three dimensions with a value."""

    rank = 3


class ReflectionPad1d(_Pad):
    """Pads the last dimension with its mirror image."""

    rank, mode = 1, "reflect"


class ReflectionPad2d(_Pad):
    """Pads the last two dimensions with their mirror image."""

    rank, mode = 2, "reflect"


class ReflectionPad3d(_Pad):
    """Pads the last three dimensions with their mirror image."""

    rank, mode = 3, "reflect"


class ReplicationPad1d(_Pad):
    """Pads the last dimension with its edges."""

    rank, mode = 1, "replicate"


class ReplicationPad2d(_Pad):
    """Pads the last two dimensions with their edges."""

    rank, mode = 2, "replicate"


class ReplicationPad3d(_Pad):
    """Pads the last three dimensions with their edges."""

    rank, mode = 3, "replicate"


class CircularPad1d(_Pad):
    """Pads the last dimension with its other end."""

    rank, mode = 1, "circular"


class CircularPad2d(_Pad):
    """Pads the last two dimensions with their other ends."""

    rank, mode = 2, "circular"


class CircularPad3d(_Pad):
    """Pads the last three dimensions with their other ends."""

    rank, mode = 3, "circular"


class Unfold(Stateless):
    """`functional.unfold` as a layer."""

    function = F.unfold


class Fold(Stateless):
    """`functional.fold` as a layer."""

    function = F.fold
