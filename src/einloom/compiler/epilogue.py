"""Moves a pointwise stage into the stage that produces its input, when both visit the same points.

The result is computed from registers: a bias and an activation after a product, or the several results of one
optimiser step. Assumes that layouts are chosen, and never makes an access to memory less regular.
"""

from __future__ import annotations

from dataclasses import replace

from einloom.compiler.dag import Dag
from einloom.compiler.inline import MAX_SIZE, rounded
from einloom.compiler.schedule import choose_schedule
from einloom.compiler.segment import conditions_of
from einloom.compiler.stage import Program, Stage, Step, address
from einloom.compiler.target import Target
from einloom.ir import expr as ex
from einloom.ir.expr import Expr, Load
from einloom.ir.graph import Node
from einloom.ir.index import Axis, Index, indices, ravel
from einloom.ir.rewrite import Rewriter, moved

MAX_STORES = 8
MAX_UNROLLED_COST = 12  # a register tile repeats its epilogue for each of its accumulators


def _same_points(producer: Stage, consumer: Stage) -> dict[Axis, Index] | None:
    """The producer's axes for the consumer's, if each load of a result reads the point just computed."""
    stores = {each.target: each for each in producer.stores}
    found: dict[Axis, Axis] = {}
    for load in consumer.loads:
        if load.source not in stores:
            continue
        read, written = (ravel(index, load.source.shape) for index in (load.index, stores[load.source].index))
        at = {scale: atom for atom, scale in written.terms}
        if read.const != written.const or len(read.terms) != len(at):
            return None
        for atom, scale in read.terms:
            match = at.pop(scale, None)
            if not isinstance(atom, Axis) or not isinstance(match, Axis) or atom.extent != match.extent:
                return None
            if found.setdefault(atom, match) is not match:
                return None
    return moved(found, indices(found.values())) if len(found) == len(consumer.axes) else None


def _attached(producer: Stage, consumer: Stage, program: Program, target: Target) -> Stage | None:
    mapping = _same_points(producer, consumer)
    if mapping is None or len(producer.parts) + len(consumer.parts) > MAX_SIZE:
        return None
    consumer = consumer.rewritten(Rewriter(mapping))
    schedule = choose_schedule(producer, program.strides, target)
    vector = schedule.vector
    if vector in producer.axes:
        places = [*consumer.loads, *(each.place for each in consumer.stores)]
        if schedule.transposed or any(address(place, program.strides).stride(vector) not in (0, 1) for place in places):
            return None
    values = {each.target: rounded(each.value, each.target) for each in producer.stores}
    known: dict[Expr, Expr] = {load: values[load.source] for load in consumer.loads if load.source in values}
    merged = replace(producer, stores=producer.stores + consumer.rewritten(Rewriter(known=known)).stores)
    if producer.reduction and (schedule.panels or vector in producer.over):
        too_long = ex.cost(merged.exprs) - ex.cost([producer.reduction]) > MAX_UNROLLED_COST
        if too_long and producer.axes:
            return None
    return merged if len(merged.stores) <= MAX_STORES else None


def _beside(first: Stage, second: Stage, program: Program) -> Stage | None:
    if first.axes != second.axes or len({*first.parts, *second.parts}) > MAX_SIZE:
        return None
    merged = replace(first, stores=first.stores + second.stores)
    alike = len({address(each.place, program.strides) for each in merged.stores}) == 1
    return merged if alike and len(merged.stores) <= MAX_STORES and not conditions_of(merged) else None


def attach_epilogues(program: Program, target: Target) -> Program:
    dag: Dag[Step] = Dag(program.steps)
    stages = [each for each in program.movable if not each.selects]
    movable = set(stages)
    for consumer in (each for each in stages if not each.reduction):
        for producer in sorted(dag.parents[consumer], key=dag.rank.__getitem__, reverse=True):
            if not isinstance(producer, Stage) or producer not in movable or dag.separated(producer, consumer):
                continue
            if merged := _attached(producer, consumer, program, target):
                dag.merge(producer, consumer, merged)
                movable.add(merged)
                break
    return program.pruned(dag.items())


def join_siblings(program: Program) -> Program:
    """Joins the pointwise stages that read the same element at each point, as the gradients of one operation do."""
    dag: Dag[Step] = Dag(program.steps)
    readers: dict[Load, Node] = {}  # something that the last reader of each load writes
    for step in (each for each in program.movable if not each.reduction):
        whole = [load for load in step.loads if len(load.axes) == len(step.axes)]
        for other in (dag.writer[readers[load]] for load in whole if load in readers):
            assert isinstance(other, Stage)
            early, late = sorted((other, step), key=dag.rank.__getitem__)
            independent = late not in dag.children[early] and not dag.separated(early, late)
            if independent and (merged := _beside(other, step, program)):
                dag.merge(early, late, merged)
                break
        readers.update(dict.fromkeys(whole, step.writes[0]))
    return replace(program, steps=tuple(dag.items()))
