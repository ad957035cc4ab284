"""The update rules, as in `torch.optim`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from einloom.core.state import Settings
from einloom.core.tensor import Tensor
from einloom.ir.dtype import float64
from einloom.ops.create import full
from einloom.ops.pointwise import maximum, where
from einloom.optim.optimizer import Optimizer


def _with_decay(gradient: Tensor, parameter: Tensor, settings: Settings) -> Tensor:
    decay = settings["weight_decay"]
    return gradient + parameter.to(gradient.dtype) * decay if decay != 0 else gradient


def _track(average: Tensor, value: Tensor, keep: float) -> Tensor:
    return average.add_((value - average) * (1 - keep))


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
        *,
        maximize: bool = False,
        **hints: Any,
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {**settings, "nesterov": nesterov, "maximize": maximize}, **hints)

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if settings["nesterov"] and (settings["momentum"] <= 0 or settings["dampening"] != 0):
            raise ValueError("Nesterov momentum needs a momentum, and no dampening")

    def update(self, parameter: Tensor, gradient: Tensor, settings: Settings) -> None:
        gradient = push = _with_decay(gradient, parameter, settings)
        if settings["momentum"] != 0:
            if settings["dampening"] != 0:  # the first step is not dampened
                first = self.slot(parameter, "first", lambda: full((), "momentum_buffer" not in self.state[parameter]))
                push = where(first, gradient, gradient * (1 - settings["dampening"]))
                first.zero_()
            velocity = self.slot(parameter, "momentum_buffer")
            velocity.copy_(velocity * settings["momentum"] + push)
            gradient = gradient + velocity * settings["momentum"] if settings["nesterov"] else velocity
        parameter.sub_(gradient * settings["lr"])


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015)."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        **hints: Any,
    ) -> None:
        settings = {"lr": lr, "betas": tuple(map(float, betas)), "eps": eps, "weight_decay": weight_decay}
        flags = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, settings | flags, **hints)

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if len(betas := settings["betas"]) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"there must be two betas, both in [0, 1), not {betas}")

    def update(self, parameter: Tensor, gradient: Tensor, settings: Settings) -> None:
        (beta1, beta2), rate, value = settings["betas"], settings["lr"], parameter.to(gradient.dtype)
        if not settings["decoupled_weight_decay"]:
            gradient = _with_decay(gradient, parameter, settings)
        elif settings["weight_decay"] != 0:
            value = value * (1 - rate * settings["weight_decay"])
        step = self.count(parameter)
        mean, square = _track(self.slot(parameter, "exp_avg"), gradient, beta1), self.slot(parameter, "exp_avg_sq")
        square.copy_(square * beta2 + gradient * gradient * (1 - beta2))
        if settings["amsgrad"]:
            peak = self.slot(parameter, "max_exp_avg_sq")
            square = peak.copy_(maximum(peak, square))
        first, second = (1 - (step * full((), beta, dtype=float64).log()).exp() for beta in (beta1, beta2))
        parameter.copy_(value - mean * (rate / first) / (square.sqrt() * second.rsqrt() + settings["eps"]))


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options)


class RMSprop(Optimizer):
    """Divides each gradient by a running root mean square of it, or if `centered` by a running standard deviation."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
        **hints: Any,
    ) -> None:
        settings = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, {**settings, "centered": centered, "maximize": maximize}, **hints)

    def update(self, parameter: Tensor, gradient: Tensor, settings: Settings) -> None:
        gradient = _with_decay(gradient, parameter, settings)
        self.count(parameter)
        square = _track(self.slot(parameter, "square_avg"), gradient * gradient, settings["alpha"])
        if settings["centered"]:
            square = (square - _track(self.slot(parameter, "grad_avg"), gradient, settings["alpha"]).square()).relu()
        push = gradient / (square.sqrt() + settings["eps"])
        if settings["momentum"] != 0:
            velocity = self.slot(parameter, "momentum_buffer")
            push = velocity.copy_(velocity * settings["momentum"] + push)
        parameter.sub_(push * settings["lr"])


class Adagrad(Optimizer):
    """Divides each gradient by the root of the sum of its squares so far (Duchi et al., 2011)."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        **hints: Any,
    ) -> None:
        settings = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps, "maximize": maximize}
        super().__init__(params, {**settings, "initial_accumulator_value": initial_accumulator_value}, **hints)

    def update(self, parameter: Tensor, gradient: Tensor, settings: Settings) -> None:
        gradient = _with_decay(gradient, parameter, settings)
        rate = settings["lr"] / (1 + (self.count(parameter) - 1) * settings["lr_decay"])
        total = self.slot(parameter, "sum", settings["initial_accumulator_value"]).add_(gradient * gradient)
        parameter.sub_(gradient * rate / (total.sqrt() + settings["eps"]))
