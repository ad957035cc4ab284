"""Running sums, products and extremes, as scans."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from einloom.core.control import scan
from einloom.core.convert import operand
from einloom.core.formula import element, floating, reduction_dtype, wrap
from einloom.core.operators import operator
from einloom.core.tensor import Tensor, axis_number
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import bool_, float64
from einloom.ir.index import indices, make_axes
from einloom.ops.cast import clone, to
from einloom.ops.create import arange, full
from einloom.ops.gather import gather
from einloom.ops.join import cat
from einloom.ops.pointwise import logaddexp, where
from einloom.ops.reduce import Selected

__all__ = ["cummax", "cummin", "cumprod", "cumsum", "logcumsumexp"]

State = tuple[Tensor, ...]
_BLOCK = 64
_WIDE = 256  # with fewer values in a step, the steps' overhead would exceed their work


def prefixes(merge: Callable[[State, State], State], neutral: tuple[Any, ...], rows: State) -> State:
    """The running merge down axis 0. A long, narrow array is cut into blocks that run side by side.

    Floats accumulate in float64, as in PyTorch.
    """
    length, *rest = rows[0].shape

    def filled(*shape: int) -> State:
        return tuple(full(shape, value, dtype=row.dtype) for value, row in zip(neutral, rows))

    def wide(state: State) -> State:
        return tuple(to(each, float64) if each.is_floating_point() else each for each in state)

    def narrow(state: State) -> State:
        return tuple(to(each, row.dtype) for each, row in zip(state, rows))

    if length <= 2 * _BLOCK or math.prod(rest) >= _WIDE:
        return scan(lambda state, row: (new := merge(state, wide(row)), narrow(new)), wide(filled(*rest)), rows)[1]
    count = -(-length // _BLOCK)
    padded = [cat([row, padding]) for row, padding in zip(rows, filled(count * _BLOCK - length, *rest))]
    blocks = tuple(each.reshape(count, _BLOCK, *rest).transpose(0, 1) for each in padded)
    within = prefixes(merge, neutral, wide(blocks))
    totals = prefixes(merge, neutral, tuple(each[-1, :-1] for each in within))
    before = tuple(cat([first, later]) for first, later in zip(filled(1, *rest), totals))
    return tuple(each.transpose(0, 1).reshape(count * _BLOCK, *rest)[:length] for each in narrow(merge(before, within)))


def _along(dim: int, input: Tensor, run: Callable[[Tensor], Tensor]) -> Tensor:
    dim = axis_number(dim, input.ndim)
    return run(input.movedim(dim, 0)).movedim(0, dim) if input.shape else run(input[None])[0]


def _accumulated(merge: Callable[..., Tensor], neutral: float, input: Tensor, dim: int, dtype: Any) -> Tensor:
    def run(rows: Tensor) -> Tensor:
        return prefixes(lambda a, b: (merge(a[0], b[0]),), (neutral,), (rows,))[0]

    return clone(_along(dim, to(input, dtype), run))


@operator
def cumsum(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """The running sum along a dimension."""
    input = to(operand(input), dtype=dtype)
    dtype = input.dtype if dtype else reduction_dtype("sum", input.dtype)
    *rows, length = (input.movedim(dim, -1) if input.shape else input[None]).shape
    if math.prod(rows) < (64 if input.is_cuda else 4) or not input.shape or dtype is bool_:
        return _accumulated(Tensor.add, 0, input, dim, dtype)
    # With enough rows to run side by side, the plain formula is best, which the compiler runs in one pass.
    *axes, earlier = make_axes([*input.shape, length])
    along = axes[axis_number(dim, input.ndim)]
    term = element(input, indices([earlier if axis is along else axis for axis in axes]), dtype)
    return clone(wrap(graph.formula(axes, ex.reduce("sum", [earlier], [term], [along.index - earlier.index]), dtype)))


@operator
def cumprod(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """The running product along a dimension."""
    input = to(operand(input), dtype=dtype)
    return _accumulated(Tensor.mul, 1, input, dim, input.dtype if dtype else reduction_dtype("prod", input.dtype))


@operator
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """The logarithm of the running sum of exponentials, without overflow."""
    return _accumulated(logaddexp, -math.inf, operand(input), dim, floating(operand(input).dtype))


def _running_best(input: Tensor, dim: int, beats: Callable[..., Tensor], neutral: float) -> Selected:
    def merge(early: State, late: State) -> State:
        wins = beats(late[0], early[0]) | late[0].isnan()
        return where(wins, late[0], early[0]), where(wins, late[1], early[1])

    def places(rows: Tensor) -> Tensor:
        positions = arange(len(rows)).reshape(len(rows), *[1] * (rows.ndim - 1)).expand(rows.shape)
        return prefixes(merge, (neutral, 0), (rows.detach(), positions))[1]

    found = clone(_along(dim, input, places))
    return Selected(gather(input, dim, found), found)


@operator
def cummax(input: Tensor, dim: int) -> Selected:
    """The running maximum, and the last position where it occurs."""
    return _running_best(operand(input), dim, Tensor.ge, operand(input).dtype.lowest)


@operator
def cummin(input: Tensor, dim: int) -> Selected:
    """The running minimum, and the last position where it occurs."""
    return _running_best(operand(input), dim, Tensor.le, operand(input).dtype.highest)
