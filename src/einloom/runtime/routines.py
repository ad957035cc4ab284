"""Runs irregular algorithms that are written directly in the loop IR, on the threads that kernels use."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from einloom.codegen.machine import host_target
from einloom.compiler.kernel import Routine
from einloom.compiler.plan import Launch, Place, Plan
from einloom.ir.dtype import as_dtype
from einloom.runtime.buffers import Array
from einloom.runtime.executable import Argument, load


def run(
    write: Callable[..., None], arrays: Sequence[Array], numbers: Sequence[int], tasks: int, scratch: int, cycles: float
) -> None:
    """Runs `tasks` tasks of what `write(frame, *arrays, *numbers)` emits. The arrays must be contiguous."""
    dtypes = tuple(as_dtype(array.dtype) for array in arrays)
    routine = Routine(host_target(), (), (), (), len(arrays), write, dtypes, len(numbers))
    launch = Launch(routine, tuple(Place(n, 0) for n in range(len(arrays))), tuple(numbers), tasks, cycles)
    load(Plan((launch,), len(arrays), 0, 0, -(-scratch // 64) * 64), [Argument()] * len(arrays))(*arrays)
