"""The Python side of a compiled call, written as straight-line source so that a warm call interprets nothing."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

MISS = object()  # what a version returns when its guards fail


class Script:
    """Lines of a function's body. Values reach it through `constant`, so no user's text is ever in the source."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.namespace: dict[str, Any] = {"MISS": MISS}
        self.names: dict[Any, str] = {}

    def constant(self, value: Any) -> str:
        name = self.names.setdefault(id(value), f"c{len(self.names)}")
        self.namespace[name] = value
        return name

    def assign(self, source: str) -> str:
        """A name for the value of an expression that has no side effect."""
        if source not in self.names:
            self.names[source] = f"v{len(self.names)}"
            self.lines.append(f"{self.names[source]} = {source}")
        return self.names[source]

    def require(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return MISS")

    def function(self, parameters: int, guards: list[str]) -> Callable[..., Any]:
        """`guards` are conditions that may raise, when what they look up is gone."""
        checks = [f" if not ({guard}): return MISS" for guard in guards]
        opening = ["try:", *checks, "except (LookupError, ValueError, AttributeError): return MISS"] if guards else []
        names = ", ".join(f"a{place}" for place in range(parameters))
        exec("\n ".join([f"def call({names}):", *opening, *self.lines]), self.namespace)
        return self.namespace.pop("call")


def _derived(template: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        script = self.script
        value = function(self.value, *(other.value if type(other) is Number else other for other in others))
        source = template.format(self.name, *(o.name if type(o) is Number else script.constant(o) for o in others))
        if isinstance(value, bool):  # Python may branch on it, so the outcome selects a version
            script.require(f"({source}) is {value}")
            return value
        return Number(script, script.assign(f"{type(value).__name__}({source})" if "**" in source else source), value)

    return method


def _read(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self.read(), *args, **kwargs)


class Number:
    """A Python number that each call supplies. Arithmetic on it is replayed; reading it selects a version."""

    def __init__(self, script: Script, name: str, value: Any) -> None:
        self.script, self.name, self.value = script, name, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance(number, float)` true. A real subclass could be read without notice."""
        return type(self.value)

    def read(self) -> Any:
        self.script.require(f"repr({self.name}) == {self.script.constant(repr(self.value))}")
        return self.value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.read(), dtype)

    def __deepcopy__(self, memo: Any = None) -> Number:
        return self

    __copy__ = __deepcopy__

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return operator.floordiv(other, self), operator.mod(other, self)

    def __getattr__(self, name: str) -> Any:
        getattr(self.value, name)  # a failed look-up is not a read
        return getattr(self.read(), name)


_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
for _name, _symbol in _ARITHMETIC.items():
    _function = getattr(operator, _name)
    setattr(Number, f"__{_name}__", _derived(f"{{0}} {_symbol} {{1}}", _function))
    setattr(Number, f"__r{_name}__", _derived(f"{{1}} {_symbol} {{0}}", lambda a, b, f=_function: f(b, a)))
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    setattr(Number, f"__{_name}__", _derived(f"{{0}} {_symbol} {{1}}", getattr(operator, _name)))
for _name, _template in {"neg": "-{0}", "pos": "+{0}", "abs": "abs({0})"}.items():
    setattr(Number, f"__{_name}__", _derived(_template, getattr(operator, _name)))
Number.__bool__ = _derived("bool({0})", bool)  # type: ignore[attr-defined]
for _function in (float, int, round, hash, format, repr, operator.index, math.floor, math.ceil, math.trunc):
    setattr(Number, f"__{_function.__name__}__", _read(_function))
