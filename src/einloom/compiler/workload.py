"""What the schedules need to know about a stage: its accesses, its arithmetic and its conditions."""

from __future__ import annotations

import math
from collections.abc import Mapping

from einloom.compiler.access import (
    Access,
)
from einloom.compiler.segment import conditions_of
from einloom.compiler.stage import Stage, address, moves
from einloom.compiler.target import Target
from einloom.ir import expr as ex
from einloom.ir.expr import Apply
from einloom.ir.graph import Node
from einloom.ir.index import Axis, Conditions, volume


class Workload:
    """Costs are for one term or one output. If the stores are `free`, their layout will follow the schedule."""

    def __init__(self, stage: Stage, strides: Mapping[Node, tuple[int, ...]], target: Target, free: bool) -> None:
        self.stage, self.target = stage, target
        reduction = stage.reduction
        inner = set(ex.walk(reduction.children)) if reduction else set()
        self.loads = [Access(load, address(load, strides), load in inner) for load in stage.loads]
        self.stores = [Access(each.place, address(each.place, strides), False, True) for each in stage.stores]
        self.fixed = self.loads if free else self.loads + self.stores
        self.free = free
        self.outputs, self.terms = volume(stage.axes), stage.terms
        self.term_cost, self.fused = 0, False
        if reduction:
            self.fused = (
                reduction.op == "sum" and isinstance(reduction.term[0], Apply) and reduction.term[0].op == "mul"
            )
            self.term_cost = ex.cost(reduction.term) + (0 if self.fused else 1 if len(reduction.term) == 1 else 6)
        self.output_cost = max(ex.cost(stage.exprs) - self.term_cost, 0)
        self.conditions = conditions_of(stage)
        dtypes = [access.load.dtype for access in self.loads + self.stores if access.address.axes or access.is_store]
        if reduction and (stage.selects or reduction.term[0].dtype.is_floating_point):
            dtypes = [reduction.term[0].dtype]
        elif all(moves(each.value, each.target.dtype) and not each.accumulate for each in stage.stores):
            dtypes = [each.target.dtype for each in stage.stores]
        widths = [dtype.itemsize for dtype in dtypes if dtype.is_floating_point] or [d.itemsize for d in dtypes]
        self.lanes = min(target.vector_bytes // max(widths), 32)
        self.largest = max(self.loads + self.stores, key=lambda access: (access.span, access.is_store and not free))

    def points(self, access: Access) -> int:
        return self.outputs * (self.terms if access.repeated else 1)

    def interior(self, axis: Axis) -> tuple[int, Conditions]:
        """How much of an axis satisfies the conditions on it whatever the other axes are, and those conditions."""
        low, high, peeled = 0, axis.extent, []
        for condition in self.conditions:
            if condition.is_affine and (scale := condition.stride(axis)):
                worst = condition.without(axis).low
                start, stop = (-(worst // scale), high) if scale > 0 else (low, worst // -scale + 1)
                if min(stop, high) - max(start, low) >= axis.extent / 3:
                    low, high = max(start, low), min(stop, high)
                    peeled.append(condition)
        return high - low, tuple(peeled)

    def masked(self, axis: Axis, peeled: Conditions) -> int:
        return sum(axis in condition.axes and condition not in peeled for condition in self.conditions)

    def run(self, axis: Axis) -> int:
        """The length of `axis`, once the axes that continue it in every access have merged with it."""
        siblings = self.stage.over if axis in self.stage.over else self.stage.axes
        others = [other for other in siblings if not any(other in each.axes for each in self.conditions)]
        steps = [access.step(axis) for access in self.fixed]
        length = axis.extent
        while axis in others and any(steps):
            wanted = [step * length for step in steps]
            following = [other for other in others if [access.step(other) for access in self.fixed] == wanted]
            if not following or math.inf in steps:
                break
            length *= following[0].extent
        return length

    def by_stride(self, axes: tuple[Axis, ...], access: Access) -> list[Axis]:
        """Outermost in memory first. An axis that the access lacks keeps its place in the stores' order."""
        if self.stage.updates and self.stage.ordered:
            return list(axes)
        guide = access if all(axis in access for axis in axes) else self.stores[0]

        def reach(axis: Axis) -> float:
            step = guide.step(axis)
            if step == math.inf:
                return max(abs(scale) for atom, scale in guide.address.terms if axis in atom.axes)
            return step or access.step(axis)

        return sorted(axes, key=reach, reverse=True)
