"""The pure graph: each node is an immutable array, defined by a formula over its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from einloom.ir import expr as ex
from einloom.ir.dtype import DType, bool_
from einloom.ir.expr import Expr, Load, Reduce
from einloom.ir.index import Axis, Conditions, Index, indices, make_axes, ravel, undecided, unravel, volume
from einloom.ir.interned import Interned
from einloom.ir.rewrite import Rewriter, moved, substitute

Shape = tuple[int, ...]
CUSTOM, TWIN = -1, -2  # names of variables that give a value another derivative


class Node(Interned):
    shape: Shape
    dtype: DType
    sources: tuple[Node, ...] = ()
    is_steady = False

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    def __getitem__(self, index: Iterable[Index]) -> Expr:
        return ex.load(self, index)

    def with_sources(self, new: Callable[[Node], Node]) -> Node:
        """This node, computed from `new(source)` in place of each source."""
        return self

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.dtype.name}{list(self.shape)}>"


def _sources(exprs: Iterable[Expr]) -> tuple[Node, ...]:
    return tuple(dict.fromkeys([load.source for load in ex.loads(exprs)]))


def _redirect(new: Callable[[Node], Node]) -> Rewriter:
    return Rewriter(on_load=lambda load: new(load.source)[load.index])


@dataclass(eq=False, repr=False)
class Input(Node):
    """A row-major array that the caller supplies. `name` tells inputs apart."""

    name: int | tuple[int, ...]
    shape: Shape
    dtype: DType


@dataclass(eq=False, repr=False)
class Formula(Node):
    """`out[axes] = expr`, rounded to `dtype`. Only the root of `expr` may be a reduction.

    The axes are numbered from 0 and the reduced axes follow on, so equal formulas are one node.
    """

    axes: tuple[Axis, ...]
    expr: Expr
    dtype: DType

    def __post_init__(self) -> None:
        self.shape = tuple([axis.extent for axis in self.axes])
        self.sources = _sources([self.expr])

    def with_sources(self, new: Callable[[Node], Node]) -> Node:
        return Formula(self.axes, _redirect(new)(self.expr), self.dtype)


@dataclass(eq=False, repr=False)
class Scatter(Node):
    """`base`, after `out[index] = value` (or `+=`) at each point of `axes`, in row-major order."""

    base: Node
    axes: tuple[Axis, ...]
    index: tuple[Index, ...]
    value: Expr
    conditions: Conditions
    accumulate: bool

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.base.shape, self.base.dtype
        self.exprs = (self.value, *(expr for index in self.index + self.conditions for expr in index.lookups))
        self.sources = tuple(dict.fromkeys((self.base, *_sources(self.exprs))))

    def with_sources(self, new: Callable[[Node], Node]) -> Node:
        to = _redirect(new)
        index, conditions = to.indices(self.index), to.indices(self.conditions)
        return Scatter(new(self.base), self.axes, index, to(self.value), conditions, self.accumulate)

    def writing(self, base: Node, value: Expr) -> Node:
        """The same writes, of another value to another base."""
        return Scatter(base, self.axes, self.index, value, self.conditions, self.accumulate)


@dataclass(eq=False, repr=False)
class Variable(Node):
    """A node that has the elements of `value` and the derivative of `carrier`.

    With one node for both, its `name` lets a derivative be taken by this use of the value alone. With two, it is a
    custom derivative, and the carrier itself is never computed. A carrier named `TWIN` is the same function written
    as a scatter, which only reverse mode prefers.
    """

    value: Node
    carrier: Node
    name: int

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.value.shape, self.value.dtype
        self.sources = tuple(dict.fromkeys((self.value, self.carrier)))

    def with_sources(self, new: Callable[[Node], Node]) -> Node:
        return Variable(new(self.value), new(self.carrier), self.name)


@dataclass(eq=False, repr=False)
class Scan(Node):
    """A loop of `length` steps, read through `Result` nodes.

    `operands` are `carries` initial states, then `items` arrays that give one row to each step, then arrays that
    every step sees whole. The body is a closed graph over `parameters`, one for each operand. Its `outputs` are
    the next states, then rows to stack.
    """

    outputs: tuple[Node, ...]
    operands: tuple[Node, ...]
    carries: int
    items: int
    length: int
    reverse: bool

    def __post_init__(self) -> None:
        self.shape, self.dtype, self.sources = (), bool_, tuple(dict.fromkeys(self.operands))
        self.rows = range(self.carries, self.carries + self.items)
        self.parameters = tuple(
            Input(place, operand.shape[place in self.rows :], operand.dtype)
            for place, operand in enumerate(self.operands)
        )

    @property
    def results(self) -> list[Result]:
        return [Result(self, place) for place in range(len(self.outputs))]

    def with_outputs(self, outputs: tuple[Node, ...]) -> Scan:
        return Scan(outputs, self.operands, self.carries, self.items, self.length, self.reverse)

    def with_sources(self, new: Callable[[Node], Node]) -> Node:
        operands = tuple(map(new, self.operands))
        return Scan(self.outputs, operands, self.carries, self.items, self.length, self.reverse)


@dataclass(eq=False, repr=False)
class Result(Node):
    """A final state of a scan, or one of its stacked outputs."""

    scan: Scan
    place: int

    def __post_init__(self) -> None:
        output = self.scan.outputs[self.place]
        self.shape = output.shape if self.place < self.scan.carries else (self.scan.length, *output.shape)
        self.dtype, self.sources = output.dtype, (self.scan,)

    def with_sources(self, new: Callable[[Node], Node]) -> Node:
        return Result(cast(Scan, new(self.scan)), self.place)


@dataclass(eq=False, repr=False)
class Host(Node):
    """What `function(operand, out, *options)` writes to `out`, in NumPy.

    The function must treat all leading axes as a batch. It has no derivative, unless it is linear and names another
    such function as its `transpose`.
    """

    function: Callable[..., None]
    operand: Node
    options: tuple[Any, ...]
    shape: Shape
    dtype: DType

    def __post_init__(self) -> None:
        self.sources = (self.operand,)

    def with_sources(self, new: Callable[[Node], Node]) -> Node:
        return Host(self.function, new(self.operand), self.options, self.shape, self.dtype)


def is_reduction(node: Node) -> bool:
    return isinstance(node, Formula) and isinstance(node.expr, Reduce)


def formula(axes: Sequence[Axis], expr: Expr, dtype: DType | None = None) -> Node:
    """The node `out[axes] = expr`, for any distinct axes."""
    dtype = dtype or expr.dtype
    loops = (*axes, *(expr.over if isinstance(expr, Reduce) else ()))
    numbered = make_axes([axis.extent for axis in loops])
    own = numbered[: len(axes)]
    if not volume(own):
        return Formula(own, ex.const(0, dtype.compute), dtype)
    expr = substitute(expr, loops, indices(numbered))
    if isinstance(expr, Load) and expr.index == indices(own):
        whole = expr.source
        if whole.dtype is dtype and whole.shape == tuple(axis.extent for axis in own):
            return whole
    return Formula(own, expr, dtype)


def scatter(
    base: Node,
    axes: Sequence[Axis],
    index: Iterable[Index],
    value: Expr,
    conditions: Iterable[Index] = (),
    accumulate: bool = False,
) -> Node:
    axes = [axis for axis in axes if axis.extent != 1]
    numbered = make_axes([axis.extent for axis in axes])
    to = Rewriter(moved(axes, indices(numbered)))
    open_conditions = undecided(to.indices(conditions))
    if open_conditions is None or not volume(axes) or not base.size:
        return base
    return Scatter(base, numbered, to.indices(index), to(value), open_conditions, accumulate)


def full(shape: Sequence[int], value: float, dtype: DType) -> Node:
    return formula(make_axes(shape), ex.const(value, dtype).cast(dtype.compute), dtype)


def pointwise(function: Callable[..., Expr], *nodes: Node, dtype: DType | None = None) -> Node:
    """`function` of the elements of nodes that have one shape."""
    axes = make_axes(nodes[0].shape)
    return formula(axes, function(*(node[indices(axes)] for node in nodes)), dtype or nodes[0].dtype)


def convert(node: Node, dtype: DType) -> Node:
    return pointwise(lambda x: x.cast(dtype.compute), node, dtype=dtype)


def reshape(node: Node, shape: Shape) -> Node:
    if node.shape == shape:
        return node
    axes = make_axes(shape)
    return formula(axes, node[unravel(ravel(indices(axes), shape), node.shape)], node.dtype)


def topological(roots: Iterable[Node], leaves: Container[Node] = ()) -> list[Node]:
    """The roots and all that they depend on, sources first. The sources of `leaves` are not followed."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if node not in leaves:
                stack += [(source, False) for source in reversed(node.sources)]
    return order


def replace(roots: Sequence[Node], replacements: Mapping[Node, Node], keep_variables: bool = True) -> list[Node]:
    """The roots, computed from other nodes of the same shapes and dtypes."""
    new = dict(replacements)
    for node in topological(roots, replacements):
        if node in new:
            continue
        if isinstance(node, Variable) and not keep_variables:
            new[node] = new[node.value]
        else:
            changed = any(new[source] is not source for source in node.sources)
            new[node] = node.with_sources(new.__getitem__) if changed else node
    return [new[root] for root in roots]
