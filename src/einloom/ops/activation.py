"""Activations. At a kink, each has the derivative that PyTorch gives it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from einloom.core.convert import operand
from einloom.core.formula import elementwise, floating, store_result
from einloom.core.operators import operator, pointwise_operator
from einloom.core.tensor import Tensor, axis_number
from einloom.ir.expr import Expr
from einloom.ops.pointwise import numeric
from einloom.ops.random import Generator, rand
from einloom.ops.softmax import softmax

__all__ = ["celu", "relu", "selu", "sigmoid"]


def _activation(
    function: Callable[..., Expr], inplace: bool, input: Tensor, *settings: Any, promote: Any = floating
) -> Tensor:
    result = elementwise(function, input, *settings, promote=promote)
    return store_result(input, result) if inplace else result


def _decay(x: Expr) -> Expr:
    """`exp(-|x|)`, with no kink in the derivative of what is built from it on the same side of 0."""
    return (x < 0).where(x, -x).apply("decay")


def _logistic(x: Expr) -> Expr:
    return (x < 0).where(_decay(x), 1) / (1 + _decay(x))


def _logistic_tail(x: Expr) -> Expr:
    return x.apply("decay") / (1 + x.apply("decay"))


def _gated(x: Expr, gate: Callable[[Expr], Expr]) -> Expr:
    """`x * gate(x)`, where `gate(x) + gate(-x)` is 1. Only the gate's small tail is computed, and far out that is
    held still, so that no `inf * 0` arises."""
    below = (x < 0).where(x, -x)
    below = (below < -1e4).where(-1e4, below)
    return (x < 0).where(0, x) + below * gate(below)


def soft_relu(x: Expr) -> Expr:
    """`log(1 + exp(x))`."""
    return (x < 0).where(0, x) + _decay(x).apply("log1p_unit")


@pointwise_operator
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(input, 0)`."""
    return _activation(lambda x: x.apply("relu"), inplace, input, promote=numeric)


@pointwise_operator
def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`input` where it is positive, and `negative_slope * input` elsewhere."""
    return _activation(lambda x, slope: (x > 0).where(x, x * slope), inplace, input, negative_slope)


@operator
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with a learned slope: one for all, or one for each channel."""
    input, weight = operand(input), operand(weight)
    if weight.ndim > 1 or weight.numel() not in (1, *input.shape[1:2]):
        raise ValueError(f"a weight of shape {weight.shape} does not fit the channels of shape {input.shape}")
    return leaky_relu(input, weight.reshape([weight.numel(), *[1] * (input.ndim - 2)][: input.ndim]))


@operator
def rrelu_with_noise(
    input: Tensor,
    noise: Tensor | None,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    generator: Generator | None = None,
) -> Tensor:
    """`leaky_relu` with slopes that are uniform in training, and their mean otherwise. `noise` receives the factors."""
    if not (lower <= upper and math.isfinite(upper - lower)):
        raise ValueError(f"the slopes need finite bounds in order, not {lower} and {upper}")
    if not training:
        return leaky_relu(input, (lower + upper) / 2)
    input = operand(input)
    slopes = rand(input.shape, generator=generator, dtype=floating(input.dtype)) * (upper - lower) + lower
    factors = elementwise(lambda x, slope: (x > 0).where(1, slope), input.detach(), slopes)
    if noise is not None:
        noise.copy_(factors)
    return input * factors


@operator
def rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """`leaky_relu` with slopes that are uniform in training, and their mean otherwise."""
    result = rrelu_with_noise(input, None, lower, upper, training, generator)
    return store_result(input, result) if inplace else result


@pointwise_operator
def scaled_elu(
    input: Tensor, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0, *, inplace: bool = False
) -> Tensor:
    """`scale * input` where that is positive, and `scale * alpha * expm1(input_scale * input)` elsewhere."""

    def formula(x: Expr, alpha: Expr, scale: Expr, rate: Expr) -> Expr:
        return (x > 0).where(x * scale, ((x > 0).where(0, x) * rate).apply("expm1") * (alpha * scale))

    return _activation(formula, inplace, input, alpha, scale, input_scale)


@pointwise_operator
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` where it is positive, and `alpha * expm1(input)` elsewhere."""
    return scaled_elu(input, alpha, inplace=inplace)


@pointwise_operator
def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` where it is positive, and `alpha * expm1(input / alpha)` elsewhere."""
    if alpha == 0:
        raise ZeroDivisionError("the alpha of celu cannot be 0")
    return scaled_elu(input, alpha, 1.0, 1 / alpha, inplace=inplace)


@pointwise_operator
def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """The self-normalising scaled `elu`."""
    return scaled_elu(input, 1.6732632423543772, 1.0507009873554805, inplace=inplace)


@pointwise_operator
def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-input))`."""
    return elementwise(_logistic, input, promote=floating)


@pointwise_operator
def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(input))`, without underflow."""
    return elementwise(lambda x: -soft_relu(-x), input, promote=floating)


@pointwise_operator
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * sigmoid(input)`."""
    return _activation(lambda x: _gated(x, _logistic_tail), inplace, input)


@pointwise_operator
def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * tanh(softplus(input))`."""

    def formula(x: Expr) -> Expr:
        bounded = (x < -1e4).where(-1e4, x)
        return bounded * soft_relu((bounded > 1e4).where(1e4, bounded)).apply("tanh")

    return _activation(formula, inplace, input)


@pointwise_operator
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`input` times the normal distribution function at it, or with "tanh" the usual approximation of that."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")

    def gate(x: Expr) -> Expr:
        if approximate == "none":
            return x.apply("normal_tail")
        return _logistic_tail(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))

    return elementwise(lambda x: _gated(x, gate), input, promote=floating)


@pointwise_operator
def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * input)) / beta`, taken as `input` where the exponent is over `threshold`."""

    def formula(x: Expr, beta: Expr, threshold: Expr) -> Expr:
        z = x * beta
        return (z > threshold).where(x, soft_relu(z) * (1 / beta))

    return elementwise(formula, input, beta, threshold, promote=floating)


@operator
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of a dimension, times the sigmoid of the second."""
    input = operand(input)
    if not input.shape or input.shape[axis_number(dim, input.ndim)] % 2:
        raise ValueError(f"glu needs an even size along dimension {dim} of shape {input.shape}")
    return elementwise(lambda x, gate: x * _logistic(gate), *input.chunk(2, dim), promote=floating)


def _between(x: Expr, low: Any, high: Any) -> Expr:
    return (x <= low).where(low, (x >= high).where(high, x))


@pointwise_operator
def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """Clamps, with a gradient only strictly between the bounds."""
    if min_val > max_val:
        raise ValueError(f"min_val {min_val} is greater than max_val {max_val}")
    bounds = (min_val, max_val) if operand(input).is_floating_point() else (int(min_val), int(max_val))
    return _activation(_between, inplace, input, *bounds, promote=numeric)


@pointwise_operator
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """Clamps to [0, 6]."""
    return hardtanh(input, 0, 6, inplace)


@pointwise_operator
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`relu6(input + 3) / 6`."""
    return _activation(lambda x: (_between(x, -3, 3) + 3) / 6, inplace, input)


@pointwise_operator
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * hardsigmoid(input)`."""
    return _activation(lambda x: (x <= -3).where(-3, x) * ((_between(x, -3, 3) + 3) / 6), inplace, input)


@pointwise_operator
def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Moves each value `lambd` towards 0, and no further."""
    if not 0 <= lambd <= floating(operand(input).dtype).largest_finite:
        raise ValueError(f"lambd must be non-negative and fit in the input's dtype, not {lambd}")
    return _activation(lambda x, size: (abs(x) <= size).where(0, x - (x > 0).where(size, -size)), False, input, lambd)


@pointwise_operator
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """0 where the size of `input` is at most `lambd`, and `input` elsewhere."""
    return _activation(lambda x, size: (abs(x) <= size).where(0, x), False, input, lambd)


@pointwise_operator
def softsign(input: Tensor) -> Tensor:
    """`input / (1 + abs(input))`."""
    return _activation(lambda x: _between(x, -1e30, 1e30) / (1 + abs(_between(x, -1e30, 1e30))), False, input)


@pointwise_operator
def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`input` where it is over `threshold`, and `value` elsewhere."""
    return _activation(
        lambda x, limit, fill: (x <= limit).where(fill, x), inplace, input, threshold, value, promote=numeric
    )


@pointwise_operator
def tanhshrink(input: Tensor) -> Tensor:
    """`input - tanh(input)`."""
    return _activation(lambda x: x - x.apply("tanh"), False, input)


@operator
def softmin(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """`softmax(-input)`."""
    return softmax(-operand(input), dim, dtype)
