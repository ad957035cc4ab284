"""Loads a plan for a GPU, and queues its steps on the stream."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from einloom.codegen.machine import assembly, gpu_target
from einloom.codegen.nvptx import print_kernel
from einloom.compiler.gpu.pipeline import ALIGNMENT, make_gpu_plan
from einloom.compiler.plan import GridLaunch, HostCall, Place, Plan, Repeat
from einloom.compiler.stage import nbytes
from einloom.ir.graph import Node, Scatter
from einloom.runtime import runner
from einloom.runtime.buffers import Array, allocator
from einloom.runtime.cache import cached_code
from einloom.runtime.cuda.driver import STREAM, bindings, call, failure
from einloom.runtime.cuda.gpu import Complaints, Gpu
from einloom.runtime.cuda.memory import DeviceArray, allocator_on
from einloom.runtime.executable import Argument

Step = Callable[[Sequence[int]], None]  # queues some work, given the address of each base of its plan
_BYTE = np.dtype(np.uint8)
_WORD = (1 << 64) - 1


def _function(gpu: Gpu, launch: GridLaunch) -> Any:
    """The driver compiles PTX for its own GPU, and keeps a cache of that."""
    text, target = print_kernel(launch.kernel), launch.kernel.target
    if text not in gpu.functions:
        code, _ = cached_code(f"{target} {text}", lambda: assembly(text, target).encode())
        gpu.functions[text] = call("cuModuleGetFunction", call("cuModuleLoadData", code + b"\0"), b"kernel")
    return gpu.functions[text]


def _launch(gpu: Gpu, launch: GridLaunch) -> Step:
    function, start, stream = _function(gpu, launch), bindings().cuLaunchKernel, bindings().CUstream(STREAM)
    blocks, threads, shared = launch.blocks, launch.kernel.threads, launch.shared
    places = list(enumerate(launch.pointers))
    count = len(places) + len(launch.params)
    words = (ctypes.c_uint64 * count)(*[0] * len(places), *launch.params)
    pointers = (ctypes.c_void_p * count)(*[ctypes.addressof(words) + 8 * place for place in range(count)])

    def step(bases: Sequence[int]) -> None:
        for place, (base, offset) in places:
            words[place] = bases[base] + offset
        # The driver copies the arguments before it returns, so the next call may overwrite them.
        (status,) = start(function, blocks, 1, 1, threads, 1, 1, shared, stream, ctypes.addressof(pointers), 0)
        if status:
            raise failure("cuLaunchKernel", status)

    return step


def _host_call(gpu: Gpu, host: HostCall) -> Step:
    node = host.node

    def step(bases: Sequence[int]) -> None:
        operand, result = (allocator(each.shape, each.dtype.numpy)() for each in (node.operand, node))
        gpu.fetch(operand.ctypes.data, bases[host.operand.base] + host.operand.offset, operand.nbytes)
        node.function(operand, result, *node.options)
        gpu.upload(bases[host.result.base] + host.result.offset, result.ctypes.data, result.nbytes)

    return step


def _repeat(gpu: Gpu, repeat: Repeat) -> Step:
    body = _steps(gpu, repeat.body)

    def step(bases: Sequence[int]) -> None:
        def at(place: Place) -> int:
            return bases[place.base] + place.offset

        states, arena = [at(carry.initial) for carry in repeat.carries], at(repeat.arena)
        sides = [at(carry.result) for carry in repeat.carries], [at(carry.spare) for carry in repeat.carries]
        cursors = [[(at(each.start), each.step) for each in group] for group in (repeat.inputs, repeat.outputs)]
        for turn in range(repeat.length):
            following = sides[(repeat.length - 1 - turn) % 2]
            inputs, outputs = ([start + turn * size for start, size in group] for group in cursors)
            inner = [*states, *inputs, *following, *outputs, arena]
            for each in body:
                each(inner)
            states = following

    return step


def _steps(gpu: Gpu, plan: Plan) -> list[Step]:
    loaders: dict[type, Callable[[Gpu, Any], Step]] = {GridLaunch: _launch, HostCall: _host_call, Repeat: _repeat}
    return [loaders[type(step)](gpu, step) for step in plan.steps]


class Operand(NamedTuple):
    """An input or a result, how to read it, its place among a call's values, and whether it is the CPU's memory."""

    node: Node
    argument: Argument
    place: int
    on_host: bool


def _address(array: Any) -> int:
    return array.address if type(array) is DeviceArray else array.ctypes.data


class Executable:
    """A program for one GPU. `checks` are numbered by their complaints. Use it inside `with gpu:`."""

    def __init__(
        self,
        gpu: Gpu,
        inputs: Sequence[Operand],
        results: Sequence[Operand],
        updates: Mapping[Node, Node],
        checks: Mapping[int, Node],
    ) -> None:
        self.gpu, self.inputs, self.results, self.updates, self.checks = gpu, inputs, results, updates, checks
        self.operands = [*inputs, *results]
        single = [each.node for each in inputs if each.on_host and each.node.size == 1]
        self.by_value = [node for node in single if node not in updates]
        self.readers = [self._reader(each, number < len(inputs)) for number, each in enumerate(self.operands)]
        self.returned = [
            (number, each)
            for number, each in enumerate(self.operands)
            if each.on_host and (number >= len(inputs) or each.node in updates)
        ]
        self.partly_returned = [(n, each) for n, each in self.returned if isinstance(updates.get(each.node), Scatter)]
        self.wide = [number for number, each in enumerate(inputs) if each.node.size > 1]
        self.variants: dict[bool, tuple[list[Step], Callable[[], DeviceArray] | None]] = {}

    def _reader(self, operand: Operand, is_input: bool) -> Callable[[Any, list[DeviceArray]], int]:
        """A function that gives the word that kernels take for an operand, and notes any copy that it makes."""
        (kind, shift, *_), size = operand.argument, nbytes(operand.node)
        if kind == runner.FLOAT:
            return lambda value, copies: int.from_bytes(struct.pack("<d", value), "little")
        if kind == runner.INTEGER:
            return lambda value, copies: value & _WORD
        if not operand.on_host:
            return lambda array, copies: array.address + shift
        if is_input and operand.node in self.by_value:
            return lambda array, copies: int.from_bytes(ctypes.string_at(array.ctypes.data + shift, size), "little")
        new = allocator_on(self.gpu.device, (size,), _BYTE)

        def copy(array: Any, copies: list[DeviceArray]) -> int:
            copies.append(new())
            self.gpu.upload(copies[-1].address, array.ctypes.data + shift, size * is_input)
            return copies[-1].address

        return copy

    def _variant(self, aligned: bool) -> tuple[list[Step], Callable[[], DeviceArray] | None]:
        """Wide loads need aligned addresses, so a view that starts elsewhere gets kernels of its own."""
        if aligned not in self.variants:
            inputs, results = ([each.node for each in side] for side in (self.inputs, self.results))
            program = inputs, results, self.updates, list(self.checks.values()), self.by_value
            plan = make_gpu_plan(gpu_target(self.gpu.capability), *program, aligned=aligned)
            arena = allocator_on(self.gpu.device, (plan.arena,), _BYTE) if plan.arena else None
            self.variants[aligned] = _steps(self.gpu, plan), arena
        return self.variants[aligned]

    def bind(self, values: Sequence[Any]) -> tuple[list[int], list[DeviceArray]]:
        """The word for each operand, and the copies of the CPU's memory that must outlive `run`."""
        copies: list[DeviceArray] = []
        return [read(values[each.place], copies) for read, each in zip(self.readers, self.operands)], copies

    def run(self, bases: list[int], values: Sequence[Any], complaints: Complaints) -> None:
        steps, new_arena = self._variant(not any(bases[number] % ALIGNMENT for number in self.wide))
        arena, count = new_arena and new_arena(), len(self.inputs)
        reporting = [self.gpu.status, self.gpu.ticket(complaints, self.checks)] if self.checks else []
        table = [*bases[:count], *reporting, *bases[count:], arena.address if arena else 0]
        before = {number: self._bits(each.node, bases[number]) for number, each in self.partly_returned}
        for step in steps:
            step(table)
        if self.returned:
            self.gpu.report()  # a failed check leaves the CPU's memory as it was
        for number, each in self.returned:
            target = _address(values[each.place]) + each.argument.shift
            if number in before:  # the elements that the program left alone may be another thread's
                after = self._bits(each.node, bases[number])
                memory = np.asarray((ctypes.c_uint8 * after.nbytes).from_address(target)).view(after.dtype)
                np.copyto(memory, after, where=after != before[number])
            else:
                self.gpu.fetch(target, bases[number], nbytes(each.node))

    def _bits(self, node: Node, address: int) -> Array:
        """A copy of an operand on the GPU, as unsigned integers."""
        bits = np.empty(node.size, f"u{node.dtype.itemsize}")
        self.gpu.fetch(bits.ctypes.data, address, bits.nbytes)
        return bits


def overlap_test(arguments: Sequence[Argument]) -> Callable[[Sequence[Any]], int]:
    """A function that gives the runner's status for a call's inputs, or 0 if the plan applies to them."""
    arrays = [(place, each) for place, each in enumerate(arguments) if each.kind == runner.ARRAY]
    may_overlap = len(arrays) > 1 and any(each.flags & runner.CHANGES for _, each in arrays)

    def test(values: Sequence[Any]) -> int:
        if any(values[place] is None for place, _ in arrays):
            return runner.NOT_AN_ARRAY
        reach = written_reach = 0
        starts = [(_address(values[n]) + each.shift, each) for n, each in arrays if each.nbytes] if may_overlap else []
        for start, each in sorted(starts):
            written = each.flags & runner.WRITTEN
            if start < (reach if written else written_reach):
                return runner.OVERLAP
            reach = max(reach, start + each.nbytes)
            written_reach = reach if written else written_reach
        return 0

    return test
