"""ATen's pointwise operators, activations and losses."""

from __future__ import annotations

from typing import Any

from einloom.aten.packet import Packet, Table, backward, derived, formula, in_place, pulled, with_alpha
from einloom.core.autodiff import jvp
from einloom.core.formula import broadcast_shapes
from einloom.core.operators import eager_operator
from einloom.core.tensor import Tensor
from einloom.ops import activation, dynamic, logic, loss, pointwise, special
from einloom.ops.create import zeros_like
from einloom.ops.pointwise import where

REDUCTIONS = ("none", "mean", "sum")


POINTWISE: Table = {
    **{name: Packet(getattr(logic, name)) for name in logic.__all__ if name.startswith("bitwise")},
    "__lshift__": Packet(logic.bitwise_left_shift),
    "__rshift__": Packet(logic.bitwise_right_shift),
    "frexp": Packet(special.frexp, "mantissa", "exponent"),
    "heaviside": Packet(special.heaviside),
    "mul": Packet(pointwise.mul),
    "positive": Packet(eager_operator(special.positive)),
    "rsub": Packet(special.rsub),
    "sub": with_alpha(pointwise.sub),
    "subtract": with_alpha(pointwise.sub),
    "where": Packet(dynamic.where),
    "_s_where": Packet(where),
}


def _elu_backward(
    grad_output: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, self_or_result: Tensor
) -> Tensor:
    if not is_result:
        return pulled(grad_output, activation.scaled_elu, self_or_result, alpha, scale, input_scale)
    _needs_input(alpha < 0)
    return grad_output * where(self_or_result > 0, scale, (self_or_result + alpha * scale) * input_scale)


def _leaky_relu_backward(grad_output: Tensor, self: Tensor, negative_slope: float, self_is_result: bool) -> Tensor:
    _needs_input(self_is_result and negative_slope < 0)
    return pulled(grad_output, activation.leaky_relu, self, negative_slope)


def _needs_input(ambiguous: bool) -> None:
    if ambiguous:
        raise ValueError("with a negative slope the result does not tell the input's sign; pass the input instead")


def _rrelu_backward(
    grad_output: Tensor, self: Tensor, noise: Tensor, lower: float, upper: float, training: bool, self_is_result: bool
) -> Tensor:
    return (
        grad_output * noise
        if training
        else _leaky_relu_backward(grad_output, self, (lower + upper) / 2, self_is_result)
    )


def _glu_backward_jvp(grad_x: Tensor, grad_glu: Tensor, x: Tensor, dgrad_glu: Tensor, dx: Tensor, dim: int) -> Tensor:
    return jvp(lambda gradient, x: pulled(gradient, activation.glu, x, dim), (grad_glu, x), (dgrad_glu, dx))[1]


def _masked_softmax(self: Tensor, mask: Tensor, dim: int | None = None, mask_type: int | None = None) -> Tensor:
    """True in the mask leaves a position out. A mask of type 1 is (batch, keys), for scores with four dimensions."""
    mask = mask[:, None, None] if mask_type == 1 and (self.ndim, mask.ndim) == (4, 2) else mask
    return self.masked_fill(mask, float("-inf")).softmax(-1 if dim is None else dim)


def _masked_softmax_backward(grad_output: Tensor, output: Tensor, mask: Tensor, dim: int | None = None) -> Tensor:
    weighted = where(mask, 0, grad_output * output)
    return where(mask, 0, weighted - output * weighted.sum(-1 if dim is None else dim, True))


ACTIVATION: Table = {
    **{
        name: Packet(getattr(activation, name))
        for name in (
            "celu",
            "glu",
            "hardsigmoid",
            "hardswish",
            "hardtanh",
            "leaky_relu",
            "relu",
            "rrelu_with_noise",
            "softplus",
            "softshrink",
        )
    },
    **{
        f"{name}_backward": derived(getattr(activation, name))
        for name in ("glu", "hardsigmoid", "hardswish", "hardtanh", "softplus", "softshrink")
    },
    "elu": Packet(activation.scaled_elu),
    "elu_backward": backward(_elu_backward),
    "glu_jvp": formula(lambda glu, x, dx, dim: jvp(lambda x: activation.glu(x, dim), (x,), (dx,))[1]),
    "glu_backward_jvp": formula(_glu_backward_jvp),
    "leaky_relu_backward": backward(_leaky_relu_backward),
    "log_sigmoid": Packet(activation.logsigmoid),
    "log_sigmoid_forward": formula(lambda self: (activation.logsigmoid(self), (-self.abs()).exp()), "output", "buffer"),
    "log_sigmoid_backward": backward(
        lambda grad_output, self, buffer: pulled(grad_output, activation.logsigmoid, self)
    ),
    "rrelu_with_noise_backward": backward(_rrelu_backward),
    "_masked_softmax": formula(_masked_softmax),
    "_masked_softmax_backward": formula(_masked_softmax_backward),
}


def _nll_forward(
    self: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = 1, ignore_index: int = -100
) -> tuple[Tensor, Tensor]:
    total = loss.picked_scores(self, target, weight, ignore_index)[1].sum().to(self.dtype)
    found = loss.nll_loss(self, target, weight, ignore_index=ignore_index, reduction=REDUCTIONS[reduction])
    return found, zeros_like(total) if reduction == 0 and self.ndim > 1 else total


def _nll(*args: Any, **named: Any) -> Tensor:
    return _nll_forward(*args, **named)[0]


def _nll_backward(
    grad_output: Tensor,
    self: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: Tensor,
) -> Tensor:
    if reduction == 1:
        grad_output, reduction = grad_output / total_weight, 2
    return pulled(grad_output, _nll, self, target, weight, reduction, ignore_index)


def _huber(self: Tensor, target: Tensor, reduction: int = 1, delta: float = 1.0) -> Tensor:
    return loss.huber_loss(self, target, REDUCTIONS[reduction], delta)


def _smooth_l1(self: Tensor, target: Tensor, reduction: int = 1, beta: float = 1.0) -> Tensor:
    return loss.smooth_l1_loss(self, target, reduction=REDUCTIONS[reduction], beta=beta)


def _soft_margin(self: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    return loss.soft_margin_loss(self, target, reduction=REDUCTIONS[reduction])


def _broadcast_backward(function: Any) -> Packet:
    """ATen leaves it to its caller to sum a gradient over the dimensions that were broadcast."""

    def gradient(grad_output: Tensor, self: Tensor, target: Tensor, *settings: Any, **named: Any) -> Tensor:
        return pulled(
            grad_output, function, self.expand(broadcast_shapes(self.shape, target.shape)), target, *settings, **named
        )

    return backward(gradient)


LOSS: Table = {}
for _name, _function in {"huber_loss": _huber, "smooth_l1_loss": _smooth_l1, "soft_margin_loss": _soft_margin}.items():
    LOSS |= {_name: formula(_function), f"{_name}_backward": _broadcast_backward(_function)}
for _name in ("nll_loss", "nll_loss2d"):
    LOSS |= {
        _name: formula(_nll),
        f"{_name}_forward": formula(_nll_forward, "output", "total_weight"),
        f"{_name}_backward": backward(_nll_backward),
    }

POINTWISE |= {
    f"{name}_": in_place(POINTWISE[name]) for name in POINTWISE if name.startswith(("bitwise", "heavi", "mul", "sub"))
}
POINTWISE |= {f"__i{side}shift__": in_place(POINTWISE[f"__{side}shift__"]) for side in "lr"}
ACTIVATION |= {
    f"{name}_": in_place(ACTIVATION[name])
    for name in ("celu", "elu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "relu", "rrelu_with_noise")
}
