"""Reads a dense or sparse tensor at the places that a sparse one stores."""

from __future__ import annotations

from typing import Any

from einloom.core.formula import define, element
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir.dtype import int64
from einloom.ir.graph import Shape
from einloom.ops.create import zeros
from einloom.ops.join import cat
from einloom.ops.segments import rows_at, summed_at
from einloom.sparse import structure
from einloom.sparse.structure import places
from einloom.sparse.tensor import Sparse


@operator
def sampled(dense: Tensor, coordinates: Tensor) -> Tensor:
    """The elements of a dense tensor at some coordinates."""
    sizes, rest = dense.shape[: len(coordinates)], dense.shape[len(coordinates) :]
    shape = (coordinates.shape[1], *rest)
    return define(shape, lambda p, *i: element(dense, [*places(coordinates, sizes, p), *i]), dense.dtype)


def sparse_mask(input: Tensor, mask: Sparse) -> Sparse:
    """The elements of `input` at the places that `mask` stores."""
    if not isinstance(mask, Sparse) or mask.shape != input.shape:
        raise ValueError(f"the mask must be a sparse tensor of shape {input.shape}")
    mask = mask.coalesce()
    return mask.holding(values_at(input, mask))


def values_at(input: Any, pattern: Sparse) -> Tensor:
    """The elements of a dense or sparse tensor at each entry of `pattern`."""
    if not isinstance(input, Sparse):
        return sampled(input, pattern.coordinates)
    if input.coordinates is pattern.coordinates and input.coalesced:
        return input.data
    if input.sizes != pattern.sizes:
        raise ValueError(f"sparse dimensions of sizes {input.sizes} and {pattern.sizes} do not match")
    return _matched(input.coordinates, input.data, pattern.coordinates, input.sizes)


@operator
def _matched(coordinates: Tensor, values: Tensor, wanted: Tensor, sizes: Shape) -> Tensor:
    order, _, starts = structure.in_order(cat([coordinates, wanted], 1), sizes)
    run = zeros(len(order), dtype=int64).index_copy(0, order, starts.cumsum(0) - 1)
    totals = summed_at([len(run), *values.shape[1:]], run[: len(values)], lambda *i: element(values, i), values.dtype)
    return rows_at(totals, run[len(values) :])
