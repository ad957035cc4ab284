"""Native code that shares a kernel's tasks among threads.

Each thread starts on its own run of tasks, which keeps neighbouring kernels' data in its cache, and then helps
with the others'. Workers spin for a moment after each kernel, then park. The caller never waits for a worker
that has not yet woken.
"""

from __future__ import annotations

from typing import Any

from einloom.ir.dtype import bool_, int32, int64, uint8
from einloom.ir.loops import POINTER, Builder, Value
from einloom.runtime.cpython import Words, call

MAX_THREADS = 256
SPINS = 1 << 15  # about a millisecond
POLL_CYCLES = 50_000_000

# The pool is 64-bit words: a header, then a seat for each thread. Seats are two cache lines apart.
OWNER, THREADS, WORKERS = 0, 1, 2
KERNEL, BASES, ARGUMENTS, SCRATCH, SCRATCH_BYTES, TEAM = range(8, 14)
SEAT_WORDS = 16
STATE, LOCK, POOL, NUMBER = range(4)
NEXT, END = 8, 9
IDLE, POSTED, RUNNING, PARKED = range(4)

# What the calling thread knows of its call.
THREAD_STATE, UNPOLLED, INTERRUPTED, CALL_WORDS = range(4)


def _seat(pool: Words, thread: Value) -> Words:
    return Words(pool.at((thread + 1) * SEAT_WORDS))


def _run_task(builder: Builder, kernel: Value, *arguments: Any) -> None:
    builder.effect("call", [kernel, *arguments], lanes=0)


def _poll() -> Builder:
    """Every so much work, takes the GIL to let Python handle signals."""
    b = Builder("poll", [POINTER, int64])
    state, cycles = Words(b.parameters[0]), b.parameters[1]
    state[UNPOLLED] += cycles
    with b.when((state[UNPOLLED] > POLL_CYCLES) & state[THREAD_STATE].ne(0) & state[INTERRUPTED].eq(0)):
        state[UNPOLLED] = 0
        call(b, "PyEval_RestoreThread", state.address(THREAD_STATE))
        state[INTERRUPTED] = call(b, "PyErr_CheckSignals", result=int32)
        state[THREAD_STATE] = call(b, "PyEval_SaveThread", result=POINTER)
    return b


def _drain() -> Builder:
    """Runs tasks until none is left. Only the calling thread has a `state`; an interrupt drops the rest."""
    b = Builder("drain", [POINTER, int64, POINTER, int64])
    pool, thread, state, cycles = Words(b.parameters[0]), b.parameters[1], Words(b.parameters[2]), b.parameters[3]
    team, scratch = pool[TEAM], pool.address(SCRATCH).offset(thread * pool[SCRATCH_BYTES], uint8)
    kernel, bases, arguments = map(pool.address, (KERNEL, BASES, ARGUMENTS))
    previous = b.var(b.const(-1))
    with b.loop(thread, thread + team) as turn:
        seat = _seat(pool, (turn.counter >= team).where(turn.counter - team, turn.counter))
        end = seat[END]
        with b.when(seat.atomic("read", NEXT) < end), b.repeat() as tasks:
            task = seat.atomic("add", NEXT, 1)
            with b.when(task < end):
                _run_task(b, kernel, bases, arguments, scratch, task, previous.get())
                previous.set(task)
                with b.when(thread.eq(0)):
                    call(b, "poll", state.pointer, cycles)
                    with b.when(state[INTERRUPTED].ne(0)), b.loop(0, team) as other:
                        _seat(pool, other.counter).atomic("add", NEXT, 1 << 40)
            tasks.again = task + 1 < end
    return b


def _worker() -> Builder:
    b = Builder("worker", [POINTER])
    seat = Words(b.parameters[0])
    spins = b.var(b.const(0))
    with b.repeat():
        with b.when(seat.atomic("read", STATE).eq(POSTED)):
            spins.set(0)
            with b.when(seat.atomic("swap_if", STATE, POSTED, RUNNING).eq(POSTED)):
                call(b, "drain", seat.address(POOL), seat[NUMBER], b.const(0, POINTER), b.const(0))
                seat.atomic("xchg", STATE, IDLE)
        b.effect("relax", [])
        spins.set(spins.get() + 1)
        with b.when(spins.get() > SPINS), b.when(seat.atomic("swap_if", STATE, IDLE, PARKED).eq(IDLE)):
            call(b, "PyThread_acquire_lock", seat.address(LOCK), b.const(1, int32), result=int32)
            spins.set(0)
    return b


def _launch() -> Builder:
    """Runs all tasks of a kernel, on the calling thread alone if another caller has the pool."""
    b = Builder("launch", [POINTER] * 6 + [int64] * 4)
    kernel, bases, arguments, scratch, scratch_bytes, threads, tasks, cycles = b.parameters[2:]
    pool, state = Words(b.parameters[0]), Words(b.parameters[1])
    team = threads.minimum(tasks)
    shared = b.var(b.const(False, bool_))
    with b.when(team > 1):
        shared.set(pool.atomic("swap_if", OWNER, 0, 1).eq(0))
    with b.when(~shared.get()), b.loop(0, tasks) as task, b.when(state[INTERRUPTED].eq(0)):
        _run_task(b, kernel, bases, arguments, scratch, task.counter, task.counter - 1)
        call(b, "poll", state.pointer, cycles)
    with b.when(shared.get()):
        for place, value in zip(range(KERNEL, TEAM + 1), (kernel, bases, arguments, scratch, scratch_bytes, team)):
            pool[place] = value
        with b.loop(0, team) as thread:
            seat = _seat(pool, thread.counter)
            seat[NEXT] = (tasks * thread.counter).apply("quotient", team)
            seat[END] = (tasks * (thread.counter + 1)).apply("quotient", team)
        with b.loop(1, team) as thread:
            seat = _seat(pool, thread.counter)
            with b.when(seat.atomic("xchg", STATE, POSTED).eq(PARKED)):
                call(b, "PyThread_release_lock", seat.address(LOCK))
        call(b, "drain", pool.pointer, b.const(0), state.pointer, cycles)
        with b.loop(1, team) as thread:
            seat = _seat(pool, thread.counter)
            with b.when(seat.atomic("swap_if", STATE, POSTED, IDLE).eq(RUNNING)), b.repeat() as waiting:
                b.effect("relax", [])
                waiting.again = seat.atomic("read", STATE).eq(RUNNING)
        pool.atomic("xchg", OWNER, 0)
    return b


def functions() -> list[Builder]:
    return [_poll(), _drain(), _worker(), _launch()]
