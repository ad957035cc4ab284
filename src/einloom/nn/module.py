"""`Module` and `Parameter`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from einloom.core import opened, tree
from einloom.core.convert import operand
from einloom.core.state import Parameterised
from einloom.core.tensor import Tensor, Weight, become
from einloom.ir.graph import Shape
from einloom.ops.create import asarray
from einloom.ops.random import rand


class Parameter(Weight):
    """A tensor that is trained when it is an attribute of a module. It shares the memory of `data`."""

    __slots__ = ()

    def __init__(self, data: Any) -> None:
        become(self, asarray(data))


def fan_in_uniform(shape: Shape, fan_in: int, dtype: Any = None) -> Tensor:
    return (rand(shape, dtype=dtype) * 2 - 1) / math.sqrt(max(fan_in, 1))


def param() -> Tensor:
    """An open parameter. It takes its shape at first use, and is uniform in ±1/√fan-in."""
    return opened.new(fan_in_uniform, lasting=True, kind=Parameter)


class Module(Parameterised):
    """A network or a layer. Subclasses set parameters and modules as attributes, and define `forward`."""

    def __init__(self) -> None:
        self.training = True
        self._buffer_names: tuple[str, ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} defines no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        computed = getattr(vars(self).get("parametrizations"), "__dict__", {}).get(name)
        if not isinstance(computed, Module):
            return object.__getattribute__(self, name)  # raises the original error, which may be a property's own
        return computed()

    def register_buffer(self, name: str, tensor: Tensor | None) -> None:
        """Adds state that is saved with the module, but not trained."""
        self._buffer_names = (*self._buffer_names, name)
        setattr(self, name, tensor)

    def _members(self, kind: type) -> Iterator[tuple[str, Any]]:
        """The attributes of a kind, also from inside lists, tuples and dicts."""

        def search(name: str, value: Any) -> Iterator[tuple[str, Any]]:
            if isinstance(value, kind):
                yield name, value
            elif found := tree.branches(value):
                for key, child in zip(found[0] or range(len(found[1])), found[1]):
                    yield from search(f"{name}.{key}", child)

        for name, value in vars(self).items():
            yield from search(name, value)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return self._members(Module)

    def named_modules(self, prefix: str = "", remove_duplicate: bool = True) -> Iterator[tuple[str, Module]]:
        seen: set[int] = set()

        def visit(name: str, module: Module, ancestors: tuple[int, ...]) -> Iterator[tuple[str, Module]]:
            if id(module) not in (seen if remove_duplicate else ancestors):
                seen.add(id(module))
                yield name, module
                for key, child in module.named_children():
                    yield from visit(f"{name}.{key}" if name else key, child, (*ancestors, id(module)))

        return visit(prefix, self, ())

    def children(self) -> Iterator[Module]:
        return (child for _, child in self.named_children())

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def _named(self, own: Callable[[Module], Any], remove_duplicate: bool = True) -> Iterator[tuple[str, Tensor]]:
        seen = set()
        for prefix, module in self.named_modules(remove_duplicate=remove_duplicate):
            for name, value in own(module):
                if value is not None and not (remove_duplicate and id(value) in seen):
                    seen.add(id(value))
                    yield f"{prefix}.{name}" if prefix else name, value

    def _buffers(self) -> list[tuple[str, Tensor]]:
        return [(name, getattr(self, name)) for name in dict.fromkeys(self._buffer_names)]

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Every parameter under its dotted name. One that is shared appears once."""
        return self._named(lambda module: module._members(Parameter))

    def parameters(self) -> Iterator[Tensor]:
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        return self._named(Module._buffers)

    def buffers(self) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers())

    def _state(self) -> dict[str, Tensor]:
        return dict(self._named(lambda module: [*module._members(Parameter), *module._buffers()], False))

    def state_dict(self) -> dict[str, Tensor]:
        """The parameters and buffers by name. They share the module's memory."""
        for name, value in self._state().items():
            if opened.is_open(value):
                raise ValueError(f"the parameter {name!r} has no shape yet: call the module once before saving it")
        return {name: value.detach() for name, value in self._state().items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        """Copies values in by name. If any does not fit, nothing is changed."""
        own = self._state()
        missing, unexpected = (
            [name for name in own if name not in state_dict],
            [name for name in state_dict if name not in own],
        )
        if strict and (missing or unexpected):
            raise KeyError(f"the state does not match the module: missing {missing}, unexpected {unexpected}")
        given = {name: operand(value) for name, value in state_dict.items() if name in own}
        for name, value in given.items():
            if not opened.is_open(own[name]) and own[name].shape != value.shape:
                raise ValueError(f"{name!r} has shape {own[name].shape} in the module, but {value.shape} in the state")
        for name, value in given.items():
            opened.close(own[name], value.shape)
            own[name].copy_(value)

    def train(self, mode: bool = True) -> Self:
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def extra_repr(self) -> str:
        return ""

    def __repr__(self) -> str:
        lines = [f"\n({name}): {child!r}".replace("\n", "\n  ") for name, child in self.named_children()]
        return f"{type(self).__name__}({self.extra_repr()}{''.join(lines)}{chr(10) * bool(lines)})"
