"""The sparse tensor, and its conversions to other layouts."""

from __future__ import annotations

import math
import operator as builtin
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from einloom.core.formula import define, element, known, wrap
from einloom.core.kind import Kind, TensorLayout, assigned
from einloom.core.operators import operator
from einloom.core.tensor import Tensor, active
from einloom.ir import graph
from einloom.ir.dtype import bool_, int64
from einloom.ir.graph import Shape
from einloom.ir.index import indices, make_axes
from einloom.ops.cast import to
from einloom.ops.create import arange, zeros
from einloom.ops.segments import Segments, looked_up
from einloom.runtime.device import DeviceError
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

    def to(self, *args: Any, **kwargs: Any) -> Sparse:
        if (moved := super().to(*args, **kwargs)).is_cuda:
            raise DeviceError("a sparse tensor cannot move to a GPU; convert it to a dense one first")
        return moved

    def to_dense(self, dtype: Any = None, *, masked_grad: bool = True) -> Tensor:
        return to(densified(self.coordinates, self.data, self.shape), dtype=dtype)

    def to_sparse_coo(self) -> Sparse:
        return self if self.offsets is None else replace(self, offsets=None)

    def to_sparse(self, sparse_dim: int | None = None, *, layout: TensorLayout | None = None) -> Sparse:
        if sparse_dim not in (None, len(self.coordinates)):
            raise ValueError(f"this tensor has {len(self.coordinates)} sparse dimensions, not {sparse_dim}")
        if layout not in (None, TensorLayout.sparse_coo, TensorLayout.sparse_csr):
            raise ValueError(f"a sparse layout is sparse_coo or sparse_csr, not {layout}")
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


def checked_shape(size: Sequence[int]) -> Shape:
    """Unlike a dense shape, this may have more elements than memory could hold."""
    shape = tuple(map(builtin.index, size))
    if not all(0 <= each < 1 << 63 for each in shape):
        raise ValueError(f"{shape} is not a shape")
    return shape


def blank(size: Sequence[int], sparse_dim: int, dense_dim: int, dtype: Any) -> Sparse:
    shape = checked_shape(size)
    if min(sparse_dim, dense_dim) < 0 or sparse_dim + dense_dim != len(shape):
        raise ValueError(f"shape {shape} does not have {sparse_dim} sparse and {dense_dim} dense dimensions")
    coordinates = zeros(sparse_dim, 0, dtype=index_dtype(*shape[:sparse_dim]))
    return Sparse(coordinates, zeros(0, *shape[sparse_dim:], dtype=dtype), shape, True)
