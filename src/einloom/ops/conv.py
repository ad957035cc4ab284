"""Convolution and its transpose."""

from __future__ import annotations

from einloom.core.convert import operand
from einloom.core.formula import element, wrap
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import promote_types
from einloom.ir.index import indices, make_axes
from einloom.ops.cast import to
from einloom.ops.window import Sizes, Windows, check_rank, of_rank, per_dimension
from einloom.transforms.transpose import scatter_sum


def _check_bias(bias: Tensor | None, channels: int) -> None:
    if bias is not None and operand(bias).shape != (channels,):
        raise ValueError(f"a bias of shape {operand(bias).shape} does not fit {channels} output channels")


def conv(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Correlates `(batch, channels, *sizes)` with a `weight` of `(filters, channels / groups, *kernel)`."""
    x, w = operand(input), operand(weight)
    check_rank("conv", x, rank)
    if w.ndim != rank + 2 or groups < 1 or w.shape[0] % groups or x.shape[-rank - 1] != w.shape[1] * groups:
        raise ValueError(f"an input of shape {x.shape} does not fit a weight of shape {w.shape} in {groups} group(s)")
    _check_bias(bias, w.shape[0])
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


def conv_transpose(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of a convolution, with a `weight` of `(channels, filters / groups, *kernel)`."""
    x, w = operand(input), operand(weight)
    check_rank("conv_transpose", x, rank)
    if w.ndim != rank + 2 or groups < 1 or w.shape[0] % groups or x.shape[-rank - 1] != w.shape[0]:
        raise ValueError(f"an input of shape {x.shape} does not fit a weight of shape {w.shape} in {groups} group(s)")
    _check_bias(bias, w.shape[1] * groups)
    strides, dilations = per_dimension("stride", stride, rank), per_dimension("dilation", dilation, rank)
    margins, extras = (
        per_dimension("padding", padding, rank, 0),
        per_dimension("output_padding", output_padding, rank, 0),
    )
    steps = list(zip(x.shape[-rank:], w.shape[2:], strides, dilations, margins, extras))
    sizes = tuple((size - 1) * s + d * (k - 1) + 1 - 2 * margin + extra for size, k, s, d, margin, extra in steps)
    if min(sizes) < 1 or any(extra >= max(s, d) for _, _, s, d, _, extra in steps):
        raise ValueError(f"padding {padding} and output_padding {output_padding} do not fit this stride and dilation")
    windows = Windows(sizes, w.shape[2:], strides, dilations, margins, margins)

    batch, dtype, width = x.shape[: -rank - 1], promote_types(x.dtype, w.dtype), w.shape[0] // groups
    axes = make_axes([*batch, groups, width, w.shape[1], *x.shape[-rank:], *w.shape[2:]])
    *samples, group, channel, filter = indices(axes[: -2 * rank])
    outer, offsets = axes[-2 * rank : -rank], axes[-rank:]
    channel, place = group * width + channel, windows.place(outer, offsets)
    term = element(x, [*samples, channel, *indices(outer)], dtype) * element(
        w, [channel, filter, *indices(offsets)], dtype
    )
    shape, inside = (*batch, groups, w.shape[1], *sizes), tuple(windows.inside(place))
    total = wrap(scatter_sum(shape, dtype.compute, axes, [*samples, group, filter, *place], term, inside)).flatten(
        -rank - 2, -rank - 1
    )
    return to(total if bias is None else total + operand(bias).reshape(len(bias), *[1] * rank), dtype)


conv1d, conv2d, conv3d = (of_rank(conv, rank) for rank in (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (of_rank(conv_transpose, rank) for rank in (1, 2, 3))
