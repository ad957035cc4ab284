"""The table of reductions: one record each for the identity, the merge and the derivative."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from einloom.ir.dtype import DType

State = tuple[Any, ...]


class Peers(Protocol):
    """What a derivative may ask about the reduction that a term belongs to."""

    def result(self, field: int) -> Any: ...

    def reduce(self, name: str, term: Any) -> Any:
        """Another reduction over the same terms' positions."""


@dataclass(frozen=True)
class Reduction:
    """An associative, commutative merge of states. A state is one value, or a value with its position.

    `derivative(t, peers, *term)` gives `t` times the derivative of the first field by one term. `append`
    is a quicker merge, for a second state whose position is the later one. A reduction with `is_open` takes its
    terms in order, and stops once that is false.
    """

    identity: Callable[[DType], tuple[float, ...]]
    merge: Callable[[State, State], State]
    derivative: Callable[..., Any]
    append: Callable[[State, State], State] | None = None
    is_open: Callable[[State], Any] | None = None


def _shared_among_ties(t: Any, peers: Peers, x: Any) -> Any:
    best = peers.result(0)
    wins = x.eq(best) | (x.isnan() & best.isnan())
    return wins.where(t / peers.reduce("sum", wins.cast(x.dtype)).maximum(1), 0)


def _first_winner(t: Any, peers: Peers, x: Any, position: Any) -> Any:
    return position.eq(peers.result(1)).where(t, 0)


def _product_of_others(t: Any, peers: Peers, x: Any) -> Any:
    zero = x.eq(0)
    nonzero = zero.where(1, x)
    others = peers.reduce("sum", zero.cast(x.dtype)) - zero.cast(x.dtype)
    # This is 0, but carries the derivative by the one other zero, which second derivatives need.
    other_zero = peers.reduce("sum", zero.where(x, 0)) - zero.where(x, 0)
    rest = peers.reduce("prod", nonzero) / nonzero
    return t * others.eq(0).where(rest, others.eq(1).where(rest * other_zero, 0))


def _keep_first(beats: Callable[[Any, Any], Any]) -> Callable[[State, State], State]:
    def merge(a: State, b: State) -> State:
        better, tied = beats(b[0], a[0]), b[0].eq(a[0])
        if a[0].dtype.is_floating_point:
            better |= b[0].isnan() & ~a[0].isnan()
            tied |= b[0].isnan() & a[0].isnan()
        better |= tied & (b[1] < a[1])
        return better.where(b[0], a[0]), better.where(b[1], a[1])

    return merge


def _keep_earlier(holds: Callable[[Any, Any], Any]) -> Callable[[State, State], State]:
    def append(a: State, b: State) -> State:
        keep = (holds(a[0], b[0]) | a[0].isnan()) & a[1].ne(a[1].dtype.highest)
        return keep.where(a[0], b[0]), keep.where(a[1], b[1])

    return append


def _first(
    beats: Callable[[Any, Any], Any], holds: Callable[[Any, Any], Any], worst: Callable[[DType], float]
) -> Reduction:
    return Reduction(lambda dtype: (worst(dtype), NOWHERE), _keep_first(beats), _first_winner, _keep_earlier(holds))


NOWHERE = float("inf")  # the position in an identity: the highest that the position's dtype holds

REDUCTIONS: dict[str, Reduction] = {
    "sum": Reduction(lambda dtype: (0,), lambda a, b: (a[0] + b[0],), lambda t, peers, x: t),
    "prod": Reduction(lambda dtype: (1,), lambda a, b: (a[0] * b[0],), _product_of_others),
    "max": Reduction(lambda dtype: (dtype.lowest,), lambda a, b: (a[0].maximum(b[0]),), _shared_among_ties),
    "min": Reduction(lambda dtype: (dtype.highest,), lambda a, b: (a[0].minimum(b[0]),), _shared_among_ties),
    # The first term that is not NaN, as in rejection sampling.
    "first": Reduction(
        lambda dtype: (float("nan"),),
        lambda a, b: (a[0].isnan().where(b[0], a[0]),),
        lambda t, peers, x: x.eq(peers.result(0)).where(t, 0),
        is_open=lambda state: state[0].isnan(),
    ),
    "argmax": _first(operator.gt, operator.ge, lambda dtype: dtype.lowest),
    "argmin": _first(operator.lt, operator.le, lambda dtype: dtype.highest),
}


# Selections are not merges. Field 1 of one is the position of the term whose rank is the second part of its state.
SELECTIONS = ("largest", "smallest")
MAX_SELECTED_FROM = 1 << 32


def identity(name: str, dtypes: list[DType]) -> list[float]:
    """The neutral state of a reduction whose fields have these dtypes."""
    return [min(value, dtype.highest) for value, dtype in zip(REDUCTIONS[name].identity(dtypes[0]), dtypes)]
