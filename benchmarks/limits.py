"""The machine's arithmetic and bandwidth limits, measured with bare loops on all threads."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from einloom import get_num_threads
from einloom.codegen.machine import host_target
from einloom.ir.dtype import float32, int64
from einloom.ir.loops import POINTER, Builder
from einloom.runtime.buffers import allocator
from einloom.runtime.cache import link

CHAINS = 12


@cache
def _loop(reads):
    """`f(data, length, rounds)`: independent chains that each add up loads, or multiply-add in registers."""
    lanes = host_target().vector_bytes // 4
    b = Builder("loop", [POINTER, int64, int64])
    data, length, rounds = b.parameters
    totals = [b.var(b.load(data.offset(n * lanes, float32), float32, lanes)) for n in range(CHAINS)]
    with b.loop(0, rounds), b.loop(0, length - CHAINS * lanes, CHAINS * lanes) as loop:
        for n, total in enumerate(totals):
            place = data.offset(loop.counter, float32).offset(n * lanes, float32)
            total.set(total.get() + b.load(place, float32, lanes) if reads else total.get().muladd(0.5, 0.25))
    for n, total in enumerate(totals):
        b.store(data.offset(n * lanes, float32), total.get())
    (address,) = link(f"limit {reads} {CHAINS}", lambda: [b], ["loop"])
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(address)


def _elements_per_second(reads, length, total):
    threads = get_num_threads()
    parts = [allocator((max(length // threads, 4096),), np.dtype(np.float32))() for _ in range(threads)]
    rounds = max(total // len(parts[0]), 2)
    for part in parts:
        part[:] = 0
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(7):
            started = time.perf_counter()
            list(pool.map(lambda part: _loop(reads)(part.ctypes.data, len(part), rounds), parts))
            times.append(time.perf_counter() - started)
    return threads * len(parts[0]) * rounds / min(times)


_peaks = []


def flops():
    """Measured again at each call: a neighbour on the machine can only lower one reading, never raise it."""
    _peaks.append(2 * _elements_per_second(False, 1 << 20, 2 << 30))
    return max(_peaks)


@cache
def _bandwidth(log_bytes):
    return 4 * _elements_per_second(True, 1 << log_bytes - 2, 1 << 28)


def bandwidth(nbytes):
    """Bytes read in a second, from a working set of about this size."""
    return _bandwidth(max(int(nbytes).bit_length() - 1, 14))


def share(case, seconds):
    """How close a time is to the least that the machine allows."""
    least = max(case.flops / flops() if case.flops else 0, case.nbytes / bandwidth(case.nbytes) if case.nbytes else 0)
    return least / seconds
