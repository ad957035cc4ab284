"""Hash-consing: IR objects built from equal fields are one object, so `is` tests structural equality."""

import os
import threading
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

_table: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Interning(type):
    if not TYPE_CHECKING:

        def __call__(cls, *fields):
            key = (cls, *fields)
            found = _table.get(key)
            if found is None:
                made = super().__call__(*fields)
                with _lock:
                    found = _table.setdefault(key, made)
            return found


class Interned(metaclass=_Interning):
    """Base of immutable dataclasses that take every field by position and compare by identity.

    They hash by address, so a pass must never let the order of a set of them reach its result.
    """
