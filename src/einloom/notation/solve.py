"""Works out the rank of every row and the size of every axis."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from einloom.ir.graph import Shape
from einloom.notation.parse import (
    MAX_AXES,
    Fixed,
    Group,
    Item,
    NotationError,
    Part,
    Row,
    Segments,
    Spec,
    Term,
    Window,
    check_limits,
    parse_letters,
    parse_words,
)

MAX_SEARCH = 2000  # guesses at the ranks of rows
MAX_ELEMENTS = 1 << 62

Shapes = Sequence[Shape | None]  # an open operand has none


@dataclass(frozen=True)
class Solved:
    """A spec with its rows written out as axes. `rows` lists the axes of each."""

    spec: Spec
    sizes: Mapping[str, int]
    rows: Mapping[str, tuple[str, ...]]

    def size(self, part: Part | Row) -> int:
        assert not isinstance(part, Row)
        return part if isinstance(part, int) else self.sizes[part]

    def span(self, window: Window) -> int:
        return window.dilation * (self.sizes[window.inner] - 1) + 1 if window.inner else 1

    def length(self, item: Item) -> int:
        """The size that an item gives to an axis of the result, or of an open operand."""
        match item:
            case Group():
                return math.prod(map(self.size, item.parts))
            case Segments():
                return sum(map(self.size, item.parts))
            case Fixed():
                return item.position + 1
        assert isinstance(item, Window)
        count = self.sizes[item.outer]
        if item.inner and not item.centred:
            return max(item.stride * (count - 1) + self.span(item), 0)
        return item.stride * count + item.offset // item.stride * item.stride

    def shape(self, term: Term) -> Shape:
        return tuple(map(self.length, term))


def _rows_in(term: Term) -> list[Row]:
    grouped = [part for item in term if isinstance(item, Group) for part in item.parts]
    return [each for each in (*term, *grouped) if isinstance(each, Row)]


def _row_ranks(spec: Spec, shapes: Shapes, names: Sequence[str], given: Mapping[str, Any]) -> dict[Any, int]:
    """The rank of each named row, and that of `...` under the number of each operand that has it."""
    equations = []
    for place, (term, shape) in enumerate(zip(spec.operands, shapes)):
        rows = [place if item.name == "..." else item.name for item in term if isinstance(item, Row)]
        if rows.count(place) > 1:
            raise spec.error("a term may have only one `...`", [item for item in term if isinstance(item, Row)][-1].at)
        if shape is not None:
            equations.append((place, rows, len(shape) - (len(term) - len(rows))))
    guesses = 0
    stuck: list[int] = []

    def solutions(known: dict[Any, int]) -> Iterator[dict[Any, int]]:
        nonlocal guesses
        choices = []
        for place, rows, total in equations:
            unknown, left = [row for row in rows if row not in known], total - sum(known.get(row, 0) for row in rows)
            if left < 0 or (left and not unknown):
                stuck.append(place)
                return
            if unknown:
                forced = len(set(unknown)) == 1
                choices.append((not forced, unknown[0], [left // len(unknown)] if forced else range(left + 1)))
        if not choices:
            yield known
            return
        _, row, ranks = min(choices, key=lambda choice: choice[0])
        for rank in ranks:
            guesses += 1
            if guesses > MAX_SEARCH:
                raise spec.error("the ranks of these rows are too tangled to solve; give some as sizes", 0)
            yield from solutions({**known, row: rank})

    # A second solution shows which rows are ambiguous.
    found = list(islice(solutions({name: len(size) for name, size in given.items() if isinstance(size, tuple)}), 2))
    if not found:
        shape = shapes[stuck[-1]]
        assert shape is not None
        message = f"{names[stuck[-1]]} has {len(shape)} axes (shape {shape}), which its term does not fit"
        raise spec.error(message, spec.starts[stuck[-1]])
    for place, term in enumerate((*spec.operands, spec.result)):
        for row in _rows_in(term):
            key = place if row.name == "..." else row.name
            if found[0].get(key) != found[-1].get(key) or (row.name != "..." and key not in found[0]):
                raise spec.error(f"nothing determines how many axes the row {row.name!r} has", row.at)
    return found[0]


def _written_out(spec: Spec, ranks: Mapping[Any, int]) -> tuple[Spec, dict[str, tuple[str, ...]]]:
    widest = max((rank for key, rank in ranks.items() if isinstance(key, int)), default=0)
    lengths = {**{key: rank for key, rank in ranks.items() if isinstance(key, str)}, "...": widest}
    rows = {name: tuple(f"{name}[{n}]" for n in range(rank)) for name, rank in lengths.items()}

    def axes(row: Row, place: int) -> tuple[str, ...]:
        return rows[row.name][widest - ranks.get(place, widest) :] if row.name == "..." else rows[row.name]

    def expand(term: Term, place: int) -> Iterator[Item]:
        for item in term:
            if isinstance(item, Row):
                yield from (Group(item.at, (name,)) for name in axes(item, place))
            elif isinstance(item, Group):
                parts = [axes(part, place) if isinstance(part, Row) else (part,) for part in item.parts]
                yield Group(item.at, tuple(part for each in parts for part in each))
            else:
                yield item

    *operands, result = (tuple(expand(term, place)) for place, term in enumerate((*spec.operands, spec.result)))
    return replace(spec, operands=tuple(operands), result=result), rows


class _Sizes:
    """The sizes that are known so far, each with its origin for errors."""

    def __init__(self, spec: Spec, rows: Mapping[str, tuple[str, ...]]) -> None:
        self.spec = spec
        self.sizes: dict[str, int] = {}
        self.origin: dict[str, str] = {}
        self.stretchy = set(rows["..."])
        self.solved = Solved(spec, self.sizes, rows)

    def bind(self, name: str, size: int, origin: str, at: int) -> None:
        known = self.sizes.get(name)
        broadcasts = (self.spec.letters or name in self.stretchy) and self.origin.get(name) != origin
        if known is None or (broadcasts and known == 1 and self.origin[name] != "the sizes"):
            self.sizes[name], self.origin[name] = size, origin
        elif size != known and not (broadcasts and size == 1):
            raise self.spec.error(f"axis {name!r} is {known} in {self.origin[name]} but {size} in {origin}", at)

    def settle(self, item: Item, length: int, origin: str) -> bool:
        """Learns what an operand's axis tells about an item. False if it must wait for other sizes."""
        error = self.spec.error
        if isinstance(item, Fixed):
            if item.position >= length:
                raise error(f"position {item.position} is outside an axis of size {length} in {origin}", item.at)
        elif isinstance(item, Window):
            if item.inner and item.inner not in self.sizes:
                return False
            span = self.solved.span(item)
            if span < 1 or (item.inner and not item.centred and length < span):
                raise error(
                    f"a window of span {max(span, 0)} does not fit an axis of size {length} in {origin}", item.at
                )
            room = length if item.centred else length - item.offset - span + 1
            self.bind(item.outer, max(-(-room // item.stride), 0), origin, item.at)
        else:
            assert isinstance(item, Group | Segments)
            if len(item.parts) == 1 and item.names:
                self.bind(item.names[0], length, origin, item.at)
                return True
            unknown = [name for name in item.names if name not in self.sizes]
            known = [self.solved.size(part) for part in item.parts if part not in unknown]
            total = math.prod(known) if isinstance(item, Group) else sum(known)
            if len(unknown) > 1 or (unknown and isinstance(item, Group) and total == length == 0):
                return False
            rest = length // max(total, 1) if isinstance(item, Group) else max(length - total, 0)
            self.sizes.update(dict.fromkeys(unknown, rest))
            self.origin.update(dict.fromkeys(unknown, origin))
            if self.solved.length(item) != length:
                parts = ", ".join(
                    f"{part}={self.sizes[part]}" if isinstance(part, str) else str(part)
                    for part in item.parts
                    if part not in unknown
                )
                raise error(f"an axis of size {length} in {origin} cannot be made from {parts or 'no parts'}", item.at)
        return True


def _given_sizes(spec: Spec, sizes: Mapping[str, Any]) -> dict[str, Any]:
    terms = (*spec.operands, spec.result)
    rows = {row.name: row for term in terms for row in _rows_in(term)}
    axes = {name: item for term in terms for item in term for name in item.names}
    for name in rows.keys() & axes.keys():
        raise spec.error(f"{name!r} names both a row and an axis", rows[name].at)
    given: dict[str, Any] = {}
    for name, size in sizes.items():
        if name not in rows and name not in axes:
            raise spec.error(f"the size {name}={size!r} names no axis", 0)
        with suppress(TypeError):
            each = tuple(map(operator.index, size if name in rows else [size]))
            if min(each, default=0) >= 0:
                given[name] = each if name in rows else each[0]
        if name not in given:
            wanted = "a tuple of non-negative integers" if name in rows else "a non-negative integer"
            raise spec.error(f"the size of {name!r} must be {wanted}, not {size!r}", (rows.get(name) or axes[name]).at)
    return given


def _check_result(spec: Spec) -> None:
    for item in spec.result:
        if isinstance(item, Window) and (item.centred or item.offset >= item.stride):
            raise spec.error("in the result, a window takes no ~, and an offset must be less than its stride", item.at)
        if isinstance(item, Segments) and len(set(item.names)) < len(item.names):
            raise spec.error("the segments of an axis need different names", item.at)


def _solve(spec: Spec, shapes: Shapes, names: Sequence[str], sizes: Mapping[str, Any]) -> Solved:
    if len(spec.operands) != len(shapes):
        raise spec.error(f"the spec has terms for {len(spec.operands)} operands, but {len(shapes)} were given", 0)
    given = _given_sizes(spec, sizes)
    _check_result(spec)
    spec, rows = _written_out(spec, _row_ranks(spec, shapes, names, given))
    items = [item for term in (*spec.operands, spec.result) for item in term]
    count = len({name for item in items for name in item.names})
    if max(count, *map(len, (*spec.operands, spec.result))) > MAX_AXES:
        raise spec.error(f"a spec may have at most {MAX_AXES} axes", items[-1].at)

    state = _Sizes(spec, rows)
    for name, size in given.items():
        for axis, each in zip(rows[name], size) if name in rows else [(name, size)]:
            state.bind(axis, each, "the sizes", 0)
    pending = [
        (item, length, name)
        for term, shape, name in zip(spec.operands, shapes, names)
        for item, length in zip(term, shape or ())
    ]
    pending.sort(key=lambda entry: not (isinstance(entry[0], Group) and len(entry[0].parts) == 1))
    while len(waiting := [entry for entry in pending if not state.settle(*entry)]) < len(pending):
        pending = waiting
    for item in [entry[0] for entry in pending] + items:
        if unknown := [name for name in reversed(item.names) if name not in state.sizes]:
            raise spec.error(f"nothing determines the size of axis {unknown[0]!r}; pass {unknown[0]}=<size>", item.at)
    if max(math.prod(state.sizes.values()), math.prod(state.solved.shape(spec.result))) >= MAX_ELEMENTS:
        raise spec.error("the sizes of these axes multiply to more than can be counted", 0)
    return state.solved


def _fits(term: Term, shape: Shape | None) -> bool:
    fixed = sum(not isinstance(item, Row) for item in term)
    return shape is None or (len(shape) >= fixed if fixed < len(term) else len(shape) == fixed)


def solve_spec(text: str, shapes: Shapes, names: Sequence[str], sizes: Mapping[str, Any]) -> Solved:
    """Reads a spec as letters if it can be, and otherwise as words. Errors call the operands by `names`."""
    check_limits(text)
    letters = parse_letters(text)
    if letters is None:
        return _solve(parse_words(text), shapes, names, sizes)
    if not all(map(_fits, letters.operands, shapes)):
        words = None
        with suppress(NotationError):
            words = parse_words(text)
        if words and all(map(_fits, words.operands, shapes)):
            known = {name for term in words.operands for item in term for name in item.names} | sizes.keys()
            if all(name in known for item in words.result for name in item.names):
                return _solve(words, shapes, names, sizes)
    return _solve(letters, shapes, names, sizes)
