"""Batching: the same graph for many values at once, with the batch as a leading axis."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from einloom.ir import graph
from einloom.ir.expr import Expr, Load
from einloom.ir.graph import Formula, Host, Node, Scan, Scatter, Variable
from einloom.ir.index import Axis, indices, make_axes
from einloom.ir.rewrite import Rewriter
from einloom.transforms.loop import Loop, opened


def repeated(node: Node, size: int) -> Node:
    axes = make_axes((size, *node.shape))
    return graph.formula(axes, node[indices(axes[1:])], node.dtype)


def moved_axis(node: Node, source: int, destination: int) -> Node:
    axes = make_axes(node.shape)
    order = [*axes[:source], *axes[source + 1 :]]
    order.insert(destination, axes[source])
    return graph.formula(order, node[indices(axes)], node.dtype)


def _scan(scan: Scan, batched: Mapping[Node, Node], size: int) -> list[Node]:
    loop, (holes, outputs) = Loop(scan.length, scan.reverse), opened(scan)
    plain: dict[Node, Node] = {}
    inner: dict[Node, Node] = {}
    for place, (each, operand) in enumerate(zip(holes, scan.operands)):
        if place < scan.carries:
            inner[each] = loop.state(batched.get(operand) or repeated(operand, size))
        elif operand in batched:
            inner[each] = loop.item(moved_axis(batched[operand], 0, 1)) if place in scan.rows else batched[operand]
        else:
            plain[each] = loop.item(operand) if place in scan.rows else operand
    outputs = graph.replace(batch(outputs, inner, size), plain)
    loop.following = dict(zip(loop.initial, outputs))
    finals, stacked = loop.close(outputs[scan.carries :])
    return [*finals.values(), *(moved_axis(each, 0, 1) for each in stacked)]


def batch(outputs: Sequence[Node], batched: Mapping[Node, Node], size: int) -> list[Node]:
    """Each output for `size` values of some nodes, which `batched` gives with a leading axis."""
    found = dict(batched)
    member = Axis(-1, size)

    def of_member(load: Load) -> Expr:
        return found[load.source][(member.index, *load.index)] if load.source in found else load

    def whole(node: Node) -> Node:
        return found.get(node) or repeated(node, size)

    to = Rewriter(on_load=of_member)
    for node in graph.topological(outputs, batched):
        if node in found or not any(source in found for source in node.sources):
            continue
        if isinstance(node, Formula):
            found[node] = graph.formula((member, *node.axes), to(node.expr), node.dtype)
        elif isinstance(node, Scatter):
            index, conditions = (member.index, *to.indices(node.index)), to.indices(node.conditions)
            found[node] = graph.scatter(
                whole(node.base), (member, *node.axes), index, to(node.value), conditions, node.accumulate
            )
        elif isinstance(node, Variable):
            found[node] = Variable(whole(node.value), whole(node.carrier), node.name)
        elif isinstance(node, Host):
            found[node] = Host(node.function, whole(node.operand), node.options, (size, *node.shape), node.dtype)
        elif isinstance(node, Scan):
            found.update(zip(node.results, _scan(node, found, size)))
    return [whole(output) for output in outputs]
