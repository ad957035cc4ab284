"""Views that give, change or follow the names of dimensions."""

from __future__ import annotations

from einloom.core.names import renamed
from einloom.core.tensor import Tensor, view


def rename(input: Tensor, *names: str | None, **changes: str | None) -> Tensor:
    """A view with all of its names replaced, or with `old="new"` some of them. `rename(None)` drops them."""
    for old in changes:
        input.position(old)
    if changes and names:
        raise ValueError("give rename either all of the names or some changes, not both")
    if changes:
        return renamed(input, [name and changes.get(name, name) for name in input.names])
    return renamed(input, None if names == (None,) else names)


def refine_names(input: Tensor, *names: str | None) -> Tensor:
    """A view in which unnamed dimensions have taken names. A name that is there already must stay."""
    if any(old not in (None, new) for old, new in zip(input.names, names)):
        raise ValueError(f"cannot refine the names {input.names} to {names}; use rename")
    return renamed(input, names)


def align_to(input: Tensor, *names: str) -> Tensor:
    """A view with the dimensions in the order of `names`, and one of size 1 for each name that it lacks."""
    if not set(input.names) <= set(names):
        raise ValueError(f"cannot align the names {input.names} to {names}: every dimension must be listed")
    found = [(input.size(name), input.stride(name)) if name in input.names else (1, 0) for name in names]
    return renamed(view(input, [size for size, _ in found], [stride for _, stride in found]), names)
