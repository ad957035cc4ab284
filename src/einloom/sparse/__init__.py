"""Sparse tensors in the COO and CSR layouts."""

from einloom.sparse import elementwise as _elementwise  # noqa: F401
from einloom.sparse.create import from_scipy, spdiags
from einloom.sparse.products import addmm, mm, sampled_addmm
from einloom.sparse.reductions import log_softmax, softmax, sum
from einloom.sparse.tensor import Sparse

__all__ = ["Sparse", "addmm", "from_scipy", "log_softmax", "mm", "sampled_addmm", "softmax", "spdiags", "sum"]
