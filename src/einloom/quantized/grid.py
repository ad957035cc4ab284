"""The affine grid `scale * (q - zero_point)`: rounding onto it, and choosing it. The steps are PyTorch's, so that
the integers are too."""

from __future__ import annotations

from typing import Any, Literal

from einloom.core.convert import operand
from einloom.core.formula import element, is_number, refuse
from einloom.core.tensor import Tensor, axis_number
from einloom.ir.dtype import float32, float64
from einloom.ops.cast import to
from einloom.ops.create import full
from einloom.ops.pointwise import fma, maximum, where

Shift = Literal["after", "before", "fused"]

_SMALLEST_SCALE = 6.1e-5  # its reciprocal fits in float16


def along(input: Tensor, axis: int | None, parameter: Any) -> Tensor:
    """One number, or one for each channel of `axis`, shaped to broadcast against `input`."""
    found = full((), parameter, dtype=float64) if is_number(parameter) else operand(parameter)
    count = 1 if axis is None else input.shape[axis_number(axis, input.ndim)]
    if found.numel() != count or (axis is not None and found.ndim != 1):
        raise ValueError(f"a scale or zero point of shape {found.shape} should hold {count} values")
    return found.reshape([] if axis is None else [count, *[1] * (input.ndim - axis_number(axis, input.ndim) - 1)])


def check(scale: Tensor, zero_point: Tensor, low: float, high: float) -> None:
    if low > high:
        raise ValueError(f"the range from {low} to {high} is empty")
    usable = ((scale > 0) & scale.isfinite()).all()
    refuse(~element(usable, ()), ValueError("a quantisation scale must be positive and finite"))
    inside = ((zero_point >= low) & (zero_point <= high)).all()
    refuse(~element(inside, ()), ValueError(f"a zero point must lie between {low} and {high}"))


def steps(input: Tensor, scale: Tensor, zero_point: Tensor, shift: Shift) -> Tensor:
    """The nearest points of an unbounded grid. Where the zero point comes in decides the ties: `after` rounding to
    an integer, `before` it, or `fused` with the product."""
    wide = input.dtype.compute
    input, density, zero_point = to(input, wide), to(to(scale, float32).reciprocal(), wide), to(zero_point, wide)
    if shift == "after":
        return (input * density).round() + zero_point
    return (fma(input, density, zero_point) if shift == "fused" else input * density + zero_point).round()


def fitted(least: Tensor, most: Tensor, low: int, high: int, symmetric: bool = False) -> tuple[Tensor, Tensor]:
    """The float64 scale and zero point of a grid that covers a range, and holds 0 exactly."""
    least, most, count = to(least, float32).clamp(max=0), to(most, float32).clamp(min=0), high - low
    centred = (least < 0) & (most > 0) & symmetric
    unit = to(maximum(least / -(count // 2 + 1), most / max(count // 2, 1)), float64)
    least, most = (
        to(where(centred, to(unit * side, float32), end), float64)
        for side, end in ((-(count // 2 + 1), least), (count // 2, most))
    )
    scale = (most - least) / count
    scale = where(to(scale, float32).reciprocal().isinf(), 0.1, scale)
    below, above = least / scale, most / scale
    zero_point = where(abs(low) - below.abs() < abs(high) - above.abs(), low - below, high - above)
    zero_point = where(centred, (low + high) / 2, zero_point).round().clamp(low, high)
    return scale.clamp(min=float32.convert(_SMALLEST_SCALE)), zero_point
