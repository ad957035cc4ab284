"""Loads a plan: compiles its kernels, encodes its steps, and binds them to the native runner."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from einloom.compiler.plan import Check, HostCall, Launch, Place, Plan, Repeat
from einloom.runtime import hosts, runner, threads
from einloom.runtime.buffers import POOLED_BYTES, allocator
from einloom.runtime.builtin import builtin
from einloom.runtime.cache import machine_code

STACK_BYTES = 48 << 10  # a smaller workspace lives on the native stack
TASK_CYCLES = 20  # even an empty task counts towards the next poll for signals
GIL_CYCLES = 400_000  # a shorter plan keeps the GIL, since getting it back can take longer than the plan


class Argument(NamedTuple):
    """How the runner reads one argument; the fields are those of a record in `runner`."""

    kind: int = runner.ARRAY
    shift: int = 0
    nbytes: int = 0
    flags: int = 0


class _Encoder:
    def __init__(self, bases: int) -> None:
        self.words: list[int] = []
        self.functions: list[Any] = []
        self.bases = bases

    def reserve(self, count: int) -> int:
        self.bases += count
        return self.bases - count

    def encode(self, plan: Plan, first: int) -> None:
        """`first` is where the plan's own bases start in the runner's table."""
        for step in plan.steps:
            if isinstance(step, Launch):
                arguments = [word for base, offset in step.pointers for word in (first + base, offset)]
                arguments += step.params
                self.functions.append(code := machine_code(step.kernel))
                header = 5 + len(arguments), code.address, step.tasks, int(step.cycles / step.tasks) + TASK_CYCLES
                self.words += [runner.LAUNCH, *header, *arguments]
            elif isinstance(step, Check):
                self.words += [runner.CHECK, first + step.place.base, step.place.offset, step.number]
            elif isinstance(step, HostCall):
                self.functions.append(hosts.callback(step, first))
                self.words += [runner.HOST, id(self.functions[-1])]
            else:
                assert isinstance(step, Repeat)
                self.repeat(step, first)

    def repeat(self, step: Repeat, outer: int) -> None:
        body, carries = step.body, len(step.carries)
        inputs = self.reserve(body.inputs + body.results + 1)
        results, spares, counter = inputs + body.inputs, self.reserve(carries), self.reserve(1)

        def point(base: int, place: Place) -> None:
            self.words += [runner.POINT, base, outer + place.base, place.offset]

        for number, carry in enumerate(step.carries):
            point(inputs + number, carry.initial)
            point(results + number, carry.result if step.length % 2 else carry.spare)
            point(spares + number, carry.spare if step.length % 2 else carry.result)
        cursors = [*enumerate(step.inputs, inputs + carries), *enumerate(step.outputs, results + carries)]
        for base, cursor in cursors:
            point(base, cursor.start)
        point(results + body.results, step.arena)
        self.words += [runner.COUNT, counter, step.length]
        start = len(self.words)
        self.encode(body, inputs)
        for number in range(carries):
            old, new, spare = inputs + number, results + number, spares + number
            self.words += [runner.POINT, old, new, 0, runner.POINT, new, spare, 0, runner.POINT, spare, old, 0]
        for base, cursor in cursors:
            if cursor.step:
                self.words += [runner.POINT, base, base, cursor.step]
        self.words += [runner.REPEAT, counter, len(self.words) - start]


def load(plan: Plan, inputs: Sequence[Argument]) -> Callable[..., Any]:
    """A function of the plan's inputs and then its result arrays. It returns the runner's status."""
    plan = hosts.with_routines(plan)
    encoder = _Encoder(plan.inputs + plan.results + 1)
    encoder.encode(plan, 0)
    parallel = any(launch.tasks > 1 for launch in plan.launches)
    if parallel:
        threads.start_workers()
    on_stack = plan.arena + plan.scratch <= STACK_BYTES and not (parallel and plan.scratch)
    header = (
        threads.POOL_ADDRESS,
        id(np.ndarray),
        encoder.bases,
        plan.arena,
        plan.scratch,
        on_stack,
        plan.cycles > GIL_CYCLES,
    )
    records = [word for argument in (*inputs, *[Argument()] * plan.results) for word in argument]
    run = builtin("run", [*header, *records, *encoder.words, runner.STOP], encoder.functions)
    if on_stack:
        return run

    @cache
    def workspace(count: int) -> Callable[[], Any]:
        size = plan.arena + plan.scratch * (count if parallel else 1)
        return allocator((max(size, POOLED_BYTES),), np.dtype(np.uint8))

    return lambda *arguments: run(*arguments, workspace(threads.wanted)())
