"""What every schedule asks about a stage whose accesses are addresses: which axes to keep together, and how wide."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from einloom.compiler.flatten import flat_load, join_axes
from einloom.compiler.gpu.thread import WIDE_BYTES, in_bounds, is_wide
from einloom.compiler.stage import Stage
from einloom.ir import expr as ex
from einloom.ir.expr import Expr, Load
from einloom.ir.index import Axis, volume
from einloom.ir.rewrite import Rewriter

FULL_BLOCKS = 512  # about as many blocks as the largest GPUs run at once
MAX_COST = 512  # the arithmetic that unrolling may put in one pass of a loop


def flattened(stage: Stage, kept: Sequence[Axis] = ()) -> Stage:
    """The stage over addresses, with its axes joined where they run as one. Those in `kept` stay as they are."""
    flat = stage.rewritten(Rewriter(on_load=lambda load: flat_load(load, {})))
    return replace(join_axes(replace(flat, ordered=(*flat.ordered, *kept)), {}), ordered=flat.ordered)


def span(place: Load) -> int:
    return min(volume(place.index[0].axes), place.source.size)


def reach(place: Load, axis: Axis) -> float:
    """About how many elements apart the neighbours along an axis lie. Without the axis, it is infinite."""
    index = place.index[0]
    return min((abs(scale) for atom, scale in index.terms if axis in atom.axes), default=math.inf)


def places_of(stage: Stage) -> list[Load]:
    """What a stage touches, stores first."""
    return [*(each.place for each in stage.stores), *stage.loads]


def outermost_first(axes: Iterable[Axis], places: Sequence[Load]) -> tuple[Axis, ...]:
    """Axes in the order of the largest access, so that neighbouring threads touch neighbouring memory."""
    guides = sorted(places, key=span, reverse=True)
    return tuple(sorted(axes, key=lambda axis: [reach(place, axis) for place in guides], reverse=True))


def cost(exprs: Iterable[Expr]) -> int:
    exprs = list(exprs)
    return 1 + ex.cost(exprs) + 2 * len(ex.loads(exprs))


def strip_width(axes: Sequence[Axis], places: Sequence[Load], work: int) -> int:
    """How many neighbours along the last axis a thread should take, to reach them by wide loads and stores."""
    moving = [place for place in places if axes and axes[-1] in place.index[0].axes]
    if not moving:
        return 1
    width = min(WIDE_BYTES // max(place.source.dtype.itemsize for place in moving), 8)
    while width > 1:
        wide = all(is_wide(place.index[0], axes[-1], width) and in_bounds(place) for place in moving)
        if wide and axes[-1].extent % width == 0 and width * work <= MAX_COST:
            break
        width //= 2
    return width


def power_below(number: float) -> int:
    return 1 << max(int(number), 1).bit_length() - 1


def power_above(number: int) -> int:
    return 1 << (max(number, 1) - 1).bit_length()


def unrolling(steps: float, width: int, work: int) -> int:
    """How many strips to load at a time. Memory is only fast with many loads in flight."""
    return power_below(min(steps, 8 if width == 1 else 4, MAX_COST // (4 * width * work)))


def describe(axes: Iterable[Axis]) -> str:
    return f"[{', '.join(str(axis.extent) for axis in axes)}]"
