"""The key of a call: all that a compiled version depends on. Native code (`runtime/recall.py`) makes most of it."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from einloom.core import tree
from einloom.core.convert import is_array, operand
from einloom.core.kind import Kind
from einloom.core.layout import Layout, MemoryFormat, make_layout
from einloom.core.script import MISS
from einloom.core.tensor import OPEN, Tensor, active, from_array, make
from einloom.ir.dtype import DType, as_dtype
from einloom.ir.graph import Shape
from einloom.runtime.builtin import builtin
from einloom.runtime.device import Device

UNTRACEABLE = object()  # the part, and the leaf, for an argument that no key can describe
_STATIC = frozenset([bool, str, type(None), DType, Device, MemoryFormat, type(...)])


class _Identity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


@lru_cache(4096)
def _row_major(dtype: np.dtype[Any], shape: Shape, writable: bool) -> Layout | None:
    return make_layout(as_dtype(dtype), shape, writable=writable) if dtype.isnative else None


def _field_words() -> list[int]:
    """Where a tensor keeps its layout, array, storage and offset."""
    fields: list[Any] = [object() for _ in range(4)]
    probe = make(*fields)
    words = list((ctypes.c_size_t * (Tensor.__basicsize__ // 8)).from_address(id(probe)))
    return [words.index(id(field)) for field in fields]


class Keys:
    """One way to describe calls. `key` and `recall` are the builtins, which are loaded at their first use.

    A `guarded` function is the user's, and takes any argument. With `integers`, ints are run-time values.
    """

    def __init__(self, guarded: bool, integers: bool) -> None:
        self.guarded, self.integers = guarded, integers
        self.key: Callable[..., tuple[Any, ...]] = lambda *args: self._loaded().key(*args)
        self.recall: Callable[..., Any] = lambda *args: self._loaded().recall(*args)

    def _loaded(self) -> Keys:
        objects = Tensor, np.ndarray, OPEN, MISS, active, _STATIC, self._other, _row_major, "shape", 0
        words = [*map(id, objects), self.integers, *_field_words()]
        self.key, self.recall = builtin("key", words, objects), builtin("recall", words, objects)
        return self

    def part(self, value: Any, leaves: list[Any]) -> Any:
        """The part of the key for one argument. Its run-time values join `leaves`."""
        return self.key((value,), {}, leaves)[0]

    def _other(self, value: Any, leaves: list[Any]) -> Any:
        """The same, for what the native code does not know."""
        if type(value) is np.ndarray:
            return self.part(from_array(value), leaves)
        if not self.guarded and (isinstance(value, Tensor | Kind) or (callable(value) and not isinstance(value, type))):
            leaves.append(UNTRACEABLE)
            return UNTRACEABLE
        if isinstance(value, Tensor):  # an open one
            return _Identity(value)
        if found := tree.branches(value):  # a dict's keys 1 and True are equal, so their types count too
            return type(value), found[0], tuple(map(type, found[0])), self.key(tuple(found[1]), {}, leaves)
        if isinstance(value, np.generic):
            return self.part(value.item(), leaves)
        if is_array(value):
            return self.part(operand(value), leaves)
        return (type(value), value) if isinstance(value, Hashable) else _Identity(value)


keys_for = cache(Keys)
