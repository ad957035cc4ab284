"""`torch.compile(model, backend="einloom")`.

AOTAutograd gives a graph of ATen operators for the forward pass, and one for the backward pass. Each runs as one
program, or as several with the operators that einloom lacks in between.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule, Node, map_arg

from einloom.aten import OPERATORS
from einloom.core.dispatch import Dispatcher
from einloom.core.tensor import Tensor, TraceError
from einloom.interop import nodes
from einloom.interop.memory import borrow, hand_over
from einloom.interop.partition import partition
from einloom.ir.dtype import uint64
from einloom.ops.cast import to
from einloom.ops.create import zeros
from einloom.ops.random import Generator

Values = dict[Node, Any]

# Outside the core set, but PyTorch can write them in it.
_ALSO_DECOMPOSED = """
    _batch_norm_with_update_functional _batch_norm_no_update batch_norm_backward grid_sampler_2d mish_backward
    new_empty_strided bucketize addmv narrow_copy permute_copy unbind_copy view_copy
"""
_logged: set[str] = set()


class _Refused(Exception):
    """Tracing found a node that einloom cannot run. The arguments are the node and the reason."""


def _run_in_pytorch(node: Node, values: Values) -> None:
    function: Any = node.target
    values[node] = function(*map_arg(node.args, values.__getitem__), **map_arg(node.kwargs, values.__getitem__))


class Left:
    """An operator that is left to PyTorch."""

    def __init__(self, node: Node, reason: str) -> None:
        self.nodes = [node, *_items(node)]
        if (name := nodes.name_of(node)) not in _logged:
            _logged.add(name)
            logging.getLogger("einloom").warning("%s runs in PyTorch, because %s", name, reason)

    def __call__(self, values: Values) -> None:
        for node in self.nodes:
            _run_in_pytorch(node, values)


class Program:
    """A run of nodes, compiled for each combination of sizes that it meets.

    It gives fresh tensors, and PyTorch makes the views of those and of the inputs, so they alias as they do eagerly.
    """

    def __init__(self, members: Sequence[Node]) -> None:
        self.nodes, inside = members, set(members)
        needed = {node for node in members if not inside.issuperset(node.users)}
        for node in reversed(members):
            if node in needed and nodes.is_view(node):
                needed.update(node.all_input_nodes)
        self.views = [node for node in members if node in needed and nodes.is_view(node)]
        self.results = [node for node in members if node in needed and not nodes.is_view(node)]
        computed = set(self.results).union(filter(nodes.is_write, members))
        for node in reversed(members):
            if node in computed:
                computed.update(node.all_input_nodes)
        self.traced = [node for node in members if node in computed]
        self.inputs = list({each: None for node in self.traced for each in node.all_input_nodes if each not in inside})
        self.is_random = any(map(nodes.is_random, self.traced))
        self.dispatch = Dispatcher(self.trace, guarded=False)

    def trace(self, *arguments: Any) -> list[Any]:
        values, generator = dict(zip(self.inputs, arguments)), None
        if self.is_random:
            generator = Generator(0)
            generator.key, generator.draws = to(arguments[-1], uint64), zeros((), dtype=uint64)
        for node in self.traced:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            try:
                values[node] = nodes.evaluate(node, args, kwargs, generator)
            except (TraceError, TypeError, ValueError, IndexError, ArithmeticError) as error:
                # If the call itself is at fault, PyTorch says so in the words that its users know.
                raise _Refused(node, f"einloom refused this call ({str(error).partition(': ')[0]})") from error
        return [values[node] for node in self.results]

    def __call__(self, values: Values) -> None:
        if self.traced:
            given = [values[node] for node in self.inputs]
            if self.is_random:  # a seed from PyTorch's generator, so that `torch.manual_seed` decides all
                given.append(torch.empty((), dtype=torch.int64, device="cpu").random_())
            results = self.dispatch(tuple([borrow(x) if isinstance(x, torch.Tensor) else x for x in given]), {})
            values.update(zip(self.results, [hand_over(x) if isinstance(x, Tensor) else x for x in results]))
        for node in self.views:
            _run_in_pytorch(node, values)


Step = Left | Program


def _items(node: Node) -> list[Node]:
    """The nodes that take a node's results apart."""
    return [each for user in node.users if nodes.is_item(user) for each in (user, *_items(user))]


def _steps(members: Sequence[Node], obstacle: Callable[[Node], str | None]) -> list[Step]:
    steps: list[Step] = []
    reasons = {node: obstacle(node) for node in members if not nodes.is_item(node)}
    for reason, run in groupby(reasons, reasons.get):
        if reason is None:
            steps.append(Program([each for node in run for each in (node, *_items(node))]))
        else:
            steps += [Left(node, reason) for node in run]
    return steps


class Compiled:
    """A graph as a function of a list of PyTorch's tensors. It empties the list, so that each can be freed early."""

    def __init__(self, module: GraphModule, examples: Sequence[Any] = ()) -> None:
        self._boxed_call = True  # on the instance, where the wrappers that AOTAutograd adds will copy it from
        graph = module.graph
        for node in filter(nodes.is_write, graph.nodes):
            node.replace_all_uses_with(node.args[0])
        self.inputs, self.output = graph.find_nodes(op="placeholder"), graph.output_node()
        self.constants = {node: attrgetter(node.target)(module) for node in graph.find_nodes(op="get_attr")}
        self.schedule = self.scheduled(_steps([n for n in graph.nodes if n.op == "call_function"], nodes.obstacle))

    def scheduled(self, steps: list[Step]) -> list[tuple[Step, set[Node]]]:
        """Each step, with the values that nothing needs after it."""
        schedule, live = [], set(self.output.all_input_nodes)
        for step in reversed(steps):
            used = {each for node in step.nodes for each in (node, *node.all_input_nodes)}
            schedule.append((step, used - live))
            live |= used
        return schedule[::-1]

    def __call__(self, arguments: list[Any]) -> Any:
        values = self.constants | dict(zip(self.inputs, arguments))
        arguments.clear()
        schedule, place = self.schedule, 0
        while place < len(schedule):
            step, spent = schedule[place]
            try:
                step(values)
            except _Refused as refused:  # nothing of the step has run, so it can be split
                node, reason = refused.args
                steps = [each for each, _ in schedule]
                source = node.all_input_nodes[0] if nodes.is_item(node) else node
                steps[place : place + 1] = _steps(step.nodes, {source: reason}.get)
                schedule = self.schedule = self.scheduled(steps)
                continue
            place += 1
            if place < len(schedule):
                values = {node: value for node, value in values.items() if node not in spent}
        return map_arg(self.output.args[0], values.__getitem__)


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's core decompositions, less those of the operators that einloom has whole.

    That leaves out the one for attention, which must never be used: it gives wrong gradients.
    """
    others = get_decompositions([getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED.split()])
    table = {**core_aten_decompositions(), **others}
    return {op: rule for op, rule in table.items() if op.name().partition("::")[2].partition(".")[0] not in OPERATORS}


def backend(module: GraphModule, examples: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Compiles a graph from TorchDynamo. Inductor's `mode` and `options` mean nothing here, and are ignored."""
    compiler = aot_autograd(
        fw_compiler=Compiled,
        decompositions=decompositions(),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    return compiler(module, examples)
