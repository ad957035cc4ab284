"""ATen's pooling, padding, resampling and convolution."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from einloom.aten.packet import Packet, Table, backward, derived, formula, pulled, transposed
from einloom.core.tensor import Tensor
from einloom.ops import conv, pool
from einloom.ops.pad import MODES, pad
from einloom.ops.resample import scaled_sizes, upsample
from einloom.ops.window import check_rank, per_dimension


def _to_winners(rank: int) -> Packet:
    """The backward operator of any max pool: its last argument is the winners' positions."""

    def gradient(grad_output: Tensor, self: Tensor, *settings: Any, indices: Tensor | None = None) -> Tensor:
        return pool.unpooled(
            grad_output, settings[-1] if indices is None else indices, self.shape[-rank:], accumulate=True
        )

    return backward(gradient)


def _adaptive_backward(rank: int) -> Packet:
    return backward(
        lambda grad_output, self: pulled(
            grad_output, partial(pool.adaptive_avg_pool, rank), self, grad_output.shape[-rank:]
        )
    )


def _pooling(rank: int) -> Table:
    def fractional(self: Tensor, kernel_size: Any, output_size: Any, random_samples: Tensor) -> Any:
        return pool.fractional_max_pool(rank, self, kernel_size, output_size, None, True, random_samples)

    def unpool(
        self: Tensor, indices: Tensor, output_size: Sequence[int], stride: Any = None, padding: Any = None
    ) -> Tensor:
        check_rank("max_unpool", self, rank)
        return pool.unpooled(self, indices, per_dimension("output_size", output_size, rank, 0))

    average, adaptive = getattr(pool, f"avg_pool{rank}d"), Packet(getattr(pool, f"adaptive_avg_pool{rank}d"))
    prefixes = ("", "_", "mkldnn_") if rank == 2 else ("", "_")
    return {
        **{f"{prefix}adaptive_avg_pool{rank}d": adaptive for prefix in prefixes},
        **{f"{prefix}adaptive_avg_pool{rank}d_backward": _adaptive_backward(rank) for prefix in prefixes},
        f"adaptive_max_pool{rank}d": formula(
            partial(pool.adaptive_max_pool, rank, return_indices=True), "out", "indices"
        ),
        f"adaptive_max_pool{rank}d_backward": _to_winners(rank),
        f"avg_pool{rank}d": Packet(average),
        f"avg_pool{rank}d_backward": derived(average),
        f"fractional_max_pool{rank}d": formula(fractional, "output", "indices"),
        f"fractional_max_pool{rank}d_backward": _to_winners(rank),
        f"max_pool{rank}d_with_indices": formula(partial(pool.max_pool, rank, return_indices=True), "out", "indices"),
        f"max_pool{rank}d_with_indices_backward": _to_winners(rank),
        f"max_unpool{rank}d": formula(unpool),
    }


POOL = _pooling(2) | _pooling(3)


def _padding(mode: str, rank: int) -> Callable[..., Tensor]:
    def padded(self: Tensor, padding: Sequence[int]) -> Tensor:
        check_rank(f"{mode} padding in ", self, rank)
        return pad(self, per_dimension("padding", padding, 2 * rank, -max(self.shape)), mode)

    return padded


PAD: Table = {
    "pad": Packet(pad),
    "_pad_circular": formula(partial(pad, mode="circular")),
    "_pad_enum": formula(lambda self, pad_, mode, value=None: pad(self, pad_, MODES[mode], value)),
}
for _rank in (1, 2, 3):
    for _name, _mode in (("reflection", "reflect"), ("replication", "replicate")):
        PAD[f"{_name}_pad{_rank}d"] = formula(_padding(_mode, _rank))
        PAD[f"{_name}_pad{_rank}d_backward"] = derived(_padding(_mode, _rank))


def _resampling(name: str, mode: str, rank: int) -> Table:
    """The scales come one for each dimension, or in the `vec` overload as a list that can replace the size."""

    def forward(
        input: Tensor, output_size: Any, *rest: Any, align_corners: Any = None, scale_factors: Any = None, **named: Any
    ) -> Tensor:
        if align_corners is None and not mode.startswith("nearest"):
            align_corners, *rest = rest  # type: ignore[assignment]
        if rest and isinstance(rest[0], Sequence):
            scale_factors, rest = rest[0], ()
        keys = ["scales"] if rank == 1 else [f"scales_{letter}" for letter in "dhw"[-rank:]]
        scales = [*rest, *(named.pop(key, None) for key in keys[len(rest) :])]
        if named or input.ndim != rank + 2:
            raise ValueError(
                f"{name} takes a batch, channels and {rank} more dimensions, not {input.shape} {named or ''}"
            )
        sizes, factors = scaled_sizes(input, output_size, scale_factors)
        return upsample(input, sizes, factors or scales, mode, bool(align_corners), name.endswith("_aa"))

    def gradient(grad_output: Tensor, output_size: Any, input_size: Sequence[int], *rest: Any, **named: Any) -> Tensor:
        return transposed(grad_output, partial(forward, **named), input_size, output_size, *rest)

    return {name: formula(forward), f"{name}_backward": backward(gradient)}


RESAMPLE: Table = _resampling("upsample_linear1d", "linear", 1) | _resampling("upsample_trilinear3d", "trilinear", 3)
for _mode in ("bilinear", "bicubic"):
    RESAMPLE |= _resampling(f"upsample_{_mode}2d", _mode, 2) | _resampling(f"_upsample_{_mode}2d_aa", _mode, 2)
for _rank in (1, 2, 3):
    RESAMPLE |= _resampling(f"upsample_nearest{_rank}d", "nearest", _rank)
    RESAMPLE |= _resampling(f"_upsample_nearest_exact{_rank}d", "nearest-exact", _rank)


def _miopen(
    self: Tensor,
    weight: Tensor,
    bias: Any,
    padding: Any,
    stride: Any,
    dilation: Any,
    groups: int,
    benchmark: bool,
    deterministic: bool,
) -> Tensor:
    return conv.conv(weight.ndim - 2, self, weight, bias, stride, padding, dilation, groups)


def _miopen_transpose(
    self: Tensor,
    weight: Tensor,
    bias: Any,
    padding: Any,
    output_padding: Any,
    stride: Any,
    dilation: Any,
    groups: int,
    benchmark: bool,
    deterministic: bool,
) -> Tensor:
    return conv.conv_transpose(weight.ndim - 2, self, weight, bias, stride, padding, output_padding, groups, dilation)


CONV: Table = {
    "miopen_convolution": formula(_miopen),
    "miopen_depthwise_convolution": formula(_miopen),
    "miopen_convolution_transpose": formula(_miopen_transpose),
    "_nnpack_spatial_convolution": formula(
        lambda input, weight, bias, padding, stride=1: conv.conv2d(input, weight, bias, stride, padding)
    ),
}
