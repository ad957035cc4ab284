"""Graph to stages: decides which nodes get memory, and substitutes the rest into their consumers.

Guarantees that each stage has at most one reduction, that no division remains which splitting an axis would
remove, and that every load inside a looked-up index is in bounds wherever it is evaluated.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from einloom.compiler.stage import Opaque, Program, Stage, Steady, Step, Store, copy_stage, new_buffer, stage, store
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.expr import Apply, Expr, Guard, Load, Reduce
from einloom.ir.graph import Formula, Host, Input, Node, Result, Scan, Scatter, is_reduction
from einloom.ir.index import (
    ZERO,
    Atom,
    Axis,
    Index,
    Lookup,
    clamp,
    find_split,
    fixed,
    indices,
    make_axes,
    next_id,
    ravel,
    volume,
)
from einloom.ir.reduction import REDUCTIONS
from einloom.ir.rewrite import Rewriter, all_indices, moved, split, substitute

MAX_DEPTH = 48  # nested operations in one stage; this also bounds recursion
MAX_SIZE = 160  # operations in one stage
MAX_USES = 16
EXPANSION = 8  # a node this much larger than its sources is recomputed, never stored


@dataclass(frozen=True)
class _Use:
    """A stage that evaluates a node, `count` times in all."""

    root: Node
    index: tuple[Index, ...]
    count: int


def _exprs(node: Node) -> tuple[Expr, ...]:
    return (node.expr,) if isinstance(node, Formula) else node.exprs if isinstance(node, Scatter) else ()


def _height(exprs: Sequence[Expr]) -> int:
    heights: dict[Expr, int] = {}
    for expr in ex.walk(exprs):
        heights[expr] = 1 + max((heights[child] for child in expr.children), default=-1)
    return max(1, *heights.values()) if heights else 1


def _in_range(count: int, index: Sequence[Index], source: Node) -> int:
    """About how many of `count` loads happen, if a guard keeps out those that would be out of bounds."""
    for each, extent in zip(index, source.shape):
        count = count * max(min(each.high, extent - 1) - max(each.low, 0) + 1, 0) // (each.high - each.low + 1)
    return count


def _is_pointwise(node: Node) -> bool:
    return isinstance(node, Formula) and not is_reduction(node)


def _worth_inlining(node: Formula, uses: Sequence[_Use], weight: int, depth: int) -> bool:
    parts = ex.walk([node.expr])
    reused = any(use.count > node.size for use in uses)
    if not ex.cost([node.expr]):
        plain = all(index.is_affine for index in all_indices([node.expr]))
        return not reused or (plain and not any(isinstance(part, Guard) for part in parts))
    if node.size == 1:
        cheap = ex.cost([node.expr]) <= 1
        return (cheap and len(parts) <= 4) or (len({use.root for use in uses}) == 1 and (cheap or not reused))
    large = [source for source in node.sources if source.size >= node.size]
    light = len(large) == 1 and not is_reduction(large[0]) and large[0].dtype.itemsize <= node.dtype.itemsize
    if light and not reused and len(uses) <= 4 and ex.cost([node.expr]) <= 3 and depth <= 12:
        return True  # reading its one large source again is cheaper than storing it
    slack = 1.25 if ex.cost([node.expr]) <= 8 else 1  # a little of it twice is cheaper than storing all of it
    return sum(use.count for use in uses) <= slack * node.size or (not reused and node.size >= EXPANSION * weight)


def _choose_stored(order: list[Node], pinned: set[Node]) -> set[Node]:
    weight: dict[Node, int] = {}
    for node in order:
        largest = max((weight[source] for source in node.sources), default=0)
        weight[node] = min(node.size, largest) if _is_pointwise(node) else node.size

    stored = set()
    uses: dict[Node, dict[_Use, None]] = {node: {} for node in order}
    depth = dict.fromkeys(order, 0)
    size: dict[Node, int] = {}
    for node in reversed(order):
        exprs, own = _exprs(node), list(uses.pop(node))
        height, parts = _height(exprs), len(ex.walk(exprs))
        if (
            isinstance(node, Formula)
            and _is_pointwise(node)
            and node not in pinned
            and depth[node] + height <= MAX_DEPTH
            and (not node.sources or (len(own) <= MAX_USES and all(size[use.root] <= MAX_SIZE for use in own)))
            and _worth_inlining(node, own, weight[node], depth[node])
        ):
            for use in own:
                size[use.root] += parts - 1
            contexts = [(use.root, Rewriter(moved(node.axes, use.index)), use.count) for use in own]
            height += depth[node]
        else:
            stored.add(node)
            size[node] = parts
            axes = node.axes if isinstance(node, Formula | Scatter) else ()
            over = exprs[0].over if exprs and isinstance(exprs[0], Reduce) else ()
            contexts = [(node, Rewriter(), volume(axes + over))]
        for load in ex.loads(exprs):
            depth[load.source] = max(depth[load.source], height)
            for root, to, count in contexts:
                index = to.indices(load.index)
                uses[load.source][_Use(root, index, _in_range(count, index, load.source))] = None
        if isinstance(node, Scatter):  # its base is copied by a stage of its own
            uses[node.base][_Use(node, (), node.size)] = None
    return stored


class SafeLookups(Rewriter):
    """Clamps the loads inside lookups, so that a condition can be evaluated without the others' protection."""

    def atom(self, atom: Atom) -> Index:
        if not isinstance(atom, Lookup):
            return super().atom(atom)

        def clamped(load: Load) -> Expr:
            return load.source[[clamp(i, fixed(extent - 1)) for i, extent in zip(load.index, load.source.shape)]]

        return Lookup(Rewriter(on_load=clamped)(atom.expr)).index


class _Expander(Rewriter):
    def rebuild(self, expr: Expr) -> Expr:
        if isinstance(expr, Apply) and expr.op == "detach":
            return self(expr.operands[0])
        return super().rebuild(expr)


def rounded(value: Expr, node: Node) -> Expr:
    """`value` as a load would find it, once stored in `node`."""
    if node.dtype is value.dtype or (isinstance(value, Load) and value.source.dtype is node.dtype):
        return value
    return value.cast(node.dtype).cast(value.dtype)


def _distinct(index: Index) -> list[Axis]:
    """The axes that `index` alone tells apart."""
    varying = [(atom, abs(scale)) for atom, scale in index.terms if atom.axes]
    reach = 0
    for atom, scale in sorted(varying, key=lambda term: term[1]):
        if not isinstance(atom, Axis) or scale <= reach:
            return []
        reach += scale * atom.high
    return [atom for atom, _ in varying if isinstance(atom, Axis)]


def _factored(total: Expr) -> Expr:
    """A sum with the negations and doublings of its term, which derivatives abound in, applied once to the total."""
    match total:
        case Reduce(op="sum", term=(Apply(op="neg" | "add" as op, operands=operands),)) if (
            len(set(operands)) == 1 and total.dtype.is_floating_point
        ):
            inner = _factored(Reduce("sum", total.over, operands[:1], total.conditions, 0))
            return 0.0 - inner if op == "neg" else inner + inner
    return total


def _finished(made: Stage) -> Stage:
    def every_index() -> list[Index]:
        return all_indices(made.exprs) + [index for each in made.stores for index in each.index + each.conditions]

    if made.reduction and (factored := _factored(made.reduction)) is not made.reduction:
        made = made.rewritten(Rewriter(known={made.reduction: factored}))
    is_product = made.reduction is not None and len(ex.loads([made.reduction])) > 1
    while not made.selects and (found := find_split(every_index(), is_product)):
        made = made.rewritten(split(*found, next_id(made.axes + made.over)))
    if any(index.lookups for index in every_index()):
        made = made.rewritten(SafeLookups())
    if made.reduction and made.selects:
        made = replace(made, ordered=tuple(made.reduction.term[1].axes))
    elif made.reduction and REDUCTIONS[made.reduction.op].is_open:
        made = replace(made, ordered=made.over)
    if made.updates:
        (only,) = made.stores
        distinct = [axis for index in (*only.index, ravel(only.index, only.target.shape)) for axis in _distinct(index)]
        made = replace(made, ordered=tuple(axis for axis in made.axes if axis not in distinct))
    return made


def inline(outputs: Sequence[Node], checks: Sequence[Node], steady: Container[Node]) -> Program:
    roots = graph.replace([*checks, *outputs], {}, keep_variables=False)
    order = graph.topological(roots)
    pinned = {*roots, *(operand for node in order if isinstance(node, Scan | Host) for operand in node.sources)}
    stored = _choose_stored(order, pinned)

    buffers: dict[Node, Node] = {}
    inlined: dict[Node, Expr] = {}
    steps: list[Step] = []
    siblings: dict[tuple[object, ...], int] = {}

    def read(load: Load) -> Expr:
        source = load.source
        if source in buffers:
            return buffers[source][[i if size > 1 else ZERO for i, size in zip(load.index, buffers[source].shape)]]
        assert isinstance(source, Formula)
        return substitute(inlined[source], source.axes, load.index)

    expand = _Expander(on_load=read)
    for node in order:
        if isinstance(node, Input):
            buffers[node] = Steady(node.name, node.shape, node.dtype) if node in steady else node
        elif isinstance(node, Formula) and node not in stored:
            inlined[node] = rounded(expand(node.expr), node)
        elif isinstance(node, Formula):
            value = expand(node.expr)
            # A value that does not vary along an axis is computed once for it.
            axes = tuple(a if a in value.axes or node in pinned else Axis(a.id, 1) for a in node.axes)
            buffers[node] = new_buffer([axis.extent for axis in axes], node.dtype)
            written = store(buffers[node], indices(axes), value)
            key = (axes, value.pick(0)) if isinstance(value, Reduce) else (node,)
            if key in siblings:  # another field of the same reduction
                sibling = steps[siblings[key]]
                assert isinstance(sibling, Stage)
                steps[siblings[key]] = stage(axes, *sibling.stores, written)
            elif node.size:
                siblings[key] = len(steps)
                steps.append(stage(axes, written))
        elif isinstance(node, Scatter):
            before, buffers[node] = new_buffer(node.shape, node.dtype), new_buffer(node.shape, node.dtype)
            axes = make_axes(node.shape)
            steps.append(stage(axes, store(before, indices(axes), expand(node.base[indices(axes)]))))
            index, conditions = expand.indices(node.index), expand.indices(node.conditions)
            value, base = expand(node.value), buffers.get(node.base)
            moves = any(load.source is base and load.index != index for load in ex.loads([value]))
            if moves and 2 * volume(node.axes) <= node.size + 1:  # gathered first, the base can be updated in place
                values = new_buffer([axis.extent for axis in node.axes], value.dtype)
                steps.append(stage(node.axes, store(values, indices(node.axes), ex.guard(conditions, value))))
                value = values[indices(node.axes)]
            written = Store(buffers[node], index, value, conditions, node.accumulate)
            steps.append(Stage(node.axes, (written,), before))
        elif isinstance(node, Scan):
            used = [result for result in node.results if result in stored or result.place < node.carries]
            results: list[Node] = [new_buffer(result.shape, result.dtype) for result in used]
            buffers.update(zip(used, results))
            pruned = node.with_outputs(tuple(node.outputs[result.place] for result in used))
            steps.append(Opaque(pruned, [buffers[operand] for operand in node.operands], results))
        elif isinstance(node, Host):
            buffers[node] = new_buffer(node.shape, node.dtype)
            steps += [Opaque(node, [buffers[node.operand]], [buffers[node]])] * bool(node.size)
        else:
            assert isinstance(node, Result)

    finals: dict[Node, None] = {}
    for root in roots:
        final = buffers[root]
        if isinstance(final, Input) or final in finals:  # every result has memory of its own
            final = new_buffer(root.shape, root.dtype)
            steps += [copy_stage(buffers[root], final)] * bool(root.size)
        finals[final] = None
    program = Program((), tuple(finals)[len(checks) :], tuple(finals)[: len(checks)])
    return program.pruned(_finished(step) if isinstance(step, Stage) else step for step in steps)
