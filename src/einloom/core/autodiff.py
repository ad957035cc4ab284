"""`grad`, `value_and_grad`, `vjp` and `jvp`: the graph's derivatives, offered on functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from einloom.core import names, opened, tree
from einloom.core.convert import is_array, operand
from einloom.core.eager import EagerTrace, tracing
from einloom.core.formula import element, is_number, node, wrap
from einloom.core.kind import restored, stored
from einloom.core.state import Parameterised, ParameterName
from einloom.core.tensor import Tensor, TraceError, active, from_array
from einloom.core.trace import Trace, current
from einloom.ir import graph
from einloom.ir.dtype import DType
from einloom.ir.graph import Input, Node, Shape
from einloom.transforms.derivative import pull_back, push_forward


def as_node(value: Any, dtype: DType | None = None) -> Node:
    """The node for a tensor, an array or a number."""
    return graph.formula((), element(value, (), dtype), dtype) if is_number(value) else node(value)


def _zeros_if_none(found: Node | None, like: Node) -> Tensor:
    return wrap(found or graph.full(like.shape, 0, like.dtype))


class _Variables:
    """The arguments to differentiate by.

    A module is passed as it is, and each of its parameters reads as a variable while the function runs.
    """

    def __init__(self, primals: Any) -> None:
        self.given, self.primals = primals, stored(primals)
        self.nodes: dict[tuple[int, Any], Node] = {}  # by the leaf's place, and for a module the parameter
        self.leaves = tree.leaves(self.primals)
        self.undo, self.depth = ExitStack(), len(current().scopes)

    def call(self, function: Callable[..., Any]) -> Any:
        with self.undo:
            return function(*self.refilled([self.stand_in(*pair) for pair in enumerate(self.leaves)]))

    def refilled(self, leaves: list[Any]) -> Any:
        return restored(self.given, tree.refill(self.primals, leaves))

    def stand_in(self, place: int, leaf: Any) -> Any:
        if isinstance(leaf, Parameterised):
            for _, parameter in leaf.trained_parameters():
                self.undo.enter_context(opened.when_closed(parameter, functools.partial(self.mark, place, parameter)))
        if leaf is None or isinstance(leaf, Parameterised):
            return leaf
        if not (is_number(leaf) or is_array(leaf) or isinstance(leaf, np.generic)):
            raise TypeError(f"cannot differentiate by {type(leaf).__name__}; close over it, or leave it out of argnums")
        if not opened.is_open(leaf):
            made = wrap(self.variable((place, None), as_node(leaf)))
            return names.renamed(made, leaf.names) if names.is_named(leaf) else made

        def fill(shape: Shape, fan_in: int) -> Tensor:
            opened.close(leaf, shape, fan_in)
            return self.stand_in(place, leaf)

        return opened.new(fill)

    def variable(self, key: tuple[int, Any], primal: Node) -> Node:
        if not primal.dtype.is_floating_point:
            raise TypeError(f"cannot differentiate by a value of dtype {primal.dtype.name}; it must be floating-point")
        self.nodes[key] = current().variable(primal)
        return self.nodes[key]

    def mark(self, place: int, parameter: Tensor) -> None:
        if parameter.dtype.is_floating_point:
            with current().outside(self.depth):  # an open parameter may take its shape inside a scan
                variable = self.variable((place, id(parameter)), node(parameter))
                self.undo.enter_context(current().reading_as(parameter, variable))

    def parameters(self, place: int) -> dict[str, tuple[int, Any]]:
        """The key of each parameter of a module that has taken its shape."""
        keys: dict[str, tuple[int, Any]] = {}
        for name, parameter in self.leaves[place].named_parameters():
            if (place, id(parameter)) in self.nodes:
                label = ParameterName(name)
                label.parameter = parameter
                keys[label] = (place, id(parameter))
        return keys

    def gradients(self, found: Sequence[Node | None]) -> Any:
        by_key = {key: _zeros_if_none(each, variable) for (key, variable), each in zip(self.nodes.items(), found)}
        return self.refilled(
            [
                {name: by_key[key] for name, key in self.parameters(place).items()}
                if isinstance(leaf, Parameterised)
                else by_key.get((place, None))
                for place, leaf in enumerate(self.leaves)
            ],
        )

    def seeds(self, tangents: Any) -> dict[Node, Node]:
        seeds = {}
        for place, tangent in enumerate(tree.matching(self.primals, stored(tangents), "`tangents`")):
            given = {(place, None): tangent}
            if isinstance(self.leaves[place], Parameterised):
                given = {key: tangent[name] for name, key in self.parameters(place).items()}
            for key, value in given.items():
                if key in self.nodes:
                    seeds[self.nodes[key]] = _seed(value, self.nodes[key], "tangent")
        return seeds


def _seed(value: Any, like: Node, what: str) -> Node:
    seed = as_node(value, like.dtype)
    if seed.shape != like.shape:
        raise ValueError(f"a {what} has shape {seed.shape}, but its value has shape {like.shape}")
    return graph.convert(seed, like.dtype)


def _split_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("with has_aux=True, the function must return a pair (value, aux)")
    return (result[0], result[1]) if has_aux else (result, None)


@functools.lru_cache(16)
def _gradient_nodes(output: Node, inputs: tuple[Node, ...]) -> list[Node | None]:
    """Outside `jit`, each step of a training loop records the same interned graph."""
    return pull_back([(output, graph.full(output.shape, 1, output.dtype))], inputs)


def _differentiate(
    function: Callable[..., Any],
    argnums: int | Sequence[int],
    has_aux: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[Any, Any, Any]:
    places = [argnums] if isinstance(argnums, int) else list(argnums)
    if len({place % len(args) for place in places if -len(args) <= place < len(args)}) < len(places):
        raise ValueError(f"argnums={argnums} must name distinct arguments among the {len(args)} positional ones")
    variables = _Variables(tuple(args[place] for place in places))

    def with_the_others(*chosen: Any) -> Any:
        given = [operand(arg) if is_array(arg) else arg for arg in args]
        for place, argument in zip(places, chosen):
            given[place] = argument
        return function(*given, **kwargs)

    value, aux = _split_aux(variables.call(with_the_others), has_aux)
    if (
        not isinstance(value, Tensor | float)
        or (output := as_node(value)).size != 1
        or not output.dtype.is_floating_point
    ):
        found = f"{value.dtype.name} of shape {value.shape}" if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"grad needs a function that returns one floating-point number, not {found}; see einloom.vjp")
    gradients = variables.gradients(_gradient_nodes(output, tuple(variables.nodes.values())))
    return value, aux, gradients[0] if isinstance(argnums, int) else gradients


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that returns `(value, grads)`, or `((value, aux), grads)` with `has_aux`.

    The gradient has the structure of its argument. That of a module is a dict keyed like `named_parameters()`.
    """

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        with tracing():
            value, aux, gradients = _differentiate(function, argnums, has_aux, args, kwargs)
            return ((value, aux) if has_aux else value), gradients

    return differentiated


def grad(function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that returns the gradient of `function`, or `(grads, aux)` with `has_aux`.

    >>> import einloom as el
    >>> el.grad(lambda x: (x * x).sum())(el.tensor([1.0, 2.0]))
    tensor([2., 4.])
    """

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        with tracing():
            _, aux, gradients = _differentiate(function, argnums, has_aux, args, kwargs)
            return (gradients, aux) if has_aux else gradients

    return differentiated


def jvp(function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False) -> Any:
    """`(function(*primals), its derivative along tangents)`, and then `aux` with `has_aux`."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes the primals and the tangents as tuples, with one item for each argument")
    with tracing():
        variables = _Variables(tuple(primals))
        result, aux = _split_aux(variables.call(function), has_aux)
        outputs = [as_node(leaf) for leaf in tree.leaves(stored(result))]
        found = push_forward(outputs, variables.seeds(tuple(tangents)))
        change = restored(result, tree.refill(stored(result), map(_zeros_if_none, found, outputs)))
        return (result, change, aux) if has_aux else (result, change)


def _snapshot(trace: EagerTrace, nodes: list[Node]) -> tuple[list[Node], dict[Node, Tensor]]:
    """The graph, and a copy of each of its inputs: they may be overwritten before a pullback needs them."""
    nodes = trace.resolved(nodes)
    inputs = [each for each in graph.topological(nodes) if isinstance(each, Input)]
    return nodes, dict(zip(inputs, map(from_array, trace.run(inputs, {}))))


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> Any:
    """`(function(*primals), pullback)`, and then `aux` with `has_aux`.

    `pullback(cotangent)` takes a value shaped like the result, and returns a tuple with one gradient for each primal.
    """
    outermost = active.get() is None
    with tracing() as trace:
        variables = _Variables(primals)
        result, aux = _split_aux(variables.call(function), has_aux)
        outline = tree.map_leaves(lambda _: None, stored(result))
        count = len(tree.leaves(outline))
        nodes = [*map(as_node, tree.leaves(stored(result))), *variables.nodes.values()]
        copies: dict[Node, Tensor] = {}
        if outermost:
            assert isinstance(trace, EagerTrace)
            nodes, copies = _snapshot(trace, nodes)
    home: Trace | None = None if outermost else trace

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        if home is not None and active.get() is not home:
            raise TraceError("a pullback that was made under a transform must be called under it too")
        with tracing():
            here = graph.replace(nodes, {old: node(copy) for old, copy in copies.items()})
            given = zip(here[:count], tree.matching(outline, stored(cotangent), "the cotangent"))
            seeds = [(out, _seed(value, out, "cotangent")) for out, value in given if out.dtype.is_floating_point]
            return variables.gradients(pull_back(seeds, here[count:]))

    return (result, pullback, aux) if has_aux else (result, pullback)
