"""Steps with vectors that routines share."""

from __future__ import annotations

from einloom.ir.dtype import int64
from einloom.ir.loops import Value


def before(place: Value, stop: Value, lanes: int) -> Value:
    """Which lanes of the vector at `place` come before `stop`."""
    return place.builder.const(tuple(range(lanes)), int64, lanes) < stop - place


def folded(vector: Value, op: str) -> Value:
    """The lanes, which number a power of two, combined by a scalar operation."""
    while (half := vector.lanes // 2) > 0:
        vector = vector.shuffle(vector, range(half)).apply(op, vector.shuffle(vector, range(half, 2 * half)))
    return vector
