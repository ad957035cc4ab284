"""Finds the compiled version for a call. `jit` and every eager operator share this one mechanism."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from einloom.core import tree
from einloom.core.convert import is_array, operand
from einloom.core.guards import Watch, rebinding
from einloom.core.kind import Kind
from einloom.core.layout import MemoryFormat
from einloom.core.script import MISS, Number
from einloom.core.tensor import OPEN, Tensor, TraceError, Weight, from_array
from einloom.core.trace import Trace
from einloom.core.version import Recording
from einloom.ir.dtype import DType

MAX_KINDS = 1024  # of call for each function; past it the oldest goes
MAX_VERSIONS = 32  # for each kind of call
LOGGED_VERSION = 16

Version = Callable[..., Any]
_STATIC = {int, bool, str, type(None), DType, MemoryFormat, type(...)}


class Untraceable(Exception):
    """The call has an argument that no key can describe."""


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


class Dispatcher:
    """The versions of one function, by the kind of call that they serve.

    A `guarded` function is the user's, and may read any Python state. With `integers`, ints are run-time values.
    """

    def __init__(self, function: Callable[..., Any], guarded: bool, integers: bool = False) -> None:
        self.function, self.guarded, self.integers = function, guarded, integers
        self.versions: dict[Any, tuple[Version, ...]] = {}
        self.traced = 0
        self.last: tuple[Any, Watch | None] = (None, None)

    def describe(self, value: Any, leaves: list[Any]) -> Any:
        """The part of the key for one argument. Its run-time values join `leaves`."""
        kind = type(value)
        if kind in _STATIC and (kind is not int or not self.integers):
            return kind, value
        if kind is tuple or kind is list:
            return (kind, *[self.describe(child, leaves) for child in value])
        if isinstance(value, Tensor):
            if value._layout is OPEN:
                if not self.guarded:
                    raise Untraceable
                return _Identity(value)
            leaves.append(value)
            return (Weight, value._layout) if isinstance(value, Weight) else value._layout
        if kind is float or (kind is int and self.integers and -(1 << 63) <= value < 1 << 63):
            leaves.append(value)
            return kind
        if kind is np.ndarray:
            leaves.append(from_array(value))
            return leaves[-1]._layout
        if isinstance(value, Kind) and not self.guarded:
            raise Untraceable
        if found := tree.branches(value):
            return (kind, found[0], *[self.describe(child, leaves) for child in found[1]])
        if isinstance(value, np.generic):
            return self.describe(value.item(), leaves)
        if is_array(value):
            return self.describe(operand(value), leaves)
        if callable(value) and not self.guarded and not isinstance(value, type):
            raise Untraceable
        return (kind, value) if isinstance(value, Hashable) else _Identity(value)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves: list[Any] = []
        describe = self.describe
        parts: list[Any] = []
        for arg in args:
            if type(arg) is Tensor and arg._array is not None:
                leaves.append(arg)
                parts.append(arg._layout)
            else:
                parts.append(describe(arg, leaves))
        if kwargs:
            for name, arg in kwargs.items():
                parts += name, describe(arg, leaves)
        key = tuple(parts)
        for version in self.versions.get(key, ()):
            result = version(*leaves)
            if result is not MISS:
                return result

        recording, watch = self.record(args, kwargs)
        version = recording.compile(watch.conditions(recording.trace) if watch else [])
        self.versions[key] = (version, *self.versions.get(key, ())[: MAX_VERSIONS - 1])
        if len(self.versions) > MAX_KINDS:
            self.versions.pop(next(iter(self.versions.copy())), None)
        if watch:
            self.count_version(key, watch, [*range(len(args)), *(name for name in kwargs for _ in "kv")])
        result = version(*leaves)
        if result is MISS:
            raise TraceError("the Python state that this function reads changed while it was being compiled")
        return result

    def count_version(self, key: tuple[Any, ...], watch: Watch, arguments: list[Any]) -> None:
        (last_key, last_watch), self.last = self.last, (key, watch)
        self.traced += 1
        if self.traced == LOGGED_VERSION and last_watch:
            differing = (f"argument {name!r}" for name, old, new in zip(arguments, last_key, key) if old != new)
            cause = next(differing, None) or last_watch.changed() or "a float or an array that its Python code reads"
            logging.getLogger("einloom").warning(
                "%s has been traced %d times, last because %s changed. Pass values that change as tensors.",
                getattr(self.function, "__qualname__", "a function"),
                self.traced,
                cause,
            )

    def record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Recording, Watch | None]:
        trace = Trace()
        proxies: list[Any] = []
        static = [self.function]

        def stand_in(value: Any) -> Any:
            found: list[Any] = []
            self.describe(value, found)
            if not found:
                static.append(value)
                return value.item() if isinstance(value, np.generic) else value
            name = f"a{len(proxies)}"
            is_tensor = isinstance(found[0], Tensor)
            proxies.append(trace.enter(found[0], name, True) if is_tensor else Number(trace.script, name, found[0]))
            return proxies[-1]

        args, kwargs = given = tree.map_leaves(stand_in, (args, kwargs))
        passed, before = tree.leaves(given), Watch(static) if self.guarded else None
        with trace.recording():
            result = self.function(*args, **kwargs)
        if before is None:
            return Recording(trace, result, proxies), None
        if list(map(id, passed)) != list(map(id, tree.leaves(given))):
            raise rebinding("an item of an argument")
        if label := before.changed():
            raise rebinding(label)
        after = Watch(static)
        after.ignore_growth(before)
        return Recording(trace, result, proxies), after
