"""Moves work out of a scan as whole-sequence products, and differentiates scans."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Mapping, Sequence

from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.expr import Apply, Load, Reduce
from einloom.ir.graph import Formula, Node, Scan, is_reduction
from einloom.ir.index import indices, make_axes
from einloom.transforms.batching import batch
from einloom.transforms.loop import Loop, dependents, expands, opened


def close(loop: Loop, outputs: Sequence[Node]) -> tuple[dict[Node, Node], list[Node]]:
    """`Loop.close`, after computing for all steps at once the reductions that need no state."""
    order = graph.topological([*loop.following.values(), *outputs], {*loop.initial, *loop.rows})
    early = dependents(order, loop.rows) - dependents(order, loop.initial)
    budget = 8 * sum(node.size for node in (*loop.initial, *loop.rows))
    products = [node for node in order if node in early and is_reduction(node) and node.size <= budget]
    loop.rows.update(zip(products, batch(products, loop.rows, loop.length)))
    return loop.close(outputs)


def _zeros(like: Node) -> Node:
    return graph.full(like.shape, 0, like.dtype)


def _addends(node: Node) -> list[Node]:
    """The parts of a cotangent, which are added two at a time."""
    parts, pending = [], [node]
    while pending:
        each = pending.pop()
        expr = each.expr if isinstance(each, Formula) else None
        added = expr.operands if isinstance(expr, Apply) and expr.op == "add" else ()
        sources = [
            part.source for part in added if isinstance(part, Load) and part.index == indices(make_axes(each.shape))
        ]
        if len(sources) == 2 and all(source.shape == each.shape for source in sources):
            pending += sources
        else:
            parts.append(each)
    return parts


def _inputs_to_stack(part: Node, varying: Container[Node], holes: Container[Node]) -> list[Node]:
    """What to keep from each step so that the reduction `part` can be done for all of them afterwards."""
    wide: set[Node] = set()
    for node in graph.topological([part], holes):
        follows = isinstance(node, Formula) and not is_reduction(node) and not wide.isdisjoint(node.sources)
        if node not in holes and (follows or expands(node)):
            wide.add(node)
    leaves = {node for node in graph.topological([part], holes) if node is not part and node not in wide}

    def behind(root: Node) -> list[Node]:
        return [node for node in graph.topological([root], leaves) if node in leaves and node in varying]

    # Pieces that are joined, such as the gradients of a cell's gates, take no less room than the whole.
    leaves |= {node for node in part.sources if node.size <= sum(each.size for each in behind(node))}
    return behind(part)


def _total(steps: Node) -> Node:
    """The sum over the leading axis. It joins the reduction that makes each step's term, if there is one."""
    if isinstance(steps, Formula) and isinstance(each := steps.expr, Reduce) and each.op == "sum":
        total = ex.reduce("sum", (steps.axes[0], *each.over), each.term, each.conditions)
        return graph.formula(steps.axes[1:], total, steps.dtype)
    axes = make_axes(steps.shape)
    return graph.formula(axes[1:], ex.reduce("sum", axes[:1], [steps[indices(axes)]]), steps.dtype)


def pull_back_scan(
    scan: Scan, cotangents: Mapping[Node, Node], active: Container[Node], pull_back: Callable[..., list[Node | None]]
) -> list[tuple[Node, Node]]:
    """Pairs of an operand and a part of its cotangent, from a scan in the other direction."""
    loop, (holes, outputs), results = Loop(scan.length, not scan.reverse), opened(scan), scan.results
    real = [place for place in range(scan.carries) if holes[place].dtype.is_floating_point]
    states = [loop.state(cotangents.get(results[place]) or _zeros(holes[place])) for place in real]
    seeds = [(outputs[place], state) for place, state in zip(real, states)]
    stacks = list(zip(outputs, results))[scan.carries :]
    seeds += [(output, loop.item(cotangents[result])) for output, result in stacks if result in cotangents]
    wanted = [*real, *(place for place in range(scan.carries, len(holes)) if scan.operands[place] in active)]
    found = [each or _zeros(holes[place]) for place, each in zip(wanted, pull_back(seeds, [holes[p] for p in wanted]))]

    known = {
        output: loop.item(result)
        for output, result in stacks
        if output in holes[: scan.carries] or is_reduction(output)
    }
    for place in range(scan.carries, len(holes)):
        known[holes[place]] = loop.item(scan.operands[place]) if place in scan.rows else scan.operands[place]
    by_place = dict(zip(wanted, graph.replace(found, known)))
    loop.following = {state: by_place[place] for place, state in zip(real, states)}
    sums: list[tuple[int, Node]] = list(zip(real, states))

    leaves = {*loop.initial, *loop.rows}
    varying = dependents(graph.topological(by_place.values(), leaves), leaves)
    budget = 16 * sum(node.size for node in loop.initial)
    afterwards: list[tuple[int, Node, list[Node]]] = []
    for place in wanted:
        for part in _addends(by_place[place]) if place >= scan.rows.stop else []:
            inputs = _inputs_to_stack(part, varying, leaves) if is_reduction(part) else [part]
            if sum(node.size for node in inputs if node not in loop.rows) <= budget:
                afterwards.append((place, part, inputs))
            else:
                total = loop.state(graph.full(part.shape, 0, part.dtype.compute))
                loop.following[total] = graph.pointwise(operator.add, total, part)
                sums.append((place, total))

    given = dict(loop.rows)
    rows = [place for place in wanted if place in scan.rows]
    kept = [*(by_place[place] for place in rows), *(n for _, _, inputs in afterwards for n in inputs if n not in given)]
    finals, stacked = close(loop, kept)
    given.update(zip(kept, stacked))
    parts = [(place, finals[state]) for place, state in sums] + [(place, given[by_place[place]]) for place in rows]
    for place, part, inputs in afterwards:
        parts.append((place, _total(batch([part], {node: given[node] for node in inputs}, scan.length)[0])))
    return [(scan.operands[p], graph.convert(part, holes[p].dtype)) for p, part in parts]


def push_forward_scan(
    scan: Scan, tangents: Mapping[Node, Node], push_forward: Callable[..., list[Node | None]]
) -> list[tuple[Node, Node]]:
    """Pairs of a result and its tangent, from a scan that carries both."""
    loop, (holes, outputs) = Loop(scan.length, scan.reverse), opened(scan)

    def inside(place: int, operand: Node) -> Node:
        return loop.state(operand) if place < scan.carries else loop.item(operand) if place in scan.rows else operand

    values = {each: inside(place, operand) for place, (each, operand) in enumerate(zip(holes, scan.operands))}
    seeds = {
        each: inside(place, tangents.get(operand) or _zeros(operand))
        for place, (each, operand) in enumerate(zip(holes, scan.operands))
        if operand in tangents or (place < scan.carries and each.dtype.is_floating_point)
    }
    found = [each or _zeros(output) for each, output in zip(push_forward(outputs, seeds), outputs)]
    both = graph.replace([*outputs, *found], values)
    outputs, found = both[: len(outputs)], both[len(outputs) :]
    carried = [place for place in range(scan.carries) if holes[place] in seeds]
    loop.following = {values[holes[place]]: outputs[place] for place in range(scan.carries)}
    loop.following |= {seeds[holes[place]]: found[place] for place in carried}
    real = [place for place in range(scan.carries, len(outputs)) if outputs[place].dtype.is_floating_point]
    finals, stacked = close(loop, [found[place] for place in real])
    pairs = [(place, finals[seeds[holes[place]]]) for place in carried] + list(zip(real, stacked))
    return [(scan.results[place], tangent) for place, tangent in pairs]
