"""Transforms outside `jit`: record the same graph, and run its pending part whenever Python reads a value."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from einloom.codegen.machine import host_target
from einloom.compiler.pipeline import make_plan
from einloom.core.layout import Layout, span_of
from einloom.core.offload import load_on_gpu
from einloom.core.tensor import Tensor, active, become, over
from einloom.core.trace import Cell, Trace
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.graph import Input, Node
from einloom.ir.index import Index
from einloom.runtime import runner
from einloom.runtime.buffers import Array, before_write
from einloom.runtime.cuda.memory import DeviceArray, allocator_on
from einloom.runtime.device import CPU, Device
from einloom.runtime.executable import Argument, load


@lru_cache(256)
def _compiled(
    inputs: tuple[Node, ...],
    arguments: tuple[Argument, ...],
    results: tuple[Node, ...],
    updates: tuple[tuple[Node, Node], ...],
    checks: tuple[Node, ...],
    device: Device,
    devices: tuple[Device, ...],
) -> Callable[..., Any]:
    """Nodes are interned, so recording the same operations again finds the same plan."""
    if device is not CPU:
        return load_on_gpu(device, devices, arguments, inputs, results, dict(updates), checks)
    return load(make_plan(host_target(), inputs, results, dict(updates), checks), arguments)


class EagerTrace(Trace):
    is_eager = True

    def __init__(self) -> None:
        super().__init__()
        self.made: list[weakref.ref[Tensor]] = []
        self.known: dict[Node, Any] = {}

    def tensor(self, layout: Layout, cell: Cell, offset: Index | int = 0) -> Tensor:
        made = super().tensor(layout, cell, offset)
        self.made.append(weakref.ref(made))
        return made

    def alive(self) -> list[Tensor]:
        """The tensors of this trace that Python still holds."""
        self.made = [reference for reference in self.made if reference() is not None]
        tensors = [tensor for reference in self.made if (tensor := reference()) is not None]
        return [tensor for tensor in tensors if isinstance(tensor._storage, Cell) and tensor._storage.depth == 0]

    def sources(self) -> dict[Node, tuple[Argument, Any]]:
        """Every node whose value is at hand, and how the runner takes it."""
        found: dict[Node, tuple[Argument, Any]] = {node: (Argument(), array) for node, array in self.known.items()}
        for cell in self.regions:
            assert cell.region is not None
            found[cell.region.input] = Argument(shift=cell.region.shift), cell.region.owner._array
        for node, number in self.numbers.values():
            found[node] = Argument(runner.FLOAT), number
        return found

    def run(self, results: Sequence[Node], updates: dict[Node, Node], homes: Sequence[Device] = ()) -> list[Any]:
        """An array for each result: on its device in `homes`, or else where the program runs."""
        homes = homes or [self.device] * len(results)
        checks, sources = list(self.checks), self.sources()
        roots = self.resolved([*results, *updates.values(), *checks])
        used = [node for node in graph.topological([*updates, *roots], sources) if node in sources]
        inputs = used
        if self.known:  # number the inputs afresh, so that each turn of a Python loop finds the same plan
            inputs = [Input(place, node.shape, node.dtype) for place, node in enumerate(used)]
            roots = graph.replace(roots, dict(zip(used, inputs)))
        targets = [inputs[used.index(node)] for node in updates]
        first, last = len(results), len(results) + len(updates)
        arguments = tuple([sources[node][0] for node in used])
        program = tuple(roots[:first]), tuple(zip(targets, roots[first:last])), tuple(roots[last:])
        if self.device is CPU:
            run = _compiled(tuple(inputs), arguments, *program, CPU, ())
        else:
            given = [self.device if type(sources[node][1]) is DeviceArray else CPU for node in used]
            run = _compiled(tuple(inputs), arguments, *program, self.device, (*given, *homes))
            run = partial(run, list(self.checks.values()))
        arrays = [allocator_on(home, node.shape, node.dtype.numpy)() for node, home in zip(results, homes)]
        for node in updates:
            before_write(sources[node][1])
        if failure := run(*(sources[node][1] for node in used), *arrays):
            raise self.checks[checks[failure[0]]](failure[1])
        self.checks.clear()
        return arrays

    def compute(self, homes: dict[Node, Device]) -> None:
        if pending := [node for node in homes if node not in self.known]:
            self.known.update(zip(pending, self.run(pending, {}, [homes[node] for node in pending])))

    def value_of(self, tensor: Tensor) -> Array:
        if self.scopes:
            return super().value_of(tensor)
        node = self.read(tensor)
        # Whatever Python holds is computed with it, so that a later read does not start from the beginning.
        held = [self.locate(other)[0] for other in self.alive()]
        self.compute({node: tensor.device} | {c.node: c.device for c in held if not isinstance(c.node, Input)})
        found = self.known[node]
        values = found.to_host() if type(found) is DeviceArray else found.view()
        values.flags.writeable = False  # a write to it would bypass the graph
        return values

    def finish(self) -> None:
        """Runs what is pending, and makes every tensor that outlives the trace an ordinary one."""
        tensors = self.alive()
        places = [self.locate(tensor) for tensor in tensors]
        cells = list(dict.fromkeys(cell for cell, _ in places if cell.region is None))
        offsets = [graph.formula((), ex.position(offset)) for _, offset in places if isinstance(offset, Index)]
        homes = [cell.device for cell in cells] + [CPU] * len(offsets)
        arrays = self.run([*(cell.node for cell in cells), *offsets], self.updates(), homes)
        memories, moving = dict(zip(cells, arrays)), iter(arrays[len(cells) :])
        for tensor, (cell, offset) in zip(tensors, places):
            offset = int(next(moving)) if isinstance(offset, Index) else offset
            if region := cell.region:
                memory = span_of(region.owner._array, region.shift, region.end - region.start)
            else:
                memory = memories[cell]
            become(tensor, over(tensor._layout, memory, offset))
        self.known.clear()
        self.release()


@contextmanager
def tracing() -> Iterator[Trace]:
    """The enclosing trace, or else a new one that runs at the end of the block."""
    if enclosing := active.get():
        yield enclosing
        return
    trace = EagerTrace()
    with trace.recording():
        yield trace
    trace.finish()
