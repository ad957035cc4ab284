"""Pooling: over regular windows, adaptive ones and fractional ones, and its inverse."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from einloom.core.convert import operand
from einloom.core.formula import element, node, rank_of, reduction_dtype, table, winner, with_derivative, wrap
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import int64
from einloom.ir.graph import Shape
from einloom.ir.index import Axis, Index, indices, make_axes, ravel, undecided, within
from einloom.ops.cast import to
from einloom.ops.create import arange, as_shape, full, zeros
from einloom.ops.gather import picked
from einloom.ops.pointwise import where
from einloom.ops.random import Generator, rand
from einloom.ops.resample import Taps, resampled
from einloom.ops.scatter import scatter, scatter_add
from einloom.ops.window import Sizes, Windows, check_rank, of_rank, per_dimension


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
    """The windows, the result's axes, a window's axes, and the place and the element at a point of both."""
    check_rank(name, input, rank)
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
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window. The first winner takes the gradient."""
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
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window. That of int64 values is rounded towards zero."""
    input = operand(input)
    dtype = int64 if input.dtype is int64 else reduction_dtype("mean", input.dtype)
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
        counts = graph.formula(axes[-rank:], ex.reduce("sum", over, [ex.const(1, term.dtype)], counted))
        count = counts[indices(axes[-rank:])]
    if dtype is int64:
        return wrap(total).div(wrap(graph.formula(axes[-rank:], count)), rounding_mode="trunc")
    return wrap(graph.formula(axes, total[indices(axes)] / count, dtype))


def _output_sizes(name: str, rank: int, input: Tensor, output_size: Any) -> Shape:
    """None in place of a size keeps the input's."""
    check_rank(name, input, rank)
    wanted = list(output_size) if isinstance(output_size, Sequence) else [output_size] * rank
    if len(wanted) != rank or not all(input.shape[-rank:]):
        raise ValueError(f"{name}{rank}d cannot take shape {input.shape} to sizes {output_size}")
    return per_dimension(
        "output_size", [old if new is None else new for new, old in zip(wanted, input.shape[-rank:])], rank, 0
    )


def _adaptive_windows(size: int, count: int) -> tuple[Any, Any]:
    """The start and the length of each window."""
    start, end = np.arange(count) * size // max(count, 1), -(-np.arange(1, count + 1) * size // max(count, 1))
    return start, end - start


def _even_kernel(input: Tensor, sizes: Shape) -> list[int] | None:
    """The kernel of the regular windows that give `sizes`, if those divide the input's."""
    pairs = list(zip(input.shape[-len(sizes) :], sizes))
    if any(not count or size % count for size, count in pairs):
        return None
    return [size // count for size, count in pairs]


def adaptive_avg_pool(rank: int, input: Tensor, output_size: Any) -> Tensor:
    """Means over windows that cover the input and give `output_size`."""
    input = operand(input)
    reduction_dtype("mean", input.dtype)
    sizes = _output_sizes("adaptive_avg_pool", rank, input, output_size)
    if kernel := _even_kernel(input, sizes):
        return avg_pool(rank, input, kernel)
    taps = []
    for start, length in map(_adaptive_windows, input.shape[-rank:], sizes):
        offsets = np.arange(length.max(initial=1))[:, None]
        taps.append(Taps(start + np.minimum(offsets, length - 1), (offsets < length) / length))
    return resampled(input, taps)


def _max_of_windows(
    input: Tensor, axes: Sequence[Axis], over: Sequence[Axis], place: Sequence[Index], return_indices: bool
) -> Any:
    """For windows at places that only tables know. The gradient goes by the winners' positions."""
    rank, sizes = len(over), input.shape[-len(over) :]
    term = node(input)[[*indices(axes[:-rank]), *place]]
    values, places = (winner("argmax", over, term, (), ravel(place, sizes), field) for field in (0, 1))
    result, found = wrap(graph.formula(axes, values, input.dtype)), to(wrap(graph.formula(axes, places)), int64)
    if input.dtype.is_floating_point:
        result = with_derivative(result, picked(input.flatten(-rank), found.flatten(-rank)).view(result.shape))
    return (result, found) if return_indices else result


def adaptive_max_pool(rank: int, input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    """Maxima over windows that cover the input and give `output_size`."""
    input = operand(input)
    sizes = _output_sizes("adaptive_max_pool", rank, input, output_size)
    if kernel := _even_kernel(input, sizes):
        return max_pool(rank, input, kernel, return_indices=return_indices)
    windows, axes = list(map(_adaptive_windows, input.shape[-rank:], sizes)), make_axes([*input.shape[:-rank], *sizes])
    over, place = make_axes([int(length.max(initial=1)) for _, length in windows], len(axes)), []
    for (start, length), outer, inner, size in zip(windows, axes[-rank:], over, input.shape[-rank:]):
        # A short window reads its last element again, which changes no maximum.
        sources = table((start + np.minimum(np.arange(inner.extent)[:, None], length - 1)).astype(np.int32))
        place.append(ex.lookup(node(sources)[indices([inner, outer])], size))
    return _max_of_windows(input, axes, over, place, return_indices)


def fractional_max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    output_size: Sizes | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Tensor | None = None,
    *,
    generator: Generator | None = None,
) -> Any:
    """Maxima over windows at randomly uneven steps (Graham, 2014), which differ for each sample and channel."""
    input, kernel = operand(input), per_dimension("kernel_size", kernel_size, rank)
    if output_size is None:
        if output_ratio is None:
            raise ValueError("fractional pooling needs output_size or output_ratio")
        ratios = output_ratio if isinstance(output_ratio, Sequence) else [output_ratio] * rank
        output_size = [int(size * ratio) for size, ratio in zip(input.shape[-rank:], ratios)]
    sizes, planes = _output_sizes("fractional_max_pool", rank, input, output_size), input.shape[:-rank]
    if any(count + k - 1 > size for count, k, size in zip(sizes, kernel, input.shape[-rank:])):
        raise ValueError(f"{sizes} windows of {kernel} do not fit sizes {input.shape[-rank:]}")
    samples = rand(*planes, rank, generator=generator) if _random_samples is None else operand(_random_samples)
    if samples.numel() != math.prod(planes) * rank or samples.shape[-2:] != (planes[-1], rank):
        raise ValueError(f"the random samples should have shape {(*planes, rank)}, not {samples.shape}")
    axes = make_axes([*planes, *sizes])
    over, place = make_axes(kernel, len(axes)), []
    for dim, (outer, inner, size) in enumerate(zip(axes[-rank:], over, input.shape[-rank:])):
        # PyTorch reads the samples of two dimensions in reverse.
        sample = samples.reshape(*planes, rank)[..., rank - 1 - dim if rank == 2 else dim, None].detach()
        room, steps = size - inner.extent, arange(outer.extent)
        pace = full((), room, dtype=sample.dtype) / max(outer.extent - 1, 1)
        starts = where(steps == outer.extent - 1, room, ((steps + sample) * pace).long() - (sample * pace).long())
        place.append(ex.lookup(element(starts, indices([*axes[:-rank], outer])), room + 1) + inner.index)
    return _max_of_windows(input, axes, over, place, return_indices)


def max_unpool(
    rank: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros, with each value at the position that `max_pool` found it in."""
    input, kernel = operand(input), per_dimension("kernel_size", kernel_size, rank)
    check_rank("max_unpool", input, rank)
    strides = per_dimension("stride", stride or kernel, rank)
    usual = [
        (size - 1) * s + k - 2 * p
        for size, k, s, p in zip(input.shape[-rank:], kernel, strides, per_dimension("padding", padding, rank, 0))
    ]
    sizes = usual if output_size is None else list(output_size[2:] if len(output_size) == rank + 2 else output_size)
    if len(sizes) != rank or any(abs(size - each) >= s for size, each, s in zip(sizes, usual, strides)):
        raise ValueError(f"output_size {output_size} is not within a stride of {usual}")
    return unpooled(input, indices, sizes)


def unpooled(input: Tensor, places: Tensor, sizes: Sequence[int], accumulate: bool = False) -> Tensor:
    input, places, rank = operand(input), operand(places), len(sizes)
    if places.shape != input.shape or input.ndim <= rank:
        raise ValueError(
            f"indices of shape {places.shape} do not match values of shape {input.shape} in {rank} dimensions"
        )
    blank = zeros(*input.shape[:-rank], math.prod(as_shape([sizes])), dtype=input.dtype)
    write = scatter_add if accumulate else scatter
    return write(blank, -1, places.flatten(-rank), input.flatten(-rank)).unflatten(-1, sizes)


max_pool1d, max_pool2d, max_pool3d = (of_rank(max_pool, rank) for rank in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = (of_rank(avg_pool, rank) for rank in (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = (of_rank(adaptive_max_pool, rank) for rank in (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = (of_rank(adaptive_avg_pool, rank) for rank in (1, 2, 3))
fractional_max_pool2d, fractional_max_pool3d = (of_rank(fractional_max_pool, rank) for rank in (2, 3))
max_unpool1d, max_unpool2d, max_unpool3d = (of_rank(max_unpool, rank) for rank in (1, 2, 3))
