"""The kernel for a scan whose elements do not meet, such as a running sum: each thread keeps its states in registers.

Any other scan launches its body's kernels once for each step.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from einloom.compiler.flatten import Flat
from einloom.compiler.gpu.access import cost, describe, unrolling
from einloom.compiler.gpu.thread import THREADS, Grid, Thread, Writes
from einloom.compiler.inline import inline, rounded
from einloom.compiler.stage import Opaque, Stage, Store, address, store
from einloom.ir.expr import Expr, Load
from einloom.ir.graph import Node, Scan
from einloom.ir.index import Axis, Index, volume
from einloom.ir.loops import Value
from einloom.ir.rewrite import Rewriter

MAX_STAGES = 8


@dataclass
class Carried:
    """A state: the load that stands for it, its first and its next value, and the store of its last."""

    current: Expr
    initial: Expr
    following: Expr
    final: Store


@dataclass
class Recurrence:
    axes: tuple[Axis, ...]
    time: Axis
    states: list[Carried]
    stacked: list[Store]

    def write(self, grid: Grid) -> tuple[int, str]:
        builder, position = grid.builder, grid.block * THREADS + grid.thread
        work = cost([*(state.following for state in self.states), *(each.value for each in self.stacked)])
        currents, start = [state.current for state in self.states], builder.const(0)
        with builder.when(position < grid.size(volume(self.axes))):
            origin = Thread(grid, {}).placed(self.axes, position)
            variables = [builder.var(origin.value(state.initial)) for state in self.states]

            def knowing(point: Thread, values: list[Value]) -> Thread:
                return replace(point, values=dict(zip(currents, values)))

            for unroll in sorted({unrolling(self.time.extent, 1, work), 1}, reverse=True):
                with builder.loop(start, grid.size(self.time.extent) - (unroll - 1), unroll) as loop:
                    values, writes = [variable.get() for variable in variables], []
                    for step in range(unroll):
                        point = knowing(origin.placed([self.time], loop.counter + step), values)
                        writes.append(Writes([point], self.stacked))
                        values = [point.value(state.following) for state in self.states]
                    for each in writes:
                        each.emit()
                    for variable, value in zip(variables, values):
                        variable.set(value)
                start = loop.end
            last = knowing(origin, [variable.get() for variable in variables])
            Writes([last], [state.final for state in self.states]).emit()
        return -(-volume(self.axes) // THREADS), f"scan {describe(self.axes)}, each over {describe([self.time])}"


def _element(buffer: Node, position: Index) -> Load:
    return Load(Flat(buffer, buffer.size), (position,))


def recurrence(step: Opaque, scan: Scan) -> Recurrence | None:
    """The scan as one kernel, if each point of its body reads its states only at that point."""
    body = inline(scan.outputs, (), ())
    stages = [each for each in body.steps if isinstance(each, Stage) and not each.reduction and not each.updates]
    if not 0 < len(stages) == len(body.steps) <= MAX_STAGES or not all(node.size for node in scan.outputs):
        return None
    axes, own = stages[0].axes, address(stages[0].stores[0].place, {})
    inner = {*scan.parameters[: scan.carries], *(node for stage in stages for node in stage.writes)}
    places = [place for stage in stages for place in (*stage.loads, *(each.place for each in stage.stores))]
    reads_a_neighbour = any(place.source in inner and address(place, {}) is not own for place in places)
    if reads_a_neighbour or any(stage.axes != axes for stage in stages):
        return None

    time = Axis(-1, scan.length)
    row = scan.length - 1 - time.index if scan.reverse else time.index
    values: dict[Node, Expr] = {node: _element(node, own) for node in scan.parameters[: scan.carries]}
    operands: dict[Node, tuple[int, Node]] = dict(zip(scan.parameters, enumerate(step.reads)))

    def read(load: Load) -> Expr:
        if load.source in values:
            return values[load.source]
        place, buffer = operands[load.source]
        return _element(buffer, address(load, {}) + row * (load.source.size if place in scan.rows else 0))

    to = Rewriter(on_load=read)
    for stage in stages:
        values.update({each.target: rounded(to(each.value), each.target) for each in stage.stores})
    states, stacked = [], []
    for place, (output, buffer) in enumerate(zip(body.outputs, step.writes)):
        memory = Flat(buffer, buffer.size)
        if place < scan.carries:
            current = values[scan.parameters[place]]
            initial = _element(step.reads[place], own)
            states.append(Carried(current, initial, values[output], store(memory, [own], current)))
        else:
            stacked.append(store(memory, [own + row * output.size], values[output]))
    return Recurrence(axes, time, states, stacked)
