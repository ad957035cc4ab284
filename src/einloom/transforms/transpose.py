"""The transpose of a load: a sum scattered to an index, written as a gather wherever the index can be inverted."""

from __future__ import annotations

from collections.abc import Sequence

from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import DType
from einloom.ir.expr import Expr
from einloom.ir.graph import Node, Shape, Variable
from einloom.ir.index import Axis, Conditions, Div, Index, find_split, indices, make_axes, next_id, within
from einloom.ir.rewrite import Rewriter, split


class Inversion:
    """Solves `index(axes) == cell` for as many axes as it can; the rest are the terms that reach the cell."""

    def __init__(self, axes: Sequence[Axis], index: Sequence[Index], shape: Shape) -> None:
        self.cell = make_axes(shape, next_id(axes))
        self.fresh = next_id((*axes, *self.cell))
        self.unknown = [axis for axis in axes if axis.extent != 1]
        self.overlaps: list[Axis] = []
        self.equations = list(zip(index, indices(self.cell)))
        self.solution = {axis: axis.index for axis in axes}
        self.conditions: list[Index] = []

    def solve(self) -> bool:
        while self.equations:
            if found := find_split(left for left, _ in self.equations if not left.axes.isdisjoint(self.unknown)):
                axis, factor = found
                if axis in self.unknown:
                    rewriter = split(axis, factor, self.fresh)
                    self.fresh += 2
                    self.unknown = list(rewriter.loops(self.unknown))
                    self._substitute(rewriter)
                    continue
            linear = [
                equation
                for equation in self.equations
                if all(side.stride(axis) is not None for side in equation for axis in self.unknown)
            ]
            if not linear:
                return False
            self.equations.remove(linear[0])
            self._eliminate(linear[0][0] - linear[0][1])
        return True

    @property
    def over(self) -> tuple[Axis, ...]:
        return (*self.unknown, *self.overlaps)

    def whole_strides(self) -> Shape:
        """The shape, rounded up to multiples of what the solution divides its axes by."""
        atoms = [atom for each in self.solution.values() for atom, _ in each.terms if isinstance(atom, Div)]
        strides = [max((atom.divisor for atom in atoms if axis in atom.axes), default=1) for axis in self.cell]
        return tuple(-(-axis.extent // stride) * stride for axis, stride in zip(self.cell, strides))

    def _eliminate(self, zero: Index) -> None:
        steps = {axis: step for axis in self.unknown if (step := zero.stride(axis))}
        if not steps:
            self.conditions += [zero, -zero]
            return
        pivot = max(steps, key=lambda axis: abs(steps[axis]) * (axis.extent - 1))
        sign, step = (1 if steps[pivot] > 0 else -1), abs(steps[pivot])
        value = zero.without(pivot) * -sign
        if step > 1:
            # step * pivot + rest == target: the remainder of the target belongs to the rest.
            rest = sum((axis.index * (sign * steps[axis]) for axis in steps if axis is not pivot), pivot.index * 0)
            rest -= rest.low
            quotient, remainder = divmod(value + rest, step)
            overlap = Axis(self.fresh, rest.high // step + 1)
            self.fresh += 1
            self.overlaps.append(overlap)
            self.equations.append((rest, remainder + overlap.index * step))
            value = quotient - overlap.index
        self.unknown.remove(pivot)
        self._substitute(Rewriter({pivot: value}))
        self.conditions += within(value, pivot.extent)

    def _substitute(self, to: Rewriter) -> None:
        self.equations = [(to.index(left), to.index(right)) for left, right in self.equations]
        self.solution = {axis: to.index(value) for axis, value in self.solution.items()}
        self.conditions = list(to.indices(self.conditions))


def scatter_sum(
    shape: Shape, dtype: DType, axes: Sequence[Axis], index: Sequence[Index], value: Expr, conditions: Conditions
) -> Node:
    """Zeros of `shape`, with `value` added at `index` for each point of `axes` where the conditions hold."""

    def scattered() -> Node:
        total = graph.scatter(graph.full(shape, 0, value.dtype), axes, index, value, conditions, accumulate=True)
        return graph.convert(total, dtype)

    inversion = Inversion(axes, index, shape)
    if not inversion.solve():
        return scattered()
    # A product is worth computing a few cells too many, so that its loops can split by the remainder of a stride.
    whole = inversion.whole_strides() if len(ex.loads([value])) > 1 else shape
    if whole != shape:
        inversion = Inversion(axes, index, whole)
        inversion.solve()
    to = Rewriter(inversion.solution)
    reached = (*inversion.conditions, *to.indices(conditions))
    gathered = graph.formula(inversion.cell, ex.reduce("sum", inversion.over, [to(value)], reached), dtype)
    gathered = graph.formula(cell := make_axes(shape), gathered[indices(cell)], dtype)
    # The divisions of an inverted stride could not be inverted in their turn.
    divides = not all(each.is_affine for each in inversion.solution.values())
    return Variable(gathered, scattered(), graph.TWIN) if divides and dtype.is_floating_point else gathered
