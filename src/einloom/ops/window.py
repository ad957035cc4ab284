"""Convolution and pooling, each written once for any number of spatial dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from einloom.core.convert import operand
from einloom.core.formula import element, node, rank_of, reduction_dtype, winner, wrap
from einloom.core.jit import operator
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import int64, promote_types
from einloom.ir.graph import Shape
from einloom.ir.index import Axis, Index, indices, make_axes, ravel, undecided, within
from einloom.ops.create import to

Sizes = int | Sequence[int]


def per_dimension(name: str, value: Sizes, rank: int, least: int = 1) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, rank) or not all(isinstance(each, int) and each >= least for each in values):
        raise ValueError(f"{name} must be one integer or {rank} of them, each at least {least}, not {value!r}")
    return values * (rank // len(values))


@dataclass
class Windows:
    """Windows over the last dimensions of an array of `sizes`. Padding is left out of them, never stored."""

    sizes: Shape
    kernel: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    after: Shape
    ceil_mode: bool = False

    def counts(self) -> list[int]:
        found = []
        for size, kernel, stride, dilation, before, after in zip(
            self.sizes, self.kernel, self.stride, self.dilation, self.before, self.after
        ):
            room = size + before + after - (dilation * (kernel - 1) + 1)
            count = (room + (stride - 1) * self.ceil_mode) // stride + 1
            found.append(count - (self.ceil_mode and (count - 1) * stride >= size + before))
        if min(found) < 1 or min(self.kernel) < 1:
            raise ValueError(f"a window of {self.kernel} does not fit sizes {self.sizes} with padding {self.before}")
        return found

    def place(self, outer: Sequence[Axis], inner: Sequence[Axis]) -> list[Index]:
        steps = zip(indices(outer), indices(inner), self.stride, self.dilation, self.before)
        return [o * stride + k * dilation - before for o, k, stride, dilation, before in steps]

    def inside(self, place: Sequence[Index]) -> list[Index]:
        return [condition for pair in zip(place, self.sizes) for condition in within(*pair)]


def _check_rank(name: str, input: Tensor, rank: int) -> None:
    if input.ndim not in (rank + 1, rank + 2):
        raise ValueError(
            f"{name}{rank}d takes channels and {rank} more dimensions, after an optional batch, not shape {input.shape}"
        )


def convolution(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    x, w = operand(input), operand(weight)
    _check_rank("conv", x, rank)
    if w.ndim != rank + 2 or groups < 1 or w.shape[0] % groups or x.shape[-rank - 1] != w.shape[1] * groups:
        raise ValueError(f"an input of shape {x.shape} does not fit a weight of shape {w.shape} in {groups} group(s)")
    if bias is not None and operand(bias).shape != w.shape[:1]:
        raise ValueError(f"a bias of shape {operand(bias).shape} does not fit {w.shape[0]} output channels")
    strides, dilations = per_dimension("stride", stride, rank), per_dimension("dilation", dilation, rank)
    if not isinstance(padding, str):
        before = after = per_dimension("padding", padding, rank, least=0)
    elif padding == "valid" or (padding == "same" and set(strides) == {1}):
        totals = [d * (k - 1) * (padding == "same") for d, k in zip(dilations, w.shape[2:])]
        before, after = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    else:
        raise ValueError(f"padding must be sizes, 'valid', or with stride 1 'same', not {padding!r}")
    windows = Windows(x.shape[-rank:], w.shape[2:], strides, dilations, before, after)

    batch, counts, dtype = x.shape[: -rank - 1], windows.counts(), promote_types(x.dtype, w.dtype)
    axes = make_axes([*batch, groups, w.shape[0] // groups, *counts])
    channel, *offsets = over = make_axes(w.shape[1:], len(axes))
    *samples, group, filter = indices(axes[:-rank])
    filter, place = group * (w.shape[0] // groups) + filter, windows.place(axes[-rank:], offsets)
    term = element(x, [*samples, group * w.shape[1] + channel.index, *place], dtype) * element(
        w, [filter, *indices(over)], dtype
    )
    total = graph.formula(axes, ex.reduce("sum", over, [term], windows.inside(place)))[indices(axes)]
    total = total if bias is None else total + element(bias, [filter], dtype)
    return wrap(graph.reshape(graph.formula(axes, total, dtype), (*batch, w.shape[0], *counts)))


def _pooling(
    name: str,
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> tuple[Windows, tuple[Axis, ...], tuple[Axis, ...], list[Index], ex.Expr]:
    _check_rank(name, input, rank)
    kernel, margin = per_dimension("kernel_size", kernel_size, rank), per_dimension("padding", padding, rank, least=0)
    if any(2 * each > size for each, size in zip(margin, kernel)) or not all(input.shape[-rank:]):
        raise ValueError(
            f"pooling needs a non-empty input and padding of at most half the kernel, not {padding} for {kernel_size}"
        )
    strides = per_dimension("stride", stride, rank) if stride or stride == 0 else kernel
    windows = Windows(
        input.shape[-rank:], kernel, strides, per_dimension("dilation", dilation, rank), margin, margin, ceil_mode
    )
    axes = make_axes([*input.shape[:-rank], *windows.counts()])
    over = make_axes(kernel, len(axes))
    place = windows.place(axes[-rank:], over)
    return windows, axes, over, place, node(input)[[*indices(axes[:-rank]), *place]]


def max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    return_indices: bool,
) -> Any:
    input = operand(input)
    windows, axes, over, place, term = _pooling(
        "max_pool", rank, input, kernel_size, stride, padding, dilation, ceil_mode
    )
    order = ravel(place, windows.sizes) if return_indices else rank_of(over)
    values, places = (winner("argmax", over, term, windows.inside(place), order, field) for field in (0, 1))
    result = wrap(graph.formula(axes, values, input.dtype))
    return (result, to(wrap(graph.formula(axes, places)), int64)) if return_indices else result


def avg_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Tensor:
    input = operand(input)
    dtype = reduction_dtype("mean", input.dtype)
    if divisor_override == 0:
        raise ValueError("divisor_override must not be 0")
    windows, axes, over, place, term = _pooling("avg_pool", rank, input, kernel_size, stride, padding, 1, ceil_mode)
    total = graph.formula(axes, ex.reduce("sum", over, [term], windows.inside(place)))
    margins = [margin * count_include_pad for margin in windows.before]
    counted = [
        c for i, size, margin in zip(place, windows.sizes, margins) for c in within(i + margin, size + 2 * margin)
    ]
    count: ex.Expr = ex.const(divisor_override or math.prod(windows.kernel), term.dtype)
    if not divisor_override and undecided(counted):
        count = graph.formula(axes[-rank:], ex.reduce("sum", over, [ex.const(1, term.dtype)], counted))[
            indices(axes[-rank:])
        ]
    return wrap(graph.formula(axes, total[indices(axes)] / count, dtype))


def _for_rank(rank: int) -> tuple[Callable[..., Tensor], Callable[..., Any], Callable[..., Tensor]]:
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        """Correlates `(batch, channels, *sizes)` with a `weight` of `(filters, channels / groups, *kernel)`."""
        return convolution(rank, input, weight, bias, stride, padding, dilation, groups)

    def maximum(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The maximum of each window. The first winner takes the gradient."""
        return max_pool(rank, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)

    def average(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """The mean of each window."""
        return avg_pool(rank, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)

    for name, function in (("conv", conv), ("max_pool", maximum), ("avg_pool", average)):
        function.__name__ = function.__qualname__ = f"{name}{rank}d"
    return operator(conv), operator(maximum), operator(average)


conv1d, max_pool1d, avg_pool1d = _for_rank(1)
conv2d, max_pool2d, avg_pool2d = _for_rank(2)
conv3d, max_pool3d, avg_pool3d = _for_rank(3)
