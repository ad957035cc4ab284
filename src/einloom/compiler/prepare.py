"""Takes work out of a reduction's loop, into stages before it, where a CPU is then quicker in all.

Assumes that no layout is chosen yet. Guarantees the same results.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from einloom.compiler.access import SHORT_RUN
from einloom.compiler.stage import Program, Stage, Step, is_inside, new_buffer, stage, store
from einloom.ir import expr as ex
from einloom.ir.expr import Apply, Expr, Load, Reduce
from einloom.ir.index import indices, volume
from einloom.ir.rewrite import Rewriter

MANY_ROWS = 1024
MANY_TERMS = 1 << 20


def _with_stored_terms(step: Stage, term: Expr) -> list[Stage] | None:
    """Short rows of looked-up terms, as in a sparse matrix times a vector, wait for each load and for each row's end.
    So the terms are computed first, in one long loop."""
    short = set(step.axes) == step.ragged and step.terms <= SHORT_RUN and volume(step.axes) >= MANY_ROWS
    if not short or term.axes != set(step.over):
        return None
    loads = ex.loads([term])
    if not any(load.children for load in loads) or not all(map(is_inside, loads)):
        return None
    terms, place = new_buffer([axis.extent for axis in step.over], term.dtype), indices(step.over)
    return [stage(step.over, store(terms, place, term)), step.rewritten(Rewriter(known={term: terms[place]}))]


def _with_witness(step: Stage, reduction: Reduce) -> list[Stage] | None:
    """A maximum that must notice NaN takes twice as long. For a sum or a product of two arrays, as in a max-plus
    product, their totals show whether any term can be NaN."""
    term, points = reduction.term[0], volume(step.axes + step.over)
    if reduction.op not in ("max", "min") or not term.dtype.is_floating_point or points < MANY_TERMS:
        return None
    pair = term.operands[0] if isinstance(term, Apply) and term.op in ("abs", "neg") else term
    if not isinstance(pair, Apply) or pair.op not in ("add", "sub", "mul"):
        return None
    if not all(
        isinstance(each, Load) and is_inside(each) and 32 * volume(each.axes) <= points for each in pair.operands
    ):
        return None
    totals = [new_buffer((), term.dtype) for _ in pair.operands]
    sums = [
        stage((), store(total, (), ex.reduce("sum", sorted(load.axes, key=lambda axis: axis.id), [load])))
        for total, load in zip(totals, pair.operands)
    ]
    first, second = (total[()] for total in totals)
    witness = first * 0 + second * 0 if pair.op == "mul" else first.apply(pair.op, second)  # infinity times 0 is NaN
    found = new_buffer((), term.dtype)
    vouched = ex.reduce(reduction.op, reduction.over, [term.apply("vouched", found[()])], reduction.conditions)
    return [*sums, stage((), store(found, (), witness)), step.rewritten(Rewriter(known={reduction: vouched}))]


def _prepared(step: Step) -> Sequence[Step] | None:
    if not isinstance(step, Stage) or not step.reduction or step.ordered:
        return None
    return _with_stored_terms(step, step.reduction.term[0]) or _with_witness(step, step.reduction)


def prepare_reductions(program: Program) -> Program:
    return replace(program, steps=tuple(each for step in program.steps for each in _prepared(step) or [step]))
