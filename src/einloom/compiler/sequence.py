"""Puts host calls that talk to other processes in an order that does not depend on shapes or on later passes.

Assumes that such a call's function has an `order` to break ties by, and that its operand and its result are vectors
whose last element is a spare zero. Guarantees that each such call depends on the one before it.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.graph import Host, Node
from einloom.ir.index import fixed, make_axes


def _order(node: Node) -> Any:
    return getattr(node.function, "order", None) if isinstance(node, Host) else None


def _after(call: Node, previous: Node) -> Node:
    (axis,), (operand,) = make_axes(call.shape), call.sources
    spare = previous[[fixed(previous.size - 1)]].cast(operand.dtype)
    tied = ex.holds([axis.index - (call.size - 1)]).where(spare, operand[[axis.index]])
    return call.with_sources(lambda _: graph.formula([axis], tied, operand.dtype))


def _first_gap(roots: Sequence[Node]) -> tuple[Node, Node] | None:
    """The first call that does not depend on the one that should come before it, and that one."""
    nodes = graph.topological(roots)
    waiting = sorted((node for node in nodes if _order(node) is not None), key=_order)
    if len(waiting) < 2:
        return None
    bits = {call: 1 << place for place, call in enumerate(waiting)}
    needs: dict[Node, int] = {}
    for node in nodes:
        needs[node] = reduce(operator.or_, (needs[source] | bits.get(source, 0) for source in node.sources), 0)
    done, previous = 0, None
    while waiting:
        call = waiting.pop(next(place for place, each in enumerate(waiting) if not needs[each] & ~done))
        if previous is not None and not needs[call] & bits[previous]:
            return call, previous
        done, previous = done | bits[call], call
    return None


def sequenced(roots: Sequence[Node]) -> Sequence[Node]:
    while gap := _first_gap(roots):
        roots = graph.replace(roots, {gap[0]: _after(*gap)})
    return roots
