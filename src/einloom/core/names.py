"""Names for dimensions. They are taken off around each operator, so no formula and no graph ever sees them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from einloom.core import tree
from einloom.core.layout import Names
from einloom.core.tensor import OPEN, Tensor, from_array, view
from einloom.core.trace import suspended

F = TypeVar("F", bound=Callable[..., Any])

_DIMS = ("dim", "dims", "dim0", "dim1", "dim2", "start_dim", "end_dim", "dimension", "source", "destination", "axis")
_PERMUTATIONS = ("permute", "transpose", "t", "movedim")
_SAME_DIMENSIONS = ("clone", "detach", "dropout", "full_like", "layer_norm", "rms_norm", "tril", "triu")


def is_named(value: Any) -> bool:
    return isinstance(value, Tensor) and value._layout is not OPEN and value._layout.names is not None


def renamed(input: Tensor, names: Sequence[str | None] | None) -> Tensor:
    """A view with other names, or with none."""
    given = None if names is None else tuple(names)
    if given is not None:
        words = [name for name in given if name is not None]
        if isinstance(names, str) or not all(isinstance(word, str) for word in words):
            raise TypeError(f"names are a sequence of strings and None, not {names!r}")
        if len(given) != input.ndim or len(set(words)) < len(words):
            raise ValueError(f"shape {input.shape} needs {input.ndim} distinct names, not {given}")
        given = given if words else None
    return view(input, input.shape, input._layout.strides, names=given)


def takes_names(factory: F) -> F:
    @functools.wraps(factory)
    def call(*args: Any, names: Sequence[str | None] | None = None, **kwargs: Any) -> Tensor:
        made = factory(*args, **kwargs)
        return made if names is None else renamed(made, names)

    return call  # type: ignore[return-value]


def _unified(tensors: Sequence[Tensor]) -> Names:
    """The names of tensors that broadcast. Names that meet must be equal."""
    found: list[str | None] = [None] * max(each.ndim for each in tensors)
    for each in tensors:
        for dim, name in enumerate(each.names, len(found) - each.ndim):
            if name is not None and (found[dim] not in (None, name) or name in found[:dim] + found[dim + 1 :]):
                listed = " and ".join(str(other.names) for other in tensors)
                raise ValueError(f"the names {listed} do not line up from the right; see `align_to`")
            found[dim] = found[dim] if name is None else name
    return tuple(found)


def _result_names(function: Callable[..., Any], bound: inspect.BoundArguments, names: Names, ndim: int) -> Any:
    bound.apply_defaults()
    if function.__name__ in _PERMUTATIONS:
        with suspended():  # in this empty tensor, each dimension's size is its number
            probe = from_array(np.empty(range(len(names)), np.uint8))
            return [names[dim] for dim in function(probe, *bound.args[1:], **bound.kwargs).shape]
    if function.__name__ in _SAME_DIMENSIONS:
        return names
    dims = bound.arguments.get("dim", bound.arguments.get("dims"))
    if ndim == len(names):
        return names if dims is not None or bound.arguments.get("keepdim") else None
    if function.__name__ == "unsqueeze":
        place = bound.arguments["dim"] % ndim
        return [*names[:place], None, *names[place:]]
    dropped = [dim % len(names) for dim in tree.leaves(dims) if isinstance(dim, int)]
    kept = [name for dim, name in enumerate(names) if dim not in dropped]
    return kept if len(kept) == ndim else None


def call(function: Callable[..., Any], pointwise: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls `function` by position, and names its results."""
    named = [leaf for leaf in tree.leaves((args, kwargs)) if is_named(leaf)]
    input, bare = named[0], {id(each): renamed(each, None) for each in named}
    args, kwargs = tree.map_leaves(lambda leaf: bare.get(id(leaf), leaf), (args, kwargs))
    bound = inspect.signature(function).bind(*args, **kwargs)
    for key in bound.arguments.keys() & _DIMS:
        bound.arguments[key] = tree.map_leaves(input.position, bound.arguments[key])
    names = _unified(named) if pointwise or function.__name__ == "cat" else input.names

    def restore(result: Any) -> Any:
        if result is bare[id(input)]:
            return input
        if not isinstance(result, Tensor):
            return result
        if pointwise:
            return renamed(result, (None,) * (result.ndim - len(names)) + names)
        return renamed(result, _result_names(function, bound, names, result.ndim))

    return tree.map_leaves(restore, function(*bound.args, **bound.kwargs))
