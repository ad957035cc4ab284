"""Nested tuples, lists, dicts and dataclasses, whose leaves are everything else."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from einloom.core.state import Stateful
from einloom.core.tensor import Tensor

_PLAIN = frozenset([Tensor, int, float, bool, str, type(None)])  # the usual leaves


def branches(tree: Any) -> tuple[tuple[Any, ...], Sequence[Any]] | None:
    """The keys and the children of a container, or None for a leaf."""
    if type(tree) in _PLAIN or isinstance(tree, Stateful):
        return None
    if isinstance(tree, tuple | list):
        return (), tree
    if isinstance(tree, dict):
        return tuple(tree), list(tree.values())
    if hasattr(type(tree), "__dataclass_fields__"):
        names = tuple([field.name for field in dataclasses.fields(tree)])
        return names, [getattr(tree, name) for name in names]
    return None


def maker(tree: Any) -> Callable[[Iterable[Any]], Any]:
    """A function that makes a container like `tree` from other children."""
    kind = type(tree)
    if isinstance(tree, tuple | list):
        return getattr(kind, "_make", kind)
    found = branches(tree)
    assert found is not None
    keys, blank = found[0], copy.copy(tree)
    put: Callable[..., None] = kind.__setitem__ if isinstance(tree, dict) else object.__setattr__

    def make(children: Iterable[Any]) -> Any:
        made = copy.copy(blank)
        for key, child in zip(keys, children):
            put(made, key, child)
        return made

    blank = make([None] * len(keys))
    return make


def leaves(tree: Any) -> list[Any]:
    if (found := branches(tree)) is None:
        return [tree]
    flat = []
    for child in found[1]:
        flat += [child] if type(child) in _PLAIN else leaves(child)
    return flat


def tensors(tree: Any) -> list[Tensor]:
    """The leaves that are tensors."""
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    found = branches(tree)
    return function(tree) if found is None else maker(tree)([map_leaves(function, child) for child in found[1]])


def refill(tree: Any, new: Iterable[Any]) -> Any:
    """`tree` with other leaves."""
    supply = iter(new)
    return map_leaves(lambda _: next(supply), tree)


def matching(tree: Any, other: Any, what: str, spread: bool = False) -> list[Any]:
    """For each leaf of `tree`, what stands in its place in `other`. With `spread`, a leaf may stand for a subtree."""
    mine, theirs = branches(tree), branches(other)
    if mine is None:
        return [other]
    if theirs is None and spread:
        return [other] * len(leaves(tree))
    if theirs is None or set(mine[0]) != set(theirs[0]) or len(mine[1]) != len(theirs[1]):
        raise ValueError(f"{what} does not have the structure that it should: {_outline(other)} for {_outline(tree)}")
    children = [theirs[1][theirs[0].index(key)] for key in mine[0]] or theirs[1]
    return [leaf for pair in zip(mine[1], children) for leaf in matching(*pair, what, spread)]


def _outline(tree: Any) -> str:
    return repr(map_leaves(lambda _: ..., tree)).replace("Ellipsis", "*")
