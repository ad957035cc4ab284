"""Softmax and attention."""

from __future__ import annotations

import math
from typing import Any

from einloom.core.convert import operand
from einloom.core.formula import broadcast_shapes, define, element, floating
from einloom.core.jit import operator
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir.dtype import bool_, promote_types
from einloom.notation.einsum import einsum
from einloom.ops.create import to, zeros
from einloom.ops.linalg import product
from einloom.ops.pointwise import where
from einloom.ops.random import dropout

__all__ = ["log_softmax", "softmax"]


def _shifted(input: Tensor, dim: int, dtype: Any) -> tuple[Tensor, Any]:
    """The input less its maximum, in the compute type; and the dtype of the result."""
    input = to(operand(input), dtype=dtype)
    wide = to(input, floating(input.dtype).compute)
    return wide - wide.amax(dim, True).detach() if input.numel() else wide, floating(input.dtype)


@operator
def softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """`exp(input)`, normalised to sum to 1 along `dim`."""
    shifted, dtype = _shifted(input, dim, dtype)
    weights = shifted.exp()
    return to(weights * weights.sum(dim, True).reciprocal(), dtype)


@operator
def log_softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """The logarithm of `softmax`, computed without underflow."""
    shifted, dtype = _shifted(input, dim, dtype)
    return to(shifted - shifted.exp().sum(dim, True).log(), dtype)


@operator
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`. A bool mask is true where a query may look.

    The scores are never stored whole. A query that may look nowhere gives zeros.
    """
    q, k, v = map(operand, (query, key, value))
    if min(q.ndim, k.ndim, v.ndim) < 2 + enable_gqa or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(f"queries {q.shape}, keys {k.shape} and values {v.shape} do not fit together")
    dtype = floating(promote_types(promote_types(q.dtype, k.dtype), v.dtype))
    if enable_gqa:
        k, v = (einsum("... g j d -> ... (g r) j d", x, r=q.shape[-3] // x.shape[-3]) for x in (k, v))
    scores = product(q, k.mT, dtype.compute) * (1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale)
    if attn_mask is not None:
        mask = operand(attn_mask)
        scores = where(mask, scores, -math.inf) if mask.dtype is bool_ else scores + to(mask, scores.dtype)
    if is_causal:
        scores = define(scores.shape, lambda *i: ex.holds([i[-2] - i[-1]]).where(element(scores, i), -math.inf))
    if not k.shape[-2]:
        return zeros(*broadcast_shapes(scores.shape[:-2], v.shape[:-2]), q.shape[-2], v.shape[-1], dtype=dtype)
    peak = scores.amax(-1, True).detach()
    weights = (scores - where(peak == -math.inf, 0, peak)).exp()
    total = weights.sum(-1, True)
    return to(product(dropout(weights, dropout_p), v, dtype.compute) * where(total == 0, 1, total).reciprocal(), dtype)
