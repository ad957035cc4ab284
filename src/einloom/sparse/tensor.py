"""The sparse tensor, its constructors and its conversions."""

from __future__ import annotations

import math
import operator as builtin
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from einloom.core.convert import copied, operand
from einloom.core.formula import define, element, known, wrap
from einloom.core.jit import eager_operator, operator
from einloom.core.kind import Kind, TensorLayout, assigned
from einloom.core.tensor import Tensor, active
from einloom.ir import graph
from einloom.ir.dtype import bool_, int64
from einloom.ir.graph import Shape
from einloom.ir.index import indices, make_axes
from einloom.ops.create import arange, asarray, chosen_dtype, tensor, to, zeros
from einloom.ops.join import cat
from einloom.ops.segments import Segments, looked_up, rows_at, summed_at
from einloom.sparse import structure
from einloom.sparse.structure import index_dtype, places


def can_read() -> bool:
    return (trace := active.get()) is None or trace.can_read


@operator
def densified(coordinates: Tensor, values: Tensor, shape: Shape) -> Tensor:
    entry, *rest = index = indices(axes := make_axes(values.shape))
    place = [*places(coordinates, shape[: len(coordinates)], entry), *rest]
    blank = graph.full(shape, 0, values.dtype.compute)
    return to(wrap(graph.scatter(blank, axes, place, element(values, index), accumulate=True)), values.dtype)


@operator
def sampled(dense: Tensor, coordinates: Tensor) -> Tensor:
    """The elements of a dense tensor at some coordinates."""
    sizes, rest = dense.shape[: len(coordinates)], dense.shape[len(coordinates) :]
    shape = (coordinates.shape[1], *rest)
    return define(shape, lambda p, *i: element(dense, [*places(coordinates, sizes, p), *i]), dense.dtype)


@operator
def _merged(coordinates: Tensor, values: Tensor, order: Tensor, starts: Tensor, offsets: Tensor, name: str) -> Any:
    count = len(values)
    firsts = define(
        (len(coordinates), len(offsets) - 1),
        lambda dim, run: element(coordinates, [dim, looked_up(offsets, [run], count)]),
    )
    merged = Segments(offsets, starts.cumsum(0) - 1).reduce(
        "max" if values.dtype is bool_ else name,
        values.shape[1:],
        lambda p, *i: element(values, [looked_up(order, [p], count), *i]),
        values.dtype,
    )
    return firsts, merged


@dataclass(eq=False, repr=False)
class Sparse(Kind):
    """A tensor that stores only some of its elements: `data[p]` lies at `coordinates[:, p]`.

    Entries at one place add up. A `coalesced` tensor has them sorted and distinct. A CSR tensor is a coalesced one
    that also keeps the `offsets` of its rows.
    """

    coordinates: Tensor
    data: Tensor
    shape: Shape
    coalesced: bool
    offsets: Tensor | None = None

    @property
    def layout(self) -> TensorLayout:
        return TensorLayout.sparse_coo if self.offsets is None else TensorLayout.sparse_csr

    @property
    def is_sparse(self) -> bool:
        return self.offsets is None

    @property
    def is_sparse_csr(self) -> bool:
        return self.offsets is not None

    @property
    def sizes(self) -> Shape:
        """The sizes that the coordinates index."""
        return self.shape[: len(self.coordinates)]

    @property
    def T(self) -> Sparse:
        return self.permute(*reversed(range(self.ndim)))

    @property
    def mT(self) -> Sparse:
        return self.transpose(-2, -1)

    def sparse_dim(self) -> int:
        return len(self.coordinates) if self.offsets is None else 2

    def dense_dim(self) -> int:
        return self.data.ndim - 1

    def is_coalesced(self) -> bool:
        return self.coalesced

    def _batch(self) -> Shape:
        return () if self.offsets is None else self.sizes[:-2]

    def _nnz(self) -> int:
        return len(self.data) // max(math.prod(self._batch()), 1)

    def _indices(self) -> Tensor:
        return to(self.coordinates, int64, copy=True)

    def _values(self) -> Tensor:
        return self.data.view(*self._batch(), self._nnz(), *self.data.shape[1:])

    def _require(self, layout: TensorLayout | None, what: str) -> None:
        if layout not in (None, self.layout):
            raise TypeError(f"`{what}` is not defined for the layout {self.layout.name}")
        if not self.coalesced:
            raise ValueError(f"`{what}` needs a coalesced tensor: call `.coalesce()` first")

    def indices(self) -> Tensor:
        self._require(TensorLayout.sparse_coo, "indices")
        return self._indices()

    def values(self) -> Tensor:
        self._require(None, "values")
        return self._values()

    def col_indices(self) -> Tensor:
        self._require(TensorLayout.sparse_csr, "col_indices")
        return self._indices()[-1].view(*self._batch(), self._nnz())

    def crow_indices(self) -> Tensor:
        self._require(TensorLayout.sparse_csr, "crow_indices")
        assert self.offsets is not None
        rows = self.sizes[-2]
        found = to(self.offsets, int64)[arange(math.prod(self._batch()))[:, None] * rows + arange(rows + 1)]
        return (found - found[:, :1]).view(*self._batch(), rows + 1)

    def merged(self, name: str) -> Sparse:
        """Reduces the entries at each place to one."""
        order, coordinates, starts = structure.in_order(self.coordinates, self.sizes)
        firsts, data = _merged(coordinates, self.data, order, starts, structure.run_offsets(starts), name)
        return Sparse(firsts, data, self.shape, True)

    def coalesce(self) -> Sparse:
        """The same tensor with its entries sorted, and those at one place added up."""
        return self if self.coalesced else self.merged("sum")

    def tidied(self, like: Sparse | None = None) -> Sparse:
        """Coalesced and in the layout of `like`, unless a trace hides the indices."""
        if not self.coalesced and not can_read():
            return self
        return self.to_sparse_csr() if like is not None and like.is_sparse_csr else self.coalesce()

    def to_dense(self, dtype: Any = None, *, masked_grad: bool = True) -> Tensor:
        return to(densified(self.coordinates, self.data, self.shape), dtype=dtype)

    def to_sparse_coo(self) -> Sparse:
        return self if self.offsets is None else replace(self, offsets=None)

    def to_sparse(self, sparse_dim: int | None = None, *, layout: TensorLayout | None = None) -> Sparse:
        if sparse_dim not in (None, len(self.coordinates)):
            raise ValueError(f"this tensor has {len(self.coordinates)} sparse dimensions, not {sparse_dim}")
        return self.to_sparse_csr() if layout is TensorLayout.sparse_csr else self.to_sparse_coo()

    def to_sparse_csr(self) -> Sparse:
        if self.offsets is not None:
            return self
        if len(self.coordinates) < 2:
            raise ValueError(f"the CSR layout needs two sparse dimensions, not {len(self.coordinates)}")
        tidy, (*batch, rows, _) = self.coalesce(), self.sizes
        offsets = structure.offsets_of(structure.row_numbers(tidy.coordinates, self.sizes), math.prod(batch) * rows)
        if batch and rows and len(set(np.diff(known(offsets[::rows], "the size of a batched CSR tensor")))) > 1:
            raise ValueError("every matrix of a batched CSR tensor must store the same number of values")
        return replace(tidy, offsets=offsets)

    def to_scipy(self) -> Any:
        """A copy as a `scipy.sparse` array of the same layout."""
        import scipy.sparse

        if self.dense_dim() or self._batch():
            raise ValueError(f"SciPy has no hybrid or batched sparse arrays, so none of shape {self.shape}")
        values, coordinates = (np.array(known(each, "a SciPy array")) for each in (self.data, self.coordinates))
        if self.offsets is None:
            return scipy.sparse.coo_array((values, tuple(coordinates)), self.shape)
        return scipy.sparse.csr_array((values, coordinates[1], np.array(self.offsets)), self.shape)

    def copy_(self, src: Sparse, non_blocking: bool = False) -> Sparse:
        if not isinstance(src, Sparse):
            raise TypeError(f"a sparse tensor takes a copy of a sparse one, not of {type(src).__name__}")
        return assigned(self, src.to_sparse(layout=self.layout).to(self.dtype))

    def _coalesced_(self, coalesced: bool) -> Sparse:
        if coalesced:
            structure.require_ascending(self.coordinates)
        return assigned(self, replace(self, coalesced=coalesced or self.offsets is not None))

    def sparse_resize_and_clear_(self, size: Sequence[int], sparse_dim: int, dense_dim: int) -> Sparse:
        return assigned(self, blank(size, sparse_dim, dense_dim, self.dtype).to_sparse(layout=self.layout))

    def sparse_resize_(self, size: Sequence[int], sparse_dim: int, dense_dim: int) -> Sparse:
        """Changes the shape in place. While the tensor stores anything, it can only grow."""
        grown = blank(size, sparse_dim, dense_dim, self.dtype)
        if len(self.data):
            smaller = any(new < old for new, old in zip(grown.shape, self.shape))
            if smaller or (sparse_dim, dense_dim) != (len(self.coordinates), self.dense_dim()):
                raise ValueError(f"a sparse tensor of shape {self.shape} that stores values cannot shrink to {size}")
            data = zeros(len(self.data), *grown.data.shape[1:], dtype=self.dtype)
            data[tuple(map(slice, self.data.shape))] = self.data
            grown = Sparse(to(self.coordinates, grown.coordinates.dtype), data, grown.shape, self.coalesced)
        return assigned(self, grown.to_sparse(layout=self.layout))

    def resize_as_sparse_(self, the_template: Sparse) -> Sparse:
        return self.sparse_resize_(the_template.shape, len(the_template.coordinates), the_template.dense_dim())

    def __repr__(self) -> str:
        fields = (
            f"indices={self.coordinates.long()!r}",
            f"values={self.data!r}",
            f"size={self.shape}, nnz={self._nnz()}",
        )
        return "tensor(" + ",\n".join(fields).replace("\n", "\n       ") + f", layout={self.layout.name})"


def _sizes(size: Sequence[int]) -> Shape:
    """Unlike a dense shape, this may have more elements than memory could hold."""
    shape = tuple(map(builtin.index, size))
    if not all(0 <= each < 1 << 63 for each in shape):
        raise ValueError(f"{shape} is not a shape")
    return shape


def blank(size: Sequence[int], sparse_dim: int, dense_dim: int, dtype: Any) -> Sparse:
    shape = _sizes(size)
    if min(sparse_dim, dense_dim) < 0 or sparse_dim + dense_dim != len(shape):
        raise ValueError(f"shape {shape} does not have {sparse_dim} sparse and {dense_dim} dense dimensions")
    coordinates = zeros(sparse_dim, 0, dtype=index_dtype(*shape[:sparse_dim]))
    return Sparse(coordinates, zeros(0, *shape[sparse_dim:], dtype=dtype), shape, True)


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
        size = indices if size is None else size
        return blank(size, len(size), 0, chosen_dtype(dtype, device))
    indices, values = _integers(indices, "sparse indices"), asarray(values, dtype, device)
    values = values if values.shape else values[None]
    if indices.ndim != 2 or indices.shape[1] != len(values):
        raise ValueError(f"indices of shape {indices.shape} should have a column for each of {len(values)} values")
    shape = _sizes([*(max(_extent(row), 0) for row in indices), *values.shape[1:]] if size is None else size)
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
    if (
        not crow.shape
        or not crow.shape[-1]
        or columns.shape[:-1] != batch
        or values.shape[: crow.ndim] != columns.shape
    ):
        raise ValueError(f"{shapes} do not fit together")
    shape = _sizes([*batch, crow.shape[-1] - 1, max(_extent(columns), 0), *dense] if size is None else size)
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
