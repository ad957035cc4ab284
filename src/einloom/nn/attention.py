"""Multi-head attention."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from einloom.core.convert import operand
from einloom.core.tensor import Tensor
from einloom.ir.dtype import DType, bool_
from einloom.nn import functional as F
from einloom.nn import init
from einloom.nn.linear import Linear
from einloom.nn.module import Module
from einloom.nn.parameter import declared
from einloom.ops.create import full
from einloom.ops.join import cat
from einloom.ops.pointwise import where

__all__ = ["MultiheadAttention"]


def causal_mask(queries: int, keys: int, device: Any = None, dtype: Any = None) -> Tensor:
    return full((queries, keys), -math.inf, dtype=dtype, device=device).triu(1)


def _additive(name: str, given: Tensor, shapes: list[tuple[int, ...]], dtype: DType) -> Tensor:
    mask = operand(given)
    if mask.shape not in shapes:
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, not {mask.shape}")
    if mask.dtype is not bool_ and not mask.is_floating_point():
        raise TypeError(f"{name} must be bool or floating-point, not {mask.dtype.name}")
    return (where(mask, -math.inf, 0.0) if mask.dtype is bool_ else mask).to(dtype)


class MultiheadAttention(Module):
    """Attention with several heads, between linear projections. Calling it gives the output and the weights."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(f"{embed_dim} features do not divide among {num_heads} heads")
        self.embed_dim, self.kdim, self.vdim = sizes = embed_dim, kdim or embed_dim, vdim or embed_dim
        self.num_heads, self.head_dim = num_heads, embed_dim // num_heads
        self.dropout, self.batch_first, self.add_zero_attn = dropout, batch_first, add_zero_attn
        new, together = partial(declared, start=0.0, device=device, dtype=dtype), len(set(sizes)) == 1
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if together else init.xavier_uniform_(new((embed_dim, size))) for size in sizes
        )
        self.in_proj_weight = init.xavier_uniform_(new((3 * embed_dim, embed_dim))) if together else None
        self.in_proj_bias = new((3 * embed_dim,)) if bias else None
        self.bias_k, self.bias_v = (init.xavier_normal_(new((1, 1, embed_dim))) if add_bias_kv else None for _ in "kv")
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if weight is not None and query is key and key is value:
            return list(F.linear(query, weight, bias).chunk(3, -1))
        weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if weight is None else weight.chunk(3)
        return list(map(F.linear, (query, key, value), weights, [None] * 3 if bias is None else bias.chunk(3)))

    def _mask(self, q: Tensor, keys: int, attn_mask: Any, key_padding_mask: Any, batched: bool) -> Tensor | None:
        """What to add to scores of shape `(batch, heads, queries, keys)`."""
        (batch, queries, _), mask = q.shape, None
        if attn_mask is not None:
            mask = _additive(
                "attn_mask", attn_mask, [(queries, keys), (batch * self.num_heads, queries, keys)], q.dtype
            )
            mask = mask.unflatten(0, (batch, self.num_heads)) if mask.ndim == 3 else mask
        if key_padding_mask is not None:
            padding = _additive("key_padding_mask", key_padding_mask, [(batch, keys)[not batched :]], q.dtype)
            padding = padding.reshape(batch, 1, 1, keys)
            mask = padding if mask is None else mask + padding
        return mask

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """A bool mask is true where a query may not look. `is_causal` needs no mask, and vouches for one."""
        batched, shapes = query.ndim == 3, f"queries {query.shape}, keys {key.shape} and values {value.shape}"
        if query.ndim not in (2, 3) or not query.ndim == key.ndim == value.ndim:
            raise ValueError(f"{shapes} must all have 2 dimensions, or all 3")
        q, k, v = (
            x[None] if not batched else x if self.batch_first else x.transpose(0, 1)
            for x in self._projected(query, key, value)
        )
        if len(q) != len(k) or k.shape != v.shape:
            raise ValueError(f"{shapes} do not fit together")
        keys, extra = k.shape[1], (self.bias_k is not None) + self.add_zero_attn
        implicit = is_causal and not (need_weights or extra)
        if is_causal and attn_mask is None and not implicit:
            attn_mask = causal_mask(q.shape[1], keys, q.device, q.dtype)
        mask = self._mask(q, keys, None if implicit else attn_mask, key_padding_mask, batched)
        if self.bias_k is not None and self.bias_v is not None:
            k, v = (cat([x, bias.expand(len(x), 1, -1)], 1) for x, bias in ((k, self.bias_k), (v, self.bias_v)))
        if self.add_zero_attn:
            k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
        if extra and mask is not None:
            mask = F.pad(mask, (0, extra))

        q, k, v = (x.unflatten(-1, (self.num_heads, self.head_dim)).transpose(1, 2) for x in (q, k, v))
        p, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = q * self.head_dim**-0.5 @ k.mT
            weights = F.dropout(F.softmax(scores if mask is None else scores + mask, -1), p)
            mixed, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, p, implicit)
        merged = (mixed.transpose(1, 2) if self.batch_first or not batched else mixed.permute(2, 0, 1, 3)).flatten(2)
        return self.out_proj(merged if batched else merged[0]), weights
