"""The operators that PyTorch's layers call, with their backward operators: softmax, attention, norms, convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from einloom.aten.packet import Packet, Table, backward, derived, formula, numbered, transposed
from einloom.core.autodiff import vjp
from einloom.core.tensor import Tensor
from einloom.ir.dtype import bool_, float32
from einloom.ir.index import ZERO
from einloom.ops import activation, batchnorm, conv, normalise, random, softmax
from einloom.ops.attention import Pairs
from einloom.ops.cast import to
from einloom.ops.create import ones_like
from einloom.ops.embedding import embedding
from einloom.ops.linalg import linear
from einloom.ops.pointwise import where
from einloom.ops.statistics import moments

Optional = Tensor | None


def _wide(input: Tensor) -> Tensor:
    return to(input, input.dtype.compute)


def _wanted(gradients: Sequence[Tensor], likes: Sequence[Optional], mask: Sequence[bool]) -> tuple[Optional, ...]:
    """The gradients that `mask` asks for, each in the dtype of its operand."""
    return tuple(
        to(each, None if like is None else like.dtype) if wanted else None
        for each, like, wanted in zip(gradients, likes, mask)
    )


def _softmax_backward(grad_output: Tensor, output: Tensor, dim: int, input_dtype: Any) -> Tensor:
    gradient, output = _wide(grad_output), _wide(output)
    return to(output * (gradient - (gradient * output).sum(dim, True)), input_dtype)


def _log_softmax_backward(grad_output: Tensor, output: Tensor, dim: int, input_dtype: Any) -> Tensor:
    return to(_wide(grad_output) - _wide(output).exp() * _wide(grad_output).sum(dim, True), input_dtype)


def _safe_softmax(self: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """A row of nothing but -inf gives zeros."""
    found = softmax.softmax(self, dim, dtype)
    return where(self.amax(dim, True) == -math.inf, 0, found) if self.numel() else found


def _grouped(input: Tensor, key: Tensor) -> Tensor:
    """The heads, split into one group for each head of the keys."""
    return input.unflatten(1, (key.shape[1], -1))


def _pairs(query: Tensor, key: Tensor, is_causal: bool, mask: Optional) -> tuple[Pairs, Optional]:
    if mask is not None:
        mask = _grouped(_wide(mask).expand(*query.shape[:-1], key.shape[-2]), key)
    return Pairs(query.dtype.compute, ZERO if is_causal else None), mask


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Optional = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The result, and for the backward operator the logarithm of each query's total weight."""
    if dropout_p:
        raise ValueError("this attention operator has no dropout, as in ATen")
    pairs, mask = _pairs(query, key, is_causal, attn_mask)
    result, logsumexp = pairs.attend(_grouped(query, key), key[:, :, None], value[:, :, None], scale, mask)
    return to(result, query.dtype).flatten(1, 2), logsumexp.flatten(1, 2)[..., 0]


def _attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Optional = None,
    scale: float | None = None,
) -> tuple[Tensor, ...]:
    """A formula and not a derivative, since the saved results spare it two passes over the scores."""
    scale, (pairs, mask) = query.shape[-1] ** -0.5 if scale is None else scale, _pairs(query, key, is_causal, attn_mask)
    q, k, v = _grouped(query, key), key[:, :, None], value[:, :, None]
    weights = pairs.weights(pairs.scores(q, k, scale, mask) - _grouped(logsumexp, key)[..., None])
    gradient, mean = _grouped(grad_out, key), _grouped((_wide(grad_out) * _wide(out)).sum(-1, True), key)
    by_scores = weights * (pairs.product(gradient, v.mT, "ij.") - mean) * scale
    found = (
        pairs.product(by_scores, k, "i.j").flatten(1, 2),
        pairs.product(by_scores.mT, q, "j.i").sum(2),
        pairs.product(weights.mT, gradient, "j.i").sum(2),
    )
    return tuple(to(each, query.dtype) for each in found)


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Optional = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Optional]:
    """Non-zero in the mask leaves a position out. A mask of type 1 is (batch, keys)."""
    q, k, v = (
        linear(*operands).unflatten(-1, (num_head, -1)).transpose(1, 2)
        for operands in zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    )
    if mask is not None:
        mask = where((mask[:, None, None] if mask_type == 1 and mask.ndim == 2 else mask) != 0, -math.inf, 0.0)
    result = linear(_attention(q, k, v, attn_mask=mask)[0].transpose(1, 2).flatten(2), proj_weight, proj_bias)
    if not need_weights:
        return result, None
    weights = softmax.softmax(Pairs(q.dtype.compute, None).scores(q, k, None, mask), -1)
    return result, to(weights.mean(1) if average_attn_weights else weights, query.dtype)


def _encoder_layer(src: Tensor, embed_dim: int, num_heads: int, *rest: Any) -> Tensor:
    """What `nn.TransformerEncoderLayer` calls for inference. The optional mask and its type come last."""
    projections, (use_gelu, norm_first, eps), weights = rest[:4], rest[4:7], rest[7:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        settings: Any = (*projections, mask, False, False, mask_type)
        return _multi_head_attention(x, x, x, embed_dim, num_heads, *settings)[0]

    def feed(x: Tensor) -> Tensor:
        return linear((activation.gelu if use_gelu else activation.relu)(linear(x, *weights[4:6])), *weights[6:])

    for block, (weight, bias) in ((attend, weights[:2]), (feed, weights[2:4])):
        norm = partial(normalise.layer_norm, normalized_shape=embed_dim, weight=weight, bias=bias, eps=eps)
        src = src + block(norm(src)) if norm_first else norm(src + block(src))
    return src


def _statistics(input: Tensor, dims: Sequence[int], eps: float, weight: Optional) -> list[Tensor]:
    """The mean and the inverse standard deviation. ATen gives them the dtype of the weight."""
    mean, variance = moments(_wide(input), dims)
    return [to(each, (input if weight is None else weight).dtype) for each in (mean, (variance + eps).rsqrt())]


def _layer_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Optional, bias: Optional, eps: float
) -> tuple[Tensor, ...]:
    normal = normalise.layer_norm(input, normalized_shape, weight, bias, eps)
    return normal, *_statistics(input, list(range(-len(normalized_shape), 0)), eps, weight)


def _layer_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Optional,
    bias: Optional,
    output_mask: Sequence[bool],
) -> tuple[Optional, ...]:
    inner, outer = list(range(-len(normalized_shape), 0)), list(range(input.ndim - len(normalized_shape) + 1))
    gradient, normal = _wide(grad_out), (_wide(input) - _wide(mean)) * _wide(rstd)
    scaled = gradient if weight is None else gradient * weight
    by_input = (scaled - scaled.mean(inner, True) - normal * (scaled * normal).mean(inner, True)) * _wide(rstd)
    found = by_input, (gradient * normal)[None].sum(outer), gradient[None].sum(outer)
    return _wanted(found, (input, weight, bias), output_mask)


def _group_norm(
    input: Tensor, weight: Optional, bias: Optional, N: int, C: int, HxW: int, group: int, eps: float
) -> tuple[Tensor, ...]:
    statistics = _statistics(input.reshape(N, group, C // group, HxW), [2, 3], eps, weight)
    return normalise.group_norm(input, group, weight, bias, eps), *(each.reshape(N, group) for each in statistics)


def _batch_norm(input: Tensor, weight: Optional, bias: Optional, *rest: Any) -> tuple[Tensor, ...]:
    """The overload `no_stats` leaves out the running statistics."""
    return batchnorm.native_batch_norm(input, weight, bias, *[None, None][: 5 - len(rest)], *rest)


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Optional,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    operands = weight.ndim - 2, input, weight, bias
    if transposed:
        return conv.conv_transpose(*operands, stride, padding, output_padding, groups, dilation)
    return conv.conv(*operands, stride, padding, dilation, groups)


def _convolution_backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, bias_sizes: Any, *rest: Any
) -> tuple[Optional, ...]:
    *settings, output_mask = rest
    found = vjp(lambda x, w: _convolution(x, w, None, *settings), input, weight)[1](grad_output)
    by_bias = grad_output.sum([0, *range(2, grad_output.ndim)])
    return _wanted((*found, by_bias), (input, weight, weight), output_mask)


def _embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    return embedding(indices, weight, padding_idx if padding_idx >= 0 else None, scale_grad_by_freq=scale_grad_by_freq)


def _embedding_backward(
    grad_output: Tensor, indices: Tensor, num_weights: int, padding_idx: int, scale_grad_by_freq: bool
) -> Tensor:
    shape = num_weights, grad_output.shape[-1]
    return transposed(grad_output, _embedding, shape, indices, padding_idx, scale_grad_by_freq)


def _dropout(input: Tensor, p: float, train: bool | None, *, generator: Any = None) -> tuple[Tensor, Tensor]:
    if train is False:
        return input.clone(), ones_like(input, dtype=bool_)
    kept = random.rand(input.shape, generator=generator) >= p
    return input * kept * (1 / (1 - p) if p < 1 else 0.0), kept


LAYER: Table = {
    "convolution": formula(_convolution),
    "convolution_backward": formula(_convolution_backward, *numbered(3)),
    "embedding": formula(_embedding),
    "embedding_dense_backward": formula(_embedding_backward),
    "gelu": Packet(activation.gelu),
    "gelu_backward": derived(activation.gelu),
    "native_dropout": formula(_dropout, *numbered(2)),
    "native_dropout_backward": formula(lambda grad_output, mask, scale: grad_output * mask * scale),
    "native_group_norm": formula(_group_norm, *numbered(3)),
    "native_layer_norm": formula(_layer_norm, *numbered(3)),
    "native_layer_norm_backward": formula(_layer_norm_backward, *numbered(3)),
    "silu_backward": derived(activation.silu),
    "threshold_backward": backward(lambda grad_output, self, threshold: where(self <= threshold, 0, grad_output)),
    "_log_softmax": formula(
        lambda self, dim, half_to_float: softmax.log_softmax(self, dim, float32 if half_to_float else None)
    ),
    "_log_softmax_backward_data": formula(_log_softmax_backward),
    "_native_batch_norm_legit": formula(_batch_norm, "out", "save_mean", "save_invstd"),
    "_native_batch_norm_legit_no_training": formula(
        lambda input, weight, bias, running_mean, running_var, momentum, eps: batchnorm.native_batch_norm(
            input, weight, bias, running_mean, running_var, False, momentum, eps
        )
    ),
    "_native_multi_head_attention": formula(_multi_head_attention),
    "_safe_softmax": formula(_safe_softmax),
    "_scaled_dot_product_flash_attention_for_cpu": formula(_attention),
    "_scaled_dot_product_flash_attention_for_cpu_backward": formula(_attention_backward),
    "_softmax": formula(
        lambda self, dim, half_to_float: softmax.softmax(self, dim, float32 if half_to_float else None)
    ),
    "_softmax_backward_data": backward(_softmax_backward),
    "_transformer_encoder_layer_fwd": formula(_encoder_layer),
}
