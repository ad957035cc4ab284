"""`jit`: one compiled program for a whole function of the user's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from einloom.core.convert import as_arguments
from einloom.core.dispatch import Dispatcher
from einloom.core.tensor import active

P = ParamSpec("P")
R = TypeVar("R")


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """Compiles a function of tensors into one program.

    The function's Python code runs once for each combination of shapes, dtypes and static arguments. Tensors and
    floats are run-time values, and the tensors that it reaches by itself are read and written at each call.

    >>> import einloom as el
    >>> scaled = el.jit(lambda x, k: (x * k).sum())
    >>> scaled(el.ones(3), 2.0), scaled(el.ones(3), 5.0)
    (tensor(6.), tensor(15.))
    """
    if not callable(function):
        raise TypeError(f"jit takes a function, not {type(function).__name__}")
    dispatcher = Dispatcher(function, guarded=True)

    def cold(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if active.get() is None:
            return dispatcher.compile_and_run(args, kwargs)
        args, kwargs = as_arguments(args, kwargs)
        return function(*args, **kwargs)

    return functools.update_wrapper(dispatcher.entry(cold), function, updated=())
