"""What all optimisers share: parameter groups, state, and matching gradients to parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from einloom.core import tree
from einloom.core.convert import operand
from einloom.core.jit import jit
from einloom.core.state import ParameterName, Settings, Stateful
from einloom.core.tensor import NO_TAPE, Tensor, TraceError
from einloom.core.trace import suspended


class Optimizer(Stateful):
    """`params` holds tensors, pairs of a name and a tensor, or dicts with "params" and settings of their own."""

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimiser takes an iterable of tensors, such as model.parameters() or [tensor]")
        given: list[Any] = list(params.items() if isinstance(params, Mapping) else params)
        groups = given if given and isinstance(given[0], dict) else [{"params": given}]
        self.names: dict[str, Tensor] = {}
        self.param_groups = [
            Settings({**defaults, **group, "params": self._listed(group["params"])}) for group in groups
        ]
        self._params = [parameter for group in self.param_groups for parameter in group["params"]]
        if not self._params or len(set(map(id, self._params))) < len(self._params):
            raise ValueError("an optimiser needs at least one parameter, and each only once")
        for group in self.param_groups:
            for name, value in group.items():
                if isinstance(value, int | float) and not value >= 0:
                    raise ValueError(f"{name} must not be negative, not {value}")
        self.state: dict[Tensor, dict[str, Tensor]] = {parameter: {} for parameter in self._params}
        self._update_all = jit(_update_all)  # one for each optimiser, so that its programs go when it does

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_update_all"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _update_all=jit(_update_all))

    def _listed(self, params: Any) -> list[Tensor]:
        entries = [params] if isinstance(params, Tensor) else list(params)
        self.names.update(entry for entry in entries if isinstance(entry, tuple))
        found = [entry[1] if isinstance(entry, tuple) else entry for entry in entries]
        if not all(isinstance(each, Tensor) for each in found):
            raise TypeError("an optimiser updates einloom tensors in place; wrap an array with einloom.asarray")
        return found

    def _matched(self, grads: Any) -> dict[Tensor, Any]:
        """The gradient of each parameter: by the keys of a module's gradient, by names, or else by position."""
        dicts = grads if isinstance(grads, tuple | list) else [grads]
        if all(
            isinstance(each, dict) and all(isinstance(k, ParameterName) or k in self.names for k in each)
            for each in dicts
        ):
            pairs = [
                (k.parameter if isinstance(k, ParameterName) else self.names[k], g)
                for each in dicts
                for k, g in each.items()
            ]
            found = {parameter: gradient for parameter, gradient in pairs if parameter in self.state}
            if not found:
                raise ValueError("none of these gradients belongs to a parameter of this optimiser")
            return found
        if len(leaves := tree.leaves(grads)) != len(self._params):
            raise ValueError(f"the optimiser has {len(self._params)} parameters, but got {len(leaves)} gradients")
        return dict(zip(self._params, leaves))

    def step(self, grads: Any = None) -> None:
        """Updates the parameters in place, given the gradients from `einloom.grad`."""
        if grads is None:
            raise TraceError(NO_TAPE)
        found = self._matched(grads)
        self._update_all(self, [found.get(parameter) for parameter in self._params])

    def slot(self, parameter: Tensor, name: str, make: Callable[[], Tensor]) -> Tensor:
        """A parameter's state, made at first use: an open parameter has no shape before then."""
        if name not in self.state[parameter]:
            with suspended():
                self.state[parameter][name] = make()
        return self.state[parameter][name]

    def update(self, parameter: Tensor, gradient: Tensor, settings: Settings) -> None:
        raise NotImplementedError


def _update_all(optimiser: Optimizer, gradients: list[Any]) -> None:
    settings = [group for group in optimiser.param_groups for _ in group["params"]]
    for parameter, gradient, group in zip(optimiser._params, gradients, settings):
        if gradient is not None:
            if operand(gradient).shape != parameter.shape:
                raise ValueError(
                    f"a gradient of shape {gradient.shape} does not fit a parameter of shape {parameter.shape}"
                )
            optimiser.update(parameter, operand(gradient).to(parameter.dtype.compute), group)
