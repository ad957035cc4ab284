"""Activation layers."""

from __future__ import annotations

from typing import Any

from einloom.core.tensor import Tensor
from einloom.nn import functional as F
from einloom.nn.module import Module
from einloom.nn.parameter import declared, infer, restart, size_of
from einloom.nn.stateless import Stateless

__all__ = [
    "CELU", "ELU", "GELU", "GLU", "SELU", "Hardshrink", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU",
    "LogSigmoid", "LogSoftmax", "Mish", "PReLU", "RReLU", "ReLU", "ReLU6", "SiLU", "Sigmoid", "Softmax", "Softmin",
    "Softplus", "Softshrink", "Softsign", "Tanh", "Tanhshrink", "Threshold",
]  # fmt: skip


class CELU(Stateless):
    """`functional.celu` as a layer."""

    function = F.celu


class ELU(Stateless):
    """`functional.elu` as a layer."""

    function = F.elu


class GELU(Stateless):
    """`functional.gelu` as a layer."""

    function = F.gelu


class GLU(Stateless):
    """`functional.glu` as a layer."""

    function = F.glu


class Hardshrink(Stateless):
    """`functional.hardshrink` as a layer."""

    function = F.hardshrink


class Hardsigmoid(Stateless):
    """`functional.hardsigmoid` as a layer."""

    function = F.hardsigmoid


class Hardswish(Stateless):
    """`functional.hardswish` as a layer."""

    function = F.hardswish


class Hardtanh(Stateless):
    """`functional.hardtanh` as a layer."""

    function = F.hardtanh


class LeakyReLU(Stateless):
    """`functional.leaky_relu` as a layer."""

    function = F.leaky_relu


class LogSigmoid(Stateless):
    """`functional.logsigmoid` as a layer."""

    function = F.logsigmoid


class Mish(Stateless):
    """`functional.mish` as a layer."""

    function = F.mish


class ReLU(Stateless):
    """`functional.relu` as a layer."""

    function = F.relu


class ReLU6(Stateless):
    """`functional.relu6` as a layer."""

    function = F.relu6


class SELU(Stateless):
    """`functional.selu` as a layer."""

    function = F.selu


class SiLU(Stateless):
    """`functional.silu` as a layer."""

    function = F.silu


class Sigmoid(Stateless):
    """`functional.sigmoid` as a layer."""

    function = F.sigmoid


class Softplus(Stateless):
    """`functional.softplus` as a layer."""

    function = F.softplus


class Softshrink(Stateless):
    """`functional.softshrink` as a layer."""

    function = F.softshrink


class Softsign(Stateless):
    """`functional.softsign` as a layer."""

    function = F.softsign


class Tanh(Stateless):
    """`functional.tanh` as a layer."""

    function = F.tanh


class Tanhshrink(Stateless):
    """`functional.tanhshrink` as a layer."""

    function = F.tanhshrink


class Threshold(Stateless):
    """`functional.threshold` as a layer."""

    function = F.threshold


class RReLU(Stateless):
    """`functional.rrelu` as a layer."""

    function = F.rrelu
    order = "lower upper inplace"


class Softmax(Stateless):
    """`functional.softmax` as a layer."""

    function = F.softmax
    order = "dim"


class LogSoftmax(Stateless):
    """`functional.log_softmax` as a layer."""

    function = F.log_softmax
    order = "dim"


class Softmin(Stateless):
    """`functional.softmin` as a layer."""

    function = F.softmin
    order = "dim"


class PReLU(Module):
    """`leaky_relu` with a learned slope: one for all, or one for each channel. `num_parameters` may be None."""

    def __init__(
        self, num_parameters: int | None = 1, init: float = 0.25, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.init = init
        self.weight = declared((num_parameters,), init, 1, device, dtype)

    @property
    def num_parameters(self) -> int | None:
        return size_of(self.weight, 0)

    def reset_parameters(self) -> None:
        restart(self.init, 1, self.weight)

    def forward(self, input: Tensor) -> Tensor:
        infer(input.shape[1] if input.ndim > 1 else 1, 1, self.weight)
        return F.prelu(input, self.weight)

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}"
