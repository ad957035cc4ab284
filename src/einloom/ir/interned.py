"""Hash-consing: IR objects built from equal fields are one object, so `is` tests structural equality."""

import os
import threading
from typing import TYPE_CHECKING, Any
from weakref import ref

# A plain dict, since `WeakValueDictionary` is written in Python and took a tenth of the time to plan.
_table: dict[tuple[Any, ...], "_Entry"] = {}
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Entry(ref[Any]):
    __slots__ = ("key",)
    key: tuple[Any, ...]


def _forget(entry: _Entry, table: dict[tuple[Any, ...], _Entry] = _table, lock: Any = _lock) -> None:
    """The defaults outlive the module's globals, which are cleared at exit."""
    with lock:
        if table.get(entry.key) is entry:
            del table[entry.key]


class _Interning(type):
    if not TYPE_CHECKING:

        def __call__(cls, *fields):
            key = (cls, *fields)
            if (entry := _table.get(key)) and (found := entry()) is not None:
                return found
            made = type.__call__(cls, *fields)
            new = _Entry(made, _forget)
            new.key = key
            with _lock:
                if (found := _table.setdefault(key, new)()) is None:
                    _table[key], found = new, made
            return found


class Interned(metaclass=_Interning):
    """Base of immutable dataclasses that take every field by position and compare by identity.

    They hash by address, so a pass must never let the order of a set of them reach its result.
    """
