"""Forward and reverse derivatives of the graph, both from the rules in the scalar and reduction tables."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import int64
from einloom.ir.expr import Apply, Expr, Guard, Load, Reduce
from einloom.ir.graph import TWIN, Formula, Host, Node, Result, Scan, Scatter, Variable
from einloom.ir.index import Axis, Conditions, indices, ravel
from einloom.ir.reduction import REDUCTIONS
from einloom.ir.scalar import OPS
from einloom.transforms.scans import pull_back_scan, push_forward_scan
from einloom.transforms.transpose import scatter_sum


@dataclass
class _Peers:
    axes: tuple[Axis, ...]
    reduction: Reduce

    def _computed(self, expr: Expr) -> Expr:
        return graph.formula(self.axes, expr)[indices(self.axes)]

    def result(self, field: int) -> Expr:
        return self._computed(self.reduction.pick(field))

    def reduce(self, name: str, term: Expr) -> Expr:
        return self._computed(ex.reduce(name, self.reduction.over, [term], self.reduction.conditions))


def _through_reduction(t: Expr, axes: tuple[Axis, ...], reduction: Reduce) -> Expr:
    return REDUCTIONS[reduction.op].derivative(t, _Peers(axes, reduction), *reduction.term)


def _scaled(t: Expr, expr: Apply, stored: Mapping[Expr, Expr]) -> tuple[Expr | None, ...]:
    """`t` times each partial derivative. `stored` gives a load for an expression that a node already holds."""
    if expr.op == "cast":
        return (t,)
    rule = OPS[expr.op].derivative
    assert rule is not None
    return rule(t, stored.get(expr, expr), *expr.operands)


def _stored(node: Node) -> dict[Expr, Expr]:
    exact = isinstance(node, Formula) and node.dtype is node.expr.dtype
    return {node.expr: node[indices(node.axes)]} if isinstance(node, Formula) and exact else {}


def _varying(root: Expr, active: Mapping[Node, object] | set[Node]) -> list[Expr]:
    """The subexpressions that have a derivative by an active node, children first."""
    found: dict[Expr, None] = {}
    for expr in ex.walk([root]):
        if not expr.dtype.is_floating_point:
            continue
        if isinstance(expr, Load):
            varies = expr.source in active
        else:
            flat = isinstance(expr, Apply) and expr.op in OPS and OPS[expr.op].derivative is None
            varies = not flat and any(child in found for child in expr.children)
        if varies:
            found[expr] = None
    return list(found)


def _tangent(root: Expr, node: Formula | Scatter, tangents: Mapping[Node, Node]) -> Expr | None:
    found: dict[Expr, Expr] = {}
    for expr in _varying(root, tangents):
        if isinstance(expr, Load):
            found[expr] = tangents[expr.source][expr.index]
        elif isinstance(expr, Guard) and expr.body in found:
            found[expr] = ex.guard(expr.conditions, found[expr.body])
        elif isinstance(expr, Reduce) and expr.term[0] in found:
            term = _through_reduction(found[expr.term[0]], node.axes, expr)
            found[expr] = ex.reduce("sum", expr.over, [term], expr.conditions)
        elif isinstance(expr, Apply):
            varying = [(place, found[operand]) for place, operand in enumerate(expr.operands) if operand in found]
            parts = [part for place, t in varying if (part := _scaled(t, expr, _stored(node))[place]) is not None]
            if parts:
                found[expr] = reduce(operator.add, parts).cast(expr.dtype)
    return found.get(root)


def push_forward(outputs: Sequence[Node], seeds: Mapping[Node, Node]) -> list[Node | None]:
    """The tangent of each output, given those of some nodes. None stands for zero."""
    tangents = dict(seeds)
    for node in graph.topological(outputs, seeds):
        if node in seeds or not any(source in tangents for source in node.sources):
            continue
        if isinstance(node, Variable):
            if (source := node.value if node.name == TWIN else node.carrier) in tangents:
                tangents[node] = tangents[source]
        elif isinstance(node, Formula):
            if (expr := _tangent(node.expr, node, tangents)) is not None:
                tangents[node] = graph.formula(node.axes, expr, node.dtype)
        elif isinstance(node, Host) and hasattr(node.function, "transpose"):
            tangents[node] = node.with_sources(tangents.__getitem__)
        elif isinstance(node, Scan):
            tangents.update(push_forward_scan(node, tangents, push_forward))
        elif isinstance(node, Scatter) and node.dtype.is_floating_point:
            base = tangents.get(node.base) or graph.full(node.shape, 0, node.dtype)
            value = _tangent(node.value, node, tangents) or ex.const(0, node.value.dtype)
            tangents[node] = node.writing(base, value)
    return [tangents.get(output) for output in outputs]


def _to_loads(
    root: Expr, seed: Expr, conditions: Conditions, active: set[Node], stored: Mapping[Expr, Expr]
) -> Iterator[tuple[Load, Expr, Conditions]]:
    """Each active load under `root`, with its cotangent and the conditions under which it happens."""
    varying = _varying(root, active)
    wanted = set(varying)
    cotangents = {root: seed}
    for expr in reversed(varying):
        if (t := cotangents.get(expr)) is None:
            continue
        if isinstance(expr, Load):
            yield expr, t, conditions
        elif isinstance(expr, Guard):
            yield from _to_loads(expr.body, t, conditions + expr.conditions, active, stored)
        elif isinstance(expr, Apply):
            for operand, part in zip(expr.operands, _scaled(t, expr, stored)):
                if part is not None and operand in wanted:
                    part = part.cast(operand.dtype)
                    cotangents[operand] = cotangents[operand] + part if operand in cotangents else part


def _surviving(node: Scatter, t: Expr) -> Expr:
    """`t` for the writes that no later write of the same scatter replaces."""
    if node.accumulate or not any(index.lookups for index in node.index):
        return t
    turn = ex.position(ravel(indices(node.axes), [axis.extent for axis in node.axes]))
    last = node.writing(graph.full(node.shape, -1, int64), turn)
    return last[node.index].eq(turn).where(t, 0)


def _contributions(node: Node, cotangent: Node, active: set[Node]) -> Iterator[tuple[Node, Node]]:
    conditions: Conditions = ()
    if isinstance(node, Variable):
        yield node.carrier, cotangent
        return
    if isinstance(node, Host):
        if transpose := getattr(node.function, "transpose", None):
            yield node.operand, Host(transpose, cotangent, node.options, node.operand.shape, node.operand.dtype)
        return
    if isinstance(node, Scatter):
        if node.base in active:
            yield node.base, cotangent if node.accumulate else node.writing(cotangent, ex.const(0, node.value.dtype))
        axes, root, conditions = node.axes, node.value, node.conditions
        seed = _surviving(node, cotangent[node.index])
    else:
        assert isinstance(node, Formula)
        axes, root, seed = node.axes, node.expr, cotangent[indices(node.axes)]
        if isinstance(root, Reduce):
            seed = _through_reduction(seed, axes, root)
            axes, conditions, root = axes + root.over, root.conditions, root.term[0]
    for load, t, guarded in _to_loads(root, seed, conditions, active, _stored(node)):
        yield load.source, scatter_sum(load.source.shape, load.source.dtype, axes, load.index, t, guarded)


def pull_back(seeds: Sequence[tuple[Node, Node]], inputs: Sequence[Node]) -> list[Node | None]:
    """The cotangent of each input, given pairs of an output and its cotangent. None stands for zero."""
    leaves = set(inputs)
    active = set(inputs)
    order = graph.topological([output for output, _ in seeds], leaves)
    for node in order:
        if (node.dtype.is_floating_point or isinstance(node, Scan)) and any(
            source in active for source in node.sources
        ):
            active.add(node)
    cotangents: dict[Node, Node] = {}

    def add(node: Node, part: Node) -> None:
        cotangents[node] = graph.pointwise(operator.add, cotangents[node], part) if node in cotangents else part

    for output, seed in seeds:
        add(output, seed)
    for node in reversed(order):
        if isinstance(node, Scan) and node in active and any(result in cotangents for result in node.results):
            for source, part in pull_back_scan(node, cotangents, active, pull_back):
                add(source, part)
        elif node in cotangents and node in active and node not in leaves and not isinstance(node, Result):
            for source, part in _contributions(node, cotangents[node], active):
                add(source, part)
    return [cotangents.get(node) for node in inputs]
