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


def _power(beta: float, step: Tensor) -> Tensor:
    """`beta ** step` in float64, with `beta` as a run-time value."""
    return (step * full((), beta, dtype=float64).log()).exp()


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


def _beta_settings(lr: float, betas: tuple[float, float], eps: float, weight_decay: float) -> dict[str, Any]:
    return {"lr": lr, "betas": tuple(map(float, betas)), "eps": eps, "weight_decay": weight_decay}


class _WithBetas(Optimizer):
    """Keeps a running mean of the gradient, and one of its size."""

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if len(betas := settings["betas"]) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"there must be two betas, both in [0, 1), not {betas}")

    def _decayed(self, parameter: Tensor, gradient: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
        """The parameter and the gradient, with the weight decay in one of them."""
        value = parameter.to(gradient.dtype)
        if not settings.get("decoupled_weight_decay"):
            return value, _with_decay(gradient, parameter, settings)
        decay = settings["weight_decay"]
        return value * (1 - settings["lr"] * decay) if decay != 0 else value, gradient

    def _moments(self, parameter: Tensor, gradient: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
        """The running means of the gradient and of its square, with this one counted in."""
        beta1, beta2 = settings["betas"]
        mean, square = _track(self.slot(parameter, "exp_avg"), gradient, beta1), self.slot(parameter, "exp_avg_sq")
        return mean, square.copy_(square * beta2 + gradient * gradient * (1 - beta2))


class Adam(_WithBetas):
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
        settings = _beta_settings(lr, betas, eps, weight_decay)
        flags = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, settings | flags, **hints)

    def update(self, parameter: Tensor, gradient: Tensor, settings: Settings) -> None:
        value, gradient = self._decayed(parameter, gradient, settings)
        step = self.count(parameter)
        mean, square = self._moments(parameter, gradient, settings)
        if settings["amsgrad"]:
            peak = self.slot(parameter, "max_exp_avg_sq")
            square = peak.copy_(maximum(peak, square))
        first, second = (1 - _power(beta, step) for beta in settings["betas"])
        parameter.copy_(value - mean * (settings["lr"] / first) / (square.sqrt() * second.rsqrt() + settings["eps"]))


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


class Adamax(_WithBetas):
    """Adam with a decaying maximum of the gradient's size in place of its root mean square."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **hints: Any,
    ) -> None:
        settings = _beta_settings(lr, betas, eps, weight_decay)
        super().__init__(params, settings | {"maximize": maximize}, **hints)

    def update(self, parameter: Tensor, gradient: Tensor, settings: Settings) -> None:
        (beta1, beta2), gradient = settings["betas"], _with_decay(gradient, parameter, settings)
        rate = settings["lr"] / (1 - _power(beta1, self.count(parameter)))
        mean, peak = _track(self.slot(parameter, "exp_avg"), gradient, beta1), self.slot(parameter, "exp_inf")
        peak.copy_(maximum(peak * beta2, gradient.abs() + settings["eps"]))
        parameter.sub_(mean * rate / peak)


class NAdam(_WithBetas):
    """Adam with Nesterov momentum, which grows towards the first beta (Dozat, 2016)."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **hints: Any,
    ) -> None:
        settings = _beta_settings(lr, betas, eps, weight_decay)
        others = {"momentum_decay": momentum_decay, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, {**settings, **others, "maximize": maximize}, **hints)

    def update(self, parameter: Tensor, gradient: Tensor, settings: Settings) -> None:
        value, gradient = self._decayed(parameter, gradient, settings)
        (beta1, beta2), step = settings["betas"], self.count(parameter)
        now, following = (beta1 * (1 - _power(0.96, n * settings["momentum_decay"]) / 2) for n in (step, step + 1))
        product = self.slot(parameter, "mu_product", lambda: full((), 1, dtype=gradient.dtype)).mul_(now)
        mean, square = self._moments(parameter, gradient, settings)
        push = gradient * ((1 - now) / (1 - product)) + mean * (following / (1 - product * following))
        size = (square / (1 - _power(beta2, step))).sqrt() + settings["eps"]
        parameter.copy_(value - push * settings["lr"] / size)


class RAdam(_WithBetas):
    """Adam that adapts its rate only as far as the variance is known, and so needs no warm-up (Liu et al., 2020)."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        *,
        maximize: bool = False,
        **hints: Any,
    ) -> None:
        settings = _beta_settings(lr, betas, eps, weight_decay)
        flags = {"maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, settings | flags, **hints)

    def update(self, parameter: Tensor, gradient: Tensor, settings: Settings) -> None:
        value, gradient = self._decayed(parameter, gradient, settings)
        (beta1, beta2), step = settings["betas"], self.count(parameter)
        mean, square = self._moments(parameter, gradient, settings)
        first, second = 1 - _power(beta1, step), 1 - _power(beta2, step)
        limit = 2 / (1 - beta2) - 1
        length = limit - 2 * step * (1 - second) / second  # of the plain average that the running one resembles
        trust = ((length - 4) * (length - 2) * limit / (length * ((limit - 4) * (limit - 2)))).sqrt()
        scale = where(length > 5, trust * second.sqrt() / (square.sqrt() + settings["eps"]), 1)
        parameter.copy_(value - mean * (settings["lr"] / first) * scale)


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


class Adadelta(Optimizer):
    """Scales each gradient by the ratio of the running root mean squares of the steps and of itself (Zeiler, 2012)."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **hints: Any,
    ) -> None:
        settings = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, settings, **hints)

    def check(self, settings: Settings) -> None:
        super().check(settings)
        if settings["rho"] > 1:
            raise ValueError(f"rho must be between 0 and 1, not {settings['rho']}")

    def update(self, parameter: Tensor, gradient: Tensor, settings: Settings) -> None:
        gradient, keep, eps = _with_decay(gradient, parameter, settings), settings["rho"], settings["eps"]
        self.count(parameter)
        square = _track(self.slot(parameter, "square_avg"), gradient * gradient, keep)
        moved = self.slot(parameter, "acc_delta")
        push = gradient * (moved + eps).sqrt() / (square + eps).sqrt()
        _track(moved, push * push, keep)
        parameter.sub_(push * settings["lr"])
