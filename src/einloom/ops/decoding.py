"""Attention to the filled part of a key/value cache."""

from __future__ import annotations

import math
from collections.abc import Callable

from einloom.core.convert import operand
from einloom.core.formula import element, floating, refuse, result_type, wrap
from einloom.core.jit import operator
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import int64
from einloom.ir.index import Index, indices, make_axes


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
    (*outer, heads, count, width), length = q.shape, k.shape[-2]
    first, dtype, group = element(start, (), int64), floating(result_type(q, k, v)), heads // k.shape[-3]
    refuse((first < 0) | (first > length - count), IndexError(f"{count} queries at this position leave the cache"))
    offset, rows = ex.lookup(first, length - count + 1), [*outer, heads, count]

    def cached(tensor: Tensor, row: list[Index], j: Index, d: Index) -> ex.Expr:
        return element(tensor, [*row[:-2], row[-2] // group, j, d], dtype)

    def over_keys(name: str, term: Callable[..., ex.Expr], *rest: int) -> graph.Node:
        *axes, j = make_axes([*rows, *rest, length])
        row, others = indices(axes[: len(rows)]), indices(axes[len(rows) :])
        return graph.formula(
            axes, ex.reduce(name, [j], [term(list(row), j.index, *others)], [offset + row[-1] - j.index])
        )

    *axes, d = make_axes([*rows, length, width])
    *row, j = indices(axes)
    term = element(q, [*row, d.index], dtype) * cached(k, row, j, d.index)
    products = graph.formula(axes, ex.reduce("sum", [d], [term], [offset + row[-1] - j]))
    factor = element(1 / math.sqrt(max(width, 1)) if scale is None else scale, (), dtype.compute)
    peak = over_keys("max", lambda row, j: (products[[*row, j]] * factor).apply("detach"))

    def weight(row: list[Index], j: Index) -> ex.Expr:
        return (products[[*row, j]] * factor - peak[row]).apply("exp")

    weights = graph.formula(axes, ex.guard([offset + row[-1] - j], weight(row, j)))
    total = over_keys("sum", lambda row, j: weights[[*row, j]])
    mixed = over_keys("sum", lambda row, j, d: weights[[*row, j]] * cached(v, row, j, d), v.shape[-1])
    return (wrap(mixed) / wrap(total)[..., None]).to(dtype)
