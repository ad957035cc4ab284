"""Matrix products with sparse operands or a sparse result."""

from __future__ import annotations

from typing import Any

import numpy as np

from einloom.core.convert import copied, operand
from einloom.core.formula import broadcast_shapes, element, known, wrap
from einloom.core.operators import operator, written
from einloom.core.tensor import Tensor, active, from_array
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import bool_, int64, promote_types
from einloom.ir.graph import Shape
from einloom.ir.index import Index, make_axes
from einloom.ops.cast import to
from einloom.ops.segments import Segments, summed_at
from einloom.sparse import gustavson, structure
from einloom.sparse.structure import places
from einloom.sparse.tensor import Sparse


@operator
def _times_dense(coordinates: Tensor, offsets: Tensor | None, values: Tensor, sizes: Shape, dense: Tensor) -> Tensor:
    dtype, rows = promote_types(values.dtype, dense.dtype), structure.row_numbers(coordinates, sizes)
    columns = dense.shape[-1:] * (dense.ndim > 1)

    def term(entry: Index, *column: Index) -> ex.Expr:
        *batch, _, inner = places(coordinates, sizes, entry)
        return element(values, [entry], dtype) * element(dense, [*batch, inner, *column], dtype)

    if offsets is None:
        found = summed_at([np.prod(sizes[:-1]).item(), *columns], rows, term, dtype)
    else:
        found = Segments(offsets, rows).reduce("max" if dtype is bool_ else "sum", columns, term, dtype)
    return found.reshape(*sizes[:-1], *columns)


def _expanded(a: Sparse, b: Sparse) -> Sparse:
    """Every product of two entries as an entry of its own, which gradients can follow."""
    (_, inner), (rows, _) = (known(each.coordinates, "the size of a sparse product") for each in (a, b))
    first, last = np.searchsorted(rows, inner), np.searchsorted(rows, inner, "right")
    left = np.repeat(np.arange(len(inner)), last - first)
    right = np.arange(len(left)) + np.repeat(last - np.cumsum(last - first), last - first)
    shape = a.shape[0], b.shape[1]
    coordinates = structure.stacked([a.coordinates[0][left], b.coordinates[1][right]], shape, len(left))
    return Sparse(coordinates, a.data[left] * b.data[right], shape, False)


def _times_sparse(a: Sparse, b: Sparse) -> Sparse:
    if (a.ndim, b.ndim) != (2, 2):
        raise ValueError(f"a product of two sparse tensors takes matrices, not shapes {a.shape} and {b.shape}")
    dtype, a, b = promote_types(a.dtype, b.dtype), a.coalesce(), b.coalesce()
    vast = max(*a.shape, *b.shape) > 8 * (len(a.data) + len(b.data)) + (1 << 16)  # too large for arrays by row
    if active.get() or vast or dtype is bool_:
        return _expanded(a.to(dtype.compute), b.to(dtype.compute)).tidied(a).to(dtype)
    parts = [
        (each.offsets, each.coordinates[1], to(each.data, dtype.compute)) for each in map(Sparse.to_sparse_csr, (a, b))
    ]
    arrays = [np.ascontiguousarray(known(each, "a sparse product")) for part in parts for each in part]
    coordinates, values, offsets = map(from_array, gustavson.multiply(*arrays, columns=b.shape[1]))
    return Sparse(coordinates, to(values, dtype), (a.shape[0], b.shape[1]), True, offsets if a.is_sparse_csr else None)


def _dense_times(a: Tensor, b: Sparse) -> Tensor:
    flipped = b.to_sparse_coo().mT
    return mm(flipped, a.mT).mT.contiguous() if a.ndim > 1 else mm(flipped, a)


@Sparse.rule("matmul", "mm", "mv", "bmm")
def mm(mat1: Any, mat2: Any, *, out: Any = None) -> Any:
    """`mat1 @ mat2`, where either or both are sparse. The result is sparse only if both are."""
    a, b = (each if isinstance(each, Sparse) else operand(each) for each in (mat1, mat2))
    fits = a.shape and b.shape and a.shape[-1] == b.shape[-2 if b.ndim > 1 else 0]
    if not fits or any(isinstance(each, Sparse) and (each.ndim < 2 or each.dense_dim()) for each in (a, b)):
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}: a sparse one must be a matrix of numbers")
    if not isinstance(a, Sparse):
        return written(out, _dense_times(a, b) if isinstance(b, Sparse) else a @ b)
    if isinstance(b, Sparse):
        return written(out, _times_sparse(a, b))
    if a.ndim == 2 and b.ndim > 2:  # one matrix for the whole batch
        found = mm(a, b.movedim(-2, 0).flatten(1)).reshape(len(a), *b.shape[:-2], b.shape[-1])
        return written(out, found.movedim(0, -2).contiguous())
    if broadcast_shapes(a.shape[:-2], b.shape[:-2]) != a.shape[:-2]:
        raise ValueError(f"a sparse batch of shape {a.shape} does not broadcast to that of shape {b.shape}")
    return _times_dense(a.coordinates, a.offsets, a.data, a.shape, b, out=out)


@Sparse.rule()
def linear(input: Any, weight: Any, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, Sparse) and not isinstance(input, Sparse):
        input = operand(input)
        columns = mm(weight, input.reshape(-1, input.shape[-1]).T)
        product = columns.T.contiguous().reshape(*input.shape[:-1], len(weight))
    else:
        product = mm(input, weight.t() if isinstance(weight, Sparse) else operand(weight).t())
    return product if bias is None else product + bias


@Sparse.rule()
def addmm(mat: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1, out: Any = None) -> Any:
    """`beta * mat + alpha * (mat1 @ mat2)`. With `beta=0`, not even a NaN in `mat` counts."""
    product = mm(mat1, mat2) if alpha == 1 else mm(mat1, mat2) * alpha
    if broadcast_shapes(mat.shape, product.shape) != product.shape:
        raise ValueError(f"cannot add shape {mat.shape} to a product of shape {product.shape}")
    return written(out, product if beta == 0 else product + mat * beta)


def hspmm(mat1: Sparse, mat2: Tensor, *, out: Any = None) -> Sparse:
    """A sparse matrix times a dense one, as a hybrid tensor that stores only the rows that have any terms."""
    if not isinstance(mat1, Sparse) or mat1.ndim != 2 or operand(mat2).ndim != 2:
        raise ValueError("hspmm takes a sparse matrix and a dense one")
    mat1 = mat1.coalesce()
    rows, columns = mat1.coordinates
    offsets = structure.run_offsets(starts := structure.run_starts(rows[None]))
    shape = len(offsets) - 1, mat1.shape[1]
    compact = Sparse(
        structure.stacked([starts.cumsum(0) - 1, columns], shape, len(rows)), mat1.data, shape, True, offsets
    )
    values = mm(compact, mat2)
    return written(out, Sparse(rows[offsets[:-1]][None], values, (len(mat1), values.shape[1]), True))


@operator
def _sampled(coordinates: Tensor, values: Tensor, sizes: Shape, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    dtype = promote_types(promote_types(a.dtype, b.dtype), values.dtype)
    entry, inner = make_axes([len(values), a.shape[-1]])
    *batch, row, column = places(coordinates, sizes, entry.index)
    term = element(a, [*batch, row, inner.index], dtype) * element(b, [*batch, inner.index, column], dtype)
    product = wrap(graph.formula([entry], ex.reduce("sum", [inner], [term]))) * alpha
    return to(product if beta == 0 else product + to(values, dtype.compute) * beta, dtype)


def _repeated(input: Sparse, batch: Shape) -> Sparse:
    """One matrix for each member of a batch."""
    members = copied(np.indices(batch).reshape(len(batch), -1), int64).repeat_interleave(len(input.data), 1)
    count, shape = np.prod(batch).item(), (*batch, *input.shape)
    coordinates = structure.stacked([*members, *input.coordinates.repeat(1, count)], shape, members.shape[1])
    offsets = structure.offsets_of(structure.row_numbers(coordinates, shape), count * len(input))
    return Sparse(coordinates, input.data.repeat(count), shape, True, offsets if input.is_sparse_csr else None)


def sampled_addmm(
    input: Sparse, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1, out: Any = None
) -> Sparse:
    """`beta * input + alpha * (mat1 @ mat2)`, computed only at the places that `input` stores."""
    a, b = operand(mat1), operand(mat2)
    if not isinstance(input, Sparse) or input.dense_dim():
        raise TypeError("sampled_addmm takes a sparse matrix of numbers, and two dense ones")
    fits = min(a.ndim, b.ndim) >= 2 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    if not fits or input.shape not in (shape := (*a.shape[:-1], b.shape[-1]), shape[-2:]):
        raise ValueError(f"a product of shapes {a.shape} and {b.shape} cannot be sampled at shape {input.shape}")
    input = input.coalesce() if input.shape == shape else _repeated(input.coalesce(), shape[:-2])
    return written(out, input.holding(_sampled(input.coordinates, input.data, shape, a, b, beta, alpha)))
