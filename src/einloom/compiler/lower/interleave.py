"""Emits the unrolled copies of a computation turn about, an instruction from each.

A long chain of dependent instructions fills the CPU's queues before the next copy comes into view. Side by side, the
chains overlap.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest
from typing import TypeVar

from einloom.ir.loops import Builder, Statement, Value

T = TypeVar("T")

SHORT = 12  # instructions that overlap well enough as they are


def interleaved(builder: Builder, copies: Iterable[T]) -> Iterator[T]:
    """Yields each copy for the caller to emit. No copy may depend on the effects of another."""
    statements, runs = builder.blocks[-1].statements, []
    start = len(statements)
    for copy in copies:
        before = len(statements)
        yield copy
        runs.append(statements[before:])
    waiting = set(statements[start:])
    if len(runs) < 2 or len(runs[-1]) <= SHORT or not all(isinstance(each, Value) for each in waiting):
        return

    def emit(statement: Statement | None) -> None:
        if statement in waiting and isinstance(statement, Value):
            waiting.remove(statement)
            for operand in statement.operands:  # a value that the copies share is in the first one's run
                emit(operand)
            statements.append(statement)

    del statements[start:]
    # The runs are lined up by their ends, since the first has the shared values in addition.
    for statement in reversed(list(chain.from_iterable(zip_longest(*(reversed(run) for run in reversed(runs)))))):
        emit(statement)
