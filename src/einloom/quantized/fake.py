"""Rounding onto a grid that stays in floating point, with straight-through gradients."""

from __future__ import annotations

import math
from typing import Any

from einloom.core.formula import with_derivative
from einloom.core.operators import operator
from einloom.core.tensor import Tensor, axis_number
from einloom.core.trace import suspended
from einloom.ir.dtype import float32
from einloom.ops.cast import real, to
from einloom.ops.pointwise import where
from einloom.quantized import grid

__all__ = ["fake_quantize_per_channel_affine", "fake_quantize_per_tensor_affine", "fused_moving_avg_obs_fake_quant"]


@operator
def with_mask(
    input: Tensor, scale: Any, zero_point: Any, axis: int | None, low: int, high: int, enabled: Any = True
) -> tuple[Tensor, Tensor]:
    """The rounded values, and where they were in range. Only there does a gradient pass."""
    input = real(input, "fake quantisation")
    scale, zero_point = (grid.along(input, axis, each).detach() for each in (scale, zero_point))
    on = grid.along(input, None, enabled) != 0
    grid.check(where(on, scale, 1), where(on, zero_point, low), low, high)
    fractional = axis is not None and zero_point.is_floating_point()
    steps = grid.steps(input, scale, zero_point, "fused" if fractional else "after")
    mask = ((steps >= low) & (steps <= high)) | ~on
    rounded = (steps.clamp(low, high) - to(zero_point, steps.dtype)) * to(scale, float32)
    return with_derivative(where(on, to(rounded, input.dtype), input), where(mask, input, 0)), mask


@operator
def fake_quantize_per_tensor_affine(
    input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> Tensor:
    """Quantises and dequantises. The gradient passes unchanged wherever the value is in range."""
    return with_mask(input, scale, zero_point, None, quant_min, quant_max)[0]


@operator
def fake_quantize_per_channel_affine(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    """`fake_quantize_per_tensor_affine`, with a scale and a zero point for each position of `axis`."""
    return with_mask(input, scale, zero_point, axis, quant_min, quant_max)[0]


@operator
def learnable(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int | None, low: int, high: int, grad_factor: float = 1.0
) -> Tensor:
    """Fake quantisation with gradients for the grid too, times `grad_factor` (Esser et al., 2020)."""
    whole = zero_point.detach().round().clamp(low, high)
    value, inside = with_mask(input, scale, whole.long(), axis, low, high)
    size, shift = (
        grid.along(input, axis, with_derivative(fixed, each * grad_factor))
        for fixed, each in ((scale, scale), (whole, zero_point))
    )
    steps = (value / size).detach()
    carrier = where(
        inside,
        input + (steps - where(inside, input, 0) / size).detach() * size,
        (steps + (shift.detach() - shift)) * size,
    )
    return with_derivative(value, carrier)


@operator
def _observed(
    input: Tensor,
    observer_on: Tensor,
    fake_quant_on: Tensor,
    state: tuple[Tensor, Tensor, Tensor, Tensor],
    rate: float,
    low: int,
    high: int,
    axis: int | None,
    symmetric: bool,
) -> tuple[Tensor, Tensor]:
    least, most, scale, zero_point = state
    channels = input.detach()[None] if axis is None else input.detach().movedim(axis, 0)
    rows = channels.reshape(len(channels), -1)
    for running, seen in ((least, rows.amin(1)), (most, rows.amax(1))):
        seen = seen.reshape(running.shape)
        moved = where(running.isinf(), seen, running + (seen - running) * rate)
        running.copy_(where(grid.along(input, None, observer_on) != 0, moved, running))
    for old, new in zip((scale, zero_point), grid.fitted(least, most, low, high, symmetric)):
        old.copy_(where(grid.along(input, None, fake_quant_on) != 0, new.reshape(old.shape), old))
    return with_mask(input, scale, zero_point, axis, low, high, fake_quant_on)


def observed(
    input: Tensor,
    observer_on: Tensor,
    fake_quant_on: Tensor,
    running_min: Tensor,
    running_max: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    averaging_const: float,
    quant_min: int,
    quant_max: int,
    ch_axis: int,
    per_row_fake_quant: bool = False,
    symmetric_quant: bool = False,
    *,
    out: Any = None,
) -> tuple[Tensor, Tensor]:
    axis = axis_number(ch_axis, input.ndim) if per_row_fake_quant else None
    state = running_min, running_max, scale, zero_point
    if axis is not None and not running_min.numel():  # an observer learns its number of channels at first use
        with suspended():
            for each, value in zip(state, (math.inf, -math.inf, 1, 0)):
                each.resize_(input.shape[axis]).fill_(value)
    settings = averaging_const, quant_min, quant_max, axis, symmetric_quant
    return _observed(input, observer_on, fake_quant_on, state, *settings, out=out)


def fused_moving_avg_obs_fake_quant(*args: Any, **kwargs: Any) -> Tensor:
    """Moves the running range towards that of the input, fits the grid to it in place, and fake-quantises.

    It takes `input, observer_on, fake_quant_on, running_min, running_max, scale, zero_point, averaging_const,
    quant_min, quant_max, ch_axis, per_row_fake_quant=False, symmetric_quant=False`.
    """
    return observed(*args, **kwargs)[0]
