"""A group as one task sees it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from einloom.compiler.access import Schedule
from einloom.compiler.flatten import Flat
from einloom.compiler.stage import Stage, new_buffer
from einloom.compiler.tiling import Tile
from einloom.ir.expr import Expr
from einloom.ir.graph import Node
from einloom.ir.index import (
    Axis,
    Conditions,
    Index,
)

TILE_IDS = 1000  # above the ids of any stage's own axes


class Cut:
    """The variables through which stages see a tile. `kernel.Span` explains them."""

    def __init__(self, tile: Tile, place: int) -> None:
        self.tile = tile
        first = TILE_IDS + 5 * place
        self.number, self.origin = Axis(first, max(tile.tasks, 2)), Axis(first + 1, tile.extent)
        self.count = Axis(first + 2, tile.size + 1)
        self.before, self.after = Axis(first + 3, tile.extent), Axis(first + 4, tile.extent)
        self.stepped = tile.size < tile.chunk


@dataclass
class Local:
    """A stage within one tile. An axis with an entry in `extents` is shorter in the last tile."""

    stage: Stage
    schedule: Schedule
    extents: dict[Axis, Index]
    panel: int = 0
    period: int | None = None
    in_bounds: bool = False
    when: Conditions = ()
    padded: list[Flat] = field(default_factory=list)


@dataclass
class Tiled:
    """A group ready to be lifted. `finish` holds the stages that merge the chunks of its reductions."""

    cuts: list[Cut]
    cycles: float
    prologue: list[Local] = field(default_factory=list)
    body: list[Local] = field(default_factory=list)
    scratch: list[Flat] = field(default_factory=list)
    finish: list[Stage] = field(default_factory=list)

    @property
    def tasks(self) -> int:
        return math.prod(cut.tile.tasks for cut in self.cuts)

    def new_scratch(self, length: int, like: Expr | Node) -> Flat:
        self.scratch.append(Flat(new_buffer([length], like.dtype), length))
        return self.scratch[-1]
