"""Layers, with PyTorch's names, arguments and initial distributions."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from einloom.core.tensor import Tensor
from einloom.nn import functional as F
from einloom.nn.module import Module, Parameter, fan_in_uniform
from einloom.ops.view import flatten
from einloom.ops.window import Sizes, per_dimension

__all__ = [
    "GELU", "AvgPool1d", "AvgPool2d", "AvgPool3d", "Conv1d", "Conv2d", "Conv3d", "Dropout", "Flatten", "Identity",
    "Linear", "MaxPool1d", "MaxPool2d", "MaxPool3d", "ModuleList", "ReLU", "Sequential", "SiLU", "Sigmoid", "Tanh",
]  # fmt: skip


class ModuleList(Module):
    """Modules that are named by their positions."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        super().__init__()
        for module in modules:
            self.append(module)

    def append(self, module: Module) -> None:
        if not isinstance(module, Module):
            raise TypeError(f"expected a module, not {type(module).__name__}")
        setattr(self, str(len(self)), module)

    def __iter__(self) -> Iterator[Module]:
        return (module for name, module in vars(self).items() if name.isdigit())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, place: int) -> Module:
        return list(self)[place]


class Sequential(ModuleList):
    """Applies its modules one after another."""

    def __init__(self, *modules: Module) -> None:
        super().__init__(modules)

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class _Weighted(Module):
    def __init__(self, shape: tuple[int, ...], bias: bool, dtype: Any) -> None:
        super().__init__()
        fan_in = math.prod(shape[1:])
        self.weight = Parameter(fan_in_uniform(shape, fan_in, dtype))
        self.bias = Parameter(fan_in_uniform(shape[:1], fan_in, dtype)) if bias else None

    def extra_repr(self) -> str:
        return f"weight={self.weight.shape}, bias={self.bias is not None}"


class Linear(_Weighted):
    """`input @ weight.T + bias`."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True, *, dtype: Any = None) -> None:
        super().__init__((out_features, in_features), bias, dtype)
        self.in_features, self.out_features = in_features, out_features

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class _Conv(_Weighted):
    rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"{groups} groups cannot divide {in_channels} input and {out_channels} output channels")
        kernel = per_dimension("kernel_size", kernel_size, self.rank)
        super().__init__((out_channels, in_channels // groups, *kernel), bias, dtype)
        self.in_channels, self.out_channels, self.kernel_size = in_channels, out_channels, kernel
        self.stride, self.padding, self.dilation, self.groups = stride, padding, dilation, groups

    def forward(self, input: Tensor) -> Tensor:
        convolve = (F.conv1d, F.conv2d, F.conv3d)[self.rank - 1]
        return convolve(input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class Conv1d(_Conv):
    """A convolution over `(batch, channels, length)`."""

    rank = 1


class Conv2d(_Conv):
    """A convolution over `(batch, channels, height, width)`."""

    rank = 2


class Conv3d(_Conv):
    """A convolution over `(batch, channels, depth, height, width)`."""

    rank = 3


class _Function(Module):
    """A layer with no state. It takes the arguments of its function, after the input, and keeps them as attributes."""

    function: ClassVar[Callable[..., Any]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        bound = inspect.signature(type(self).function).bind(None, *args, **kwargs)
        bound.apply_defaults()
        self._options = tuple(bound.arguments)[1:]
        vars(self).update({name: bound.arguments[name] for name in self._options})

    def forward(self, input: Tensor) -> Any:
        return type(self).function(input, **{name: getattr(self, name) for name in self._options})

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._options)


class ReLU(_Function):
    """`functional.relu` as a layer."""

    function = F.relu


class GELU(_Function):
    """`functional.gelu` as a layer."""

    function = F.gelu


class SiLU(_Function):
    """`functional.silu` as a layer."""

    function = F.silu


class Sigmoid(_Function):
    """`functional.sigmoid` as a layer."""

    function = F.sigmoid


class Tanh(_Function):
    """`functional.tanh` as a layer."""

    function = F.tanh


class MaxPool1d(_Function):
    """`functional.max_pool1d` as a layer."""

    function = F.max_pool1d


class MaxPool2d(_Function):
    """`functional.max_pool2d` as a layer."""

    function = F.max_pool2d


class MaxPool3d(_Function):
    """`functional.max_pool3d` as a layer."""

    function = F.max_pool3d


class AvgPool1d(_Function):
    """`functional.avg_pool1d` as a layer."""

    function = F.avg_pool1d


class AvgPool2d(_Function):
    """`functional.avg_pool2d` as a layer."""

    function = F.avg_pool2d


class AvgPool3d(_Function):
    """`functional.avg_pool3d` as a layer."""

    function = F.avg_pool3d


class Identity(Module):
    """Returns its input."""

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    """Merges dimensions, by default all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return flatten(input, self.start_dim, self.end_dim)


class Dropout(Module):
    """`functional.dropout` while training, and nothing otherwise."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = p

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training)
