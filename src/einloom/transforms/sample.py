"""A few elements of a pairwise result, with a gradient that touches only those elements."""

from __future__ import annotations

from collections.abc import Sequence

from einloom.ir import graph
from einloom.ir.expr import Expr, Load, Reduce
from einloom.ir.graph import Formula, Node, Variable
from einloom.ir.index import Axis, Index, indices, make_axes, next_id
from einloom.ir.rewrite import Rewriter, substitute

MAX_DEPTH = 12


def _pairwise(root: Node) -> set[Node]:
    """Near `root`: the reductions that are far larger than their sources, and the pointwise functions of those."""
    near, layer = {root}, [root]
    for _ in range(MAX_DEPTH):
        layer = [source for node in layer for source in node.sources if source.size == root.size and source not in near]
        near.update(layer := list(dict.fromkeys(layer)))
    found: set[Node] = set()
    for node in graph.topological([root], {source for each in near for source in each.sources} - near):
        if node in near and isinstance(node, Formula):
            expands = node.size >= 4 * sum(source.size for source in node.sources)
            if expands if isinstance(node.expr, Reduce) else not found.isdisjoint(node.sources):
                found.add(node)
    return found


def with_sparse_gradient(picked: Node, source: Node, axes: Sequence[Axis], index: Sequence[Index]) -> Node:
    """`picked`, which holds `source[index]`. If `source` is pairwise, its derivative is that of the same formula
    evaluated at those places alone, so a gradient neither stores nor even computes the other pairs."""
    made: dict[Load, Expr] = {}
    pairwise = _pairwise(source)

    def at(load: Load) -> Expr:
        node = load.source
        if load not in made and isinstance(node, Formula) and node in pairwise:
            over = node.expr.over if isinstance(node.expr, Reduce) else ()
            fresh = indices(make_axes([axis.extent for axis in over], next_id(axes)))
            value = substitute(node.expr, (*node.axes, *over), (*load.index, *fresh))
            made[load] = graph.formula(axes, value if over else Rewriter(on_load=at)(value))[indices(axes)]
        return made.get(load, load)

    if not picked.dtype.is_floating_point or not picked.size or source not in pairwise:
        return picked
    return Variable(picked, graph.formula(axes, at(Load(source, tuple(index))), picked.dtype), graph.CUSTOM)
