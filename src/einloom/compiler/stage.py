"""The compiler's working form: a program is a list of stages, each a loop nest that stores to buffers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count

from einloom.ir import expr as ex
from einloom.ir.dtype import DType
from einloom.ir.expr import Apply, Expr, Guard, Load, Reduce
from einloom.ir.graph import Host, Input, Node, Scan, Shape
from einloom.ir.index import Axis, Conditions, Index, indices, make_axes, row_major, volume, weighted
from einloom.ir.interned import Interned
from einloom.ir.reduction import SELECTIONS
from einloom.ir.rewrite import Rewriter

_names = count()


@dataclass(eq=False, repr=False)
class Buffer(Node):
    """Memory that one step of a program fills."""

    name: int
    shape: Shape
    dtype: DType


class Steady(Input):
    """An input that seldom changes, so that a packed copy of it costs nothing."""

    is_steady = True


@dataclass(eq=False, repr=False)
class Packed(Node):
    """The copy of `source` that `packing` makes: a formula over all of its memory, as one axis."""

    source: Node
    packing: Node

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.packing.shape, self.packing.dtype


def new_buffer(shape: Sequence[int], dtype: DType) -> Buffer:
    return Buffer(next(_names), tuple(shape), dtype)


def nbytes(node: Node) -> int:
    return node.size * node.dtype.itemsize


@dataclass(eq=False)
class Store(Interned):
    target: Node
    index: tuple[Index, ...]
    value: Expr
    conditions: Conditions
    accumulate: bool

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.value, *(expr for index in self.index + self.conditions for expr in index.lookups))

    @property
    def place(self) -> Load:
        """The load that reads back what this stores."""
        return Load(self.target, self.index)

    def rewritten(self, to: Rewriter) -> Store:
        place = to(self.place)
        assert isinstance(place, Load)
        return Store(place.source, place.index, to(self.value), to.indices(self.conditions), self.accumulate)


def moves(value: Expr, dtype: DType) -> bool:
    """Whether a value only chooses among elements of `dtype` and constants. A half type then needs no widening."""
    match value:
        case Load():
            return value.source.dtype is dtype
        case Guard():
            return moves(value.body, dtype)
        case Apply(op="where", operands=(_, *choices)):
            return all(moves(each, dtype) for each in choices)
        case Apply(op="ahead", operands=(inner, _)) | Apply(op="cast", operands=(Apply(op="cast", operands=(inner,)),)):
            return (
                value.operands[0].dtype in (dtype, inner.dtype) and inner.dtype is value.dtype and moves(inner, dtype)
            )
    return not value.axes and not any(isinstance(part, Reduce) for part in ex.walk([value]))


def store(target: Node, index: Iterable[Index], value: Expr, conditions: Conditions = ()) -> Store:
    return Store(target, tuple(index), value, conditions, False)


def _running(reduction: Reduce) -> tuple[Axis, int] | None:
    """For a sum of all terms up to an axis (1) or from it on (-1): that axis, and the direction to run it in."""
    if reduction.op != "sum" or len(reduction.over) != 1 or len(reduction.conditions) != 1:
        return None
    (inner,), (condition,) = reduction.over, reduction.conditions
    for axis in condition.axes - reduction.term[0].axes - {inner}:
        for direction in (1, -1):
            if condition is (axis.index - inner.index) * direction and axis.extent == inner.extent:
                return axis, direction
    return None


@dataclass(eq=False)
class Pattern(Interned):
    """All of a stage but which buffers it names. A model's layers have the same ones."""

    parts: tuple[object, ...]


@dataclass(eq=False)
class Stage:
    """Stores at each point of `axes`. All values at a point are computed before any is stored.

    The stores share at most one reduction. A scatter `updates` a buffer: its target is the same memory, and its
    `ordered` axes may reach one cell twice, so they run in order on one thread. So does the rank of a selection.
    """

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    updates: Node | None = None
    ordered: tuple[Axis, ...] = ()

    def __post_init__(self) -> None:
        self.exprs = [expr for each in self.stores for expr in each.exprs]
        self.parts = ex.walk(self.exprs)
        self.loads = [part for part in self.parts if isinstance(part, Load)]
        self.reduction = next((part.pick(0) for part in self.parts if isinstance(part, Reduce)), None)
        self.over = self.reduction.over if self.reduction else ()
        self.selects = self.reduction is not None and self.reduction.op in SELECTIONS
        # The axes that choose which part of the reduction runs, as the rows of a sparse matrix do.
        bounds = [each for each in self.reduction.conditions if each.lookups] if self.reduction else []
        self.is_ragged = any(each.stride(axis) for each in bounds for axis in self.over)
        self.ragged = {axis for each in bounds for axis in each.axes if self.is_ragged and axis not in self.over}
        self.running = _running(self.reduction) if self.reduction else None
        self.writes = [each.target for each in self.stores]
        self.reads = list(dict.fromkeys([load.source for load in self.loads]))
        if self.updates:
            self.reads.append(self.updates)

    @cached_property
    def terms(self) -> int:
        """How many the reduction has for each output, on average. Ragged rows are counted whole, even in a tile."""
        bounds = self.reduction.conditions if self.reduction and self.is_ragged else ()
        offsets = ex.loads(expr for each in bounds for expr in each.lookups)
        rows = max((load.source.size for load in offsets if load.axes), default=volume(self.ragged))
        return max(volume(axis for axis in self.over if axis not in self.ordered) // rows, 1)

    @cached_property
    def places(self) -> list[Load]:
        """Where it loads, and then where it stores."""
        return [*self.loads, *(each.place for each in self.stores)]

    @cached_property
    def pattern(self) -> Pattern:
        numbers = {part: number for number, part in enumerate(self.parts)}

        def described(part: Expr) -> object:
            if isinstance(part, Load):
                return part.index, part.source.shape, part.source.dtype, part.source.is_steady
            details = [getattr(part, name, None) for name in ("op", "literal", "index", "over", "conditions", "field")]
            return part.dtype, *details, *[numbers[child] for child in part.children]

        stores = [
            (described(each.place), numbers[each.value], each.conditions, each.accumulate) for each in self.stores
        ]
        return Pattern((self.axes, self.ordered, bool(self.updates), *map(described, self.parts), *stores))

    def rewritten(self, to: Rewriter) -> Stage:
        stores = tuple([each.rewritten(to) for each in self.stores])
        return Stage(to.loops(self.axes), stores, self.updates, to.loops(self.ordered))

    @property
    def is_copy(self) -> bool:
        only = self.stores[0]
        return len(self.stores) == 1 and isinstance(only.value, Load) and not only.value.children and not self.updates


def stage(axes: Iterable[Axis], *stores: Store) -> Stage:
    return Stage(tuple([axis for axis in axes if axis.extent != 1]), stores)


def copy_stage(source: Node, target: Node) -> Stage:
    axes = make_axes(target.shape)
    return stage(axes, store(target, indices(axes), source[indices(axes)]))


@dataclass(eq=False)
class Opaque:
    """A scan or a host call, over row-major buffers. A scan `writes` one for each output of its body."""

    node: Scan | Host
    reads: list[Node]
    writes: list[Node]


Step = Stage | Opaque


@dataclass(frozen=True)
class Program:
    """Steps in an order that can run. Buffers without an entry in `strides` are row-major."""

    steps: tuple[Step, ...]
    outputs: tuple[Node, ...]
    checks: tuple[Node, ...]
    strides: Mapping[Node, tuple[int, ...]] = field(default_factory=dict)

    @property
    def visible(self) -> set[Node]:
        return {*self.outputs, *self.checks}

    @property
    def movable(self) -> list[Stage]:
        """The stages that may merge with others. The copy that a scatter starts from may yet be dropped, and a check
        has to run before any write."""
        stages = [step for step in self.steps if isinstance(step, Stage)]
        apart = {*self.checks, *(each.updates for each in stages)}
        return [each for each in stages if not each.updates and apart.isdisjoint(each.writes)]

    def pruned(self, steps: Iterable[Step]) -> Program:
        """This program with other steps, less the stores that nothing reads."""
        needed = self.visible
        kept: list[Step] = []
        for step in reversed(list(steps)):
            if needed.isdisjoint(step.writes):
                continue
            if isinstance(step, Stage) and not needed.issuperset(step.writes):
                step = replace(step, stores=tuple(each for each in step.stores if each.target in needed))
            needed.update(step.reads)
            kept.append(step)
        return replace(self, steps=tuple(reversed(kept)))


def is_inside(load: Load) -> bool:
    """Whether a load is in bounds at every point of its axes."""
    return all(index.low >= 0 and index.high < size for index, size in zip(load.index, load.source.shape))


def address(load: Load, strides: Mapping[Node, tuple[int, ...]]) -> Index:
    """How many elements into its buffer a load reads."""
    if len(load.index) == 1 and load.source not in strides:
        return load.index[0]
    return weighted(load.index, strides.get(load.source) or row_major(load.source.shape))


def dense_strides(shape: Sequence[int], order: Sequence[int], itemsize: int | None = None) -> tuple[int, ...]:
    """Strides with the dimensions in `order`, outermost first.

    Given an `itemsize`, long rows are padded: to whole cache lines, and off the multiples that share cache sets.
    """
    strides = [0] * len(shape)
    step = 1
    for dim in reversed(order):
        strides[dim] = step
        padded = itemsize and step == 1 and shape[dim] * itemsize >= 256
        step *= shape[dim]
        if itemsize and padded:
            lines = -(-step * itemsize // 64)
            step = (lines + (lines % 16 == 0)) * 64 // itemsize
    return tuple(strides)


def extent_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of memory an array spans."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides)) if all(shape) else 0
