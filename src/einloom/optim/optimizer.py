"""What all optimisers share: parameter groups, state, and matching gradients to parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from einloom.core import opened, tree
from einloom.core.convert import operand
from einloom.core.jit import jit
from einloom.core.state import ParameterName, Settings, Stateful
from einloom.core.tensor import NO_TAPE, Tensor, TraceError
from einloom.core.trace import suspended
from einloom.ir.dtype import float64
from einloom.ops.cast import to
from einloom.ops.create import full

_HINTS = {"foreach", "fused", "capturable"}  # PyTorch's choices of implementation; here a step is always one program


class Optimizer(Stateful):
    """`params` holds tensors, pairs of a name and a tensor, or dicts with "params" and settings of their own.

    A subclass defines `update`, and keeps its state in `slot`s.
    """

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any], **hints: Any) -> None:
        if unknown := hints.keys() - _HINTS:
            raise TypeError(f"{type(self).__name__} has no setting {min(unknown)!r}")
        if isinstance(params, Tensor):
            raise TypeError("an optimiser takes an iterable of tensors, such as model.parameters() or [tensor]")
        given: list[Any] = list(params.items() if isinstance(params, Mapping) else params)
        self.defaults = dict(defaults)
        self.names: dict[str, Tensor] = {}
        self.param_groups: list[Settings] = []
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        for group in given if given and isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)
        if not self.state:
            raise ValueError("an optimiser needs at least one parameter")
        self._update_all = jit(_update_all)  # one for each optimiser, so that its programs go when it does

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_update_all"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _update_all=jit(_update_all))

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Adds parameters, with settings that take the place of the defaults."""
        params = param_group["params"]
        if isinstance(params, set):
            raise TypeError("the parameters need an order that is the same in every run, which a set does not have")
        entries = [params] if isinstance(params, Tensor) else list(params)
        found = [entry[1] if isinstance(entry, tuple) else entry for entry in entries]
        if not all(isinstance(each, Tensor) for each in found):
            raise TypeError("an optimiser updates einloom tensors in place; wrap an array with einloom.asarray")
        if len({*self.state, *found}) < len(self.state) + len(found):
            raise ValueError("an optimiser takes each parameter only once")
        group = Settings({**self.defaults, **param_group, "params": found})
        self.check(group)
        self.names.update(entry for entry in entries if isinstance(entry, tuple))
        self.param_groups.append(group)
        self.state.update({parameter: {} for parameter in found})

    def check(self, settings: Settings) -> None:
        """Raises if a group's settings make no sense."""
        for name in self.defaults:
            if isinstance(value := settings[name], int | float) and not value >= 0:
                raise ValueError(f"{name} must not be negative, not {value}")

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _named(self, key: Any) -> Any:
        return key.parameter if isinstance(key, ParameterName) else self.names.get(key)

    def _matched(self, grads: Any) -> dict[Tensor, Any]:
        """The gradient of each parameter: by the keys of a module's gradient, by names, or else by position."""
        dicts = grads if isinstance(grads, tuple | list) else [grads]
        if all(isinstance(each, dict) and all(self._named(key) is not None for key in each) for each in dicts):
            found: dict[Tensor, Any] = {}
            for key, gradient in (pair for each in dicts for pair in each.items()):
                if (parameter := self._named(key)) in self.state:  # several modules may share it
                    found[parameter] = found[parameter] + gradient if parameter in found else gradient
            if not found:
                raise ValueError("none of these gradients belongs to a parameter of this optimiser")
            return found
        if len(leaves := tree.leaves(grads)) != len(self.state):
            raise ValueError(f"the optimiser has {len(self.state)} parameters, but got {len(leaves)} gradients")
        return dict(zip(self._parameters(), leaves))

    def step(self, grads: Any = None) -> None:
        """Updates the parameters in place, given the gradients from `einloom.grad`."""
        if grads is None or callable(grads):
            raise TraceError(NO_TAPE)
        found = self._matched(grads)
        self._update_all(self, [found.get(parameter) for parameter in self._parameters()])

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Does nothing, since gradients are values and never accumulate."""

    def slot(self, parameter: Tensor, name: str, make: Callable[[], Tensor] | float = 0.0) -> Tensor:
        """A parameter's state, made at first use: by a function, or with a number for each of its elements."""
        if name not in self.state[parameter]:
            with suspended():
                made = make() if callable(make) else full(parameter.shape, float(make), dtype=parameter.dtype.compute)
                self.state[parameter][name] = to(made, device=parameter.device)
        return self.state[parameter][name]

    def count(self, parameter: Tensor) -> Tensor:
        """Counts a step of a parameter, and returns how many it has now had."""
        return self.slot(parameter, "step", lambda: full((), 0, dtype=float64)).add_(1)

    def update(self, parameter: Tensor, gradient: Tensor, settings: Settings) -> None:
        """Takes one step for one parameter, in place. It is traced, so it must not read values."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """The settings and the state, in PyTorch's layout. The tensors share the optimiser's memory."""
        places = {parameter: place for place, parameter in enumerate(self._parameters())}
        return {
            "state": {place: dict(self.state[each]) for each, place in places.items() if self.state[each]},
            "param_groups": [{**group, "params": [places[p] for p in group["params"]]} for group in self.param_groups],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copies in what `state_dict` gave, or what PyTorch's did. If it does not fit, nothing is changed."""
        groups = state_dict["param_groups"]
        mine, theirs = ([len(group["params"]) for group in each] for each in (self.param_groups, groups))
        if mine != theirs:
            raise ValueError(f"the optimiser has groups of {mine} parameters, but the state has groups of {theirs}")
        loaded: dict[Tensor, dict[str, Tensor]] = {}
        for parameter, place in zip(self._parameters(), (place for group in groups for place in group["params"])):
            saved = state_dict["state"].get(place, {}).items()
            loaded[parameter] = {name: _fitted(name, value, parameter) for name, value in saved if value is not None}
        for own, group in zip(self.param_groups, groups):
            own.update({name: value for name, value in group.items() if name != "params"})
        for parameter, slots in loaded.items():
            held = self.state[parameter]
            for name in held.keys() - slots.keys():
                del held[name]
            for name, value in slots.items():
                if name in held and (held[name].shape, held[name].dtype) == (value.shape, value.dtype):
                    held[name].copy_(value)  # so that compiled steps stay valid
                else:
                    held[name] = value

    def __repr__(self) -> str:
        shown = ({**group, "params": len(group["params"])} for group in self.param_groups)
        return f"{type(self).__name__}({', '.join(map(str, shown))})"


def _fitted(name: str, saved: Any, parameter: Tensor) -> Tensor:
    """A copy of a saved slot, in the dtype and on the device that `parameter` needs."""
    value = operand(saved)
    dtype, device = float64 if name == "step" else value.dtype, value.device
    if not opened.is_open(parameter):
        if value.shape not in ((), parameter.shape):
            raise ValueError(f"{name!r} of shape {value.shape} does not fit a parameter of shape {parameter.shape}")
        dtype = parameter.dtype.compute if name != "step" and value.is_floating_point() else dtype
        device = parameter.device
    return to(value, dtype=dtype, device=device, copy=True)


def _update_all(optimiser: Optimizer, gradients: list[Any]) -> None:
    pairs = [(parameter, group) for group in optimiser.param_groups for parameter in group["params"]]
    for (parameter, group), given in zip(pairs, gradients):
        if given is not None:
            gradient = operand(given).to(parameter.dtype.compute)
            if gradient.shape != parameter.shape:
                raise ValueError(
                    f"a gradient of shape {given.shape} does not fit a parameter of shape {parameter.shape}"
                )
            optimiser.update(parameter, -gradient if group.get("maximize") else gradient, group)
