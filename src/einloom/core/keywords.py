"""The other keywords that PyTorch accepts for an argument."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

_ALIASES = {"axis": "dim", "keepdims": "keepdim", "split_size": "split_size_or_sections"}
_SPREAD = ("shape", "size", "dims", "repeats")  # the names of a sequence that may be given as `*items`
_RESPELLED = frozenset([*_ALIASES, *_SPREAD])


def respelled(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call such as `sum(x, axis=0)` or `reshape(x, shape=(2, 3))`, in the words of `function`."""
    if _RESPELLED.isdisjoint(kwargs):
        return args, kwargs
    own, found = inspect.signature(function).parameters, {}
    for name, value in kwargs.items():
        if name in _SPREAD and name in own and own[name].kind is inspect.Parameter.VAR_POSITIONAL:
            args = (*args, value)
        elif name not in own and _ALIASES.get(name) in own.keys() - kwargs.keys():
            found[_ALIASES[name]] = value
        else:
            found[name] = value
    return args, found
