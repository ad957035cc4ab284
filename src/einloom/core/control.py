"""`scan` and `vmap`: a function is traced once, and then stands for many runs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from einloom.core import tree
from einloom.core.autodiff import as_node
from einloom.core.dlpack import from_dlpack
from einloom.core.eager import tracing
from einloom.core.formula import is_number, node, wrap
from einloom.core.layout import make_layout
from einloom.core.tensor import TraceError, axis_number
from einloom.core.trace import Cell, Complaint, Trace
from einloom.core.writes import overwritten, written_mask
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import bool_, uint64
from einloom.ir.expr import Expr
from einloom.ir.graph import Node, Variable
from einloom.ir.index import make_axes
from einloom.transforms import scans
from einloom.transforms.batching import batch, moved_axis
from einloom.transforms.loop import Loop, dependents


def _nodes(value: Any) -> list[Node]:
    return [as_node(leaf) for leaf in tree.leaves(value) if leaf is not None]


def _refilled(like: Any, nodes: list[Node]) -> Any:
    supply = iter(nodes)
    return tree.map_leaves(lambda leaf: None if leaf is None else wrap(next(supply)), like)


def _one_size(what: str, sizes: list[int]) -> int:
    if len(set(sizes)) != 1:
        raise ValueError(f"{what} must have one size, but has {sizes or 'none'}")
    return sizes[0]


def _checks_since(trace: Trace, count: int) -> dict[Node, Complaint]:
    return {failure: trace.checks.pop(failure) for failure in list(trace.checks)[count:]}


def _length(arrays: list[Node], length: int | None) -> int:
    if not all(array.shape for array in arrays):
        raise ValueError("scan runs along axis 0 of `xs`, so none of it may be 0-d")
    sizes = [array.shape[0] for array in arrays] + ([] if length is None else [length])
    if (size := _one_size("axis 0 of `xs`, with `length`,", sizes)) < 0:
        raise ValueError(f"the length of a scan cannot be {size}")
    return size


def _carry_writes(trace: Trace, loop: Loop, touched: dict[Cell, Variable]) -> dict[Cell, Node]:
    """Makes a state of each older cell that the step writes, and puts the cells back as they were before the step.

    Where the step writes part of the caller's memory, a second state says which part. Those states are returned.
    """
    masks = {}
    for cell, marker in touched.items():
        if cell.node is not marker:
            loop.initial[marker], loop.following[marker] = marker.value, graph.reshape(cell.node, marker.shape)
            is_callers = cell.region or trace.batches  # vmap writes its rows back
            if is_callers and (mask := written_mask(marker, cell.node)):
                masks[cell] = state = loop.state(graph.full(marker.shape, False, bool_))
                loop.following[state] = graph.pointwise(operator.or_, state, mask)
        cell.node = marker.value
    return masks


def _scan(
    trace: Trace, step: Callable[..., Any], init: Any, xs: Any, reverse: bool, length: int | None
) -> tuple[Any, Any]:
    arrays, starts = _nodes(xs), _nodes(init)
    loop = Loop(_length(arrays, length), reverse)
    states, checks = [loop.state(start) for start in starts], len(trace.checks)
    with trace.scope() as touched:
        given = _refilled(xs, [loop.item(array) for array in arrays])
        items = [leaf._storage for leaf in tree.leaves(given) if leaf is not None]
        result = step(_refilled(init, states), given)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("the step of a scan must return a pair (carry, y)")
        pairs = zip(tree.leaves(init), tree.matching(init, result[0], "the carry that the step returns"))
        for state, new in zip(states, [new for old, new in pairs if old is not None]):
            loop.following[state] = value = as_node(new, state.dtype if is_number(new) else None)
            if (value.shape, value.dtype) != (state.shape, state.dtype):
                raise TypeError(
                    f"a carry starts as {state.dtype.name} of shape {state.shape}, "
                    f"but the step returns {value.dtype.name} of shape {value.shape}"
                )
        outputs = _nodes(result[1])
    if any(cell.written for cell in items):
        raise TraceError("the step of a scan may not write to its row of `xs`; return the new row as `y`")

    masks = _carry_writes(trace, loop, touched)
    worst = {}  # the worst outcome of each of the step's checks is carried too
    for failure, complaint in _checks_since(trace, checks).items():
        state = loop.state(graph.full((), 0, uint64))
        loop.following[state], worst[state] = graph.pointwise(Expr.maximum, state, failure), complaint
    finals, stacked = dict(loop.initial), [graph.full((0, *each.shape), 0, each.dtype) for each in outputs]
    if loop.length:
        finals, stacked = scans.close(loop, outputs)
    for cell, marker in touched.items():
        if cell in masks:
            whole = make_layout(marker.dtype, marker.shape)
            cell.node = overwritten(cell.node, whole, 0, finals[marker], finals[masks[cell]])
        else:
            cell.node = finals.get(marker, cell.node)
    for state, complaint in worst.items():
        trace.check(finals[state], complaint)
    return _refilled(init, [finals[state] for state in states]), _refilled(result[1], stacked)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    reverse: bool = False,
    length: int | None = None,
) -> tuple[Any, Any]:
    """Calls `step(carry, x) -> (carry, y)` along axis 0 of `xs`, and returns the last carry and the stacked `ys`.

    `ys[t]` belongs to `xs[t]` in either direction. `step` is traced and compiled once, whatever the length. With no
    `xs`, give `length`.

    >>> import einloom as el
    >>> el.scan(lambda total, x: (total + x, total), el.tensor(0), el.arange(1, 5))
    (tensor(10), tensor([0, 1, 3, 6]))
    """
    with tracing() as trace:
        return _scan(trace, step, init, xs, reverse, length)


def _vmap(
    trace: Trace,
    function: Callable[..., Any],
    in_dims: Any,
    out_dims: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    leaves = tree.leaves(args)
    mapped: dict[int, tuple[Node, int]] = {}
    for place, (leaf, dim) in enumerate(zip(leaves, tree.matching(args, in_dims, "`in_dims`", spread=True))):
        if dim is not None and leaf is not None:
            if is_number(leaf) or not (whole := node(leaf)).shape:
                raise ValueError("vmap cannot map over a number or a 0-d tensor; give it None in `in_dims`")
            mapped[place] = whole, axis_number(dim, len(whole.shape))
    size = _one_size("the mapped dimension", [whole.shape[dim] for whole, dim in mapped.values()])
    holes = {
        p: trace.placeholder(whole.shape[:dim] + whole.shape[dim + 1 :], whole.dtype)
        for p, (whole, dim) in mapped.items()
    }
    member, (axis,), checks = trace.placeholder((), uint64), make_axes([size]), len(trace.checks)
    batched: dict[Node, Node] = {holes[place]: moved_axis(whole, dim, 0) for place, (whole, dim) in mapped.items()}
    batched[member] = graph.formula([axis], ex.position(axis.index, uint64))
    with trace.scope((member, size)) as touched:
        given = {place: wrap(each) for place, each in holes.items()}
        result = function(*tree.refill(args, [given.get(place, leaf) for place, leaf in enumerate(leaves)]), **kwargs)
        outputs = _nodes(result)
        written = {place: node(tensor) for place, tensor in given.items() if tensor._storage.written}

    varying = dependents(graph.topological([cell.node for cell in touched], batched), batched)
    for cell, marker in touched.items():
        if cell.node in varying:
            cell.node = marker.value
            raise TraceError(
                "under vmap, a value that differs across the batch cannot be written to an unmapped tensor"
            )
        cell.node = marker.value if cell.node is marker else cell.node
    for failure, complaint in _checks_since(trace, checks).items():
        trace.check(
            graph.formula((), ex.reduce("max", [axis], [batch([failure], batched, size)[0][[axis.index]]])), complaint
        )

    def stacked(nodes: list[Node], dims: list[int]) -> list[Node]:
        wholes = batch(nodes, batched, size)
        return [moved_axis(whole, 0, axis_number(dim, len(whole.shape))) for whole, dim in zip(wholes, dims)]

    for place, value in written.items():
        mask = written_mask(holes[place], value)
        parts = [value] if mask is None else [value, mask]
        trace.write(from_dlpack(leaves[place]), *stacked(parts, [mapped[place][1]] * len(parts)))
    dims = zip(tree.leaves(result), tree.matching(result, out_dims, "`out_dims`", True))
    return _refilled(result, stacked(outputs, [dim for leaf, dim in dims if leaf is not None]))


def vmap(function: Callable[..., Any], in_dims: Any = 0, out_dims: Any = 0) -> Callable[..., Any]:
    """Maps a function over a dimension of its positional arguments, as one program.

    `in_dims` is one dimension for all arguments, or a tuple with one for each; None leaves an argument whole. Random
    draws differ across the batch.

    >>> import einloom as el
    >>> el.vmap(el.dot, in_dims=(0, None))(el.eye(2), el.tensor([3.0, 4.0]))
    tensor([3., 4.])
    """

    @functools.wraps(function, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        with tracing() as trace:
            return _vmap(trace, function, in_dims, out_dims, args, kwargs)

    return mapped
