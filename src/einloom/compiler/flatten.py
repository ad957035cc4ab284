"""Replaces each access's coordinates by its address, and joins the axes that then run as one."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import permutations

from einloom.compiler.stage import Stage, address, extent_of
from einloom.ir.expr import Expr, Load
from einloom.ir.graph import Node
from einloom.ir.index import ZERO, Axis, Index, row_major
from einloom.ir.rewrite import Rewriter, all_indices


@dataclass(eq=False, repr=False)
class Flat(Node):
    """The memory of `buffer`, as one axis."""

    buffer: Node
    length: int

    def __post_init__(self) -> None:
        self.shape, self.dtype = (self.length,), self.buffer.dtype
        self.is_steady = self.buffer.is_steady


def flat(buffer: Node, strides: Mapping[Node, tuple[int, ...]]) -> Flat:
    return Flat(buffer, extent_of(buffer.shape, strides.get(buffer) or row_major(buffer.shape)))


def flat_load(load: Load, strides: Mapping[Node, tuple[int, ...]]) -> Expr:
    return load if isinstance(load.source, Flat) else Load(flat(load.source, strides), (address(load, strides),))


def join_axes(stage: Stage, extents: dict[Axis, Index]) -> Stage:
    """Joins two axes wherever every index steps through them as through one.

    `extents` holds the axes whose length varies from tile to tile, and gains an entry for each new one.
    """
    while True:
        every = all_indices(stage.exprs) + [index for each in stage.stores for index in each.index + each.conditions]
        pairs = [
            *permutations([axis for axis in stage.axes if axis not in stage.ordered], 2),
            *permutations(stage.over, 2),
        ]
        steps = {axis: [index.stride(axis) for index in every] for axis in stage.axes + stage.over}
        for outer, inner in pairs:
            joins = None not in steps[inner] and steps[outer] == [(s or 0) * inner.extent for s in steps[inner]]
            if joins and inner not in extents:
                break
        else:
            return stage
        joined = Axis(inner.id, outer.extent * inner.extent)
        if outer in extents:
            extents[joined] = extents[outer] * inner.extent
        stage = stage.rewritten(Rewriter({outer: ZERO, inner: joined.index}))
