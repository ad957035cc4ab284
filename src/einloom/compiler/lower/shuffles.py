"""Stores that rearrange lanes in registers: transposed blocks, and strided rows that are woven together."""

from __future__ import annotations

from dataclasses import replace

from einloom.compiler.kernel import Nest
from einloom.compiler.lower.halves import convert
from einloom.compiler.lower.point import Point
from einloom.compiler.lower.reduce import tail_mask
from einloom.ir.dtype import uint8
from einloom.ir.expr import Load
from einloom.ir.loops import Value


def woven(nest: Nest, points: list[Point]) -> list[list[Point]] | None:
    """The points, in groups whose strided stores together fill a run of memory."""
    first, stores = points[0], nest.stores
    for level in nest.loops if first.lanes > 1 else ():
        steps = {(each.index[0].stride(level.axis), first.lane_step(each.index[0])) for each in stores}
        unrolled = len({point.at[level.axis] for point in points}) == level.unroll > 1
        if unrolled and steps == {(1, level.unroll)} and not any(s.conditions or s.accumulate for s in stores):
            groups: dict[object, list[Point]] = {}
            for point in points:
                groups.setdefault(tuple(at for axis, at in point.at.items() if axis is not level.axis), []).append(
                    point
                )
            return list(groups.values())
    return None


def weave(nest: Nest, group: list[Point]) -> None:
    first, count, lanes = group[0], len(group), group[0].lanes
    values = [[point.stored(each) for point in group] for each in nest.stores]
    for each, vectors in zip(nest.stores, values):
        pairs = [a.shuffle(b, range(2 * lanes)) for a, b in zip(vectors[::2], [*vectors[1::2], vectors[-1]])]
        for part in range(count):
            places = [divmod(place, count) for place in range(part * lanes, (part + 1) * lanes)]
            value = pairs[0].shuffle(pairs[-1], [row * lanes + lane for lane, row in places])
            tail = first.tail and first.tail.shuffle(first.tail, [lane for lane, _ in places])
            replace(first, tail=tail).write(first.address(each.place).offset(part * lanes, value.dtype), value)


def transpose(nest: Nest, first: Point, rows: Value | None) -> None:
    """Copies one square block, or its first `rows`."""
    builder, size = first.frame.builder, nest.lanes
    (store,), (row,), column = nest.stores, [level.axis for level in nest.loops if level.unroll > 1], nest.vector
    assert isinstance(store.value, Load) and column is not None
    corner, last = first.at[column][0], first.first(next(each.extent for each in nest.loops if each.axis is column)) - 1
    reader = replace(first, vector=row, tail=None, panel=0)
    if rows:
        reader.tail = tail_mask(reader, rows)
    vectors = []
    for offset in range(size):  # past the edge it reads the last column again, into lanes that are not stored
        at = (corner + offset).minimum(last) if first.tail else corner
        vectors.append(reader.moved(column, at, 0 if first.tail else offset).elements(store.value))
        if nest.loops[-1].axis is row:  # each of these runs is short, and the next block's are far away
            builder.effect("prefetch", [reader.moved(column, corner, offset + size).address(store.value)])
        else:  # there may be more runs than hardware can follow
            builder.effect("prefetch", [reader.moved(column, corner, offset).address(store.value).offset(128, uint8)])
    for _ in range(size.bit_length() - 1):
        halves = [[pick for lane in range(at, at + size // 2) for pick in (lane, lane + size)] for at in (0, size // 2)]
        vectors = [a.shuffle(b, picks) for a, b in zip(vectors, vectors[size // 2 :]) for picks in halves]
    for offset, vector in enumerate(vectors):
        address = first.moved(row, first.at[row][0], offset).address(store.place)
        dtype, target = store.target.dtype, first.frame.kernel.target
        stored = vector if vector.dtype is dtype else convert(convert(vector, store.value.dtype, target), dtype, target)
        with builder.when(rows > offset if rows else True):
            first.within(store.target).write(address, stored)
