"""A plan: the data that the native runner executes, or that is queued on a GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from einloom.compiler.kernel import Kernel
from einloom.compiler.target import Target
from einloom.ir.graph import Host, Node
from einloom.ir.loops import Builder


class Place(NamedTuple):
    """A byte offset from one of a plan's bases: its inputs, then its results, then its arena."""

    base: int
    offset: int


@dataclass(frozen=True)
class Launch:
    """Runs `tasks` tasks of a kernel. A pointer into scratch has only an offset."""

    kernel: Kernel
    pointers: tuple[Place, ...]
    params: tuple[int, ...]
    tasks: int
    cycles: float


class GridKernel(NamedTuple):
    """The code that each of a block's `threads` runs on a GPU."""

    target: Target
    function: Builder
    threads: int


@dataclass(frozen=True)
class GridLaunch:
    """Runs `blocks` blocks of a GPU's kernel, each with `shared` bytes. It takes `pointers`, and then `params`."""

    kernel: GridKernel
    pointers: tuple[Place, ...]
    params: tuple[int, ...]
    blocks: int
    shared: int
    summary: str


@dataclass(frozen=True)
class Check:
    """Stops the plan if the 64-bit word at `place` is not zero."""

    place: Place
    number: int


@dataclass(frozen=True)
class HostCall:
    """Calls back into Python, for what NumPy does: sorting and the singular value decomposition."""

    node: Host
    operand: Place
    result: Place


@dataclass(frozen=True)
class Carry:
    """A scan's state. The steps write it to two places in turn, and the last step writes to `result`."""

    initial: Place
    result: Place
    spare: Place


@dataclass(frozen=True)
class Cursor:
    """A pointer that moves by `step` bytes after each step of a scan."""

    start: Place
    step: int


@dataclass(frozen=True)
class Repeat:
    """Runs `body` `length` times. It takes the carries then `inputs`, and writes the carries then `outputs`."""

    body: Plan
    length: int
    carries: tuple[Carry, ...]
    inputs: tuple[Cursor, ...]
    outputs: tuple[Cursor, ...]
    arena: Place


@dataclass(frozen=True)
class Plan:
    """`arena` bytes hold the intermediates, and each thread needs `scratch` bytes of its own.

    The last inputs are `packed` copies: each is given as the number of another input, and a formula of its memory.
    """

    steps: tuple[Launch | GridLaunch | Check | HostCall | Repeat, ...]
    inputs: int
    results: int
    arena: int
    scratch: int
    packed: tuple[tuple[int, Node], ...] = ()

    @property
    def every_step(self) -> list[object]:
        """The steps, with those of each scan's body in its place."""
        return [each for step in self.steps for each in (step.body.every_step if isinstance(step, Repeat) else [step])]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.every_step if isinstance(step, Launch)]

    @property
    def cycles(self) -> float:
        launches = sum(step.cycles for step in self.steps if isinstance(step, Launch))
        return launches + sum(step.length * step.body.cycles for step in self.steps if isinstance(step, Repeat))
