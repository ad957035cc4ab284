"""Index arithmetic: sums of atoms with integer coefficients, simplified with the ranges of their axes.

A *condition* is an index that must be non-negative.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from einloom.ir.interned import Interned

if TYPE_CHECKING:
    from einloom.ir.expr import Expr

UNBOUNDED = 1 << 64


class Atom(Interned):
    """A term of an index. It lies in `low..high`, reads `axes`, and sorts by `order`."""

    low: int
    high: int
    axes: frozenset[Axis]
    order: tuple[Any, ...]
    lookups: tuple[Expr, ...] = ()

    @property
    def index(self) -> Index:
        return affine([(self, 1)])

    def derive(self, rank: int, inner: Index, low: int, high: int) -> None:
        self.low, self.high = low, high
        self.axes, self.lookups = inner.axes, inner.lookups
        self.order = (rank, inner.order, high)


@dataclass(eq=False)
class Axis(Atom):
    """A loop variable that runs from 0 up to `extent`."""

    id: int
    extent: int

    def __post_init__(self) -> None:
        self.low, self.high = 0, max(self.extent - 1, 0)
        self.order = (0, self.id)
        self.axes = frozenset((self,))

    @property
    def index(self) -> Index:
        return _index_of(self)


@dataclass(eq=False)
class Div(Atom):
    inner: Index
    divisor: int

    def __post_init__(self) -> None:
        self.derive(1, self.inner, self.inner.low // self.divisor, self.inner.high // self.divisor)


@dataclass(eq=False)
class Mod(Atom):
    inner: Index
    divisor: int

    def __post_init__(self) -> None:
        self.derive(2, self.inner, 0, self.divisor - 1)


@dataclass(eq=False)
class Clamp(Atom):
    """`inner`, held between 0 and `limit`."""

    inner: Index
    limit: Index

    def __post_init__(self) -> None:
        self.derive(3, self.inner, 0, self.limit.high)


@dataclass(eq=False)
class Lookup(Atom):
    """An int64 expression, known only at run time. Loads use it inside a `Clamp`."""

    expr: Expr

    def __post_init__(self) -> None:
        self.low, self.high = -UNBOUNDED, UNBOUNDED
        self.axes, self.lookups = self.expr.axes, (self.expr,)
        self.order = (4,)


@dataclass(eq=False)
class Index(Interned):
    """`const` plus a sum of atoms. Build one with `affine` or with arithmetic. If it is only one, that is `atom`."""

    terms: tuple[tuple[Atom, int], ...]
    const: int

    def __post_init__(self) -> None:
        low = high = self.const
        axes: frozenset[Axis] = frozenset()
        lookups: tuple[Expr, ...] = ()
        for atom, scale in self.terms:
            low += scale * (atom.low if scale > 0 else atom.high)
            high += scale * (atom.high if scale > 0 else atom.low)
            axes |= atom.axes
            lookups += atom.lookups
        self.low, self.high, self.axes, self.lookups = low, high, axes, lookups
        alone = len(self.terms) == 1 and self.terms[0][1] == 1 and self.const == 0
        self.atom = self.terms[0][0] if alone else None

    @property
    def order(self) -> tuple[Any, ...]:
        return (self.const, *((atom.order, scale) for atom, scale in self.terms))

    @property
    def is_affine(self) -> bool:
        return all(isinstance(atom, Axis) for atom, _ in self.terms)

    def stride(self, axis: Axis) -> int | None:
        """How far one step of `axis` moves this index, or None if that varies."""
        found = 0
        for atom, scale in self.terms:
            if atom is axis:
                found = scale
            elif not isinstance(atom, Axis) and axis in atom.axes:
                return None
        return found

    def without(self, atom: Atom) -> Index:
        return Index(tuple(term for term in self.terms if term[0] is not atom), self.const)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.const + other)
        return affine(self.terms + other.terms, self.const + other.const)

    def __mul__(self, factor: int) -> Index:
        return weighted([self], [factor])

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, divisor: int) -> Index:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return divmod(self, divisor)[1]

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        whole, rest = self._split(divisor)
        bucket = rest.low // divisor
        if bucket == rest.high // divisor:
            return whole + bucket, rest - bucket * divisor
        for factor in sorted({math.gcd(scale, divisor) for _, scale in rest.terms} - {1}, reverse=True):
            coarse, fine = rest._split(factor)
            if fine.low >= 0 and fine.high < factor:
                quotient, remainder = divmod(coarse, divisor // factor)
                return whole + quotient, remainder * factor + fine
        atom = rest.atom
        if isinstance(atom, Mod) and atom.divisor % divisor == 0:
            quotient, remainder = divmod(atom.inner, divisor)
            return whole + quotient % (atom.divisor // divisor), remainder
        if isinstance(atom, Div):
            return whole + atom.inner // (atom.divisor * divisor), Mod(rest, divisor).index
        return whole + Div(rest, divisor).index, Mod(rest, divisor).index

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """`whole` and `rest`, where this index is `whole * divisor + rest`."""
        whole = tuple((atom, scale // divisor) for atom, scale in self.terms if scale % divisor == 0)
        rest = tuple((atom, scale) for atom, scale in self.terms if scale % divisor)
        return Index(whole, self.const // divisor), Index(rest, self.const % divisor)


Conditions = tuple[Index, ...]
ZERO = Index((), 0)


def fixed(value: int) -> Index:
    return Index((), value)


def affine(terms: Iterable[tuple[Atom, int]], const: int = 0) -> Index:
    """The canonical index for a sum of terms."""
    scales: dict[Atom, int] = {}
    for atom, scale in terms:
        if atom.low == atom.high:
            const += scale * atom.low
        else:
            scales[atom] = scales.get(atom, 0) + scale
    for atom, scale in scales.items():
        if isinstance(atom, Mod) and scale:  # d * (x // d) + x % d is x
            inner = atom.inner.atom
            if isinstance(inner, Div):
                partner = Div(inner.inner, inner.divisor * atom.divisor)
            else:
                partner = Div(atom.inner, atom.divisor)
            if scales.get(partner) == scale * atom.divisor:
                others = [term for term in scales.items() if term[0] not in (atom, partner)]
                return affine(others, const) + atom.inner * scale
    kept = [term for term in scales.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: term[0].order)
    return Index(tuple(kept), const)


@lru_cache(1024)  # kept on the axis it would never be freed, since the table of interned objects holds its fields
def _index_of(axis: Axis) -> Index:
    return affine([(axis, 1)])


def weighted(indices: Iterable[Index], weights: Iterable[int], const: int = 0) -> Index:
    terms: list[tuple[Atom, int]] = []
    for index, weight in zip(indices, weights):
        terms += [(atom, scale * weight) for atom, scale in index.terms]
        const += index.const * weight
    return affine(terms, const)


def clamp(index: Index, limit: Index) -> Index:
    if index.low >= 0 and index.high <= limit.low:
        return index
    if not index.terms and not limit.terms:
        return fixed(max(0, min(index.const, limit.const)))
    return Clamp(index, limit).index


def make_axes(extents: Iterable[int], first: int = 0) -> tuple[Axis, ...]:
    return tuple([Axis(position, extent) for position, extent in enumerate(extents, first)])


def indices(axes: Iterable[Atom]) -> tuple[Index, ...]:
    return tuple([axis.index for axis in axes])


def volume(axes: Iterable[Axis]) -> int:
    return math.prod([axis.extent for axis in axes])


def next_id(axes: Iterable[Axis]) -> int:
    return 1 + max((axis.id for axis in axes), default=-1)


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return tuple(strides)


def ravel(index: Sequence[Index], shape: Sequence[int]) -> Index:
    return weighted(index, row_major(shape))


def unravel(flat: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The coordinates of a row-major position, which must lie inside `shape`."""
    coordinates = []
    for extent in reversed(shape[1:]):
        flat, last = divmod(flat, max(extent, 1))
        coordinates.append(last)
    return (flat, *reversed(coordinates)) if shape else ()


def within(index: Index, extent: int) -> Conditions:
    return index, extent - 1 - index


def undecided(conditions: Iterable[Index]) -> Conditions | None:
    """The conditions that ranges alone do not prove, or None if one can never hold."""
    kept = tuple(dict.fromkeys(condition for condition in conditions if condition.low < 0))
    return None if any(condition.high < 0 for condition in kept) else kept


def find_split(candidates: Iterable[Index], shifted: bool = False) -> tuple[Axis, int] | None:
    """An axis and a factor of its extent, such that splitting it there removes a division.

    With `shifted`, it is enough that only the short inner axis is still divided.
    """
    for index in candidates:
        for atom, _ in index.terms:
            if not isinstance(atom, Div | Mod):
                continue
            if nested := find_split([atom.inner], shifted):
                return nested
            for axis, scale in atom.inner.terms:
                factor, left = divmod(atom.divisor, abs(scale))
                if isinstance(axis, Axis) and not left and 1 < factor < axis.extent:
                    aligned = shifted or atom.inner.const % atom.divisor < abs(scale) or scale < 0
                    if aligned and axis.extent % factor == 0:
                        return axis, factor
    return None
