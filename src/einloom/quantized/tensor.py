"""Integers that stand for real values on an affine grid, and products that read them as they are."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from einloom.core.convert import operand
from einloom.core.formula import element, floating, refuse, wrap
from einloom.core.kind import Kind
from einloom.core.operators import operator, written
from einloom.core.tensor import Tensor, axis_number
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import float32, float64, int8, int32, int64, uint8
from einloom.ir.graph import Shape
from einloom.ir.index import indices, make_axes
from einloom.ops.cast import clone, real, to
from einloom.ops.create import zeros
from einloom.ops.linalg import linear as dense_linear
from einloom.ops.pointwise import where
from einloom.quantized import grid

__all__ = [
    "dequantize", "int_repr", "q_per_channel_axis", "q_per_channel_scales", "q_per_channel_zero_points", "q_scale",
    "q_zero_point", "quantize_per_channel", "quantize_per_tensor", "quantize_per_tensor_dynamic",
]  # fmt: skip


class QuantizedType(Enum):
    """A quantised dtype. Its value is the dtype of its integers."""

    qint8, quint8, qint32 = int8, uint8, int32

    @property
    def is_floating_point(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"einloom.{self.name}"


@dataclass(eq=False, repr=False)
class Quantized(Kind):
    """The values `scale * (data - zero_point)`, with one grid in all, or one for each position of `axis`."""

    data: Tensor
    scale: Tensor
    zero_point: Tensor
    axis: int | None

    is_quantized = True

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return self.data.shape

    @property
    def dtype(self) -> QuantizedType:
        return QuantizedType(self.data.dtype)

    def to(self, *args: Any, **kwargs: Any) -> Quantized:
        if (data := self.data.to(*args, **kwargs)).dtype is not self.data.dtype:
            raise self.refusal("a change of dtype")
        return Quantized(data, self.scale.to(data.device), self.zero_point.to(data.device), self.axis)

    def __repr__(self) -> str:
        return (
            f"tensor({dequantize(self)!r}, dtype={self.dtype!r}, scale={self.scale!r}, zero_point={self.zero_point!r})"
        )


Quantized.rules.update(clone=Quantized.clone, detach=Quantized.detach)


def _quantized(input: Any, per_channel: bool | None = None) -> Quantized:
    if not isinstance(input, Quantized) or per_channel not in (None, input.axis is not None):
        kind = {None: "", True: " per channel", False: " per tensor"}[per_channel]
        raise TypeError(f"expected a tensor that is quantised{kind}")
    return input


@operator
def _grid(like: Tensor, scale: Any, zero_point: Any, axis: int | None, dtype: QuantizedType) -> tuple[Tensor, Tensor]:
    scale, zero_point = (grid.along(like, axis, each).detach() for each in (scale, zero_point))
    grid.check(scale, zero_point, dtype.value.lowest, dtype.value.highest)
    if axis is None and zero_point.is_floating_point():
        refuse(element(zero_point != zero_point.round(), ()), ValueError("a per-tensor zero point must be an integer"))
    fractional, shape = axis is not None and zero_point.is_floating_point(), [] if axis is None else [-1]
    scale, zero_point = to(scale, float64), to(zero_point, float32 if fractional else int64)
    return clone(scale.reshape(shape)), clone(zero_point.reshape(shape))


@operator
def _rounded(input: Tensor, scale: Tensor, zero_point: Tensor, axis: int | None, dtype: QuantizedType) -> Tensor:
    input, integers = real(input, "quantisation"), dtype.value
    scale, zero_point = (grid.along(input, axis, each) for each in (scale, zero_point))
    steps = grid.steps(input, scale, zero_point, "fused" if axis is None else "before")
    steps = to(steps, float64) if integers is int32 else steps  # float32 cannot hold the ends of int32
    return to(where(steps.isnan(), zero_point, steps).clamp(integers.lowest, integers.highest), integers)


def _checked(input: Tensor, axis: int | None, dtype: Any) -> int | None:
    if not isinstance(dtype, QuantizedType):
        raise TypeError(f"a quantised dtype is qint8, quint8 or qint32, not {dtype}")
    return axis if axis is None else axis_number(operand(input).position(axis), input.ndim)


def from_integers(integers: Tensor, scale: Any, zero_point: Any, axis: int | None = None) -> Quantized:
    if operand(integers).dtype not in (int8, uint8, int32):
        raise TypeError(f"quantised integers are int8, uint8 or int32, not {operand(integers).dtype.name}")
    dtype = QuantizedType(operand(integers).dtype)
    axis = _checked(integers, axis, dtype)
    return Quantized(clone(integers), *_grid(integers, scale, zero_point, axis, dtype), axis)


def _quantize(input: Tensor, scale: Any, zero_point: Any, axis: int | None, dtype: QuantizedType) -> Quantized:
    axis = _checked(input, axis, dtype)
    scale, zero_point = _grid(input, scale, zero_point, axis, dtype)
    return Quantized(_rounded(input, scale, zero_point, axis, dtype), scale, zero_point, axis)


def quantize_per_tensor(input: Any, scale: Any, zero_point: Any, dtype: QuantizedType, *, out: Any = None) -> Any:
    """The nearest points of one grid. A list of tensors takes a vector of scales and one of zero points.

    >>> import einloom as el
    >>> el.quantize_per_tensor(el.tensor([-1.0, 0.26, 99.0]), 0.1, 10, el.quint8).int_repr().tolist()
    [0, 13, 255]
    """
    if isinstance(input, list | tuple):
        parts = zip(input, scale, zero_point, strict=True)
        return written(out, [_quantize(*part, None, dtype) for part in parts])
    return written(out, _quantize(input, scale, zero_point, None, dtype))


def quantize_per_channel(
    input: Tensor, scales: Tensor, zero_points: Tensor, axis: int, dtype: QuantizedType, *, out: Any = None
) -> Quantized:
    """The nearest points of a grid for each position of `axis`."""
    return written(out, _quantize(operand(input), operand(scales), operand(zero_points), axis, dtype))


@operator
def _range_grid(input: Tensor, low: int, high: int) -> tuple[Tensor, Tensor]:
    ends = (input.amin(), input.amax()) if input.numel() else (zeros(()), zeros(()))
    refuse(~element(ends[0].isfinite() & ends[1].isfinite(), ()), ValueError("no grid covers an infinity or NaN"))
    return grid.fitted(*ends, low, high)


def quantize_per_tensor_dynamic(
    input: Tensor, dtype: QuantizedType, reduce_range: bool, *, out: Any = None
) -> Quantized:
    """Quantises on the grid that just covers the input. `reduce_range` leaves the top bit unused."""
    _checked(input, None, dtype)
    low, high = (int(end / (1 + reduce_range)) for end in (dtype.value.lowest, dtype.value.highest))
    return written(out, _quantize(input, *_range_grid(input, low, high), None, dtype))


@operator
def _dequantized(integers: Tensor, scale: Tensor, zero_point: Tensor, axis: int | None) -> Tensor:
    scale, zero_point = (grid.along(integers, axis, each) for each in (scale, zero_point))
    wide = float64 if integers.dtype is int32 else float32
    return to((to(integers, wide) - to(zero_point, wide)) * to(scale, wide), float32)


@Quantized.rule("dequantize", "to_dense")
def dequantize(input: Any, *, out: Any = None) -> Any:
    """The values of a quantised tensor, or of each in a list, in float32."""
    if isinstance(input, list | tuple):
        return written(out, [dequantize(each) for each in input])
    if not isinstance(input, Quantized):
        return written(out, to(operand(input), float32))
    return _dequantized(input.data, input.scale, input.zero_point, input.axis, out=out)


@Quantized.rule()
def int_repr(input: Quantized, *, out: Any = None) -> Tensor:
    """A copy of the stored integers."""
    return clone(_quantized(input).data, out=out)


@Quantized.rule()
def q_scale(input: Quantized) -> float:
    """The scale of a tensor that is quantised per tensor."""
    return _quantized(input, False).scale.item()


@Quantized.rule()
def q_zero_point(input: Quantized) -> int:
    """The zero point of a tensor that is quantised per tensor."""
    return _quantized(input, False).zero_point.item()


@Quantized.rule()
def q_per_channel_scales(input: Quantized, *, out: Any = None) -> Tensor:
    """The scale of each channel."""
    return clone(_quantized(input, True).scale, out=out)


@Quantized.rule()
def q_per_channel_zero_points(input: Quantized, *, out: Any = None) -> Tensor:
    """The zero point of each channel."""
    return clone(_quantized(input, True).zero_point, out=out)


@Quantized.rule()
def q_per_channel_axis(input: Quantized) -> int | None:
    """The dimension whose positions have a grid each."""
    return _quantized(input, True).axis


@Quantized.rule()
def t(input: Quantized) -> Quantized:
    return replace(input, data=input.data.t(), axis=None if input.axis is None else input.ndim - 1 - input.axis)


@operator
def _linear(input: Tensor, integers: Tensor, scale: Tensor, zero_point: Tensor, axis: int | None, bias: Any) -> Tensor:
    if integers.ndim != 2 or input.shape[-1:] != integers.shape[1:]:
        raise ValueError(f"an input of shape {input.shape} does not fit a weight of shape {integers.shape}")
    dtype = floating(input.dtype)
    wide, by_input = dtype.compute, axis == 1
    rows = to(input, wide) * to(scale, wide) if by_input else input
    *axes, inner = make_axes([*input.shape[:-1], *integers.shape])
    place = indices([axes[-1], inner])
    exact = wide if zero_point.is_floating_point() or integers.dtype is int32 else int32
    weight = element(integers, place, exact) - element(to(zero_point, exact), [place[by_input]])
    term = element(rows, indices([*axes[:-1], inner]), wide) * weight.cast(wide)
    product = wrap(graph.formula(axes, ex.reduce("sum", [inner], [term])))
    product = product if by_input else product * to(scale, wide)
    return to(product if bias is None else product + bias, dtype)


@Quantized.rule()
def linear(input: Any, weight: Any, bias: Tensor | None = None) -> Tensor:
    """Reads a quantised weight's integers directly, and accumulates in floating point."""
    input = dequantize(input) if isinstance(input, Quantized) else input
    if not isinstance(weight, Quantized):
        return dense_linear(input, weight, bias)
    return _linear(input, weight.data, weight.scale, weight.zero_point, weight.axis, bias)


@Quantized.rule("matmul", "mm", "mv")
def _matmul(input: Any, other: Any) -> Tensor:
    if isinstance(other, Quantized):
        return linear(input, t(other))
    other = operand(other)
    return linear(other, input) if other.ndim == 1 else linear(other.mT, input).mT.contiguous()
