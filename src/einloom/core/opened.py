"""Open tensors, which have no shape until an operation uses them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

from einloom.core.eager import EagerTrace
from einloom.core.tensor import OPEN, Tensor, active, become, make
from einloom.core.trace import suspended
from einloom.ir.graph import Shape

Fill = Callable[[Shape, int], Tensor]  # from the shape, and the number of terms that each result sums over it


@dataclass
class _Recipe:
    fill: Fill
    lasting: bool
    watchers: list[Callable[[], None]] = field(default_factory=list)


def new(fill: Fill, lasting: bool = False, kind: type[Tensor] = Tensor) -> Tensor:
    """An open tensor. A `lasting` one is filled once and for all, even if its first use is traced."""
    return make(OPEN, None, _Recipe(fill, lasting), kind=kind)


def is_open(value: object) -> bool:
    return isinstance(value, Tensor) and value._layout is OPEN


def close(tensor: Tensor, shape: Sequence[int], fan_in: int = 1) -> None:
    """Gives an open tensor its shape and its values."""
    if not is_open(tensor):
        return
    recipe = tensor._storage
    trace = active.get()
    with suspended() if recipe.lasting else nullcontext():
        filled = recipe.fill(tuple(shape), fan_in)
        if recipe.lasting and trace and trace.placement not in (None, filled.device):
            filled = filled.to(trace.placement)  # it lives where the operator that first uses it runs
        become(tensor, filled)
    for watcher in recipe.watchers:
        watcher()
    if isinstance(trace, EagerTrace) and tensor._array is None:
        trace.made.append(weakref.ref(tensor))


@contextmanager
def when_closed(tensor: Tensor, watcher: Callable[[], None]) -> Iterator[None]:
    """Calls `watcher` at once if the tensor has a shape, or else as soon as it takes one within the block."""
    watchers = tensor._storage.watchers if is_open(tensor) else []
    watchers.append(watcher)
    try:
        if not is_open(tensor):
            watcher()
        yield
    finally:
        watchers.remove(watcher)


def derived(operands: Sequence[Tensor], compute: Callable[[], Tensor]) -> Tensor:
    """The open result of a pointwise operation on open operands."""

    def fill(shape: Shape, fan_in: int) -> Tensor:
        for operand in operands:
            close(operand, shape, fan_in)
        return compute()

    return new(fill, lasting=active.get() is None and all(operand._storage.lasting for operand in operands))
