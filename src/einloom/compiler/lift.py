"""Lifts extents, strides and offsets out of a tiled group, so that other sizes can share its machine code."""

from __future__ import annotations

import math
from collections.abc import Hashable
from functools import reduce

from einloom.compiler.access import SHORT_RUN, SHUFFLED_STRIDE, UNROLLED_TERMS, last_passes
from einloom.compiler.flatten import Flat
from einloom.compiler.inline import SafeLookups
from einloom.compiler.kernel import Kernel, Level, Nest, Param, Pointer, Scaled, Span
from einloom.compiler.stage import Store, nbytes
from einloom.compiler.target import Target
from einloom.compiler.tiled import Cut, Local, Tiled
from einloom.ir.expr import Apply, Expr, Guard, Load, Position, Reduce, loads
from einloom.ir.index import UNBOUNDED, Atom, Axis, Clamp, Div, Index, Lookup, Mod, fixed, volume
from einloom.ir.rewrite import Rewriter

AHEAD_BYTES = 4096
SUM_BLOCK = 32  # float32 additions in a row, which keeps the rounding error of a long sum under 1e-6


def _in_order(local: Local) -> bool:
    """Whether the loops of a reduction with positions meet them in increasing order."""
    position = local.stage.reduction.term[-1] if local.stage.reduction else None
    reach = 0
    for axis in reversed(local.schedule.over):
        step = position.index.stride(axis) if isinstance(position, Position) else None
        if step is None or step <= reach:
            return False
        reach += step * axis.high
    return bool(local.schedule.over)


class _Lifter:
    """Rebuilds expressions field by field: nothing may be simplified once the ranges are gone."""

    def __init__(self, tiled: Tiled, target: Target, in_place: bool) -> None:
        self.tiled, self.target, self.in_place = tiled, target, in_place
        self.values: list[int] = []
        self.params: dict[Hashable, Param] = {}
        self.pointers: dict[Flat, Pointer] = {}
        self.tile_axes: dict[Axis, Axis] = {}
        self.axes: dict[Axis, Axis] = {}
        self.memo: dict[Expr, Expr] = {}
        self.local: Local | None = None

    def param(self, value: int, key: Hashable = None) -> Param:
        if key is None or (key, value) not in self.params:
            self.params[key, value] = Param(len(self.values))
            self.values.append(value)
        return self.params[key, value]

    def size(self, value: int) -> Index:
        return self.param(value).index

    def axis(self, axis: Axis) -> Axis:
        return self.axes.setdefault(axis, Axis(len(self.axes), UNBOUNDED))

    def atom(self, atom: Atom) -> Atom:
        match atom:
            case Axis():
                return self.axis(atom)
            case Div() | Mod():
                return type(atom)(self.index(atom.inner), atom.divisor)
            case Clamp():
                return Clamp(self.index(atom.inner), self.index(atom.limit))
        assert isinstance(atom, Lookup)
        return Lookup(self.expr(atom.expr))

    def index(self, index: Index, strides: Hashable = None) -> Index:
        """Lifts the constant. A condition keeps its coefficients, to bound loops with; in an address they are
        lifted too, and equal ones share a parameter if they have the same `strides` key."""
        assert self.local is not None
        terms: list[tuple[Atom, int]] = []
        for atom, scale in index.terms:
            shuffled = atom is self.local.schedule.vector and abs(scale) <= SHUFFLED_STRIDE
            if strides and abs(scale) != 1 and not shuffled and scale != self.local.panel:
                terms.append((Scaled(self.atom(atom), self.param(scale, (strides, self.atom(atom)))), 1))
            else:
                terms.append((self.atom(atom), scale))
        if abs(index.const) <= 1:
            return Index(tuple(terms), index.const)
        return Index((*terms, (self.param(index.const, index), 1)), 0)

    def conditions(self, conditions: tuple[Index, ...]) -> tuple[Index, ...]:
        return tuple([self.index(condition) for condition in conditions])

    def expr(self, expr: Expr) -> Expr:
        if expr not in self.memo:
            self.memo[expr] = self.rebuild(expr)
        return self.memo[expr]

    def rebuild(self, expr: Expr) -> Expr:
        match expr:
            case Apply():
                return Apply(expr.op, tuple(map(self.expr, expr.operands)), expr.dtype)
            case Load():
                later = self.upcoming(expr)
                here = self.place(expr)
                return Apply("ahead", (here, self.place(later)), expr.dtype) if later else here
            case Position():
                return Position(self.index(expr.index, strides=True), expr.dtype)
            case Guard():
                return Guard(self.conditions(expr.conditions), self.expr(expr.body))
            case Reduce():
                over, term = tuple(map(self.axis, expr.over)), tuple(map(self.expr, expr.term))
                return Reduce(expr.op, over, term, self.conditions(expr.conditions), expr.field)
        return expr

    def place(self, load: Load) -> Load:
        memory = load.source
        assert isinstance(memory, Flat)
        pointer = Pointer(len(self.pointers), memory.dtype, memory in self.tiled.scratch)
        return Load(self.pointers.setdefault(memory, pointer), (self.index(load.index[0], 1 + pointer.in_scratch),))

    def upcoming(self, load: Load) -> Load | None:
        """For a row that is looked up in a large array, the one to prefetch: hardware cannot foresee it."""
        assert self.local is not None
        schedule, (address,) = self.local.schedule, load.index
        chooses = frozenset().union(*(each.axes for each in address.lookups))
        axis = next((axis for axis in reversed(schedule.loops + schedule.over) if axis in chooses), None)
        if not (axis and schedule.vector and nbytes(load.source) > 4 * self.target.level2):
            return None
        row = schedule.vector.extent * load.source.dtype.itemsize
        if address.stride(schedule.vector) != 1 or row > AHEAD_BYTES:
            return None
        later = Rewriter({axis: axis.index + min(AHEAD_BYTES // row, 16)}).index(address)
        return Load(load.source, (SafeLookups().index(later),))

    def store(self, store: Store) -> Store:
        place = self.place(store.place)
        conditions = self.conditions(store.conditions)
        return Store(place.source, place.index, self.expr(store.value), conditions, store.accumulate)

    def level(self, local: Local, axis: Axis, block: int | None = None) -> Level:
        schedule = local.schedule
        varying = local.extents.get(axis)
        unroll, width = schedule.unroll.get(axis, 1), schedule.width(axis)
        interior = edges = True
        last: tuple[int, ...] = ()
        peeled = any(axis in each.axes for each in schedule.peeled)
        if schedule.panels or (schedule.transposed and any(each.schedule.panels for each in self.tiled.body)):
            # A product's code is large, so it pays to leave out what never runs.
            cut = next((cut.tile for cut in self.tiled.cuts if varying and varying.atom is cut.count), None)
            lengths = [cut.extent, cut.chunk, cut.size] if cut else [axis.extent, *([1] if varying else [])]
            interior = axis.extent >= width
            edges = any(length % width for length in lengths) or peeled
            regular = not varying or (
                cut is not None and all(size % width == 0 or size == cut.extent for size in lengths)
            )
            if schedule.panels and axis is schedule.vector and regular and not peeled:
                final = reduce(lambda length, size: length % size or size, lengths)
                last = last_passes(final, schedule.lanes, unroll)
            elif axis is schedule.staggered and min(lengths) == lengths[0]:
                edges, last = False, (unroll - 1,)
        elif (
            local.stage.is_ragged
            and axis is schedule.vector
            and axis in schedule.loops
            and not (varying or peeled)
            and width - schedule.lanes < axis.extent < width
        ):
            interior, last = False, (unroll,)
        elif local.stage.is_ragged and axis is schedule.vector and axis in schedule.over:
            interior = local.stage.terms > SHORT_RUN
        whole = axis.extent == width and (not edges or axis is not schedule.vector) and not block
        if whole and not varying and not peeled:
            return Level(self.axis(axis), fixed(width), unroll, True, False, (), None)
        extent = self.index(varying, strides=True) if varying else self.size(axis.extent)
        return Level(self.axis(axis), extent, unroll, interior, edges, last, self.size(block) if block else None)

    def reduction_levels(self, local: Local) -> tuple[Level, ...]:
        schedule, reduction = local.schedule, local.stage.reduction
        if reduction is None:
            return ()
        fixed_size = local.extents.keys().isdisjoint(schedule.over) and schedule.vector not in schedule.over
        terms = volume(schedule.over)
        window = terms <= UNROLLED_TERMS and (len(schedule.over) > 1 or terms <= SHUFFLED_STRIDE)
        short = terms * len(local.stage.parts) <= 16 * UNROLLED_TERMS
        if fixed_size and window and short and not schedule.panels and not reduction.conditions:
            return tuple(Level(self.axis(a), fixed(a.extent), a.extent, True, False, (), None) for a in schedule.over)
        blocks: dict[Axis, int] = {}
        if reduction.op == "sum" and reduction.dtype.is_floating_point and not schedule.panels:
            inner = 1
            for axis in reversed(schedule.over):
                steps = math.ceil(axis.extent / schedule.width(axis))
                if inner * steps > SUM_BLOCK:
                    blocks[axis] = SUM_BLOCK // inner * schedule.width(axis)
                    break
                inner *= steps
        return tuple(self.level(local, axis, blocks.get(axis)) for axis in schedule.over)

    def streamed(self, local: Local) -> list[Load]:
        """The large arrays that a register tile's epilogue touches: in short runs, which hardware cannot foresee."""
        stage, vector = local.stage, local.schedule.vector
        if not (stage.reduction and vector and local.schedule.panels) or volume(stage.over) < 32:
            return []
        inner = loads([stage.reduction])
        places = [*(load for load in stage.loads if load not in inner), *(each.place for each in stage.stores)]
        large = [
            place
            for place in places
            if place.source not in self.tiled.scratch and nbytes(place.source) > self.target.level2
        ]
        return [place for place in dict.fromkeys(large) if place.index[0].stride(vector) == 1 and not place.children]

    def overlaps(self, local: Local) -> bool:
        """Whether a row's last vector may move back over the one before. Without mask registers, that is quicker."""
        stage, schedule = local.stage, local.schedule
        if self.target.vector_bytes == 64 or schedule.panels or schedule.transposed or local.panel:
            return False
        repeatable = not (self.in_place or stage.updates) and set(stage.writes).isdisjoint(stage.reads)
        vector = schedule.vector
        return (
            repeatable and vector in schedule.loops and vector not in local.extents and vector.extent >= schedule.lanes
        )

    def nest(self, local: Local) -> Nest:
        self.local, self.axes, self.memo = local, dict(self.tile_axes), {}
        schedule = local.schedule
        return Nest(
            tuple(self.level(local, axis) for axis in schedule.loops),
            self.reduction_levels(local),
            schedule.vector and self.axis(schedule.vector),
            schedule.lanes,
            tuple(map(self.store, local.stage.stores)),
            self.conditions(schedule.peeled),
            self.conditions(tuple(-condition - 1 for condition in schedule.peeled)),
            schedule.transposed,
            bool(schedule.panels),
            _in_order(local),
            local.stage.running[1] if local.stage.running else 0,
            local.in_bounds,
            local.panel,
            self.size(local.period) if local.period else None,
            tuple(map(self.place, self.streamed(local))),
            tuple(self.pointers[memory] for memory in local.padded),
            self.overlaps(local),
            self.conditions(local.when),
        )

    def span(self, cut: Cut) -> Span:
        number, origin, count, before, after = map(
            self.axis, (cut.number, cut.origin, cut.count, cut.before, cut.after)
        )
        self.tile_axes = self.axes
        extent, chunk, tasks = map(self.size, (cut.tile.extent, cut.tile.chunk, cut.tile.tasks))
        step = self.size(cut.tile.size) if cut.stepped else None
        return Span(number, origin, count, before, after, extent, chunk, tasks, step)


def lift(tiled: Tiled, target: Target, in_place: bool) -> tuple[Kernel, list[Flat], list[int]]:
    """The kernel, the memory behind each of its pointers, and the value of each of its parameters.

    Only if it works `in_place` may two of its buffers be the same memory.
    """
    lifter = _Lifter(tiled, target, in_place)
    spans = tuple(map(lifter.span, tiled.cuts))
    prologue, body = tuple(map(lifter.nest, tiled.prologue)), tuple(map(lifter.nest, tiled.body))
    return Kernel(target, spans, prologue, body, len(lifter.pointers)), list(lifter.pointers), lifter.values
