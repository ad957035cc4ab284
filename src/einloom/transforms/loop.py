"""Scans as open graphs: a body over placeholders that may use any outside node, to and from the closed node."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count

from einloom.ir import graph
from einloom.ir.dtype import DType
from einloom.ir.graph import Formula, Input, Node, Scan, Shape, is_reduction

_names = count()


def hole(shape: Shape, dtype: DType) -> Node:
    return Input((-1, next(_names)), shape, dtype)


def expands(node: Node) -> bool:
    """Whether a node is pointwise and larger than its sources, so that it is cheaper to recompute than to store."""
    largest = max((source.size for source in node.sources), default=0)
    return isinstance(node, Formula) and not is_reduction(node) and node.size > largest


def dependents(order: Iterable[Node], roots: Iterable[Node]) -> set[Node]:
    found = set(roots)
    for node in order:
        if not found.isdisjoint(node.sources):
            found.add(node)
    return found


@dataclass
class Loop:
    """`initial` and `following` give each state's placeholder its first and its next value. `rows` gives an item's
    placeholder the array whose rows it stands for."""

    length: int
    reverse: bool
    initial: dict[Node, Node] = field(default_factory=dict)
    following: dict[Node, Node] = field(default_factory=dict)
    rows: dict[Node, Node] = field(default_factory=dict)

    def state(self, initial: Node) -> Node:
        made = hole(initial.shape, initial.dtype)
        self.initial[made] = initial
        return made

    def item(self, array: Node) -> Node:
        made = hole(array.shape[1:], array.dtype)
        self.rows[made] = array
        return made

    def close(self, outputs: Sequence[Node]) -> tuple[dict[Node, Node], list[Node]]:
        """The final value of each state, and each of `outputs` stacked. What no step changes is computed once.

        The scan also offers to stack its states and its reductions. A gradient reads them instead of running the
        steps again, and otherwise the compiler drops them.
        """
        states = list(self.initial)
        roots = [*(self.following[state] for state in states), *outputs]
        holes = {*states, *self.rows}
        order = graph.topological(roots, holes)
        inside = dependents(order, holes)
        needed = set(roots)
        for node in reversed(order):
            if node in needed and node not in holes and (node in inside or expands(node)):
                inside.add(node)
                needed.update(node.sources)
        items = [node for node in order if node in self.rows]
        fixed = [node for node in order if node in needed and node not in inside]
        budget = 8 * sum(node.size for node in (*states, *items))
        saved = [node for node in order if node in inside and is_reduction(node) and node.size <= budget]
        stacked = list(dict.fromkeys([*states, *outputs, *saved]))
        parameters = {
            node: Input(place, node.shape, node.dtype) for place, node in enumerate([*states, *items, *fixed])
        }
        body = graph.replace([*roots[: len(states)], *stacked], parameters)
        operands = (*self.initial.values(), *(self.rows[item] for item in items), *fixed)
        results = Scan(tuple(body), operands, len(states), len(items), self.length, self.reverse).results
        return dict(zip(states, results)), [results[len(states) + stacked.index(output)] for output in outputs]


def opened(scan: Scan) -> tuple[list[Node], list[Node]]:
    """A fresh placeholder for each operand of a scan, and the outputs of its body over them."""
    holes = [hole(parameter.shape, parameter.dtype) for parameter in scan.parameters]
    return holes, graph.replace(scan.outputs, dict(zip(scan.parameters, holes)))
