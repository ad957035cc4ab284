"""Makes CPython builtins of native functions, so that a call costs tens of nanoseconds."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from einloom.runtime import pool, recall, runner
from einloom.runtime.cache import link

_METH_FASTCALL = 0x80
_EXPORTS = ("run", "worker", "key", "recall")

_new_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("run", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class _Words(np.ndarray[Any, Any]):
    """A builtin's `self`, which keeps alive the objects that it points to."""

    kept: Any


def functions() -> list[Any]:
    """All of the native code that is not a kernel."""
    return [*pool.functions(), runner.function(), *recall.functions()]


@cache
def addresses() -> dict[str, int]:
    return dict(zip(_EXPORTS, link("runtime", functions, _EXPORTS)))


@cache
def _method(name: str) -> _MethodDef:
    method = _MethodDef(name.encode(), addresses()[name], _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))  # builtins point to it until the interpreter's last moment
    return method


def builtin(name: str, words: Sequence[int], kept: Any) -> Callable[..., Any]:
    """The native function `name`, with an array of `words` as its `self`. It keeps `kept` alive."""
    array = np.array(words, np.int64).view(_Words)
    array.kept = kept
    return _new_builtin(ctypes.addressof(_method(name)), array, None)
