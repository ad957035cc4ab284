"""Starts the worker threads, and holds the thread count."""

from __future__ import annotations

import ctypes
import math
import operator
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from einloom.codegen.lock import compiling
from einloom.runtime import pool
from einloom.runtime.builtin import addresses

_malloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("PyMem_RawCalloc", ctypes.pythonapi))
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_start = ctypes.PYFUNCTYPE(ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)

# The pool's memory is never freed: workers read it until the process ends.
_WORDS = (pool.MAX_THREADS + 1) * pool.SEAT_WORDS
POOL_ADDRESS = (_malloc(_WORDS + 16, 8) + 127) & -128
_pool = np.ctypeslib.as_array((ctypes.c_int64 * _WORDS).from_address(POOL_ADDRESS))


def _quotas(root: Path) -> Iterator[int]:
    """The CPU limits of this process's control groups and of those above them, in version 1 or 2."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            for level in (Path(group), *Path(group).parents):
                folder = root / f"sys/fs/cgroup/{controllers}{level}"
                with suppress(OSError, ValueError):  # "max" and -1 mean that there is none
                    quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                    if quota > 0:
                        yield math.ceil(quota / period)


def available_cpus(root: Path = Path("/")) -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(count, pool.MAX_THREADS, *_quotas(root))


wanted = available_cpus()
_in_use = False


def start_workers() -> None:
    global _in_use
    with compiling:
        _in_use = True
        for number in range(int(_pool[pool.WORKERS]) + 1, wanted):
            seat = _pool[(number + 1) * pool.SEAT_WORDS :]
            lock = _new_lock()
            _acquire(lock, 0)
            seat[[pool.STATE, pool.LOCK, pool.POOL, pool.NUMBER]] = pool.IDLE, lock, POOL_ADDRESS, number
            if _start(addresses()["worker"], seat.ctypes.data) == -1:
                break  # the system allows no more threads, and results do not depend on their number
            _pool[pool.WORKERS] = number
        _pool[pool.THREADS] = min(wanted, _pool[pool.WORKERS] + 1)


def _after_fork() -> None:
    _pool[:] = 0
    if _in_use:
        start_workers()


os.register_at_fork(after_in_child=_after_fork)


def get_num_threads() -> int:
    """How many threads a kernel may use. The default follows the CPU affinity and the container's quota."""
    return wanted


def set_num_threads(count: int) -> None:
    """Sets how many threads a kernel may use. Results have the same bits for any count."""
    global wanted
    if not 1 <= operator.index(count) <= pool.MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {pool.MAX_THREADS}, not {count}")
    wanted = operator.index(count)
    if _in_use:
        start_workers()
