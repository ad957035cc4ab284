"""The methods of `Tensor` that lead to its other kinds, or that PyTorch has only for those."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from einloom import blocked
from einloom.core.kind import Kind, TensorLayout
from einloom.core.tensor import Tensor
from einloom.ops.cast import to
from einloom.ops.methods import install
from einloom.ops.shorthands import Shorthands
from einloom.quantized.tensor import dequantize
from einloom.sparse import create as sparse
from einloom.sparse.mask import sparse_mask
from einloom.sparse.tensor import Sparse


def _sparse_only(name: str) -> Callable[..., Sparse]:
    def method(input: Any, *args: Any, **kwargs: Any) -> Sparse:
        """PyTorch's method of this name, which only sparse tensors have."""
        if not isinstance(input, Sparse):
            raise TypeError(f"`{name}` is a method of sparse tensors; see `.to_sparse()`")
        return getattr(input, name)(*args, **kwargs)

    return method


class Conversions(Shorthands):
    """Type checkers see this as the base of `Tensor`."""

    layout = TensorLayout.strided
    is_sparse = is_sparse_csr = is_quantized = is_nested = is_mkldnn = False

    def to_dense(self: Any, dtype: Any = None, *, masked_grad: bool = True) -> Tensor:
        """The tensor with all of its elements stored."""
        return to(self.to_dense() if isinstance(self, Kind) else self, dtype=dtype)

    def to_sparse_csr(self: Any, dense_dim: int | None = None) -> Sparse:
        """The non-zero elements, in the CSR layout."""
        return sparse.to_sparse(self, layout=TensorLayout.sparse_csr, dense_dim=dense_dim)

    to_sparse = to_sparse_coo = sparse.to_sparse
    sparse_mask = sparse_mask
    to_blocked = to_mkldnn = blocked.to_blocked
    dequantize = dequantize
    coalesce, resize_as_sparse_ = _sparse_only("coalesce"), _sparse_only("resize_as_sparse_")
    sparse_resize_, sparse_resize_and_clear_ = _sparse_only("sparse_resize_"), _sparse_only("sparse_resize_and_clear_")


install(Conversions)
Sparse.rules["sparse_mask"] = sparse_mask
