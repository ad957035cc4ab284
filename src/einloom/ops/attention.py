"""Attention, written once for whole sequences and for a key/value cache."""

from __future__ import annotations

import math
from typing import NamedTuple

from einloom.core.convert import operand
from einloom.core.formula import broadcast_shapes, define, element, floating, refuse, result_type, wrap
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import DType, bool_, int64, promote_types
from einloom.ir.index import ZERO, Index, indices, make_axes
from einloom.notation.einsum import einsum
from einloom.ops.cast import to
from einloom.ops.create import zeros
from einloom.ops.pointwise import where
from einloom.ops.random import dropout


class Pairs(NamedTuple):
    """Formulas over a query `i` and a key `j`. With a `start`, only the pairs with `j <= start + i` count: that bounds
    the loops, so the others cost little and are never read."""

    dtype: DType
    start: Index | None

    def visible(self, i: Index, j: Index) -> list[Index]:
        return [] if self.start is None else [self.start + i - j]

    def product(self, a: Tensor, b: Tensor, pair: str) -> Tensor:
        """`a @ b`. Of its rows, columns and terms, in that order, `pair` marks those that are "i" and "j"."""
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        *axes, inner = every = make_axes([*batch, a.shape[-2], b.shape[-1], a.shape[-1]])
        *outer, row, column, term = indices(every)
        named = dict(zip(pair, (row, column, term)))
        value = element(a, [*outer, row, term], self.dtype) * element(b, [*outer, term, column], self.dtype)
        return wrap(graph.formula(axes, ex.reduce("sum", [inner], [value], self.visible(named["i"], named["j"]))))

    def over_keys(self, name: str, values: Tensor) -> Tensor:
        *axes, key = every = make_axes(values.shape)
        conditions = self.visible(axes[-1].index, key.index)
        return wrap(graph.formula(axes, ex.reduce(name, [key], [element(values, indices(every))], conditions)))[
            ..., None
        ]

    def scores(self, q: Tensor, k: Tensor, scale: float | None, mask: Tensor | None) -> Tensor:
        found = self.product(q, k.mT, "ij.") * (1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale)
        if mask is None:
            return found
        return where(mask, found, -math.inf) if operand(mask).dtype is bool_ else found + to(operand(mask), self.dtype)

    def weights(self, shifted: Tensor) -> Tensor:
        return define(shifted.shape, lambda *i: ex.guard(self.visible(*i[-2:]), element(shifted, i).apply("decay")))

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None = None, dropout_p: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """The mixed values, and the logarithm of each query's total weight."""
        scores = self.scores(q, k, scale, mask)
        peak = self.over_keys("max", scores.detach())
        shift = where(peak == -math.inf, 0, peak)
        weights = self.weights(scores - shift)
        total = self.over_keys("sum", weights)
        total = where(total == 0, 1, total)
        return self.product(dropout(weights, dropout_p), v, "i.j") * total.reciprocal(), shift + total.log()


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
    if not k.shape[-2]:
        return zeros(*broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2]), q.shape[-2], v.shape[-1], dtype=dtype)
    return to(Pairs(dtype.compute, ZERO if is_causal else None).attend(q, k, v, scale, attn_mask, dropout_p)[0], dtype)


@operator
def cached_attention(
    query: Tensor, key: Tensor, value: Tensor, position: Tensor | int, scale: float | None = None
) -> Tensor:
    """Causal attention for queries that start at `position`: query `i` sees the keys up to `position + i`.

    The rest of the cache is not read. With a 0-d tensor as `position`, one program serves every position, at a cost
    proportional to it. A group of neighbouring query heads may share one head of the cache.
    """
    q, k, v, start = map(operand, (query, key, value, position))
    if not (
        q.ndim == k.ndim >= 3
        and k.shape[:-1] == v.shape[:-1]
        and (q.shape[:-3], q.shape[-1]) == (k.shape[:-3], k.shape[-1])
        and k.shape[-3] > 0 == q.shape[-3] % k.shape[-3]
        and q.shape[-2] <= k.shape[-2]
    ):
        raise ValueError(f"queries {q.shape} do not fit a cache of keys {k.shape} and values {v.shape}")
    if start.shape or not start.dtype.is_integer:
        raise TypeError(f"the position must be one integer, not {start.dtype.name} of shape {start.shape}")
    first, room, dtype = element(start, (), int64), k.shape[-2] - q.shape[-2], floating(result_type(q, k, v))
    refuse((first < 0) | (first > room), IndexError(f"{q.shape[-2]} queries at this position leave the cache"))
    groups = q.unflatten(-3, (k.shape[-3], q.shape[-3] // k.shape[-3]))
    mixed, _ = Pairs(dtype.compute, ex.lookup(first, room + 1)).attend(groups, k.unsqueeze(-3), v.unsqueeze(-3), scale)
    return to(mixed.flatten(-4, -3), dtype)
