"""Traces a function for one kind of call, and turns the trace into a Python function that only runs its plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from einloom.codegen.machine import host_target
from einloom.compiler.pipeline import make_plan
from einloom.compiler.plan import Plan
from einloom.compiler.target import Target
from einloom.core import tree
from einloom.core.layout import span_of
from einloom.core.offload import load_on_gpu, plan_on_gpu
from einloom.core.packed import packed
from einloom.core.script import MISS, Number
from einloom.core.temporaries import Copied
from einloom.core.tensor import Tensor, concrete, over
from einloom.core.trace import Cell, Trace
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.graph import Node
from einloom.ir.index import Index
from einloom.runtime import runner
from einloom.runtime.buffers import before_write
from einloom.runtime.cuda.memory import allocator_on
from einloom.runtime.device import CPU, Device
from einloom.runtime.executable import Argument, load


@dataclass
class Recording:
    """A finished trace. `proxies` are the traced tensors that stood for the arguments."""

    trace: Trace
    result: Any
    proxies: Sequence[Any]

    def __post_init__(self) -> None:
        self.results: dict[Any, Node] = {}
        self.after: list[str] = []
        self.built: dict[int, str] = {}
        self.returned = self.source_of(self.result)

    def result_name(self, key: Any, node: Node) -> str:
        self.results.setdefault(key, node)
        return self.built.setdefault(id(key), f"r{len(self.results) - 1}")

    def source_of(self, value: Any) -> str:
        """An expression that rebuilds part of the result."""
        name = self.trace.script.constant
        if type(value) is Number:
            return value.name
        if type(value) is Copied:
            return f"{name(value.array)}.copy('K')"
        if isinstance(value, Tensor) and isinstance(value._storage, Cell):
            if id(value) not in self.built:
                self.built[id(value)] = self.tensor_source(value)
            return self.built[id(value)]
        if (found := tree.branches(value)) is None:
            return name(value)
        children = [self.source_of(child) for child in found[1]]
        if type(value) is dict:
            return "{" + "".join(f"{name(key)}: {child}, " for key, child in zip(found[0], children)) + "}"
        items = "".join(f"{child}, " for child in children)
        if type(value) is tuple:
            return f"({items})"
        return f"[{items}]" if type(value) is list else f"{name(tree.maker(value))}([{items}])"

    def tensor_source(self, tensor: Tensor) -> str:
        name, layout = self.trace.script.constant, tensor._layout
        if (own := tensor._storage.region) and own.owner._layout is layout and tensor._offset == -layout.lowest:
            return own.source
        cell, offset = self.trace.locate(tensor)
        if region := cell.region:
            memory = f"{name(span_of)}({region.source}._array, {region.shift}, {region.end - region.start})"
        else:
            memory = self.result_name(cell, cell.node)
        if isinstance(offset, Index):
            offset = f"int({self.result_name(offset, graph.formula((), ex.position(offset)))})"
        made = f"t{len(self.after)}"
        if not region and layout.is_contiguous and layout.shape == cell.node.shape:
            self.after.append(
                f"{made} = {name(object.__new__)}({name(Tensor)}); {made}._layout = {name(layout)}; "
                f"{made}._array = {made}._storage = {memory}; {made}._offset = 0"
            )
        else:
            self.after.append(f"{made} = {name(over)}({name(layout)}, {memory}, {offset})")
        return made

    def inputs(self) -> list[tuple[Node, Argument, str]]:
        """Each input of the plan, how the runner takes it, and the expression that supplies it."""
        found: list[tuple[Node, Argument, str]] = []
        writes = any(cell.written for cell in self.trace.regions)
        for cell in self.trace.regions:
            region = cell.region
            assert region is not None
            flags = runner.WRITTEN if cell.written else 0
            if writes and region.is_argument:  # with no write, no overlap matters
                flags |= runner.CHANGES
            argument = Argument(runner.ARRAY, region.shift, region.end - region.start, flags)
            found.append((region.input, argument, f"{region.source}._array"))
        for node, number in self.trace.numbers.values():
            kind = runner.FLOAT if node.dtype.is_floating_point else runner.INTEGER
            found.append((node, Argument(kind), number.name))
        return found

    def program(self) -> tuple[list[Node], list[Node], dict[Node, Node], list[Node]]:
        """The inputs, the results, the new values of inputs, and the checks."""
        trace, updates, count = self.trace, self.trace.updates(), len(self.results)
        nodes = trace.resolved([*self.results.values(), *updates.values(), *trace.checks])
        new_values, checks = nodes[count : count + len(updates)], nodes[count + len(updates) :]
        return [node for node, _, _ in self.inputs()], nodes[:count], dict(zip(updates, new_values)), checks

    def plan(self, target: Target) -> Plan:
        if target.is_gpu:
            return plan_on_gpu(target, *self.program(), [node for node, _ in self.trace.numbers.values()])
        regions = [cell.region for cell in self.trace.regions if cell.region and not cell.written]
        return make_plan(target, *self.program(), {region.input for region in regions if region.is_steady})

    def result_devices(self) -> list[Device]:
        return [key.device if isinstance(key, Cell) else CPU for key in self.results]

    def loaded(self) -> tuple[Callable[..., Any], list[str]]:
        """The function that runs the plan, and an expression for each of its inputs."""
        inputs, name = self.inputs(), self.trace.script.constant
        arguments, sources = [argument for _, argument, _ in inputs], [source for _, _, source in inputs]
        if self.trace.device is not CPU:
            given = [cell.device for cell in self.trace.regions] + [CPU] * len(self.trace.numbers)
            run = load_on_gpu(self.trace.device, [*given, *self.result_devices()], arguments, *self.program())
            return partial(run, list(self.trace.checks.values())), sources
        plan = self.plan(host_target())
        for number, packing in plan.packed:
            sources.append(f"{name(packed)}({sources[number]}, {name(packing)}, {arguments[number].shift})")
            arguments.append(Argument())
        return load(plan, arguments), sources

    def compile(self, guards: list[str]) -> Callable[..., Any]:
        """A function of the call's leaves. It returns MISS, having done nothing, if this version does not apply."""
        script, name, complaints = self.trace.script, self.trace.script.constant, list(self.trace.checks.values())
        run, sources = self.loaded()
        for cell in self.trace.regions:
            if cell.written and (region := cell.region) and (region.is_argument or region.is_steady):
                script.lines.append(f"{name(before_write)}({region.source}._array)")

        def failed(status: Any, *leaves: Any) -> Any:
            if isinstance(status, tuple):
                raise complaints[status[0]](status[1])
            for leaf in leaves:
                if isinstance(leaf, Tensor):
                    concrete(leaf)
            return MISS

        for place, (node, device) in enumerate(zip(self.results.values(), self.result_devices())):
            script.lines.append(f"r{place} = {name(allocator_on(device, node.shape, node.dtype.numpy))}()")
        arguments = [*sources, *(f"r{place}" for place in range(len(self.results)))]
        leaves = "".join(f", a{place}" for place in range(len(self.proxies)))
        script.lines += [
            f"status = {name(run)}({', '.join(arguments)})",
            f"if status is not None: return {name(failed)}(status{leaves})",
            *self.after,
            f"return {self.returned}",
        ]
        self.trace.release()
        return script.function(len(self.proxies), guards)
