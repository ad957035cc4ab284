"""Finds the Python state that a traced function may have read, so that a change to it never gives a stale result.

It follows the globals and closure cells that the user's code names, the items of containers, every attribute of a
module or an optimiser, and those attributes of other objects whose names occur in that code.
"""

from __future__ import annotations

import array
import dis
import functools
import operator
import os
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from einloom.core.kind import Kind
from einloom.core.state import Settings, Stateful, are_floats
from einloom.core.tensor import Tensor, TraceError
from einloom.core.trace import Trace
from einloom.ir.dtype import DType

_VALUES = (int, float, complex, str, bytes, np.generic, range)
_INERT = (*_VALUES, types.NoneType, Tensor, DType)
_LONG = 32  # a container with more items is compared in one call
_ABSENT = object()
# Streams, loggers, locks and the like change all the time, and hold nothing that a result depends on.
_MACHINERY = sys.stdlib_module_names - {"types", "argparse", "collections"}


def _same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, _VALUES) and repr(a) == repr(b)


def _same_items(now: Iterable[Any], before: list[Any]) -> bool:
    return all(map(operator.is_, now, before)) or all(map(_same, now, before))


def _is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether a module is the user's own: not installed, or else built on einloom."""
    package = str(namespace.get("__name__")).partition(".")[0]
    if package == "einloom" or (package in sys.stdlib_module_names and _is_installed(namespace)):
        return False
    owners = (
        value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", "")
        for value in list(namespace.values())
        if isinstance(value, types.ModuleType | types.FunctionType | type)
    )
    return not _is_installed(namespace) or any(str(owner).startswith("einloom") for owner in owners)


def _is_installed(namespace: Mapping[str, Any]) -> bool:
    file = namespace.get("__file__")
    if file is None:
        return namespace.get("__name__") in sys.builtin_module_names
    return "-packages" in file or file.startswith(os.path.dirname(os.__file__))


def _is_slot(kind: type, name: str) -> bool:
    return not name.startswith("__") and isinstance(getattr(kind, name, None), types.MemberDescriptorType)


@functools.lru_cache(1024)
def _names(code: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that code names, and the strings that it may use as attribute names."""
    named = [each.argval for each in dis.get_instructions(code) if each.opname.endswith(("_GLOBAL", "LOAD_NAME"))]
    attributes = [*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            named += _names(inner)[0]
            attributes += _names(inner)[1]
    return named, attributes


@dataclass
class _Slot:
    """A place that held `value`. `template` reads it, given names for the holder and the key."""

    label: str
    template: str
    holder: Any
    key: Any
    value: Any
    read: Callable[[], Any]
    run_time: bool = False


class Watch:
    """A snapshot of all that `roots` can reach."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.slots: dict[tuple[int, Any], _Slot] = {}
        self.sized: list[tuple[Any, int]] = []
        self.long: list[tuple[Any, list[Any]]] = []
        self.arrays: list[Any] = []
        self.buffers: list[Any] = []
        self.attributes = {"__call__", "__getitem__", "__getattr__", "__iter__", "__len__", "__init__"}
        self.objects: list[Any] = []
        self.seen: dict[int, Any] = {}
        self.pending = list(roots)
        known = -1
        while self.pending or known < len(self.attributes) + len(self.objects):
            while self.pending:
                self.visit(self.pending.pop())
            known = len(self.attributes) + len(self.objects)
            for holder in self.objects:
                self.named_attributes(holder)

    def item(self, holder: Any, key: Any, label: str, run_time: bool = False) -> None:
        if (id(holder), key) in self.slots:
            return
        if isinstance(holder, dict) and type(holder) is not dict:  # its own `__getitem__` may change what it holds
            template, read = "dict.__getitem__({0}, {1})", functools.partial(dict.__getitem__, holder, key)
        else:
            template, read = "{0}[{1}]", functools.partial(operator.getitem, holder, key)
        self.add(_Slot(label, template, holder, key, read(), read, run_time))

    def attribute(self, holder: Any, name: str, label: str) -> None:
        if (id(holder), name) not in self.slots:
            read = functools.partial(getattr, holder, name)
            with suppress(AttributeError, ValueError):  # an empty slot or cell
                self.add(_Slot(label, "getattr({0}, {1})", holder, name, read(), read))

    def add(self, slot: _Slot) -> None:
        self.slots[id(slot.holder), slot.key] = slot
        self.pending.append(slot.value)

    def visit(self, value: Any) -> None:
        if isinstance(value, _INERT) or id(value) in self.seen:
            return
        self.seen[id(value)] = value
        if isinstance(value, np.ndarray):
            self.arrays.append(value)
        elif isinstance(value, bytearray | memoryview | array.array):
            self.buffers.append(value)
        elif isinstance(value, types.FunctionType):
            self.function(value)
        elif isinstance(value, types.MethodType):
            self.pending += [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            self.pending += [value.func, value.args, value.keywords]
        elif isinstance(value, staticmethod | classmethod | property | functools.cached_property):
            self.pending += [getattr(value, name, None) for name in ("__func__", "fget", "func")]
        elif isinstance(value, types.BuiltinMethodType):
            self.pending.append(value.__self__)
        elif isinstance(value, types.ModuleType):
            if _is_users(vars(value)):
                self.objects.append(value)
        elif isinstance(value, type):
            self.objects += [
                kind for kind in value.__mro__ if _is_users(getattr(sys.modules.get(kind.__module__), "__dict__", {}))
            ]
        else:
            self.contents(value)

    def function(self, function: types.FunctionType) -> None:
        self.pending.append(getattr(function, "__wrapped__", None))
        if not _is_users(function.__globals__):
            return
        named, attributes = _names(function.__code__)
        self.attributes.update(attributes)
        self.pending += [function.__defaults__, function.__kwdefaults__]
        for name in named:
            if name in function.__globals__:
                self.item(function.__globals__, name, f"the global {name!r}")
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self.attribute(cell, "cell_contents", f"the variable {name!r}")

    def contents(self, value: Any) -> None:
        stateful = isinstance(value, Stateful)
        if isinstance(value, tuple | frozenset):
            self.pending += value
        elif isinstance(value, dict | list | set | deque):
            self.sized.append((value, len(value)))
            if isinstance(value, dict | list) and (len(value) <= _LONG or stateful):
                for key in list(value) if isinstance(value, dict) else range(len(value)):
                    self.item(value, key, f"the item {key!r} of a {type(value).__name__}", stateful)
            else:
                views = [value, dict.values(value)] if isinstance(value, dict) else [value]
                self.long += [(view, list(view)) for view in views]
                self.pending += views[-1]
        elif stateful or isinstance(value, Kind):
            self.sized.append((vars(value), len(vars(value))))
            for name in vars(value):
                self.item(vars(value), name, f"the attribute {name!r} of {type(value).__name__}", stateful)
        elif type(value).__module__.partition(".")[0] not in _MACHINERY:
            self.objects.append(value)
        self.pending += [type(value), vars(value).get("__wrapped__") if hasattr(value, "__dict__") else None]

    def named_attributes(self, holder: Any) -> None:
        owner = getattr(holder, "__name__", type(holder).__name__)
        namespace = getattr(holder, "__dict__", {})
        if isinstance(holder, type):  # each `__dict__` of a class is a new proxy
            namespace = self.seen.setdefault(-id(holder), namespace)
        elif (
            hasattr(holder, "__dict__") and not isinstance(holder, types.ModuleType) and id(namespace) not in self.seen
        ):
            self.seen[id(namespace)] = namespace
            self.sized.append((namespace, len(namespace)))  # a new attribute may hide one of the class
        for name in sorted(self.attributes):
            if name in namespace:
                self.item(namespace, name, f"the attribute {name!r} of {owner}")
            elif _is_slot(type(holder), name):
                self.attribute(holder, name, f"the attribute {name!r} of {owner}")

    def changed(self) -> str | None:
        """The first place that no longer holds what it did."""
        for slot in self.slots.values():
            now = _ABSENT
            with suppress(LookupError, AttributeError, ValueError):
                now = slot.read()
            if not _same(now, slot.value):
                return slot.label
        return None

    def ignore_growth(self, before: Watch) -> None:
        """Drops the guard on the length of what tracing itself has added to, such as a log or a cache."""
        lengths = {id(holder): length for holder, length in before.sized}
        self.sized = [(holder, length) for holder, length in self.sized if lengths.get(id(holder), length) == length]

    def conditions(self, trace: Trace) -> list[str]:
        """Python expressions that are all true while the snapshot holds."""
        name = trace.script.constant
        found = [f"len({name(holder)}) == {length}" for holder, length in self.sized]
        for slot in self.slots.values():
            source = slot.template.format(name(slot.holder), name(slot.key))
            if slot.run_time and type(slot.value) is float:
                found.append(f"type({source}) is float")
            elif isinstance(slot.holder, Settings) and are_floats(slot.value):
                found.append(f"{name(are_floats)}({source}) and len({source}) == {len(slot.value)}")
            elif isinstance(slot.value, (*_VALUES, tuple)):
                found.append(f"{source} is {name(slot.value)} or {name(_same)}({source}, {name(slot.value)})")
            else:
                found.append(f"{source} is {name(slot.value)}")
        found += [f"{name(_same_items)}({name(view)}, {name(items)})" for view, items in self.long]
        regions = [cell.region for cell in trace.regions if cell.region and not cell.region.is_argument]
        for each in self.arrays:  # an array that no kernel reads has been read by Python
            start, end = byte_bounds(each)
            if not any(max(start, region.start) < min(end, region.end) for region in regions):
                found.append(f"{name(each)}.tobytes() == {name(each.tobytes())}")
        found += [f"bytes({name(each)}) == {name(bytes(each))}" for each in self.buffers]
        return found


def rebinding(label: str) -> TraceError:
    return TraceError(
        f"{label} was rebound inside a `jit` function, whose Python code runs only while it is traced. Keep the "
        "state in a tensor and write it in place, as in `state.copy_(new)` or `count.add_(1)`, or return the new value"
    )
