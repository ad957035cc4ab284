"""The nuclear norm. The decomposition has no derivative, so the norm's are written out."""

from __future__ import annotations

from collections.abc import Sequence

from einloom.core.formula import node, with_derivative, wrap
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir.dtype import float64
from einloom.ir.graph import Host
from einloom.ops.cast import real, to
from einloom.ops.pointwise import where
from einloom.ops.view import axis_numbers
from einloom.runtime.singular import decompose

__all__ = ["nuclear_norm"]


def _decomposed(tall: Tensor, vectors: bool) -> Tensor:
    """What `decompose` gives. For narrow types it takes the small Gram matrix, whose lost digits float64 can spare."""
    squared, (*batch, _, rank) = tall.dtype is not float64, tall.shape
    wide = to(tall, float64)
    shape = (*batch, rank + 1, rank) if vectors else (*batch, rank)
    found = wrap(Host(decompose, node(wide.mT @ wide if squared else wide), (vectors,), shape, float64))
    if squared:
        (found[..., -1, :] if vectors else found).sqrt_()
    return found


def _inverse(x: Tensor) -> Tensor:
    return where(x > 0, 1 / where(x > 0, x, 1), 0)


def _taylor_series(a: Tensor) -> Tensor:
    """The norm's first and second terms in a change of a tall matrix, at no change. So they have its derivatives."""
    rows, s = _decomposed(a, True).split([a.shape[-1], 1], -2)
    noise = s.amax(-1, True) * (1e-15 if a.dtype is float64 else 1e-7)
    v, s = to(rows.mT, a.dtype), to(where(s > noise, s, 0), a.dtype)
    u, change = a.detach() @ (v * _inverse(s)), a - a.detach()
    core = u.mT @ change @ v
    turning = (core - core.mT).square() * _inverse(s + s.mT) / 4
    leaving = (change @ v - u @ core).square().sum(-2, True) * _inverse(s) / 2
    return (change * (u @ v.mT)).sum((-2, -1)) + turning.sum((-2, -1)) + leaving.sum((-2, -1))


@operator
def nuclear_norm(input: Tensor, dim: Sequence[int] | bool | None = None, keepdim: bool = False) -> Tensor:
    """The sum of the singular values of a matrix, or of those along two dimensions. Exact to the second derivative."""
    input = real(input, "nuclear_norm")
    dim, keepdim = (None, dim) if isinstance(dim, bool) else (dim, keepdim)
    dims = axis_numbers(list(range(input.ndim)) if dim is None else dim, input.ndim)
    if len(dims) != 2:
        raise ValueError(f"the nuclear norm is over exactly two dimensions, not {dims} of shape {input.shape}")
    a = to(input, input.dtype.compute).movedim(dims, (-2, -1))
    a = a if a.shape[-2] >= a.shape[-1] else a.mT
    total = with_derivative(_decomposed(a, False).sum(-1), _taylor_series(a)) if a.numel() else a.sum((-2, -1))
    if keepdim:
        total = total.reshape([1 if each in dims else size for each, size in enumerate(input.shape)])
    return to(total, input.dtype)
