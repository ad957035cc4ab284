"""Finds the compiled version for a call. `jit` and every eager operator share this one mechanism."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from einloom.core import tree
from einloom.core.guards import Watch, rebinding
from einloom.core.keys import UNTRACEABLE, keys_for
from einloom.core.script import MISS, Number
from einloom.core.temporaries import without_temporaries
from einloom.core.tensor import Tensor, TraceError, active
from einloom.core.trace import Trace
from einloom.core.version import Recording

MAX_KINDS = 1024  # of call for each function; past it the oldest goes
MAX_VERSIONS = 32  # for each kind of call
LOGGED_VERSION = 16

Version = Callable[..., Any]
Handler = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Dispatcher:
    """The versions of one function, by the kind of call that they serve.

    A `guarded` function is the user's, and may read any Python state. With `integers`, ints are run-time values.
    """

    def __init__(self, function: Callable[..., Any], guarded: bool, integers: bool = False) -> None:
        self.function, self.keys = function, keys_for(guarded, integers)
        self.versions: dict[Any, tuple[Version, ...]] = {}
        self.traced = 0
        self.last: tuple[Any, Watch | None] = (None, None)

    def entry(self, cold: Handler) -> Callable[..., Any]:
        """A function that runs the version for its arguments. If none applies, `cold(args, kwargs)` has the call."""
        keys, versions = self.keys, self.versions

        def call(*args: Any, **kwargs: Any) -> Any:
            result = keys.recall(versions, args, kwargs)
            return cold(args, kwargs) if result is MISS else result

        return call

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self.keys.recall(self.versions, args, kwargs)
        return self.compile_and_run(args, kwargs) if result is MISS else result

    def compile_and_run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Adds a version for a call, and runs it. It gives MISS under a trace, or if no key describes the call."""
        if active.get():
            return MISS
        leaves: list[Any] = []
        key = self.keys.key(args, kwargs, leaves)
        if any(leaf is UNTRACEABLE for leaf in leaves):
            return MISS
        recording, watch = self.record(args, kwargs)
        version = recording.compile(watch.conditions(recording.trace) if watch else [])
        self.versions[key] = (version, *self.versions.get(key, ())[: MAX_VERSIONS - 1])
        if len(self.versions) > MAX_KINDS:
            self.versions.pop(next(iter(self.versions.copy())), None)
        if watch:
            self.count_version(key, watch, [*range(len(args)), *kwargs])
        result = version(*leaves)
        if result is MISS:
            raise TraceError("the Python state that this function reads changed while it was being compiled")
        return result

    def count_version(self, key: tuple[Any, ...], watch: Watch, arguments: list[Any]) -> None:
        """Logs, once, why a function is traced so often. `arguments` name the parts of the key."""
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
        """Traces a call. For a guarded function it also gives the Python state that the trace depends on."""
        trace = Trace()
        proxies: list[Any] = []
        static = [self.function]

        def stand_in(value: Any) -> Any:
            found: list[Any] = []
            self.keys.part(value, found)
            if not found:
                static.append(value)
                return value.item() if isinstance(value, np.generic) else value
            name = f"a{len(proxies)}"
            is_tensor = isinstance(found[0], Tensor)
            proxies.append(trace.enter(found[0], name, True) if is_tensor else Number(trace.script, name, found[0]))
            return proxies[-1]

        args, kwargs = given = tree.map_leaves(stand_in, (args, kwargs))
        passed = tree.leaves(given)
        before = Watch(static) if self.keys.guarded else None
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
        return Recording(trace, without_temporaries(result, trace, after.arrays), proxies), after
