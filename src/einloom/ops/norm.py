"""Norms and distances. None overflows or underflows on the way to a result that fits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from einloom.core.convert import operand
from einloom.core.formula import (
    broadcast_shapes,
    define,
    element,
    elementwise,
    node,
    table,
    with_derivative,
    wrap,
)
from einloom.core.operators import operator
from einloom.core.tensor import Tensor, axis_number
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import DType, float64, promote_types
from einloom.ir.expr import Expr
from einloom.ir.index import Axis, Index, fixed, indices, make_axes, volume
from einloom.ops.cast import real, to
from einloom.ops.nuclear import nuclear_norm
from einloom.ops.pointwise import where
from einloom.ops.reduce import Dims, split_axes

__all__ = ["cdist", "dist", "frobenius_norm", "norm", "norm_except_dim", "pdist", "renorm"]


LONG = 256  # terms, from which a float64 norm tries them unscaled first


def _power(x: Expr, p: float) -> Expr:
    """`x ** p` for `x >= 0`, with derivative 0 at 0."""
    safe = x.eq(0).where(1, x)
    return x.eq(0).where(0 if p > 0 else math.inf, safe.apply("sqrt") if p == 0.5 else safe.apply("pow", p))


def _p_norm(
    axes: Sequence[Axis], over: Sequence[Axis], x: Expr, p: float, dtype: DType, in_range: bool = False
) -> Tensor:
    """The norm of `x` over some axes. Terms are divided by the dominant one, unless their squares are `in_range`."""

    def total(name: str, term: Expr, *conditions: Index) -> Expr:
        return graph.formula(axes, ex.reduce(name, over, [term], conditions))[indices(axes)]

    def scaled(*conditions: Index) -> Expr:
        peak = total("max" if p > 0 else "min", abs(x), *conditions).apply("detach")
        scale = graph.formula(axes, ((peak > 0) & (peak < math.inf)).where(peak, 1))[indices(axes)]
        ratio = abs(x / scale)
        term = math.prod([ratio] * (int(p) - 1), start=ratio) if p in (2, 3, 4) else _power(ratio, p)
        return _power(total("sum", term, *conditions), 1 / p) * scale

    def stored(found: Expr) -> Tensor:
        return wrap(graph.formula(axes, found.cast(dtype.compute), dtype))

    if not volume(over) and (p < 0 or p == math.inf):
        raise ValueError(f"there is no norm of order {p} over an empty dimension")
    if p in (0, 1) or math.isinf(p):
        name = "max" if p == math.inf else "min" if p < 0 else "sum"
        return stored(total(name, abs(x) if p else x.ne(0).cast(x.dtype)))
    if p == 2 and in_range:
        return stored(_power(total("sum", x * x), 0.5))
    if p != 2 or x.dtype is not float64 or volume(over) < LONG:
        return stored(scaled())
    # One pass is enough, except where the squares overflow, or those that underflow might count.
    plain = total("sum", x * x)
    fits = graph.formula(axes, (plain > 2.0**-900) & (plain < math.inf))[indices(axes)]
    return with_derivative(stored(fits.where(plain.apply("sqrt"), scaled(-ex.lookup(fits, 2)))), stored(scaled()))


def vector_norm(input: Tensor, p: float, dim: Dims, keepdim: bool) -> Tensor:
    kept, over, x = split_axes(input, dim, keepdim)
    narrow = p == 2 and x.dtype is not float64  # the square of any float32 fits in float64
    return _p_norm(kept, over, x.cast(float64) if narrow else x, float(p), input.dtype, in_range=narrow)


@operator
def norm(
    input: Tensor, p: float | str | None = "fro", dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """The `p`-norm of the elements along `dim`. "fro" is the 2-norm, and "nuc" the nuclear norm of matrices."""
    input = real(to(operand(input), dtype=dtype), "norm")
    if p == "nuc":
        return nuclear_norm(input, dim, keepdim)
    if isinstance(p, str) and p != "fro":
        raise ValueError(f"p must be a number, 'fro' or 'nuc', not {p!r}")
    return vector_norm(input, 2 if p is None or isinstance(p, str) else p, dim, keepdim)


@operator
def frobenius_norm(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The 2-norm along one or two dimensions."""
    if isinstance(dim, Sequence) and len(dim) > 2:
        raise ValueError(f"the Frobenius norm is over at most two dimensions, not {dim}")
    return norm(input, 2, dim, keepdim)


def _slice_norms(input: Tensor, p: float, dim: int) -> Tensor:
    others = [each + 1 for each in range(input.ndim) if each != axis_number(dim, input.ndim)]
    return norm(input[None], p, [0, *others], True)[0]


@operator
def norm_except_dim(v: Tensor, pow: float = 2, dim: int = 0) -> Tensor:
    """The norm of each slice along `dim`, shaped to broadcast. For `dim=-1` it is that of everything, as in ATen."""
    return norm(v, pow) if dim == -1 else _slice_norms(operand(v), pow, dim)


@operator
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scales down each slice along `dim` whose `p`-norm is over `maxnorm`."""
    input = real(input, "renorm")
    if input.ndim < 2 or not (p > 0 and maxnorm >= 0):
        raise ValueError(f"renorm needs two dimensions, p > 0 and maxnorm >= 0, not {input.shape}, {p} and {maxnorm}")
    norms = _slice_norms(to(input, input.dtype.compute), p, dim)
    return to(input * where(norms > maxnorm, maxnorm / (where(norms > maxnorm, norms, 1) + 1e-7), 1), input.dtype)


@operator
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The `p`-norm of `input - other`."""
    return norm(operand(input) - other, p)


def _into_range(*tensors: Tensor) -> Tensor:
    """A power of two that brings these values near enough to 1 for their squares to add up. It is usually 1."""
    limit = 480 if tensors[0].dtype is float64 else 54

    def scale(*peaks: Expr) -> Expr:
        exponent = peaks[0].maximum(peaks[-1]).apply("log2").apply("ceil")
        shift = (exponent > limit).where(limit - exponent, (exponent < -limit / 2).where(2 * limit, exponent * 0))
        return ex.apply("pow", 2, (abs(exponent) < math.inf).where(shift, 0))

    peaks = [where(each.isfinite(), each.abs(), 0).amax() for each in tensors]
    return elementwise(scale, *peaks).detach()


@operator
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Tensor:
    """The `p`-norm distance from each row of `x1` to each row of `x2`.

    It is computed from differences, never from a matrix product, whatever `compute_mode` says.
    """
    a, b = real(x1, "cdist"), real(x2, "cdist")
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1] or not p >= 0:
        raise ValueError(f"cdist needs p >= 0 and matrices with equal rows, not p={p}, {a.shape} and {b.shape}")
    dtype = promote_types(a.dtype, b.dtype)
    shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-2])
    if not (a.numel() and b.numel()):
        return wrap(graph.full(shape, 0, dtype))
    a, b = to(a, dtype.compute), to(b, dtype.compute)
    scale = _into_range(a, b) if p == 2 else 1
    *axes, inner = make_axes([*shape, a.shape[-1]])
    *batch, row, column = indices(axes)
    gap = element(a * scale, [*batch, row, inner.index]) - element(b * scale, [*batch, column, inner.index])
    return to(_p_norm(axes, [inner], gap, float(p), dtype.compute, in_range=True) * (1 / scale), dtype)


@operator
def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    """The `p`-norm distance between each pair of rows, in the order of the upper triangle."""
    input = real(input, "pdist")
    if input.ndim != 2:
        raise ValueError(f"pdist takes a matrix, not shape {input.shape}")
    count, square = len(input), node(cdist(input, input, p))
    pairs = node(table(np.stack(np.triu_indices(count, 1)).astype(np.int32)))
    return define(
        pairs.shape[1:], lambda i: square[[ex.lookup(pairs[[fixed(n), i]], max(count, 1)) for n in (0, 1)]], input.dtype
    )
