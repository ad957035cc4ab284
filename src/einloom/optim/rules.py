"""The update rules, as in `torch.optim`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from einloom.core.state import Settings
from einloom.core.tensor import Tensor
from einloom.ir.dtype import bool_, float64
from einloom.ops.create import ones, zeros
from einloom.ops.pointwise import maximum, where
from einloom.optim.optimizer import Optimizer


def _moment(optimiser: Optimizer, parameter: Tensor, name: str) -> Tensor:
    return optimiser.slot(parameter, name, lambda: zeros(parameter.shape, dtype=parameter.dtype.compute))


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum needs a momentum, and no dampening")
        settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {**settings, "nesterov": nesterov})

    def update(self, parameter: Tensor, gradient: Tensor, settings: Settings) -> None:
        if settings["weight_decay"] != 0:
            gradient = gradient + parameter * settings["weight_decay"]
        if settings["momentum"] != 0:
            velocity, push = _moment(self, parameter, "momentum_buffer"), gradient
            if settings["dampening"] != 0:  # the first step is not dampened
                first = self.slot(parameter, "first", lambda: ones((), dtype=bool_))
                push = where(first, gradient, gradient * (1 - settings["dampening"]))
                first.zero_()
            velocity.copy_(velocity * settings["momentum"] + push)
            gradient = gradient + velocity * settings["momentum"] if settings["nesterov"] else velocity
        parameter.sub_(gradient * settings["lr"])


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015)."""

    decoupled = False

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        amsgrad: bool = False,
    ) -> None:
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"both betas must be in [0, 1), not {betas}")
        decay = 0.01 * self.decoupled if weight_decay is None else weight_decay
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": decay, "amsgrad": amsgrad})

    def update(self, parameter: Tensor, gradient: Tensor, settings: Settings) -> None:
        (beta1, beta2), rate, decay = settings["betas"], settings["lr"], settings["weight_decay"]
        value = parameter.to(gradient.dtype)
        if decay != 0 and self.decoupled:
            value = value * (1 - rate * decay)
        elif decay != 0:
            gradient = gradient + value * decay
        step = self.slot(parameter, "step", lambda: zeros((), dtype=float64)).add_(1)
        mean, square = _moment(self, parameter, "exp_avg"), _moment(self, parameter, "exp_avg_sq")
        mean.add_((gradient - mean) * (1 - beta1))
        square.copy_(square * beta2 + gradient * gradient * (1 - beta2))
        if settings["amsgrad"]:
            peak = _moment(self, parameter, "max_exp_avg_sq")
            square = peak.copy_(maximum(peak, square))
        first, second = (1 - (step * math.log(beta)).exp() if beta else step.sign() for beta in (beta1, beta2))
        parameter.copy_(value - mean * (rate / first) / (square.sqrt() * second.rsqrt() + settings["eps"]))


class AdamW(Adam):
    """Adam with decoupled weight decay, 0.01 by default (Loshchilov and Hutter, 2019)."""

    decoupled = True
