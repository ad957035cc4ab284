"""Writes out the short reductions whose results are much larger than their sources, such as distances in space.

They are then pointwise, so `inline` computes them inside their consumers, and a sum over all pairs needs no matrix.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import product

from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.expr import Reduce
from einloom.ir.graph import Formula, Node, is_reduction
from einloom.ir.index import fixed, volume
from einloom.ir.reduction import REDUCTIONS
from einloom.ir.rewrite import substitute

MAX_TERMS = 8
MAX_COST = 64
EXPANSION = 16


def _written_out(node: Node, weight: int) -> Node:
    if not isinstance(node, Formula) or not isinstance(whole := node.expr, Reduce):
        return node
    terms = volume(whole.over)
    short = terms <= MAX_TERMS and terms * ex.cost(whole.term) <= MAX_COST
    if not short or node.size < EXPANSION * weight or whole.conditions or whole.op not in REDUCTIONS:
        return node
    points = product(*([fixed(at) for at in range(axis.extent)] for axis in whole.over))
    states = [tuple(substitute(part, whole.over, point) for part in whole.term) for point in points]
    start = ex.neutral(whole.op, whole.term)
    return graph.formula(node.axes, reduce(REDUCTIONS[whole.op].merge, states, start)[whole.field], node.dtype)


def unrolled(roots: Sequence[Node]) -> list[Node]:
    roots = graph.replace(roots, {}, keep_variables=False)
    new: dict[Node, Node] = {}
    weights: dict[Node, int] = {}  # the size of the largest array that a node has to read
    for node in graph.topological(roots):
        changed = any(new[source] is not source for source in node.sources)
        weight = max((weights[source] for source in node.sources), default=1)
        new[node] = made = _written_out(node.with_sources(new.__getitem__) if changed else node, weight)
        weights[node] = min(weight, node.size) if isinstance(made, Formula) and not is_reduction(made) else node.size
    return [new[root] for root in roots]
