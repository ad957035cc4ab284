"""Shares a program that uses a GPU between that GPU and the CPU. The GPU's compiler is imported on first use.

What stays on the CPU and depends only on the CPU runs there, so that a generator or a step count advances without
waiting. The GPU runs the rest: it takes single values as arguments of its kernels, and copies of other CPU memory.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from einloom.codegen.machine import host_target
from einloom.compiler.pipeline import make_plan
from einloom.compiler.plan import Plan
from einloom.compiler.target import Target
from einloom.ir import graph
from einloom.ir.graph import Node
from einloom.runtime.cuda.gpu import Complaints, gpu_of
from einloom.runtime.device import CPU, Device
from einloom.runtime.executable import Argument, load
from einloom.transforms.loop import dependents


def plan_on_gpu(
    target: Target,
    inputs: Sequence[Node],
    results: Sequence[Node],
    updates: Mapping[Node, Node],
    checks: Sequence[Node],
    numbers: Sequence[Node],
) -> Plan:
    """The plan for a program whose tensors are all on the GPU."""
    from einloom.compiler.gpu.pipeline import make_gpu_plan

    return make_gpu_plan(target, inputs, results, updates, checks, numbers)


def load_on_gpu(
    device: Device,
    devices: Sequence[Device],
    arguments: Sequence[Argument],
    inputs: Sequence[Node],
    results: Sequence[Node],
    updates: Mapping[Node, Node],
    checks: Sequence[Node],
) -> Callable[..., Any]:
    """A function of the checks' complaints, the inputs and the result arrays, with a status like the CPU runner's.

    `devices` says where each input and then each result is. A check on the GPU raises later, by itself.
    """
    from einloom.runtime.cuda.executable import Executable, Operand, overlap_test

    gpu, count = gpu_of(device), len(inputs)
    # A custom derivative's carrier is never computed, so what it reads does not count.
    roots = graph.replace([*results, *updates.values(), *checks], {}, keep_variables=False)
    remote = {node for node, home in zip(inputs, devices) if home is not CPU}
    needs_gpu = dependents(graph.topological(roots), remote)
    results, checks = roots[: len(results)], roots[len(results) + len(updates) :]
    updates = dict(zip(updates, roots[len(results) :]))

    def share(on_gpu: bool) -> tuple[list[int], list[int], dict[Node, Node], list[int]]:
        """The places of one side's inputs and results among the arguments, its updates, and its checks' numbers."""
        made = [n for n, node in enumerate(results, count) if (devices[n] is not CPU or node in needs_gpu) == on_gpu]
        written = {old: new for old, new in updates.items() if (old in remote or new in needs_gpu) == on_gpu}
        tested = [number for number, node in enumerate(checks) if (node in needs_gpu) == on_gpu]
        own = [*(results[n - count] for n in made), *written, *written.values(), *(checks[n] for n in tested)]
        used = set(graph.topological(own))
        return [n for n, node in enumerate(inputs) if node in used], made, written, tested

    nodes, how = [*inputs, *results], [*arguments, *[Argument()] * len(results)]
    read, made, written, tested = share(on_gpu=True)
    operands = [Operand(nodes[n], how[n], n, devices[n] is CPU) for n in read + made]
    executable = Executable(gpu, operands[: len(read)], operands[len(read) :], written, {n: checks[n] for n in tested})

    read, made, written, local_checks = share(on_gpu=False)
    local, places = None, read + made
    if made or written or local_checks:
        program = [nodes[n] for n in read], [nodes[n] for n in made], written, [checks[n] for n in local_checks]
        local = load(make_plan(host_target(), *program), [how[n]._replace(flags=0) for n in read])
    refused = overlap_test(arguments)

    def run(complaints: Complaints, *values: Any) -> Any:
        if status := refused(values):
            return status
        with gpu:
            bases, copies = executable.bind(values)  # before the CPU's part overwrites anything
            if local and (failure := local(*[values[n] for n in places])):
                return local_checks[failure[0]], failure[1]
            executable.run(bases, values, complaints)
            del copies
        return None

    return run
