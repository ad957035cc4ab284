"""The grammar of a spec."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

MAX_LENGTH = 4096
MAX_AXES = 64
MAX_OPERANDS = 64
MAX_NUMBER = 1 << 48


class NotationError(ValueError):
    """A spec that is malformed, or that does not fit its operands."""

    def __init__(self, message: str, spec: str = "", at: int = 0) -> None:
        start = max(at - 60, 0)
        shown = re.sub(r"\s", " ", spec[start : start + 120])
        super().__init__(f"{message}\n    {shown}\n    {' ' * (at - start)}^" if spec else message)


Part = str | int  # an axis by its name, or an unnamed one by its size


@dataclass(frozen=True)
class Item:
    """One axis of a term, or a row of them. `at` is its place in the spec."""

    at: int

    @property
    def names(self) -> tuple[str, ...]:
        return ()


@dataclass(frozen=True)
class Row(Item):
    """`..name..`, or `...` with that for a name."""

    name: str


@dataclass(frozen=True)
class Group(Item):
    """The row-major product of its parts. A bare name or number is a group of one."""

    parts: tuple[Part | Row, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(part for part in self.parts if isinstance(part, str))


@dataclass(frozen=True)
class Fixed(Item):
    position: int


@dataclass(frozen=True)
class Window(Item):
    """`stride * outer + dilation * inner + offset`. Without an inner axis it is a slice."""

    outer: str
    stride: int
    inner: str | None
    dilation: int
    offset: int
    centred: bool

    @property
    def names(self) -> tuple[str, ...]:
        return (self.outer, self.inner) if self.inner else (self.outer,)


@dataclass(frozen=True)
class Segments(Item):
    parts: tuple[Part, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(part for part in self.parts if isinstance(part, str))


Term = tuple[Item, ...]


@dataclass(frozen=True)
class Spec:
    """`starts` gives the place of each operand's term, and then of the result's."""

    text: str
    operands: tuple[Term, ...]
    result: Term
    starts: tuple[int, ...]
    letters: bool

    def error(self, message: str, at: int) -> NotationError:
        return NotationError(message, self.text or " ", at)


_TOKEN = re.compile(r"\s*(\.\.\.|\.\.[^\W\d]\w*\.\.|->|[0-9]+(?!\w)|[^\W\d]\w*|\S|$)")
_LETTERS = re.compile(r"\s*([A-Za-z]*(?:\.\.\.)?[A-Za-z]*)\s*")


class _Words:
    def __init__(self, text: str) -> None:
        self.text, self.end = text, 0
        self.advance()

    def advance(self) -> None:
        match = _TOKEN.match(self.text, self.end)
        assert match is not None
        self.token, self.at, self.end = match[1], match.start(1), match.end()

    def error(self, message: str) -> NotationError:
        return NotationError(
            f"{message}, but found {repr(self.token) if self.token else 'the end'}", self.text or " ", self.at
        )

    def accept(self, token: str) -> bool:
        found = self.token == token
        if found:
            self.advance()
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.error(f"expected {token!r}")

    def part(self) -> Part:
        token = self.token
        is_number = token.isascii() and token.isdigit()
        if not is_number and not token.isidentifier():
            raise self.error("expected an axis name or a number")
        if is_number and (len(token) > 15 or int(token) > MAX_NUMBER):
            raise self.error(f"a number may be at most {MAX_NUMBER}")
        self.advance()
        return int(token) if is_number else token

    def row(self) -> Row | None:
        if not self.token.startswith(".."):
            return None
        row = Row(self.at, "..." if self.token == "..." else self.token[2:-2])
        self.advance()
        return row

    def scaled(self) -> tuple[int, Part]:
        at, first = self.at, self.part()
        if not self.accept("*"):
            return 1, first
        second = self.part()
        if not isinstance(first, int) or first < 1 or not isinstance(second, str):
            raise NotationError("a stride is a positive number times a name, as in 2*i", self.text, at)
        return first, second

    def item(self) -> Item:
        at = self.at
        if row := self.row():
            return row
        if self.accept("("):
            parts: list[Part | Row] = []
            while not self.accept(")"):
                parts.append(self.row() or self.part())
            return Group(at, tuple(parts))
        if self.accept("["):
            position = self.part()
            if not isinstance(position, int):
                raise NotationError("a fixed position is a number, as in [2]", self.text, at + 1)
            self.expect("]")
            return Fixed(at, position)
        centred = self.accept("~")
        stride, first = self.scaled()
        if self.token == "^" and stride == 1 and not centred:
            segments = [first]
            while self.accept("^"):
                segments.append(self.part())
            return Segments(at, tuple(segments))
        added = self.scaled() if self.accept("+") else None
        if added is None and stride == 1 and not centred:
            return Group(at, (first,))
        dilation, second = added or (1, 0)
        if not isinstance(first, str) or first == second or (centred and isinstance(second, int)):
            raise NotationError("a window is s*o+d*k with two names, and a slice is s*o+c with no ~", self.text, at)
        if isinstance(second, int):
            return Window(at, first, stride, None, 1, second, False)
        return Window(at, first, stride, second, dilation, 0, centred)

    def term(self) -> Term:
        items = []
        while self.token not in (",", "->", ""):
            items.append(self.item())
        return tuple(items)


def check_limits(text: object) -> None:
    if not isinstance(text, str):
        raise TypeError(f"a spec is a string, not {type(text).__name__}")
    if len(text) > MAX_LENGTH:
        raise NotationError(f"a spec may have at most {MAX_LENGTH} characters, not {len(text)}", text, MAX_LENGTH)
    if text.count(",") >= MAX_OPERANDS:
        raise NotationError(f"a spec may have at most {MAX_OPERANDS} operands", text, text.rindex(","))


def parse_words(text: str) -> Spec:
    parser, terms, starts = _Words(text), [], []
    while True:
        starts.append(parser.at)
        terms.append(parser.term())
        if not parser.accept(","):
            break
    parser.expect("->")
    starts.append(parser.at)
    result = parser.term()
    if parser.token:
        raise parser.error("expected the end of the spec")
    return Spec(text, tuple(terms), result, tuple(starts), letters=False)


def parse_letters(text: str) -> Spec | None:
    """The spec as `numpy.einsum` reads it, or None if it is not spelled that way."""
    left, arrow, right = text.partition("->")
    terms, starts, at = [], [], 0
    for place, piece in enumerate([*left.split(","), right]):
        at += place == left.count(",") + 1  # the arrow is one character longer than a comma
        if not (match := _LETTERS.fullmatch(piece)):
            return None
        starts.append(at + match.start(1))
        found = [(at + each.start(), each[0]) for each in re.finditer(r"\.\.\.|\S", piece)]
        terms.append(tuple(Row(where, name) if name == "..." else Group(where, (name,)) for where, name in found))
        at += len(piece) + 1
    if not arrow:
        counts = Counter(name for term in terms for item in term for name in item.names)
        once = [Group(len(text), (name,)) for name in sorted(counts) if counts[name] == 1]
        terms[-1], starts[-1] = (Row(len(text), "..."), *once), len(text)
    return Spec(text, tuple(terms[:-1]), terms[-1], tuple(starts), letters=True)
