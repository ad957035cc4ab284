"""`interpolate`, which chooses among the ways to resample."""

from __future__ import annotations

from typing import Any

from einloom.core.convert import operand
from einloom.core.operators import operator
from einloom.core.ordering import channels_last, follows
from einloom.core.tensor import Tensor
from einloom.ops.pool import adaptive_avg_pool
from einloom.ops.resample import scaled_sizes, upsample

_SMOOTH = ("linear", "bilinear", "bicubic", "trilinear")
_MODES = ("nearest", "nearest-exact", "area", *_SMOOTH)


@operator
@follows(channels_last)
def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resizes the dimensions after the batch and the channels, to `size` or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic" or "trilinear".
    """
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
    if mode not in _SMOOTH and (align_corners is not None or antialias):
        raise ValueError(f"mode {mode!r} takes neither align_corners nor antialias")
    sizes, factors = scaled_sizes(operand(input), size, scale_factor)
    if mode == "area":
        return adaptive_avg_pool(len(sizes), input, sizes)
    return upsample(input, sizes, None if recompute_scale_factor else factors, mode, bool(align_corners), antialias)
