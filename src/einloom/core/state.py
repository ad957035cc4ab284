"""Objects that hold state for compiled functions: modules and optimisers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from einloom.core.script import Number
from einloom.core.tensor import Tensor, active


def are_floats(value: Any) -> bool:
    """Whether a setting is a tuple of floats, such as Adam's betas."""
    return type(value) is tuple and all(type(each) is float for each in value)


def supplied(holder: dict[Any, Any], key: Any, value: Any) -> Any:
    """`holder[key]`, a float or a tuple of them, which under `jit` is read again at each call."""
    trace = active.get()
    if trace is None or trace.is_eager:
        return value
    script = trace.script
    source = f"{script.constant(dict.__getitem__)}({script.constant(holder)}, {script.constant(key)})"
    if type(value) is tuple:
        return tuple(Number(script, script.assign(f"{source}[{n}]"), each) for n, each in enumerate(value))
    return Number(script, script.assign(source), value)


class Stateful:
    """`jit` guards every attribute of such an object, and treats its floats as run-time values."""

    def __getattribute__(self, name: str) -> Any:
        value = object.__getattribute__(self, name)
        if type(value) is float and name in (attributes := object.__getattribute__(self, "__dict__")):
            return supplied(attributes, name, value)
        return value


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


class Settings(dict[str, Any], Stateful):
    """A dict whose floats, and tuples of floats, are run-time values under `jit`. NumPy's numbers become Python's."""

    def __init__(self, items: Any = ()) -> None:
        super().__init__()
        self.update(items)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, tuple(map(_plain, value)) if type(value) is tuple else _plain(value))

    def update(self, items: Any = (), /, **more: Any) -> None:
        for key, value in dict(items, **more).items():
            self[key] = value

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return supplied(self, key, value) if type(value) is float or are_floats(value) else value

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def items(self) -> Any:
        return {key: self[key] for key in self}.items()

    def values(self) -> Any:
        return {key: self[key] for key in self}.values()


class Parameterised(Stateful):
    """An object that gradients can be taken by."""

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        raise NotImplementedError

    def trained_parameters(self) -> list[tuple[str, Tensor]]:
        """The parameters that are not frozen."""
        return [(name, each) for name, each in self.named_parameters() if getattr(each, "requires_grad", True)]


class ParameterName(str):
    """A key in a module's gradient. It remembers its parameter, so that an optimiser needs no names."""

    parameter: Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)
