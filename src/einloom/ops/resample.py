"""Resampling: one dimension at a time, through tables of taps that depend only on the sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from einloom.core.convert import operand
from einloom.core.formula import floating, node, table, wrap
from einloom.core.operators import operator
from einloom.core.ordering import channels_last, follows
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.graph import Node, Variable
from einloom.ir.index import Axis, Index, indices, make_axes
from einloom.ops.cast import clone, to
from einloom.ops.window import per_dimension
from einloom.runtime.buffers import Array

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


class Taps(NamedTuple):
    """`out[i]` is the sum over `t` of `weights[t, i] * input[sources[t, i]]`. A weight of 0 is no tap."""

    sources: Array
    weights: Array

    def repeats(self, size: int) -> bool:
        """Whether it only repeats each of `size` elements equally often, which needs no table."""
        wanted = np.arange(size).repeat(self.sources.shape[1] // max(size, 1))[None]
        return bool(size and np.array_equal(self.sources, wanted) and np.all(self.weights == 1))

    def transposed(self, size: int) -> Taps:
        """The taps that take a gradient back to an input of `size`."""
        tap, target = np.nonzero(self.weights)
        order = np.argsort(self.sources[tap, target], kind="stable")
        tap, target = tap[order], target[order]
        source = self.sources[tap, target]
        rank = np.arange(len(source)) - np.searchsorted(source, source)
        found = Taps(*(np.zeros((rank.max(initial=0) + 1, size), each.dtype) for each in self))
        found.sources[rank, source], found.weights[rank, source] = target, self.weights[tap, target]
        return found


def _tapped(taps: Taps, tap: Axis, at: Axis, size: int, value: Callable[[Index], ex.Expr]) -> tuple[Index, ex.Expr]:
    """The other end of a tap, and the weighted `value` that goes with it."""
    other = ex.lookup(node(table(taps.sources.astype(np.int32)))[indices([tap, at])], max(size, 1))
    found = value(other)
    if np.all(taps.weights == 1):
        return other, found
    weight = node(table(taps.weights.astype(found.dtype.numpy)))[indices([tap, at])]
    return other, weight * (found if taps.weights.all() else weight.ne(0).where(found, 0))


def _along(source: Node, dim: int, taps: Taps) -> Node:
    size, count = source.shape[dim], taps.sources.shape[1]

    def but(axes: Sequence[Axis], index: Index) -> list[Index]:
        return [index if axis.id == dim else axis.index for axis in axes]

    *axes, tap = make_axes([*source.shape[:dim], count, *source.shape[dim + 1 :], len(taps.sources)])
    _, term = _tapped(taps, tap, axes[dim], size, lambda other: source[but(axes, other)])
    value = graph.formula(axes, ex.reduce("sum", [tap], [term]), source.dtype)
    if not source.dtype.is_floating_point:
        return value
    # The same map written as a scatter through the transposed taps, so that its gradient is a gather.
    back = taps.transposed(size)
    *axes, tap = make_axes([*source.shape, len(back.sources)])
    other, term = _tapped(back, tap, axes[dim], count, lambda other: source[indices(axes)])
    carrier = graph.scatter(
        graph.full(value.shape, 0, source.dtype), [*axes, tap], but(axes, other), term, accumulate=True
    )
    return Variable(value, carrier, graph.TWIN)


def resampled(input: Tensor, taps: Sequence[Taps]) -> Tensor:
    """Applies taps to each of the last dimensions."""
    copies = all(np.all(each.weights == 1) for each in taps)
    found = node(input if copies else to(input, floating(input.dtype).compute))
    if all(each.repeats(size) for each, size in zip(taps[::-1], input.shape[::-1])):
        axes = make_axes([*input.shape[: -len(taps)], *(each.sources.shape[1] for each in taps)])
        place = [axis.index // (axis.extent // size if size else 1) for axis, size in zip(axes, input.shape)]
        return clone(wrap(graph.formula(axes, found[place], found.dtype)))
    # Along the last dimension every tap is a gather, so that pass runs where the others are at their smallest.
    *outer, last = enumerate(taps, input.ndim - len(taps))
    shrinking = [pair for pair in outer if pair[1].sources.shape[1] < input.shape[pair[0]]]
    for dim, each in (*shrinking, last, *(pair for pair in outer if pair[0] not in dict(shrinking))):
        found = _along(found, dim, each)
    result = wrap(found)
    if not copies and not input.dtype.is_floating_point:
        result = result.round().clamp(float(input.dtype.lowest), float(input.dtype.highest))
    return clone(to(result, input.dtype))


def _triangle(distance: Array) -> Array:
    return np.maximum(1 - distance, 0)


def _cubic(distance: Array, a: float) -> Array:
    near, far = ((a + 2) * distance - (a + 3)) * distance**2 + 1, a * (((distance - 5) * distance + 8) * distance - 4)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _taps(mode: str, size: int, count: int, factor: float | None, align_corners: bool, antialias: bool) -> Taps:
    step, cells = 1 / factor if factor else size / count, np.arange(count)
    if mode.startswith("nearest"):
        # Without a factor the arithmetic is exact, so that a boundary never falls on the wrong side by rounding.
        doubled = 2 * cells + (mode == "nearest-exact")
        sources = np.floor(doubled / (2 * factor) + 1e-9).astype(int) if factor else doubled * size // (2 * count)
        return Taps(np.minimum(sources, size - 1)[None], np.ones((1, count)))
    if align_corners:
        step = (size - 1) / (count - 1) if count > 1 else 0
    centres = cells * step if align_corners and not antialias else (cells + 0.5) * step - 0.5
    width = max(step, 1) if antialias else 1
    radius = math.ceil(width * (2 if mode == "bicubic" else 1))
    sources = np.floor(centres).astype(int) + np.arange(1 - radius, radius + 1)[:, None]
    distance = np.abs(sources - centres) / width
    weights = _cubic(distance, -0.5 if antialias else -0.75) if mode == "bicubic" else _triangle(distance)
    if antialias:
        weights *= (sources >= 0) & (sources < size)
        weights /= np.where(weights.any(0), weights.sum(0), 1)
    return Taps(np.clip(sources, 0, size - 1), weights)


@operator
@follows(channels_last)
def upsample(
    input: Tensor, sizes: Sequence[int], factors: Any, mode: str, align_corners: bool = False, antialias: bool = False
) -> Tensor:
    """Resamples to `sizes`. Where `factors` gives a scale for a dimension, that sets the step in place of the ratio."""
    input = operand(input)
    if (
        input.ndim != len(sizes) + 2
        or min((*sizes, *input.shape[2:])) < 1
        or _RANKS.get(mode, len(sizes)) != len(sizes)
    ):
        raise ValueError(
            f"mode {mode!r} cannot take shape {input.shape}, after a batch and channels, to sizes {tuple(sizes)}"
        )
    scales = [float(each) if each and each > 0 else None for each in factors or [None] * len(sizes)]
    return resampled(
        input, [_taps(mode, *each, align_corners, antialias) for each in zip(input.shape[2:], sizes, scales)]
    )


def scaled_sizes(input: Tensor, size: Any, scale_factor: Any) -> tuple[Sequence[int], list[float] | None]:
    rank = max(input.ndim - 2, 1)
    if (size is None) == (scale_factor is None):
        raise ValueError("give exactly one of a size and a scale factor")
    given = scale_factor if size is None else size
    if isinstance(given, Sequence) and len(given) != rank:
        raise ValueError(f"{given} does not have one entry for each spatial dimension of shape {input.shape}")
    if size is not None:
        return per_dimension("size", size, rank), None
    factors = [float(each) for each in (given if isinstance(given, Sequence) else [given] * rank)]
    return [math.floor(old * factor) for old, factor in zip(input.shape[2:], factors)], factors
