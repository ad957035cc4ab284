"""Moves a pointwise stage into the stage that produces its input, when both visit the same points.

The result is computed from registers: a bias and an activation after a product, or the several results of one
optimiser step. Assumes that layouts are chosen, and never makes an access to memory less regular.
"""

from __future__ import annotations

from dataclasses import replace

from einloom.compiler.dag import Dag
from einloom.compiler.inline import MAX_SIZE, rounded
from einloom.compiler.schedule import choose_schedule
from einloom.compiler.stage import Program, Stage, Step, address
from einloom.compiler.target import Target
from einloom.ir import expr as ex
from einloom.ir.expr import Expr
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


def attach_epilogues(program: Program, target: Target) -> Program:
    dag: Dag[Step] = Dag(program.steps)
    # The copy that a scatter starts from may yet be dropped, and a check has to run before any write.
    apart = {*program.checks, *(step.updates for step in program.steps if isinstance(step, Stage))}

    def movable(step: Step) -> bool:
        return isinstance(step, Stage) and not step.updates and not step.selects and apart.isdisjoint(step.writes)

    for consumer in program.steps:
        if not isinstance(consumer, Stage) or consumer.reduction or not movable(consumer):
            continue
        for producer in sorted(dag.parents[consumer], key=dag.rank.__getitem__, reverse=True):
            if isinstance(producer, Stage) and movable(producer) and not dag.separated(producer, consumer):
                merged = _attached(producer, consumer, program, target)
                if merged:
                    dag.merge(producer, consumer, merged)
                    break
    return program.pruned(dag.items())
