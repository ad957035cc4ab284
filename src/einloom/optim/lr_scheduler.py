"""Learning-rate schedules, as in `torch.optim.lr_scheduler`. The rate is a run-time value, so they compile nothing."""

from __future__ import annotations

import copy
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from einloom.core.tensor import Tensor, TraceError, active
from einloom.optim.optimizer import Optimizer

__all__ = [
    "ChainedScheduler", "ConstantLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts", "ExponentialLR",
    "LRScheduler", "LambdaLR", "LinearLR", "MultiStepLR", "MultiplicativeLR", "OneCycleLR", "PolynomialLR",
    "ReduceLROnPlateau", "SequentialLR", "StepLR",
]  # fmt: skip


def _for_each_group(name: str, value: Any, optimizer: Optimizer) -> list[Any]:
    count = len(optimizer.param_groups)
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} values, but the optimiser has {count} parameter groups")
    return values


def _check_positive(**values: float) -> None:
    for name, value in values.items():
        if not value > 0:
            raise ValueError(f"{name} must be positive, not {value}")


def _cosine(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * share)) / 2


class LRScheduler:
    """Sets the rate of each of an optimiser's groups at each `step()`. A subclass defines `get_lr`."""

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"a schedule needs an optimiser, not {type(optimizer).__name__}")
        for group in optimizer.param_groups:
            if last_epoch != -1 and "initial_lr" not in group:
                raise KeyError("resuming with last_epoch needs an 'initial_lr' in each of the optimiser's groups")
            group.setdefault("initial_lr", float(group["lr"]))
        self.optimizer, self.last_epoch = optimizer, last_epoch
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self._start()

    def _start(self) -> None:
        self.step()

    def _rewind(self) -> None:
        self.last_epoch = -1

    def _set(self, rates: Iterable[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = float(rate)

    def get_lr(self) -> list[float]:
        """The rate of each group, for the step `last_epoch`."""
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        """The present rate of each group."""
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def step(self) -> None:
        """Moves on by one step, or by one epoch."""
        self._move_to(self.last_epoch + 1)

    def _move_to(self, epoch: Any) -> None:
        if active.get():
            raise TraceError("a schedule steps in Python: call `scheduler.step()` outside the compiled function")
        self.last_epoch = epoch
        self._set(self.get_lr())

    def state_dict(self) -> dict[str, Any]:
        """The schedule's attributes, but for the optimiser and the functions that it was given."""

        def is_data(value: Any) -> bool:
            if isinstance(value, list | tuple):
                return all(map(is_data, value))
            return not (callable(value) or isinstance(value, Optimizer | LRScheduler))

        state = {name: value for name, value in vars(self).items() if is_data(value)}
        return copy.deepcopy(state) | {"_last_lr": self.get_last_lr()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Returns the schedule, and the optimiser's rates, to what `state_dict` gave."""
        state = copy.deepcopy(dict(state_dict))
        rates = _for_each_group("the state", state.pop("_last_lr"), self.optimizer)
        vars(self).update(state)
        self._set(rates)


class _Scaled(LRScheduler):
    """The rate above `eta_min` follows `_factor`. Each step scales the present rate, so schedules can be chained."""

    eta_min = 0.0

    def _factor(self, epoch: int) -> float:
        raise NotImplementedError

    def get_lr(self) -> list[float]:
        now, before = self._factor(self.last_epoch), self._factor(self.last_epoch - 1) if self.last_epoch else 1
        rates, factor = (self.get_last_lr(), now / before) if before else (self.base_lrs, now)
        return [self.eta_min + (rate - self.eta_min) * factor for rate in rates]


class LambdaLR(LRScheduler):
    """The initial rate times `lr_lambda(step)`. There may be a function for each group."""

    def __init__(self, optimizer: Optimizer, lr_lambda: Any, last_epoch: int = -1) -> None:
        self.lr_lambdas: list[Callable[[int], float]] = _for_each_group("lr_lambda", lr_lambda, optimizer)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [rate * function(self.last_epoch) for rate, function in zip(self.base_lrs, self.lr_lambdas)]


class MultiplicativeLR(LambdaLR):
    """Multiplies the rate by `lr_lambda(step)` at each step."""

    def get_lr(self) -> list[float]:
        pairs = zip(self.get_last_lr(), self.lr_lambdas)
        return [rate * function(self.last_epoch) if self.last_epoch else rate for rate, function in pairs]


class _Decay(LRScheduler):
    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _decays(self) -> int:
        return self.last_epoch > 0

    def get_lr(self) -> list[float]:
        return [rate * self.gamma ** self._decays() for rate in self.get_last_lr()]


class ExponentialLR(_Decay):
    """Multiplies the rate by `gamma` at each step."""


class StepLR(_Decay):
    """Multiplies the rate by `gamma` once in every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        _check_positive(step_size=step_size)
        self.step_size = step_size
        super().__init__(optimizer, gamma, last_epoch)

    def _decays(self) -> int:
        return self.last_epoch > 0 and not self.last_epoch % self.step_size


class MultiStepLR(_Decay):
    """Multiplies the rate by `gamma` at each of the `milestones`."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones = Counter(milestones)
        super().__init__(optimizer, gamma, last_epoch)

    def _decays(self) -> int:
        return self.milestones.get(self.last_epoch, 0)


class ConstantLR(_Scaled):
    """Scales the rate by `factor` for the first `total_iters` steps."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return self.factor if epoch < self.total_iters else 1


class LinearLR(_Scaled):
    """Scales the rate by a factor that moves in a straight line over `total_iters` steps, as for a warm-up."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 <= start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(f"both factors must be between 0 and 1, not {start_factor} and {end_factor}")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        if epoch >= self.total_iters:
            return self.end_factor
        return self.start_factor + (self.end_factor - self.start_factor) * epoch / self.total_iters


class PolynomialLR(_Scaled):
    """Scales the rate by `(1 - step / total_iters) ** power`, down to 0."""

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        _check_positive(total_iters=total_iters)
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return max(1 - epoch / self.total_iters, 0) ** self.power


class CosineAnnealingLR(_Scaled):
    """Follows half a cosine down to `eta_min` over `T_max` steps."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        _check_positive(T_max=T_max)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: int) -> float:
        return _cosine(1, 0, epoch / self.T_max)


class CosineAnnealingWarmRestarts(LRScheduler):
    """Half cosines down to `eta_min`. The first takes `T_0` steps, and each later one `T_mult` times the last."""

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        _check_positive(T_0=T_0)
        if not T_mult >= 1:
            raise ValueError(f"T_mult must be at least 1, not {T_mult}")
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        super().__init__(optimizer, last_epoch)

    def step(self, epoch: float | None = None) -> None:
        """Moves on by one step, or to `epoch`, which may be fractional."""
        if epoch is not None and not epoch >= 0:
            raise ValueError(f"the epoch must not be negative, not {epoch}")
        self._move_to(self.last_epoch + 1 if epoch is None else epoch)

    def get_lr(self) -> list[float]:
        place, length = self.last_epoch % self.T_0 if self.T_mult == 1 else self.last_epoch, self.T_0
        while place >= length:
            place, length = place - length, length * self.T_mult
        return [_cosine(rate, self.eta_min, place / length) for rate in self.base_lrs]


class OneCycleLR(LRScheduler):
    """Raises the rate to `max_lr` and then lowers it, while the momentum moves the other way (Smith, 2018)."""

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: Any,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: Any = 0.85,
        max_momentum: Any = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self.total_steps = total_steps or (epochs or 0) * (steps_per_epoch or 0)
        if self.total_steps < 1 or not 0 <= pct_start <= 1 or anneal_strategy not in ("cos", "linear"):
            raise ValueError(
                "OneCycleLR needs total_steps, or epochs and steps_per_epoch; pct_start between 0 and 1; and the "
                "anneal_strategy 'cos' or 'linear'"
            )
        if cycle_momentum and not optimizer.defaults.keys() & {"momentum", "betas"}:
            raise ValueError(f"{type(optimizer).__name__} has no momentum to cycle; pass cycle_momentum=False")
        rise = pct_start * self.total_steps - 1
        self.turns = [0, rise, *[2 * rise] * three_phase, self.total_steps - 1]
        self.anneal_strategy, self.cycle_momentum = anneal_strategy, cycle_momentum
        self.rates, self.momenta = [], []  # for each group, the value at each turn
        given = {"max_lr": max_lr, "base_momentum": base_momentum, "max_momentum": max_momentum}
        for peak, low, high in zip(*(_for_each_group(*pair, optimizer) for pair in given.items())):
            start = peak / div_factor
            self.rates.append([start, peak, *[start] * three_phase, start / final_div_factor])
            self.momenta.append([high, low, *[high] * three_phase, high])
        for group, rates in zip(optimizer.param_groups, self.rates):
            group["initial_lr"] = rates[0]
        super().__init__(optimizer, last_epoch)

    def _along(self, values: list[float]) -> float:
        phase = next((n for n, end in enumerate(self.turns[1:]) if self.last_epoch <= end), len(self.turns) - 2)
        (first, last), (start, end) = self.turns[phase : phase + 2], values[phase : phase + 2]
        share = (self.last_epoch - first) / (last - first) if last > first else 1
        return _cosine(start, end, share) if self.anneal_strategy == "cos" else start + (end - start) * share

    def _set(self, rates: Iterable[float]) -> None:
        super()._set(rates)
        for group, momenta in zip(self.optimizer.param_groups, self.momenta * self.cycle_momentum):
            momentum = self._along(momenta)
            group.update({"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum})

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_steps:
            raise ValueError(f"the cycle has {self.total_steps} steps, and this is step {self.last_epoch}")
        return list(map(self._along, self.rates))


class _Combined(LRScheduler):
    def __init__(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], last_epoch: int) -> None:
        if not schedulers or any(each.optimizer is not optimizer for each in schedulers):
            raise ValueError("there must be at least one schedule, and all must be of the same optimiser")
        if any(isinstance(each, ReduceLROnPlateau) for each in schedulers):
            raise ValueError("ReduceLROnPlateau needs a metric at each step, so it must be stepped by itself")
        self._schedulers = list(schedulers)
        super().__init__(optimizer, last_epoch)

    def _rewind(self) -> None:
        super()._rewind()
        for each in self._schedulers:
            each._rewind()

    def _start(self) -> None:
        """Each part took a first step when it was made, so this begins again."""
        steps = self.last_epoch + 2
        self._rewind()
        self._set(self.base_lrs)
        for _ in range(steps):
            self.step()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [each.state_dict() for each in self._schedulers]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        for each, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            each.load_state_dict(state)
        super().load_state_dict({name: value for name, value in state_dict.items() if name != "_schedulers"})


class SequentialLR(_Combined):
    """Runs schedules one after another. Each of the `milestones` starts the next one, from the initial rate."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        if len(milestones) != len(schedulers) - 1:
            raise ValueError(f"{len(schedulers)} schedules need one milestone fewer, not {len(milestones)}")
        self._milestones = list(milestones)
        super().__init__(optimizer, schedulers, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch in self._milestones:
            self._set(self.base_lrs)
        self._schedulers[bisect_right(self._milestones, self.last_epoch)].step()
        return self.get_last_lr()


class ChainedScheduler(_Combined):
    """Steps several schedules together, so that their factors multiply."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        super().__init__(optimizer or schedulers[0].optimizer, schedulers, -1)

    def get_lr(self) -> list[float]:
        for each in self._schedulers:
            each.step()
        return self.get_last_lr()


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` when the metric given to `step` has not improved for over `patience` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: Any = 0.0,
        eps: float = 1e-8,
    ) -> None:
        if mode not in ("min", "max") or threshold_mode not in ("rel", "abs") or not 0 <= factor < 1:
            raise ValueError("mode must be 'min' or 'max', threshold_mode 'rel' or 'abs', and factor in [0, 1)")
        self.mode, self.factor, self.patience, self.cooldown, self.eps = mode, factor, patience, cooldown, eps
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.min_lrs = _for_each_group("min_lr", min_lr, optimizer)
        self.best, self.num_bad_epochs, self.cooldown_counter = math.inf if mode == "min" else -math.inf, 0, 0
        super().__init__(optimizer)

    def _start(self) -> None:
        self.last_epoch = 0

    def _improves(self, metric: float) -> bool:
        margin = self.threshold * (abs(self.best) if self.threshold_mode == "rel" and math.isfinite(self.best) else 1)
        return metric < self.best - margin if self.mode == "min" else metric > self.best + margin

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        """Moves on by one epoch, in which the metric had this value."""
        metric = float(metrics)
        self.last_epoch += 1
        self.best, self.num_bad_epochs = (metric, 0) if self._improves(metric) else (self.best, self.num_bad_epochs + 1)
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            pairs = [(old, max(old * self.factor, least)) for old, least in zip(self.get_last_lr(), self.min_lrs)]
            self._set(new if old - new > self.eps else old for old, new in pairs)
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
