"""`explain`: what a call compiles to, for people to read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from einloom.codegen.machine import assembly, gpu_target, host_target, named_target
from einloom.codegen.nvptx import print_kernel
from einloom.codegen.printer import print_module
from einloom.compiler.kernel import Level, Nest, Param, Scaled
from einloom.compiler.lower.nest import lower
from einloom.compiler.plan import Check, GridLaunch, HostCall, Launch, Plan
from einloom.core import opened
from einloom.core.convert import operand
from einloom.core.dispatch import Dispatcher
from einloom.core.tensor import Tensor, active
from einloom.core.trace import suspended
from einloom.ir import expr as ex
from einloom.ir.expr import Apply, Reduce
from einloom.ir.index import Atom, Clamp, Index
from einloom.runtime.cuda.gpu import gpu_of
from einloom.runtime.device import CPU
from einloom.runtime.hosts import native


def _size(count: int) -> str:
    if count < 10_000:
        return f"{count} B"
    return f"{count / 1e3:.0f} kB" if count < 10_000_000 else f"{count / 1e6:.0f} MB"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _schedule(nest: Nest) -> str:
    if nest.transposed:
        return "transpose"
    if nest.tiled:
        return "register tile"
    return "pack" if nest.panel or nest.period else "loops"


class KernelReport:
    """One kernel of a plan, with the sizes of this launch."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.stages = len(launch.kernel.prologue) + len(launch.kernel.body)
        self.tasks = launch.tasks

    @property
    def llvm(self) -> str:
        return print_module([lower(self.launch.kernel)], self.launch.kernel.target)

    @property
    def assembly(self) -> str:
        return assembly(self.llvm, self.launch.kernel.target)

    def _number(self, index: Index) -> int:
        """An extent, in a full tile. That of a segment, which a tile clamps, is given whole."""

        def atom(part: Atom) -> int:
            if isinstance(part, Param):
                return self.launch.params[part.number]
            if isinstance(part, Scaled):
                return atom(part.atom) * atom(part.factor)
            if isinstance(part, Clamp):
                return self._number(part.limit) if (part, 1) in index.terms else 0
            span = next(span for span in self.launch.kernel.spans if span.count is part)
            return self._number(span.step or span.chunk)

        return index.const + sum(atom(part) * scale for part, scale in index.terms)

    def _loops(self, nest: Nest, levels: tuple[Level, ...]) -> str:
        def loop(level: Level) -> str:
            extent = self._number(level.extent)
            if level.axis is nest.vector:
                return f"{extent} by {level.unroll}x{nest.lanes} lanes"
            return f"{extent} by {level.unroll}" if level.unroll > 1 else str(extent)

        return "[" + ", ".join(map(loop, levels)) + "]"

    def _stage(self, nest: Nest) -> str:
        parts = ex.walk(each.value for each in nest.stores)
        operations = " ".join(dict.fromkeys(part.op for part in parts if isinstance(part, Apply)))
        reductions = [f"{part.op} over {self._loops(nest, nest.over)}" for part in parts if isinstance(part, Reduce)]
        places = ", ".join("scratch" if getattr(each.target, "in_scratch", False) else "memory" for each in nest.stores)
        loops = " ".join([_schedule(nest), self._loops(nest, nest.loops), *reductions[:1]])
        return f"{loops}: {operations or 'load'} -> {places}"

    def __str__(self) -> str:
        kernel, number = self.launch.kernel, self._number
        tiles = [
            f"{number(span.extent)} by {number(span.chunk)}{f' in steps of {number(span.step)}' if span.step else ''}"
            for span in kernel.spans
        ]
        header = _counted(self.tasks, "task") + (f" over tiles [{','.join(tiles)}]" if tiles else "")
        return "\n  ".join([header, *map(self._stage, kernel.prologue + kernel.body)])


class GridReport:
    """One kernel of a plan for a GPU. Its `assembly` is PTX."""

    def __init__(self, launch: GridLaunch) -> None:
        self.launch, self.blocks, self.threads = launch, launch.blocks, launch.kernel.threads

    @property
    def llvm(self) -> str:
        return print_kernel(self.launch.kernel)

    @property
    def assembly(self) -> str:
        return assembly(self.llvm, self.launch.kernel.target)

    def __str__(self) -> str:
        shared = f", {_size(self.launch.shared)} shared" if self.launch.shared else ""
        return f"{_counted(self.blocks, 'block')} of {self.threads} threads{shared}\n  {self.launch.summary}"


class Explanation:
    """A plan. It prints as kernels, loops and memory. `memory` counts intermediates and one thread's scratch."""

    def __init__(self, plan: Plan, labels: list[str]) -> None:
        self.plan, self.labels = plan, labels
        self.kernels: list[Any] = [KernelReport(launch) for launch in plan.launches]
        self.kernels += [GridReport(step) for step in plan.every_step if isinstance(step, GridLaunch)]
        self.on_cpu = not any(isinstance(kernel, GridReport) for kernel in self.kernels)
        self.memory = plan.arena + plan.scratch

    def _lines(self, plan: Plan, reports: Iterator[tuple[int, KernelReport]]) -> Iterator[str]:
        for step in plan.steps:
            if isinstance(step, Launch | GridLaunch):
                yield from "kernel {}: {}".format(*next(reports)).splitlines()
            elif isinstance(step, Check):
                yield "check"
            elif isinstance(step, HostCall):
                worker = "a routine" if self.on_cpu and native(step) else "NumPy"
                yield f"call {worker}: {step.node.function.__name__.lstrip('_')}"
            else:
                yield f"repeat {step.length} times"
                yield from (f"  {line}" for line in self._lines(step.body, reports))

    def __repr__(self) -> str:
        memory = f"memory: {_size(self.plan.arena)} of intermediates"
        if self.on_cpu:
            memory += f", {_size(self.plan.scratch)} of scratch a thread"
        return "\n".join([*self._lines(self.plan, enumerate(self.kernels)), *self.labels, memory])


def label(input: Tensor, name: str) -> Tensor:
    """Names a tensor, for `explain` and for the errors of `einsum`. Returns the tensor."""
    input = operand(input)
    input._label = str(name)
    if (trace := active.get()) and not opened.is_open(input):
        trace.labels[trace.read(input)] = name
    return input


def explain(function: Callable[..., Any], *args: Any, target: str | None = None, **kwargs: Any) -> Explanation:
    """The plan that `jit(function)` would run for these arguments. Nothing is run.

    `target` names another CPU, "haswell" or "x86-64", or a GPU such as "cuda:sm_90", which need not be there. Each of
    `.kernels` has `.llvm` and `.assembly`.
    """
    with suspended():
        recording, _ = Dispatcher(function, guarded=True).record(args, kwargs)
    labels = [f"{name!r}: {node.dtype.name}{list(node.shape)}" for node, name in recording.trace.labels.items()]
    if target is None and recording.trace.device is not CPU:
        return Explanation(recording.plan(gpu_target(gpu_of(recording.trace.device).capability)), labels)
    return Explanation(recording.plan(named_target(target) if target else host_target()), labels)
