"""A plan's host calls. Some have a routine that does their work natively, and the others call back into Python."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from einloom.codegen.machine import host_target
from einloom.compiler.kernel import Routine
from einloom.compiler.plan import HostCall, Launch, Place, Plan, Repeat
from einloom.ir import order
from einloom.ir.graph import Node
from einloom.runtime import selection, singular, sorting
from einloom.runtime.buffers import Array

TASK_CYCLES = 20_000  # about the least work that is worth another thread


def _launch(step: HostCall, write: Callable[..., None], count: int, cycles: int, *numbers: int) -> Launch:
    """Shares `count` items of so many cycles each among tasks."""
    share, dtypes = -(-TASK_CYCLES // cycles), (step.node.operand.dtype, step.node.dtype)
    routine = Routine(host_target(), (), (), (), 2, write, dtypes, 2 + len(numbers))
    return Launch(routine, (step.operand, step.result), (count, share, *numbers), -(-count // share), count * cycles)


def native(step: HostCall) -> tuple[Launch, int] | None:
    """The launch that does a host call's work, if there is one, and the bytes of scratch that it needs."""
    function, operand, options = step.node.function, step.node.operand, step.node.options
    if not operand.size:
        return None
    length = operand.shape[-1]
    if function is order.argsort and options[0] is not None and length <= selection.MAX_LENGTH:
        return _launch(step, selection.routine, operand.size // length, selection.CYCLES * length, length, *options), 0
    if function is singular.decompose and length <= singular.MAX_COLUMNS:
        rows = operand.shape[-2]
        count, cycles = operand.size // (rows * length), singular.cycles(rows, length)
        return _launch(step, singular.routine, count, cycles, rows, length, *options), singular.scratch_bytes(length)
    return None


def with_routines(plan: Plan) -> Plan:
    """The plan, with a launch in place of each host call that has one."""
    steps, scratch = [], plan.scratch
    for step in plan.steps:
        needed = 0
        if isinstance(step, Repeat):
            step = replace(step, body=with_routines(step.body))
            needed = step.body.scratch
        elif isinstance(step, HostCall) and (found := native(step)):
            step, needed = found
        steps.append(step)
        scratch = max(scratch, -(-needed // 64) * 64)
    return replace(plan, steps=tuple(steps), scratch=scratch)


def _reader(node: Node, place: Place, first: int) -> Callable[[int], Array]:
    memory, word = ctypes.c_char * (node.size * node.dtype.itemsize), 8 * (first + place.base)

    def array(bases: int) -> Array:
        start = ctypes.c_size_t.from_address(bases + word).value + place.offset
        return np.ndarray(node.shape, node.dtype.numpy, memoryview(memory.from_address(start)))

    return array


def callback(step: HostCall, first: int) -> Callable[[int], None]:
    """What the runner calls, with the address of its table of bases. Those of the step's plan start at `first`."""
    function, options = step.node.function, step.node.options
    function = partial(sorting.run, function) if function in (order.sort, order.argsort) else function
    operand, result = _reader(step.node.operand, step.operand, first), _reader(step.node, step.result, first)
    return lambda bases: function(operand(bases), result(bases), *options)
