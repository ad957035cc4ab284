"""A write as a new value of the whole memory. It names only the elements that it changes, so that the compiler can
leave the others to whoever owns them."""

from __future__ import annotations

from einloom.core.layout import Layout
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import bool_
from einloom.ir.graph import Node, Scatter, Variable
from einloom.ir.index import Index, indices, make_axes, unravel, weighted


def overwritten(memory: Node, layout: Layout, offset: Index | int, value: Node, mask: Node | None = None) -> Node:
    """`memory` after a view of it takes `value`: everywhere, or else where a `mask` of the view's shape holds."""
    axes = make_axes(layout.shape)
    place = indices(axes)
    if mask is None and layout.is_dense and layout.size == memory.size and layout.size:
        in_memory_order = axes if layout.is_contiguous else [axes[dim] for dim in layout.order]
        return graph.formula(in_memory_order, value[place], layout.dtype)
    flat = weighted(place, layout.strides) + offset
    conditions = [] if mask is None else [ex.lookup(mask[place], 2) - 1]
    return graph.scatter(memory, axes, unravel(flat, memory.shape), value[place], conditions)


def written_mask(start: Node, end: Node) -> Node | None:
    """Which elements the writes that lead from `start` to `end` reach. It is None if one of them replaces all."""
    scatters = []
    while end is not start:
        if isinstance(end, Scatter):
            scatters.append(end)
            end = end.base
        elif isinstance(end, Variable):
            end = end.value
        else:
            return None
    mask = graph.full(start.shape, False, bool_)
    for each in scatters:
        mask = graph.scatter(mask, each.axes, each.index, ex.const(True, bool_), each.conditions)
    return mask
