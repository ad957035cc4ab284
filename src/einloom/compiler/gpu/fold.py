"""A contraction whose only reader reduces its columns, as the nearest of some centres does with their distances.

Each tile then stores one state for each of its rows, and the matrix itself never reaches memory.
"""

from __future__ import annotations

from dataclasses import replace

from einloom.compiler.gpu.access import MAX_COST, flattened
from einloom.compiler.gpu.tiles import Tiles, contraction
from einloom.compiler.inline import rounded
from einloom.compiler.stage import Stage, nbytes, new_buffer, store
from einloom.ir import expr as ex
from einloom.ir.index import Axis, Index, indices
from einloom.ir.rewrite import Rewriter

MIN_BYTES = 1 << 20  # a smaller matrix stays in the cache


def folded(product: Stage, reader: Stage) -> tuple[Tiles, Stage] | None:
    """Tiles whose stores' values are the reader's terms, and the reader over the product's axes."""
    only, reduction = product.stores[0], reader.reduction
    if len(product.stores) > 1 or not product.reduction or nbytes(only.target) < MIN_BYTES:
        return None
    if not reduction or reduction.conditions or ex.cost(reduction.term) > MAX_COST // 8:
        return None
    load, *others = (each for each in reader.loads if each.source is only.target)
    mapping: dict[Axis, Index] = {}
    for read, written in zip(load.index, only.index):
        if isinstance(read.atom, Axis) and isinstance(written.atom, Axis) and read.atom.extent == written.atom.extent:
            mapping[read.atom] = written
        elif read.terms or written.terms:
            return None
    if others or not len(mapping) == len(product.axes) == len(reader.axes + reader.over):
        return None

    reader = reader.rewritten(Rewriter(mapping))
    assert reader.reduction is not None
    inlined = Rewriter(known={only.place: rounded(only.value, only.target)})
    shape = [axis.extent for axis in product.axes]
    terms = [store(new_buffer(shape, t.dtype), indices(product.axes), inlined(t)) for t in reader.reduction.term]
    tiles = contraction(flattened(Stage(product.axes, tuple(terms)), product.axes))
    if tiles is None:
        return None
    for rows, columns in (tiles.sides, tiles.sides[::-1]):
        if set(columns.axes) == set(reader.over):
            return replace(tiles, sides=(rows, columns)), reader
    return None
