"""Reductions over runs of rows, of lengths that the data decide: the rows of a sparse matrix, or ragged sequences."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from einloom.core.formula import define, element, with_derivative, wrap
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import DType
from einloom.ir.expr import Expr
from einloom.ir.index import Index, indices, make_axes
from einloom.ops.cast import to
from einloom.ops.pointwise import where
from einloom.ops.softmax import decay


def looked_up(positions: Tensor, index: Sequence[Index], extent: int) -> Index:
    """A position that is known to be valid, and so needs no check."""
    return ex.lookup(element(positions, index), max(extent, 1))


@operator
def rows_at(input: Tensor, positions: Tensor) -> Tensor:
    shape = (len(positions), *input.shape[1:])
    return define(shape, lambda p, *i: element(input, [looked_up(positions, [p], len(input)), *i]), input.dtype)


def summed_at(shape: Sequence[int], positions: Tensor, term: Callable[..., Expr], dtype: DType) -> Tensor:
    """Zeros of `shape`, with `term(p, ...)` added to the row `positions[p]`."""
    entry, *rest = index = indices(axes := make_axes([len(positions), *shape[1:]]))
    place = [looked_up(positions, [entry], shape[0]), *rest]
    total = graph.scatter(graph.full(shape, 0, dtype.compute), axes, place, term(*index), accumulate=True)
    return wrap(graph.convert(total, dtype))


class Segments(NamedTuple):
    """Segment `s` is the rows from `offsets[s]` up to `offsets[s + 1]`, and `ids` holds each row's segment."""

    offsets: Tensor
    ids: Tensor

    def reduce(self, name: str, rest: Sequence[int], term: Callable[..., Expr], dtype: DType) -> Tensor:
        """Reduces `term(row, ...)`, whose other sizes are `rest`, over each segment."""
        shape, rows = (len(self.offsets) - 1, *rest), len(self.ids)
        *axes, row = make_axes([*shape, rows])
        start, stop = (looked_up(self.offsets, [axes[0].index + step], rows + 1) for step in (0, 1))
        value = ex.reduce(name, [row], [term(row.index, *indices(axes[1:]))], [row.index - start, stop - 1 - row.index])
        found = wrap(graph.formula(axes, value, dtype))
        if name != "sum" or not dtype.is_floating_point:
            return found
        # Transposing the bounds would visit every row for every segment; a scatter transposes to a load.
        return with_derivative(found, summed_at(shape, self.ids, term, dtype))

    def over(self, name: str, input: Tensor) -> Tensor:
        return self.reduce(name, input.shape[1:], lambda *index: element(input, index), input.dtype)

    def softmax(self, input: Tensor, log: bool) -> Tensor:
        wide = to(input, input.dtype.compute)
        peak = self.over("max", wide.detach())
        shifted = wide - rows_at(where(peak == -math.inf, 0, peak), self.ids)
        total = self.over("sum", weights := decay(shifted))
        total = where(self.offsets[1:] > self.offsets[:-1], total.movedim(0, -1), 1).movedim(-1, 0)
        result = shifted - rows_at(total.log(), self.ids) if log else weights * rows_at(total.reciprocal(), self.ids)
        return to(result, input.dtype)
