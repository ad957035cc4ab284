"""The one native function that executes any plan, and the encoding of plans that it reads.

It is a builtin. Its `self` is the encoded plan, and its arguments are the inputs, the results and, for a large plan,
a workspace. It returns None, or a status.
"""

from __future__ import annotations

from einloom.ir.dtype import float64, int32, int64, uint8
from einloom.ir.loops import POINTER, Builder, Value, Var
from einloom.runtime import cpython, pool
from einloom.runtime.cpython import Words, call, fastcall, new_reference, release

# An encoded plan: this header, a record for each argument, then the steps.
POOL, ARRAY_TYPE, BASE_COUNT, ARENA, SCRATCH, ON_STACK, RELEASES_GIL, HEADER_WORDS = range(8)
# An argument: how to read it, and the bytes that it spans from its data pointer.
KIND, SHIFT, BYTES, FLAGS, RECORD_WORDS = range(5)
ARRAY, FLOAT, INTEGER = range(3)
WRITTEN, CHANGES = 1, 2  # the plan overwrites it; it may lie elsewhere in the next call
# Steps. LAUNCH: length, kernel, tasks, cycles a task, arguments. CHECK: base, offset, number.
# POINT: to base, from base, offset. COUNT: base, value. REPEAT: base to count down, words to jump back.
# HOST: a Python function, to call with the address of the bases.
STOP, LAUNCH, CHECK, POINT, COUNT, REPEAT, HOST = range(7)
# Statuses. A failed check is a tuple of its number and its word.
OVERLAP, NOT_AN_ARRAY = 1, 2


def _read_arguments(b: Builder, plan: Words, objects: Words, count: Value, bases: Words, status: Var) -> None:
    numbers = Words(b.effect("stack", [count * 8], POINTER))
    with b.loop(0, count) as loop:
        place = loop.counter
        record, argument = Words(plan.at(place * RECORD_WORDS + HEADER_WORDS)), objects.address(place)
        bases[place] = numbers.at(place)
        with b.when(record[KIND].eq(ARRAY)):
            is_array = Words(argument)[cpython.TYPE].eq(plan[ARRAY_TYPE])
            status.set(is_array.where(status.get(), NOT_AN_ARRAY))
            with b.when(is_array):
                bases[place] = Words(argument)[cpython.DATA] + record[SHIFT]
        with b.when(record[KIND].eq(FLOAT)):
            numbers[place] = call(b, "PyFloat_AsDouble", argument, result=float64).bitcast(int64)
        with b.when(record[KIND].eq(INTEGER)):
            numbers[place] = call(b, "PyLong_AsUnsignedLongLongMask", argument, result=int64)


def _find_overlap(b: Builder, plan: Words, count: Value, bases: Words, status: Var) -> None:
    """Tracing compared the arguments that cannot move, so only pairs with one that can are left."""
    with b.loop(0, count) as first:
        a = Words(plan.at(first.counter * RECORD_WORDS + HEADER_WORDS))
        with b.when((a[FLAGS] & CHANGES).ne(0)), b.loop(0, count) as second:
            other = Words(plan.at(second.counter * RECORD_WORDS + HEADER_WORDS))
            with b.when(((a[FLAGS] | other[FLAGS]) & WRITTEN).ne(0) & first.counter.ne(second.counter)):
                start = bases[first.counter].maximum(bases[second.counter])
                end = (bases[first.counter] + a[BYTES]).minimum(bases[second.counter] + other[BYTES])
                status.set((start < end).where(OVERLAP, status.get()))


def _execute(
    b: Builder, plan: Words, first: Value, bases: Words, state: Words, work: tuple[Value, Value], failed: Var
) -> None:
    scratch, threads = work
    position = b.var(first)
    with b.repeat() as steps:
        step = Words(position.get())
        op = step[0]
        with b.when(op.eq(LAUNCH)):
            arguments = (step.address(2), bases.pointer, step.at(5), scratch, plan[SCRATCH], threads, step[3], step[4])
            call(b, "launch", plan.address(POOL), state.pointer, *arguments)
            position.set(step.at(step[1]))
        with b.when(op.eq(CHECK)):
            with b.when(Words(bases.address(step[1]).offset(step[2], uint8))[0].ne(0)):
                failed.set(step.pointer.cast(int64))
            position.set(step.at(4))
        with b.when(op.eq(POINT)):
            bases[step[1]] = bases[step[2]] + step[3]
            position.set(step.at(4))
        with b.when(op.eq(COUNT)):
            bases[step[1]] = step[2]
            position.set(step.at(3))
        with b.when(op.eq(REPEAT)):
            bases[step[1]] -= 1
            position.set(step.at((bases[step[1]] > 0).where(-step[2], 3)))
        with b.when(op.eq(HOST)):
            held = call(b, "PyGILState_Ensure", result=int32)
            argument = call(b, "PyLong_FromVoidPtr", bases.pointer, result=POINTER)
            returned = call(b, "PyObject_CallOneArg", step.address(1), argument, result=POINTER)
            state[pool.INTERRUPTED] = returned.cast(int64).eq(0)
            release(argument, returned)
            call(b, "PyGILState_Release", held)
            position.set(step.at(2))
        steps.again = op.ne(STOP) & failed.get().eq(0) & state[pool.INTERRUPTED].eq(0)


def function() -> Builder:
    b, plan, objects, given = fastcall("run")
    on_stack = plan[ON_STACK].ne(0)
    count = on_stack.where(given, given - 1)
    bases = Words(b.effect("stack", [plan[BASE_COUNT] * 8], POINTER))
    state = Words(b.effect("stack", [b.const(8 * pool.CALL_WORDS)], POINTER))
    for place in range(pool.CALL_WORDS):
        state[place] = 0
    status, failed = b.var(b.const(0)), b.var(b.const(0))
    _read_arguments(b, plan, objects, count, bases, status)
    with b.when(status.get().eq(0)):
        _find_overlap(b, plan, count, bases, status)

    arena = b.var(b.effect("stack", [on_stack.where(plan[ARENA] + plan[SCRATCH], 0)], POINTER))
    threads = b.var(Words(plan.address(POOL))[pool.THREADS])
    with b.when(~on_stack):
        workspace = Words(objects.address(count))
        arena.set(workspace.address(cpython.DATA))
        with b.when(plan[SCRATCH] > 0):  # the thread count may have grown since the workspace was sized
            room = (Words(workspace.address(cpython.DIMENSIONS))[0] - plan[ARENA]).apply("quotient", plan[SCRATCH])
            threads.set(threads.get().minimum(room))
    with b.when(on_stack & (plan[SCRATCH] > 0)):
        threads.set(1)
    bases[count] = arena.get()

    with b.when(status.get().eq(0)):
        with b.when(plan[RELEASES_GIL].ne(0)):
            state[pool.THREAD_STATE] = call(b, "PyEval_SaveThread", result=POINTER)
        work = arena.get().offset(plan[ARENA], uint8), threads.get()
        _execute(b, plan, plan.at(count * RECORD_WORDS + HEADER_WORDS), bases, state, work, failed)
        with b.when(plan[RELEASES_GIL].ne(0)):
            call(b, "PyEval_RestoreThread", state.address(pool.THREAD_STATE))

    result = b.var(b.const(0, POINTER))  # null passes on the exception of a signal handler or a host call
    with b.when(status.get().ne(0)):
        result.set(call(b, "PyLong_FromLongLong", status.get(), result=POINTER))
    with b.when(failed.get().ne(0)):
        step = Words(failed.get().cast(POINTER))
        word = Words(bases.address(step[1]).offset(step[2], uint8))[0]
        pair = call(b, "PyTuple_New", b.const(2), result=POINTER)
        for place, number in enumerate((step[3], word)):
            item = call(b, "PyLong_FromLongLong", number, result=POINTER)
            call(b, "PyTuple_SetItem", pair, b.const(place), item, result=int32)
        result.set(pair)
    with b.when(status.get().eq(0) & failed.get().eq(0) & state[pool.INTERRUPTED].eq(0)):
        result.set(new_reference(b.symbol("_Py_NoneStruct")))
    b.result = result.get()
    return b
