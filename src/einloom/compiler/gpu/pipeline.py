"""The passes from a graph to a plan for a GPU. Stages, epilogues and the reuse of memory are those of the CPU."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from einloom.compiler.assemble import Locate, Pending, host_call_step, in_memory, placed, repeat_step
from einloom.compiler.epilogue import attach_epilogues
from einloom.compiler.flatten import Flat
from einloom.compiler.gpu.access import flattened
from einloom.compiler.gpu.group import form_groups
from einloom.compiler.gpu.pointwise import Pointwise
from einloom.compiler.gpu.recurrence import recurrence
from einloom.compiler.gpu.schedule import Schedule, schedules
from einloom.compiler.gpu.sort import sorting
from einloom.compiler.gpu.thread import WIDE_BYTES, Grid
from einloom.compiler.gpu.unroll import unrolled
from einloom.compiler.inline import inline
from einloom.compiler.inplace import reuse_memory
from einloom.compiler.plan import GridLaunch, Plan
from einloom.compiler.sequence import sequenced
from einloom.compiler.stage import Opaque, Program, Stage, Step, copy_stage, nbytes, new_buffer, store
from einloom.compiler.target import Target
from einloom.compiler.tiling import Group
from einloom.ir import expr as ex
from einloom.ir.dtype import int64
from einloom.ir.graph import Input, Node, Scan
from einloom.ir.index import fixed

ALIGNMENT = WIDE_BYTES
_STATUS, _TICKET = Input((-2, 0), (3,), int64), Input((-2, 1), (), int64)


def _with_copies(program: Program, by_value: Collection[Node]) -> Iterator[Step]:
    """Scans and host calls need their operands in memory."""
    for step in program.steps:
        if isinstance(step, Opaque):
            copies = {node: new_buffer(node.shape, node.dtype) for node in step.reads if node in by_value}
            yield from (copy_stage(node, copy) for node, copy in copies.items())
            step = replace(step, reads=[copies.get(node, node) for node in step.reads])
        yield step


def _report(word: Node, number: int, earlier: Node | None, failed: Node) -> Stage:
    """Notes a check's failure in the status, unless another is there, and whether any of the plan's has failed."""
    found = word[()].cast(int64)
    is_first = found.ne(0) & _STATUS[[fixed(0)]].eq(0)
    stores = [
        store(_STATUS, [fixed(place)], is_first.where(value, _STATUS[[fixed(place)]]))
        for place, value in enumerate((_TICKET[()], ex.const(number, int64), found))
    ]
    return flattened(Stage((), (*stores, store(failed, (), found | earlier[()] if earlier else found))))


class _Planner:
    def __init__(self, target: Target, by_value: Collection[Node], aligned: bool) -> None:
        self.target, self.by_value, self.aligned = target, {*by_value, _TICKET}, aligned
        self.pending: list[Pending] = []

    def launch(self, schedule: Schedule, unless: Node | None = None) -> None:
        """Adds a kernel, which does nothing if the word `unless` is set."""
        grid = Grid(self.target, self.by_value, self.aligned)
        with grid.builder.when(grid.builder.load(grid.word(Flat(unless, 1)), int64).eq(0) if unless else True):
            blocks, summary = schedule.write(grid)
        kernel, buffers, params = grid.finished(), [memory.buffer for memory in grid.memories], tuple(grid.params)
        shared = grid.shared_bytes

        def build(locate: Locate) -> GridLaunch:
            return GridLaunch(kernel, tuple(map(locate, buffers)), params, blocks, shared, summary)

        self.pending.append(Pending({buffer: nbytes(buffer) for buffer in buffers}, 0, build))

    def opaque(self, step: Opaque) -> None:
        if isinstance(step.node, Scan):
            self.scan(step, step.node)
        elif passes := sorting(step.node, *step.reads, *step.writes):
            for each in passes:
                self.launch(each)
        else:
            self.pending.append(host_call_step(step.node, *step.reads, *step.writes))

    def scan(self, step: Opaque, scan: Scan) -> None:
        if whole := recurrence(step, scan):
            self.launch(whole)
            return
        rows = [*(scan.parameters[place] for place in scan.rows), *scan.outputs[scan.carries :]]
        aligned = self.aligned and all(nbytes(row) % ALIGNMENT == 0 or row.size == 1 for row in rows)
        body = make_gpu_plan(self.target, scan.parameters, scan.outputs, {}, (), (), aligned)
        self.pending.append(repeat_step(step, scan, body, []))


def make_gpu_plan(
    target: Target,
    inputs: Sequence[Node],
    results: Sequence[Node],
    updates: Mapping[Node, Node],
    checks: Sequence[Node],
    by_value: Collection[Node],
    aligned: bool = True,
) -> Plan:
    """A plan like `make_plan`'s. The base of an input in `by_value` is its one element, and not an address.

    If `aligned`, every longer input starts at a multiple of `ALIGNMENT`.

    The host does not wait for `checks`. A plan that has any takes two more inputs: the address of three words, and a
    ticket. The first check to fail writes the ticket, its number and its word there, and from then on the plan
    writes to none of its inputs.
    """
    roots = unrolled(sequenced([*results, *updates.values(), *checks]))
    program = inline(roots[: len(results) + len(updates)], roots[len(results) + len(updates) :], ())
    program = attach_epilogues(replace(program, steps=tuple(_with_copies(program, by_value))), target)
    fresh, new_values = program.outputs[: len(results)], program.outputs[len(results) :]
    units, homes = reuse_memory(program, form_groups(program), dict(zip(new_values, updates)), target)

    planner, failed = _Planner(target, by_value, aligned), None
    outside = in_memory(program, units, homes)
    for unit in units:
        if isinstance(unit, Group):
            overwrites = any(homes.get(node, node) in updates for node in unit.writes)
            for schedule in schedules(unit, outside, aligned):
                planner.launch(schedule, failed if overwrites else None)
        else:
            planner.opaque(unit)
        for word in (node for node in unit.writes if node in program.checks):
            earlier, failed = failed, new_buffer((), int64)
            planner.launch(Pointwise(_report(word, program.checks.index(word), earlier, failed)))
    return placed(planner.pending, homes, [*inputs, *([_STATUS, _TICKET] if checks else [])], fresh)
