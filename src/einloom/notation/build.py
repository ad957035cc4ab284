"""Builds the graph of a solved spec."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import product

from einloom.core.formula import node, rank_of, reduced
from einloom.core.layout import make_layout
from einloom.core.tensor import Tensor, view
from einloom.ir import expr as ex
from einloom.ir.dtype import DType
from einloom.ir.expr import Expr
from einloom.ir.graph import Node
from einloom.ir.index import ZERO, Axis, Index, fixed, make_axes, ravel, undecided, volume, weighted, within
from einloom.ir.rewrite import Rewriter
from einloom.notation.contract import DISTRIBUTES, contract
from einloom.notation.parse import Fixed, Group, Item, Segments, Term, Window
from einloom.notation.solve import Solved
from einloom.transforms.transpose import Inversion

MAX_BLOCKS = 256


@dataclass(frozen=True)
class Semiring:
    """How values meet. `combine` is "mul", "add" or a function of scalars; they are first cast to `promoted`."""

    combine: str | Callable[[Sequence[Expr]], Expr]
    reduce: str
    promoted: DType
    dtype: DType


class Block:
    """One einsum with no segments left: a choice of one segment for each segmented axis of the result.

    `members` are the operands that take part, `reads` their indices, and `writes` the indices of the result, in which
    the block has `shape` and begins at `starts`. `over` holds the axes that are read but not written, and `ranked`
    those that number the terms of a cell for `argmax`.
    """

    def __init__(self, solved: Solved, operands: Sequence[Tensor], choice: Sequence[int]) -> None:
        self.solved, spec = solved, solved.spec
        self.axes: dict[object, Axis] = {}
        self.conditions: list[Index] = []
        self.starts, result = [], []
        chosen: set[object] = set()
        others: set[object] = set()
        for item, place in zip(spec.result, choice):
            self.starts.append(sum(map(solved.size, item.parts[:place])) if isinstance(item, Segments) else 0)
            result.append(Group(item.at, (item.parts[place],)) if isinstance(item, Segments) else item)
            if isinstance(item, Segments):
                chosen.add(item.parts[place])
                others.update(item.names)
        self.shape = solved.shape(tuple(result))
        self.chosen, self.others = chosen, others - chosen
        self.members = [(term, tensor) for term, tensor in zip(spec.operands, operands) if self.takes_part(term)]
        if any(isinstance(part, int) for part in chosen):  # an unnamed segment is neutral
            self.members = []
        plain = [item for term, _ in self.members for item in term if not isinstance(item, Segments)]
        self.mentioned = {name for item in (*plain, *result) for name in item.names}
        self.reads = [[self.read(*pair) for pair in zip(term, tensor.shape)] for term, tensor in self.members]
        self.read_axes = list(self.axes.values())
        self.writes = [self.index(item, True) for item in result]
        self.is_rearranging = all(isinstance(item, Group) for item in result)
        overlapping = {item.inner for item in result if isinstance(item, Window) and solved.span(item) > item.stride}
        written = {axis for index in self.writes for axis in index.axes}
        self.over = [axis for axis in self.read_axes if axis not in written]
        self.ranked = [axis for key, axis in self.axes.items() if axis in self.over or key in overlapping]
        named = {name for item in result for name in item.names}
        self.reduces = any(
            (key not in named and (isinstance(key, str) or axis.extent != 1)) or key in overlapping
            for key, axis in self.axes.items()
            if axis in self.read_axes
        )

    def takes_part(self, term: Term) -> bool:
        """Whether an operand belongs here, and not only to the segments that were not chosen."""
        return all(
            self.others.isdisjoint(item.names)
            or (isinstance(item, Segments) and not self.others.issuperset(item.names))
            for item in term
        )

    def axis(self, key: object, extent: int) -> Index:
        return self.axes.setdefault(key, Axis(len(self.axes), extent)).index

    def named(self, name: str) -> Index:
        return self.axis(name, self.solved.sizes[name])

    def segment(self, item: Segments) -> str:
        """The segment that an operand contributes: the one that the rest of the spec uses."""
        names = [name for name in item.names if name not in self.others]
        for candidates in ([n for n in names if n in self.chosen], [n for n in names if n in self.mentioned], names):
            if len(candidates) == 1:
                return candidates[0]
            if candidates:
                break
        raise self.solved.spec.error(
            "exactly one named segment of this axis must be used by the rest of the spec", item.at
        )

    def index(self, item: Item, in_result: bool = False) -> Index:
        solved = self.solved
        match item:
            case Group():
                parts = [
                    self.named(p) if isinstance(p, str) else self.axis((item.at, n, in_result), solved.size(p))
                    for n, p in enumerate(item.parts)
                ]
                return ravel(parts, [solved.size(part) for part in item.parts])
            case Segments():
                name = self.segment(item)
                return self.named(name) + sum(map(solved.size, item.parts[: item.parts.index(name)]))
            case Fixed():
                return fixed(item.position)
        assert isinstance(item, Window)
        start = self.named(item.outer) * item.stride + item.offset - (solved.span(item) - 1) // 2 * item.centred
        return start + self.named(item.inner) * item.dilation if item.inner else start

    def read(self, item: Item, length: int) -> Index:
        index = self.index(item)
        if isinstance(item, Window):
            self.conditions += within(index, length)
        return ZERO if length == 1 and isinstance(item, Group) else index

    def as_view(self) -> Tensor | None:
        """The result as a view of the one operand, if strides can express it."""
        if not self.is_rearranging or undecided(self.conditions) != ():
            return None
        (_, tensor), (index,) = self.members[0], self.reads
        flat = weighted(index, tensor.stride())
        terms = [term for write in self.writes for term in sorted(write.terms, key=lambda term: -term[1])]
        axes = [atom for atom, _ in terms if isinstance(atom, Axis)]
        if len(set(axes)) < len(axes) or volume(axes) != math.prod(self.shape) or not volume(self.axes.values()):
            return None
        fine = make_layout(tensor.dtype, [axis.extent for axis in axes], [flat.stride(axis) or 0 for axis in axes])
        strides = fine.strides_as(self.shape)
        return None if strides is None else view(tensor, self.shape, strides, flat.const)

    def node(self, semiring: Semiring) -> Node:
        """Solves `writes` for the result's cell, so that windows and diagonals in the result need no scatter."""
        if not self.members or not volume(self.axes.values()):
            return neutral(self.shape, semiring)
        factors = [node(tensor)[index] for (_, tensor), index in zip(self.members, self.reads)]
        name, combine, axes = semiring.reduce, semiring.combine, list(self.axes.values())
        ordered = (combine, "sum" if name == "mean" else name) in DISTRIBUTES and undecided(self.conditions) == ()
        if not isinstance(combine, str):
            term = combine(factors)
        elif len(factors) > 2 and ordered and self.over and semiring.dtype is semiring.promoted:
            factors = [factor.cast(semiring.dtype.compute) for factor in factors]
            inside = frozenset(self.over) & frozenset().union(*(factor.axes for factor in factors))
            term = contract(combine, "sum" if name == "mean" else name, factors, frozenset(axes) - inside)
            term = term / volume(inside) if name == "mean" else term
            axes = [axis for axis in axes if axis not in inside]
        else:
            term = reduce(getattr(operator, combine), [factor.cast(semiring.promoted.compute) for factor in factors])
        inversion = Inversion(axes, self.writes, self.shape)
        solved = inversion.solve()
        assert solved
        to = Rewriter(inversion.solution)
        conditions = (*inversion.conditions, *to.indices(self.conditions))
        rank = to.index(rank_of(self.ranked)) if name.startswith("arg") else None
        return reduced(name, inversion.cell, inversion.over, to(term), semiring.dtype, conditions, rank)


def neutral(shape: Sequence[int], semiring: Semiring) -> Node:
    axes = make_axes(shape)
    return reduced(semiring.reduce, axes, [Axis(len(axes), 0)], ex.const(0, semiring.dtype.compute), semiring.dtype)


def blocks(solved: Solved, operands: Sequence[Tensor]) -> list[Block]:
    spec = solved.spec
    counts = [len(item.parts) if isinstance(item, Segments) else 1 for item in spec.result]
    if math.prod(counts) > MAX_BLOCKS:
        raise spec.error(f"the segments of a result may make at most {MAX_BLOCKS} blocks", spec.starts[-1])
    return [Block(solved, operands, choice) for choice in product(*map(range, counts))]
