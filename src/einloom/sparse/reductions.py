"""Sums, products, norms and softmax over the stored values of a sparse tensor."""

from __future__ import annotations

import math
from typing import Any

from einloom.core.formula import floating, reduction_dtype
from einloom.core.operators import operator, written
from einloom.core.tensor import Tensor, axis_number
from einloom.ir.graph import Shape
from einloom.ops import norm as norms
from einloom.ops.cast import to
from einloom.ops.create import zeros, zeros_like
from einloom.ops.join import cat
from einloom.ops.reduce import Dims
from einloom.ops.segments import Segments, rows_at
from einloom.ops.view import axis_numbers
from einloom.sparse import structure
from einloom.sparse.tensor import Sparse


def _sparse(input: Any) -> Sparse:
    if not isinstance(input, Sparse):
        raise TypeError(f"expected a sparse tensor, not {type(input).__name__}")
    return input


def _dims(input: Sparse, dim: Dims) -> list[int]:
    return list(range(input.ndim)) if dim is None or dim in ((), []) else axis_numbers(dim, input.ndim)


def reduce(name: str, input: Sparse, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """The "sum" or "prod" of the stored values. It is dense if no sparse dimension is left."""
    input = _sparse(input) if name == "sum" else _sparse(input).coalesce()
    dims, count = _dims(input, dim), len(input.coordinates)
    data = to(input.data, dtype or reduction_dtype(name, input.dtype))
    kept = [each for each in range(input.ndim) if keepdim or each not in dims]
    is_dense = all(each >= count for each in kept)
    over = [each - count + 1 for each in dims if each >= count] + ([0] if is_dense else [])
    data = getattr(data, name)(over, keepdim, dtype=data.dtype) if over else data
    if is_dense:
        return data
    shape = tuple(1 if each in dims else input.shape[each] for each in kept)
    if min(dims) >= count:
        return Sparse(input.coordinates, data, shape, input.coalesced, input.offsets)
    rows = [zeros_like(row) if each in dims else row for each, row in enumerate(input.coordinates) if each in kept]
    made = Sparse(structure.stacked(rows, shape[: len(rows)], len(data)), data, shape, False)
    return (made if name == "sum" else made.merged(name)).tidied(input if keepdim else None)


@Sparse.rule()
def sum(input: Sparse, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None, out: Any = None) -> Any:
    """The sum. It is dense if no sparse dimension is left."""
    return written(out, reduce("sum", input, dim, keepdim, dtype=dtype))


@Sparse.rule()
def norm(input: Sparse, p: Any = "fro", dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    """The `p`-norm of all elements, with the zeros that are not stored."""
    if len(_dims(_sparse(input), dim)) < input.ndim or p == "nuc":
        raise ValueError("a sparse tensor has only vector norms over all of its dimensions")
    values = to(input.coalesce().data, dtype=dtype).flatten()
    values = cat([values, zeros(int(len(values) < input.numel()), dtype=values.dtype)])
    return norms.norm(values, 2 if p in ("fro", None) else p).reshape([1] * input.ndim * keepdim)


def along(coordinates: Tensor, offsets: Tensor | None, sizes: Shape, dim: int, values: Tensor, function: Any) -> Tensor:
    """`function(segments, values)`, where a segment holds the entries that differ only in `dim`."""
    if offsets is not None and dim == len(sizes) - 1:
        return function(Segments(offsets, structure.row_numbers(coordinates, sizes)), values)
    others, rest = cat([coordinates[:dim], coordinates[dim + 1 :]]), sizes[:dim] + sizes[dim + 1 :]
    most = min(len(values), math.prod(rest))
    if dim == len(sizes) - 1:
        return function(structure.runs(structure.run_starts(others), most), values)
    order, _, starts = structure.in_order(others, rest)
    return zeros_like(values).index_add(0, order, function(structure.runs(starts, most), rows_at(values, order)))


@operator
def _softmax(coordinates: Tensor, offsets: Tensor | None, sizes: Shape, dim: int, values: Tensor, log: bool) -> Tensor:
    if dim >= len(sizes):
        return (values.log_softmax if log else values.softmax)(dim - len(sizes) + 1)
    return along(coordinates, offsets, sizes, dim, values, lambda segments, rows: segments.softmax(rows, log))


def _normalised(input: Sparse, dim: int, dtype: Any, log: bool) -> Sparse:
    input = _sparse(input).to(dtype or floating(input.dtype)).coalesce()
    return input.holding(
        _softmax(input.coordinates, input.offsets, input.sizes, axis_number(dim, input.ndim), input.data, log)
    )


@Sparse.rule()
def softmax(input: Sparse, dim: int, dtype: Any = None, *, out: Any = None) -> Sparse:
    """The softmax along `dim`, in which what is not stored counts as -inf."""
    return written(out, _normalised(input, dim, dtype, False))


@Sparse.rule()
def log_softmax(input: Sparse, dim: int, dtype: Any = None, *, out: Any = None) -> Sparse:
    """The logarithm of `softmax`, at the stored places."""
    return written(out, _normalised(input, dim, dtype, True))


@operator
def totals(coordinates: Tensor, offsets: Tensor | None, sizes: Shape, dim: int, values: Tensor) -> Tensor:
    """For each entry, the sum along `dim` that it is part of."""
    if dim >= len(sizes):
        return values.sum(dim - len(sizes) + 1, True)
    return along(coordinates, offsets, sizes, dim, values, lambda s, rows: rows_at(s.over("sum", rows), s.ids))
