"""The group of all ranks: joining it, leaving it, and making sure that every rank is at the same collective."""

from __future__ import annotations

import atexit
import os
import sys
import time
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import numpy as np

from einloom.core.tensor import TraceError, active
from einloom.runtime import threads

__all__ = [
    "DistError", "barrier", "destroy_process_group", "get_rank", "get_world_size", "init_process_group",
    "is_initialized",
]  # fmt: skip

_LEAVING = "the end of its program"
_LABEL_BYTES = 160
_SPIN = 1e-3  # seconds that a rank waits at full speed, before it starts to sleep between polls


class DistError(RuntimeError):
    """The ranks disagree on which collective comes next, or one of them has left or stopped answering."""


@dataclass(eq=False)
class Group:
    mpi: Any
    ranks: Any
    timeout: float
    process: int = field(default_factory=os.getpid)
    failure: str | None = None

    def wait(self, requests: list[Any], what: str) -> None:
        started = time.monotonic()
        while not self.mpi.Request.Testall(requests):
            if (waited := time.monotonic() - started) > self.timeout and what != _LEAVING:
                raise self.failed(f"rank {self.ranks.rank} has waited {self.timeout:g} s for the others at {what}")
            if waited > _SPIN:
                time.sleep(min(waited / 100, 0.01))

    def failed(self, message: str) -> DistError:
        self.failure = message
        return DistError(message)

    def meet(self, what: str) -> None:
        """Waits until all ranks have said what they are about to do. Unlike things would hang, or mix up their data."""
        if self.failure:
            raise DistError(f"the group has already failed: {self.failure}")
        labels = np.zeros(self.ranks.size, f"S{_LABEL_BYTES}")
        labels[self.ranks.rank] = what
        self.failure = f"rank {self.ranks.rank} was interrupted at {what}"
        self.wait([self.ranks.Iallgather(self.mpi.IN_PLACE, labels.view(np.uint8))], what)
        self.failure = None
        if len(others := np.flatnonzero(labels != labels[0])):
            other = others[0]
            raise self.failed(f"rank 0 is at {labels[0].decode()}, but rank {other} is at {labels[other].decode()}")


_group: Group | None = None


def current_group() -> Group:
    if _group is None:
        raise DistError("call einloom.distributed.init_process_group() first")
    return _group


def untraced(name: str) -> Group:
    if active.get():
        raise TraceError(f"`{name}` moves no tensor, so a traced function cannot hold it; call it outside")
    return current_group()


def _share_cpus(mpi: Any, ranks: Any) -> None:
    """Ranks that may run on the same CPUs would otherwise each start a thread for all of them."""
    machine = ranks.Split_type(mpi.COMM_TYPE_SHARED)
    mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
    sharing = sum(bool(mine & theirs) for theirs in machine.allgather(mine))
    machine.Free()
    threads.set_num_threads(min(threads.get_num_threads(), max(threads.available_cpus() // sharing, 1)))


def init_process_group(backend: str | None = None, *, timeout: timedelta = timedelta(minutes=30)) -> None:
    """Joins the ranks that `mpiexec` started. Without `mpiexec`, the group is this one process.

    A rank that waits longer than `timeout` for the others raises. Ranks on one machine divide its CPUs.
    """
    global _group
    if backend not in (None, "mpi"):
        raise ValueError(f"the only backend is 'mpi', not {backend!r}")
    if _group is not None:
        raise DistError("the process group is already initialised")
    from mpi4py import MPI

    _group = Group(MPI, MPI.COMM_WORLD.Dup(), timeout.total_seconds())
    _share_cpus(MPI, _group.ranks)
    atexit.register(_at_exit)


def destroy_process_group() -> None:
    """Leaves the group, once every rank has come to do so. The end of the program does it too."""
    global _group
    group = untraced("destroy_process_group")
    group.meet(_LEAVING)
    group.ranks.Free()
    _group = None
    atexit.unregister(_at_exit)


def _at_exit() -> None:
    """MPI waits for all ranks when a process ends, so one that ends early must take the job down itself."""
    group = current_group()
    if group.process != os.getpid() or group.ranks.size == 1:
        return
    if not hasattr(sys, "last_value"):  # which Python sets when it prints an uncaught exception
        try:
            return destroy_process_group()
        except DistError as error:
            print(f"einloom.distributed: {error}", file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.2)  # for the launcher to pass the output on
    group.mpi.COMM_WORLD.Abort(1)


def is_initialized() -> bool:
    """Whether this process is in a group."""
    return _group is not None


def get_rank() -> int:
    """The number of this process, from 0."""
    return current_group().ranks.rank


def get_world_size() -> int:
    """The number of processes."""
    return current_group().ranks.size


def barrier() -> None:
    """Waits until every rank has called it."""
    untraced("barrier").meet("barrier")
