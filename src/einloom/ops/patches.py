"""Images as columns of patches and back, and power pooling."""

from __future__ import annotations

import math

from einloom.core.convert import operand
from einloom.core.formula import element, node, wrap
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.graph import Shape
from einloom.ir.index import indices, make_axes
from einloom.ops.cast import to
from einloom.ops.pointwise import where
from einloom.ops.pool import avg_pool, max_pool
from einloom.ops.window import Sizes, Windows, check_rank, of_rank, per_dimension
from einloom.transforms.transpose import scatter_sum


def _windows(sizes: Shape, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Windows:
    named = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
    kernel, strides, dilations = (per_dimension(name, value, 2) for name, value in named.items())
    margins = per_dimension("padding", padding, 2, 0)
    return Windows(sizes, kernel, strides, dilations, margins, margins)


@operator
def unfold(input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Tensor:
    """Each window of an image as a column: `(batch, channels * window, windows)`."""
    input = operand(input)
    check_rank("unfold", input, 2)
    windows = _windows(input.shape[-2:], kernel_size, dilation, padding, stride)
    axes = make_axes([*input.shape[:-2], *windows.kernel, *windows.counts()])
    place = windows.place(axes[-2:], axes[-4:-2])
    patches = graph.formula(
        axes, ex.guard(windows.inside(place), node(input)[[*indices(axes[:-4]), *place]]), input.dtype
    )
    return wrap(patches).flatten(-2).flatten(-4, -2)


@operator
def fold(
    input: Tensor, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """Adds each column to its window of an image. It is the transpose of `unfold`."""
    input = operand(input)
    windows = _windows(per_dimension("output_size", output_size, 2), kernel_size, dilation, padding, stride)
    area, counts = math.prod(windows.kernel), windows.counts()
    if input.ndim not in (2, 3) or input.shape[-2] % area or input.shape[-1] != math.prod(counts):
        raise ValueError(f"shape {input.shape} does not hold {math.prod(counts)} windows of {windows.kernel}")
    patches = input.reshape(*input.shape[:-2], input.shape[-2] // area, *windows.kernel, *counts)
    axes = make_axes(patches.shape)
    place, shape = windows.place(axes[-2:], axes[-4:-2]), (*patches.shape[:-4], *windows.sizes)
    term, inside = element(patches, indices(axes)), tuple(windows.inside(place))
    return to(wrap(scatter_sum(shape, term.dtype, axes, [*indices(axes[:-4]), *place], term, inside)), input.dtype)


def lp_pool(
    rank: int, input: Tensor, norm_type: float, kernel_size: Sizes, stride: Sizes | None = None, ceil_mode: bool = False
) -> Tensor:
    """The sum of each window's powers, to the inverse power. Where the sum is 0, so is the gradient."""
    input, area = operand(input), math.prod(per_dimension("kernel_size", kernel_size, rank))
    if not abs(norm_type) > 0:
        raise ValueError(f"norm_type must be a number other than 0, not {norm_type}")
    if math.isinf(norm_type):  # the largest size in each window, or for -inf the smallest
        sign = 1 if norm_type > 0 else -1
        return max_pool(rank, input.abs() * sign, kernel_size, stride, ceil_mode=ceil_mode) * sign
    total = avg_pool(rank, to(input, input.dtype.compute) ** norm_type, kernel_size, stride, 0, ceil_mode) * area
    return to(where(total == 0, 0, where(total == 0, 1, total) ** (1 / norm_type)), input.dtype)


lp_pool1d, lp_pool2d, lp_pool3d = (of_rank(lp_pool, rank) for rank in (1, 2, 3))
