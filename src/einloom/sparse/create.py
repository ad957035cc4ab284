"""Makes sparse tensors from indices, dense tensors, diagonals and SciPy's arrays. Indices are always checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from einloom.core.convert import copied, operand
from einloom.core.formula import known
from einloom.core.kind import TensorLayout
from einloom.core.operators import eager_operator
from einloom.core.tensor import Tensor
from einloom.ir.dtype import int64
from einloom.ops.create import asarray, chosen_dtype, tensor, zeros
from einloom.sparse import structure
from einloom.sparse.mask import sampled
from einloom.sparse.structure import index_dtype
from einloom.sparse.tensor import Sparse, blank, can_read, checked_shape


def _integers(data: Any, what: str) -> Tensor:
    found = operand(data)
    if not found.dtype.is_integer and found.numel():
        raise TypeError(f"{what} must be integers, not {found.dtype.name}")
    return found if found.numel() else zeros(found.shape, dtype=int64)


def _extent(positions: Tensor) -> int:
    return int(known(positions.amax(), "a sparse tensor's size, when none is given,")) + 1 if positions.numel() else 0


@eager_operator
def sparse_coo_tensor(
    indices: Any = None,
    values: Any = None,
    size: Sequence[int] | None = None,
    *,
    dtype: Any = None,
    device: Any = None,
    check_invariants: bool | None = None,
    is_coalesced: bool | None = None,
) -> Sparse:
    """A sparse tensor with `values[p]` at `indices[:, p]`. The indices are always checked.

    >>> import einloom as el
    >>> el.sparse_coo_tensor([[0, 1, 1], [2, 0, 0]], [3, 4, 5]).to_dense().tolist()
    [[0, 0, 3], [9, 0, 0]]
    """
    if values is None:
        if (size := indices if size is None else size) is None:
            raise TypeError("sparse_coo_tensor needs indices and values, or a size")
        return blank(size, len(size), 0, chosen_dtype(dtype, device))
    indices, values = _integers(indices, "sparse indices"), asarray(values, dtype, device)
    values = values if values.shape else values[None]
    if indices.ndim != 2 or indices.shape[1] != len(values):
        raise ValueError(f"indices of shape {indices.shape} should have a column for each of {len(values)} values")
    shape = checked_shape([*(max(_extent(row), 0) for row in indices), *values.shape[1:]] if size is None else size)
    if len(shape) < len(indices) or shape[len(indices) :] != values.shape[1:]:
        raise ValueError(f"indices of shape {indices.shape} and values of shape {values.shape} do not fit size {shape}")
    coordinates = structure.validated(indices, shape[: len(indices)])
    if is_coalesced:
        structure.require_ascending(coordinates)
    return Sparse(coordinates, values, shape, bool(is_coalesced) or len(values) < 2)


@eager_operator
def sparse_csr_tensor(
    crow_indices: Any,
    col_indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: Any = None,
    device: Any = None,
    check_invariants: bool | None = None,
) -> Sparse:
    """A sparse matrix, or a batch of them, whose row `i` holds the values from `crow_indices[i]` on.

    The indices are always checked. Columns that are out of order or repeated are coalesced; under `jit` they raise.
    """
    crow, columns = _integers(crow_indices, "crow_indices"), _integers(col_indices, "col_indices")
    values = asarray(values, dtype, device)
    batch, dense = crow.shape[:-1], values.shape[crow.ndim :]
    shapes = f"crow_indices {crow.shape}, col_indices {columns.shape} and values {values.shape}"
    has_offsets = crow.shape and crow.shape[-1]
    if not has_offsets or columns.shape[:-1] != batch or values.shape[: crow.ndim] != columns.shape:
        raise ValueError(f"{shapes} do not fit together")
    shape = checked_shape([*batch, crow.shape[-1] - 1, max(_extent(columns), 0), *dense] if size is None else size)
    sizes = shape[: crow.ndim + 1]
    if len(sizes) <= crow.ndim or (sizes[:-1], shape[len(sizes) :]) != ((*batch, crow.shape[-1] - 1), dense):
        raise ValueError(f"{shapes} do not fit size {shape}")
    coordinates, offsets = structure.from_compressed(crow, columns, sizes)
    values = values.reshape(columns.numel(), *dense)
    if not can_read():
        structure.require_ascending(coordinates)
    elif not structure.ascends(coordinates):
        return Sparse(coordinates, values, shape, False).to_sparse_csr()
    return Sparse(coordinates, values, shape, True, offsets)


def to_sparse(
    input: Tensor, sparse_dim: int | None = None, *, layout: TensorLayout | None = None, dense_dim: int | None = None
) -> Sparse:
    """The non-zero elements, or with dense dimensions the slices that hold any, as a sparse tensor."""
    if isinstance(input, Sparse):
        return input.to_sparse(sparse_dim, layout=layout)
    input = operand(input)
    count = input.ndim - (dense_dim or 0) if sparse_dim is None else sparse_dim
    if not bool(input.ndim) <= count <= input.ndim:
        raise ValueError(f"a tensor of shape {input.shape} cannot have {count} sparse dimensions")
    kept = (input != 0) if count == input.ndim else (input != 0).flatten(count).any(-1)
    coordinates = copied(np.argwhere(known(kept, "the size of `to_sparse`")).T, index_dtype(*kept.shape))
    return Sparse(coordinates, sampled(input, coordinates), input.shape, True).to_sparse(layout=layout)


def from_scipy(array: Any) -> Sparse:
    """A copy of a `scipy.sparse` array or matrix: CSR if it is, and otherwise COO."""
    if not hasattr(array, "tocoo"):
        raise TypeError(f"expected a scipy.sparse array, not {type(array).__name__}")
    if array.format == "csr" and array.ndim == 2:
        return sparse_csr_tensor(array.indptr, array.indices[: array.nnz], tensor(array.data[: array.nnz]), array.shape)
    array = array.tocoo()
    return sparse_coo_tensor(np.array(array.coords), tensor(array.data), array.shape)


@eager_operator
def spdiags(diagonals: Tensor, offsets: Any, shape: Sequence[int], layout: TensorLayout | None = None) -> Sparse:
    """A matrix with `diagonals[k, j]` in column `j` of the diagonal `offsets[k]`."""
    diagonals, shifts = operand(diagonals), np.atleast_1d(known(_integers(offsets, "offsets"), "the size of `spdiags`"))
    diagonals = diagonals[None] if diagonals.ndim == 1 else diagonals
    if diagonals.ndim != 2 or len(shape) != 2 or shifts.shape != diagonals.shape[:1] or len(set(shifts)) < len(shifts):
        raise ValueError(
            f"diagonals of shape {diagonals.shape} need one distinct offset each, and a shape of two sizes"
        )
    rows = np.arange(min(diagonals.shape[1], shape[1])) - shifts[:, None].astype(np.int64)
    which, columns = np.nonzero((rows >= 0) & (rows < shape[0]))
    made = sparse_coo_tensor(np.array([rows[which, columns], columns]), diagonals[which, columns], shape)
    return made.to_sparse(layout=layout)
