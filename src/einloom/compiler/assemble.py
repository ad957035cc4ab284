"""Turns ordered groups into the steps of a plan, and gives every buffer its place."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from einloom.compiler.flatten import flat
from einloom.compiler.group import Unit
from einloom.compiler.lift import lift
from einloom.compiler.localise import localise
from einloom.compiler.memory import pack
from einloom.compiler.plan import Carry, Check, Cursor, GridLaunch, HostCall, Launch, Place, Plan, Repeat
from einloom.compiler.schedule import choose_schedule
from einloom.compiler.stage import Opaque, Packed, Program, Stage, Steady, nbytes, new_buffer, stage, store
from einloom.compiler.target import Target
from einloom.compiler.tiled import Tiled
from einloom.compiler.tiling import Group, alone
from einloom.ir import graph
from einloom.ir.dtype import uint8
from einloom.ir.expr import Load
from einloom.ir.graph import Formula, Host, Input, Node, Scan
from einloom.ir.index import indices
from einloom.ir.rewrite import Rewriter

Locate = Callable[[Node], Place]


@dataclass
class Pending:
    """A step that waits for the places of the buffers in `sizes`."""

    sizes: dict[Node, int]
    scratch: int
    build: Callable[[Locate], Launch | GridLaunch | Check | HostCall | Repeat]


def _scratch_offsets(tiled: Tiled) -> tuple[dict[Node, int], int]:
    uses = [[*local.stage.reads, *local.stage.writes] for local in tiled.body]
    # Packed panels outlive the task, and a reduction's state outlives the step.
    lasting = [node for local in tiled.prologue for node in local.stage.writes]
    lasting += [node for local in tiled.body for node in local.stage.writes if node in local.stage.reads]
    return pack([lasting, *uses, lasting], {memory: nbytes(memory) for memory in tiled.scratch})


def _launches(group: Group, program: Program, outside: set[Node], target: Target, in_place: bool) -> Iterator[Pending]:
    tiled = localise(group, program.strides, outside, target)
    kernel, memories, params = lift(tiled, target, in_place)
    offsets, scratch = _scratch_offsets(tiled)

    def build(locate: Locate) -> Launch:
        pointers = [Place(0, offsets[each]) if each in offsets else locate(each.buffer) for each in memories]
        return Launch(kernel, tuple(pointers), tuple(params), tiled.tasks, tiled.cycles)

    operands = (each.buffer for each in memories if each.buffer not in group.writes)
    yield from _packers(operands, program, outside, target)
    yield Pending({each.buffer: nbytes(each) for each in memories if each not in offsets}, scratch, build)
    for each in tiled.finish:
        yield from _alone(each, program, outside, target, in_place)


def _alone(only: Stage, program: Program, outside: set[Node], target: Target, in_place: bool) -> Iterator[Pending]:
    return _launches(alone(only, choose_schedule(only, program.strides, target)), program, outside, target, in_place)


def _described(group: Group, program: Program, outside: set[Node]) -> tuple[list[Node], Hashable]:
    """A group's buffers, and a key that is equal for groups that differ in nothing else, as a model's layers do."""
    named = [node for each in group.stages for node in (*(place.source for place in each.places), *each.reads)]
    numbers = {node: number for number, node in enumerate(dict.fromkeys(named))}
    return list(numbers), (
        *(each.pattern for each in group.stages),
        *(tuple(map(axes.__getitem__, group.stages)) for axes in group.shared),
        tuple(map(numbers.__getitem__, named)),
        tuple((program.strides.get(node), node in outside) for node in numbers),
    )


def _repeated(steps: Sequence[Pending], old: Sequence[Node], new: Sequence[Node]) -> Iterator[Pending]:
    """The same steps on `new` buffers, with intermediates of their own."""
    renamed = dict(zip(old, new))
    for node in (node for step in steps for node in step.sizes if node not in renamed):
        if isinstance(node, Packed):
            renamed[node] = Packed(renamed[node.source], node.packing)
        else:
            renamed[node] = new_buffer(node.shape, node.dtype)

    def on_new(step: Pending) -> Pending:
        sizes = {renamed[node]: size for node, size in step.sizes.items()}
        return Pending(sizes, step.scratch, lambda locate: step.build(lambda node: locate(renamed[node])))

    return map(on_new, steps)


def _with_steady_operands(scan: Scan) -> Scan:
    """What every step sees whole can be packed once, before the loop."""
    steady: dict[Node, Node] = {
        each: Steady(each.name, each.shape, each.dtype) for each in scan.parameters[scan.rows.stop :]
    }
    return scan.with_outputs(tuple(graph.replace(scan.outputs, steady)))


def _lasts(copy: Packed) -> bool:
    """Whether the caller keeps a packed copy from call to call. Otherwise the plan makes it."""
    return isinstance(copy.source, Steady)


def _packers(operands: Iterable[Node], program: Program, outside: set[Node], target: Target) -> Iterator[Pending]:
    """The steps that fill those of `operands` that are packed copies, unless the caller keeps them."""
    for copy in operands:
        if isinstance(copy, Packed) and not _lasts(copy):
            yield from _alone(_packer(copy, program), program, outside, target, in_place=False)


def _packer(copy: Packed, program: Program) -> Stage:
    packing, memory = copy.packing, flat(copy.source, program.strides)
    assert isinstance(packing, Formula)
    value = Rewriter(on_load=lambda load: Load(memory, load.index))(packing.expr)
    return stage(packing.axes, store(copy, indices(packing.axes), value))


def repeat_step(step: Opaque, scan: Scan, body: Plan, packed: Sequence[Node]) -> Pending:
    carries, reads = scan.carries, [*step.reads, *packed]
    spares = [new_buffer(node.shape, node.dtype) for node in step.writes[:carries]]
    arena = new_buffer([body.arena], uint8)

    def build(locate: Locate) -> Repeat:
        def rows(node: Node) -> Cursor:
            (base, offset), size = locate(node), nbytes(node) // scan.length
            return (
                Cursor(Place(base, offset + nbytes(node) - size), -size) if scan.reverse else Cursor(locate(node), size)
            )

        states = [Carry(*map(locate, buffers)) for buffers in zip(step.reads, step.writes, spares)]
        inputs = [rows(node) if place in scan.rows else Cursor(locate(node), 0) for place, node in enumerate(reads)]
        outputs = tuple(map(rows, step.writes[carries:]))
        return Repeat(body, scan.length, tuple(states), tuple(inputs[carries:]), outputs, locate(arena))

    return Pending({node: nbytes(node) for node in (*reads, *step.writes, *spares, arena)}, body.scratch, build)


def host_call_step(node: Host, *buffers: Node) -> Pending:
    return Pending({each: nbytes(each) for each in buffers}, 0, lambda locate: HostCall(node, *map(locate, buffers)))


def _check(node: Node, number: int) -> Pending:
    return Pending({node: nbytes(node)}, 0, lambda locate: Check(locate(node), number))


def in_memory(program: Program, units: Sequence[Unit], homes: Mapping[Node, Node]) -> set[Node]:
    """The buffers that are needed outside the kernel that writes them."""
    return {node for unit in units for node in unit.reads} | program.visible | set(homes.values()) | set(homes)


def assemble(
    program: Program,
    units: Sequence[Unit],
    homes: Mapping[Node, Node],
    inputs: Sequence[Node],
    results: Sequence[Node],
    target: Target,
    compile_body: Callable[[Scan], Plan],
) -> Plan:
    outside = in_memory(program, units, homes)
    checks = {node: number for number, node in enumerate(program.checks)}
    pending: list[Pending] = []
    done: dict[Hashable, tuple[list[Pending], list[Node]]] = {}
    for unit in units:
        if isinstance(unit, Group):
            in_place = any(node in homes for node in unit.writes)
            buffers, key = _described(unit, program, outside)
            if earlier := done.get((key, in_place)):
                pending += _repeated(*earlier, buffers)
            else:
                steps = list(_launches(unit, program, outside, target, in_place))
                done[key, in_place] = steps, buffers
                pending += steps
        elif isinstance(unit.node, Scan):
            body = compile_body(_with_steady_operands(unit.node))
            operands = [Packed(unit.reads[number], packing) for number, packing in body.packed]
            pending += _packers(operands, program, outside, target)
            pending.append(repeat_step(unit, unit.node, body, operands))
        else:
            pending.append(host_call_step(unit.node, *unit.reads, *unit.writes))
        pending += [_check(node, checks[node]) for node in unit.writes if node in checks]
    return placed(pending, homes, inputs, results)


def placed(
    pending: Sequence[Pending], homes: Mapping[Node, Node], inputs: Sequence[Node], results: Sequence[Node]
) -> Plan:
    """The plan of these steps. Each buffer whose home is not an input or a result gets an offset in the arena."""
    copies = list(
        dict.fromkeys(node for step in pending for node in step.sizes if isinstance(node, Packed) and _lasts(node))
    )
    inputs = [*inputs, *copies]
    bases = {homes.get(node, node): base for base, node in enumerate([*inputs, *results])}
    bases |= {Steady(node.name, node.shape, node.dtype): bases[node] for node in inputs if type(node) is Input}
    sizes = {homes.get(node, node): size for step in pending for node, size in step.sizes.items()}
    uses = [[homes.get(node, node) for node in step.sizes] for step in pending]
    offsets, arena = pack(uses, {node: size for node, size in sizes.items() if node not in bases})

    def locate(node: Node) -> Place:
        home = homes.get(node, node)
        return Place(bases[home], 0) if home in bases else Place(len(inputs) + len(results), offsets[home])

    scratch = max((step.scratch for step in pending), default=0)
    packed = tuple((bases[copy.source], copy.packing) for copy in copies)
    return Plan(tuple(step.build(locate) for step in pending), len(inputs), len(results), arena, scratch, packed)
