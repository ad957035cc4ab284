"""The memory order of an operator's result. As in PyTorch, some follow their input, and the rest are row-major."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from einloom.core.layout import Layout, MemoryFormat
from einloom.core.tensor import OPEN, Tensor, view
from einloom.core.trace import Cell, current
from einloom.ir import graph
from einloom.ir.index import indices, make_axes

F = TypeVar("F", bound=Callable[..., Any])
Rule = Callable[[Layout, Layout], bool]  # whether a result follows an operand


def same_shape(operand: Layout, result: Layout) -> bool:
    return operand.shape == result.shape


def channels_last(operand: Layout, result: Layout) -> bool:
    rank = len(operand.shape)
    wanted = [dim for dim in (0, *range(2, rank), 1) if dim in operand.order]
    return rank == len(result.shape) and rank in (4, 5) and operand.order == wanted


def follows(rule: Rule) -> Callable[[F], F]:
    """Marks a formula whose result takes the order of the first operand that `rule` accepts."""

    def mark(formula: F) -> F:
        vars(formula)["follows"] = rule
        return formula

    return mark


def ordered(result: Any, rule: Rule, tensors: Sequence[Tensor]) -> Any:
    """A fresh row-major result, laid out by `rule`. Anything else stays as it is."""
    if not isinstance(result, Tensor) or result._layout is OPEN or result.ndim < 2:
        return result
    lead = next((each._layout for each in tensors if rule(each._layout, result._layout)), None)
    if lead is None or lead.order == sorted(lead.order) or not result._layout.is_contiguous:
        return result
    trace, order = current(), MemoryFormat.preserve_format.order(lead)
    if not isinstance(result._storage, Cell) or trace.locate(result)[0] in [trace.locate(each)[0] for each in tensors]:
        return result
    axes = make_axes(result.shape)
    memory = trace.wrap(graph.formula([axes[dim] for dim in order], trace.read(result)[indices(axes)], result.dtype))
    strides = [memory._layout.strides[order.index(dim)] for dim in range(result.ndim)]
    return view(memory, result.shape, strides, names=result._layout.names)
