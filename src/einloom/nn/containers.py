"""Lists and dicts of modules and of parameters."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Self

from einloom.core.convert import is_array
from einloom.nn.module import Module
from einloom.nn.parameter import Parameter

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class _Container(Module):
    """Its entries are those of its attributes that are of its `_kind`."""

    _kind: ClassVar[type] = Module

    def _entries(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, self._kind)}

    def _checked(self, value: Any) -> Any:
        if self._kind is Parameter and is_array(value) and not isinstance(value, Parameter):
            return Parameter(value)
        if not isinstance(value, self._kind):
            raise TypeError(f"expected a {self._kind.__name__.lower()}, not {type(value).__name__}")
        return value

    def __len__(self) -> int:
        return len(self._entries())

    def clear(self) -> None:
        for name in self._entries():
            delattr(self, name)


class _List(_Container):
    def _renumber(self, values: list[Any]) -> None:
        self.clear()
        vars(self).update({str(place): value for place, value in enumerate(values)})

    def append(self, module: Any) -> Self:
        return self.extend([module])

    def extend(self, modules: Iterable[Any]) -> Self:
        for place, value in enumerate(list(map(self._checked, modules)), len(self)):
            while str(place) in vars(self):  # a slice keeps the names that its entries had
                place += 1
            setattr(self, str(place), value)
        return self

    __iadd__ = extend

    def insert(self, index: int, module: Any) -> Self:
        values = list(self)
        values.insert(index, self._checked(module))
        self._renumber(values)
        return self

    def pop(self, key: int | slice = -1) -> Any:
        value = self[key]
        del self[key]
        return value

    def _like(self, entries: Iterable[tuple[str, Any]]) -> Any:
        return (ModuleList if self._kind is Module else ParameterList)(value for _, value in entries)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries().values())

    def __getitem__(self, index: int | slice) -> Any:
        entries = list(self._entries().items())
        return self._like(entries[index]) if isinstance(index, slice) else entries[index][1]

    def __setitem__(self, index: int, module: Any) -> None:
        setattr(self, list(self._entries())[operator.index(index)], self._checked(module))

    def __delitem__(self, index: int | slice) -> None:
        values = list(self)
        del values[index]
        self._renumber(values)

    def __add__(self, other: Iterable[Any]) -> Any:
        return self._like((str(place), value) for place, value in enumerate([*self, *other]))


class ModuleList(_List):
    """Modules that are named by their positions."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(modules or ())


class ParameterList(_List):
    """Parameters that are named by their positions. A tensor that is put in becomes a parameter."""

    _kind = Parameter

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)


class Sequential(_List):
    """Applies its modules one after another. They are named by their positions, or by the keys of one dict."""

    def __init__(self, *modules: Any) -> None:
        super().__init__()
        named = modules[0].items() if len(modules) == 1 and isinstance(modules[0], Mapping) else enumerate(modules)
        for name, module in named:
            self.add_module(str(name), self._checked(module))

    def _like(self, entries: Iterable[tuple[str, Any]]) -> Sequential:
        return Sequential(dict(entries))

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class _Dict(_Container):
    def update(self, modules: Any) -> None:
        for name, value in dict(modules).items():
            self[name] = value

    def pop(self, key: str) -> Any:
        value = self[key]
        delattr(self, key)
        return value

    def __getitem__(self, key: str) -> Any:
        return self._entries()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._register(key, self._checked(value), self._kind)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries())

    def __contains__(self, key: str) -> bool:
        return key in self._entries()

    def keys(self) -> Iterable[str]:
        return self._entries().keys()

    def values(self) -> Iterable[Any]:
        return self._entries().values()

    def items(self) -> Iterable[tuple[str, Any]]:
        return self._entries().items()


class ModuleDict(_Dict):
    """Modules that are named by their keys."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self.update(modules or ())


class ParameterDict(_Dict):
    """Parameters that are named by their keys. A tensor that is put in becomes a parameter."""

    _kind = Parameter

    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        self.update(parameters or ())

    def get(self, key: str, default: Any = None) -> Any:
        return self._entries().get(key, default)
