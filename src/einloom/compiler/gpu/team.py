"""A team: the threads of a block that work on one row together, and merge what they find."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from einloom.compiler.gpu.thread import THREADS, WARP, Grid, Thread
from einloom.ir import expr as ex
from einloom.ir.dtype import int32
from einloom.ir.expr import Apply, Reduce
from einloom.ir.loops import Value
from einloom.ir.reduction import REDUCTIONS, State


@dataclass(frozen=True)
class Shape:
    """A team has `lanes` threads. They are `adjacent` in the block, or else the same lane of the next team is."""

    lanes: int
    adjacent: bool

    @property
    def teams(self) -> int:
        return THREADS // self.lanes


class Team:
    """This thread is `lane` of the team `slot` in its block, whose `row` is `valid` unless it lies past the last."""

    def __init__(self, grid: Grid, shape: Shape, rows: int) -> None:
        self.grid, self.shape, self.blocks = grid, shape, -(-rows // shape.teams)
        self.pitch = 1 if shape.adjacent else shape.teams  # between the threads of a team
        minor = shape.lanes if shape.adjacent else shape.teams
        low, high = grid.thread & (minor - 1), grid.thread >> (minor.bit_length() - 1)
        self.lane, self.slot = (low, high) if shape.adjacent else (high, low)
        row = grid.block * shape.teams + self.slot
        self.valid, self.row = row < grid.size(rows), row.minimum(grid.size(rows) - 1)
        self.leads = self.valid & self.lane.eq(0)

    def merged(self, merge: Callable[[State, State], State], state: State) -> State:
        """The merge of all lanes' states, in every lane: by shuffles within a warp, and shared memory between warps."""
        grid, builder = self.grid, self.grid.builder
        distances = [self.pitch << bit for bit in range(self.shape.lanes.bit_length() - 1)]
        for distance in distances:
            if distance < WARP:
                state = merge(state, tuple(self._exchanged(part, distance) for part in state))
        if not (far := [distance for distance in distances if distance >= WARP]):
            return state
        memories = [grid.shared(THREADS, part.dtype) for part in state]
        for memory, part in zip(memories, state):
            builder.store(memory.offset(grid.thread, part.dtype), part)
        grid.barrier()
        first = grid.thread & ~sum(far)
        states = [
            tuple(
                builder.load(memory.offset(first, part.dtype).offset(step, part.dtype), part.dtype, changing=True)
                for memory, part in zip(memories, state)
            )
            for step in range(0, 2 * far[-1], far[0])
        ]
        while len(states) > 1:
            states = [merge(a, b) for a, b in zip(states[::2], states[1::2])]
        return states[0]

    def prefix_sum(self, value: Value) -> tuple[Value, Value]:
        """The sum of the lanes up to this one, and that of all. The team must be adjacent lanes of one warp."""
        prefix = total = value
        for bit in range(self.shape.lanes.bit_length() - 1):
            other = self._exchanged(total, 1 << bit)
            prefix, total = (self.lane & (1 << bit)).ne(0).where(prefix + other, prefix), total + other
        return prefix, total

    def _exchanged(self, value: Value, distance: int) -> Value:
        word = value.cast(int32) if value.dtype.bits < 32 else value
        return self.grid.builder.effect("exchange", (word,), word.dtype, detail=distance).cast(value.dtype)


def neutral(grid: Grid, reduction: Reduce) -> State:
    return tuple(map(Thread(grid, {}).value, ex.neutral(reduction.op, reduction.term)))


def with_term(reduction: Reduce, state: State, point: Thread, test: Value | None) -> State:
    """The state after the term at a point, if `test` holds. Only a sum's own multiply and add are fused."""
    term = reduction.term[0]
    if reduction.op == "sum" and term.dtype.is_floating_point and isinstance(term, Apply) and term.op == "mul":
        new: State = (point.value(term.operands[0]).muladd(point.value(term.operands[1]), state[0]),)
    else:
        new = REDUCTIONS[reduction.op].merge(state, tuple(map(point.value, reduction.term)))
    return tuple(test.where(after, before) for after, before in zip(new, state)) if test else new
