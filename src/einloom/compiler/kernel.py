"""The description of a kernel with its sizes left open. It fixes the machine code, so it is the cache's key."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from einloom.compiler.stage import Store
from einloom.compiler.target import Target
from einloom.ir.dtype import DType
from einloom.ir.expr import Load
from einloom.ir.graph import Node
from einloom.ir.index import UNBOUNDED, Atom, Axis, Conditions, Index
from einloom.ir.interned import Interned


@dataclass(eq=False)
class Param(Atom):
    """An integer that each launch supplies: an extent, a stride or an offset."""

    number: int

    def __post_init__(self) -> None:
        self.low, self.high, self.axes, self.order = -UNBOUNDED, UNBOUNDED, frozenset(), (5, self.number)


@dataclass(eq=False)
class Scaled(Atom):
    atom: Atom
    factor: Param

    def __post_init__(self) -> None:
        self.derive(6, self.atom.index, -UNBOUNDED, UNBOUNDED)


@dataclass(eq=False, repr=False)
class Pointer(Node):
    """Memory that each launch supplies. `in_scratch` memory belongs to the thread that runs the task."""

    number: int
    dtype: DType
    in_scratch: bool

    def __post_init__(self) -> None:
        self.shape = (UNBOUNDED,)


@dataclass(eq=False)
class Level(Interned):
    """One loop of a nest. It takes `unroll` rows or vectors at a time in its interior, and one at the edges.

    A level that is known to have no `interior` or no `edges` gets no code for them. An edge of known length
    is done in the passes of `last`, each of so many vectors. For a register tile's rows, `last` is the height of
    as many final tiles as make them fit exactly. A sum restarts every `block`
    positions, and adds the blocks in double precision.
    """

    axis: Axis
    extent: Index
    unroll: int
    interior: bool
    edges: bool
    last: tuple[int, ...]
    block: Index | None


@dataclass(eq=False)
class Nest(Interned):
    """The loops of one stage within a tile. Vectors never straddle a multiple of `panel`.

    In the interior each `peeled` condition holds, and so its entry in `opposites` does not.

    A nest with a `period` runs only for the first of each run of that many tasks that a thread takes. What
    is `prefetched` is fetched while the reduction runs, for the epilogue. A `running` sum carries
    its total along the last loop, in that direction. A register tile is `in_bounds` if its loads need no condition.
    Rows of `padded` memory hold whole vectors. A nest that `overlaps` ends each row with a whole vector too, which
    repeats some of the work. It runs only `when` some conditions on the tile hold.
    """

    loops: tuple[Level, ...]
    over: tuple[Level, ...]
    vector: Axis | None
    lanes: int
    stores: tuple[Store, ...]
    peeled: Conditions
    opposites: Conditions
    transposed: bool
    tiled: bool
    in_order: bool
    running: int
    in_bounds: bool
    panel: int
    period: Index | None
    prefetched: tuple[Load, ...]
    padded: tuple[Pointer, ...]
    overlaps: bool
    when: Conditions


@dataclass(eq=False)
class Span(Interned):
    """A tiled axis. Task `number` along it covers `chunk` positions, in steps of `step` if it has one.

    Nests see the current piece as `origin` and `count`, and how much of the chunk lies `before` and `after` it.
    """

    number: Axis
    origin: Axis
    count: Axis
    before: Axis
    after: Axis
    extent: Index
    chunk: Index
    tasks: Index
    step: Index | None


@dataclass(eq=False)
class Kernel(Interned):
    """A function that runs one task: the `prologue`, then the `body` for each step of the last span."""

    target: Target
    spans: tuple[Span, ...]
    prologue: tuple[Nest, ...]
    body: tuple[Nest, ...]
    pointers: int

    def serialised(self) -> str:
        """Text that is equal for equal kernels, in any process."""
        numbers: dict[Interned, int] = {}
        lines: list[str] = []

        def text(value: Any) -> str:
            if isinstance(value, tuple):
                return f"({','.join(map(text, value))})"
            if not isinstance(value, Interned):
                return repr(value)
            if value not in numbers:
                parts = [text(getattr(value, each.name)) for each in fields(value)]  # type: ignore[arg-type]
                numbers[value] = len(lines)
                lines.append(f"{type(value).__name__} {' '.join(parts)}")
            return f"#{numbers[value]}"

        text(self)
        return "\n".join(lines)


@dataclass(eq=False)
class Routine(Kernel):
    """A kernel whose task `write` emits by hand, from the frame, an array of each dtype, and some numbers."""

    write: Callable[..., None]
    dtypes: tuple[DType, ...]
    numbers: int
