"""The passes from a graph to a plan, in order."""

from __future__ import annotations

import gc
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager

from einloom.compiler.assemble import assemble
from einloom.compiler.epilogue import attach_epilogues, join_siblings
from einloom.compiler.group import form_groups
from einloom.compiler.inline import inline
from einloom.compiler.inplace import reuse_memory
from einloom.compiler.layout import choose_layouts
from einloom.compiler.plan import Plan
from einloom.compiler.prepare import prepare_reductions
from einloom.compiler.sequence import sequenced
from einloom.compiler.target import Target
from einloom.ir.graph import Node, Scan


@contextmanager
def _without_collection() -> Iterator[None]:
    """Planning makes many objects and few cycles, and each full collection would walk all of the program's heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collection()
def make_plan(
    target: Target,
    inputs: Sequence[Node],
    results: Sequence[Node],
    updates: Mapping[Node, Node] | None = None,
    checks: Sequence[Node] = (),
    steady: Container[Node] = (),
) -> Plan:
    """A plan that computes `results` into fresh memory, and overwrites each input in `updates` with its new value.

    It stops at the first of `checks`, 0-d nodes of 64 bits, that is not zero. It may ask for packed copies of the
    `steady` inputs.
    """
    updates = updates or {}
    roots, count = sequenced([*results, *updates.values(), *checks]), len(results) + len(updates)
    program = inline(roots[:count], roots[count:], steady)
    program = prepare_reductions(program)
    program = choose_layouts(program, target)
    program = attach_epilogues(program, target)
    program = join_siblings(program)
    program, units = form_groups(program, target)
    fresh, new_values = program.outputs[: len(results)], program.outputs[len(results) :]
    units, homes = reuse_memory(program, units, dict(zip(new_values, updates)), target)

    def compile_body(scan: Scan) -> Plan:
        return make_plan(target, scan.parameters, scan.outputs)

    return assemble(program, units, homes, inputs, fresh, target, compile_body)
