"""Padding, written once for every mode and rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from einloom.core.convert import operand
from einloom.core.formula import define, element, joined, node, wrap
from einloom.core.operators import operator
from einloom.core.ordering import channels_last, follows
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.index import Index, indices, make_axes, within
from einloom.ops.cast import clone

MODES = ("reflect", "replicate", "circular", "constant")  # in the order of ATen's enumeration


def _constant(input: Tensor, margins: Sequence[tuple[int, int]], value: float) -> Tensor:
    def body(*index: Index) -> ex.Expr:
        place = [i - before for i, (before, _) in zip(index, margins)]
        inside = [condition for pair in zip(place, input.shape) for condition in within(*pair)]
        return ex.holds(inside).where(ex.guard(inside, node(input)[place]), element(value, (), input.dtype))

    return define([size + sum(margin) for size, margin in zip(input.shape, margins)], body, input.dtype)


def _extended(input: Tensor, dim: int, before: int, after: int, mode: str) -> Tensor:
    """One dimension as three runs, each an affine load. Their gradients then need no scatter."""
    size, source = input.shape[dim], node(input)
    first, last = max(-before, 0), size - max(-after, 0)  # circular padding wraps what negative padding leaves
    outside: tuple[Callable[[Index], Index], ...] = {
        "reflect": (lambda i: -i, lambda i: 2 * (size - 1) - i),
        "replicate": (lambda i: i * 0, lambda i: i * 0 + (size - 1)),
        "circular": (lambda i: i + last, lambda i: i - size + first),
    }[mode]
    limit = {"reflect": size - 1, "replicate": max(before, after), "circular": last - first}[mode]
    if not size or max(before, after) > limit:
        raise ValueError(f"padding ({before}, {after}) is too large to {mode} a dimension of size {size}")
    runs: list[tuple[int, int, Callable[[Index], Index]]]
    runs, pieces = [(-before, 0, outside[0]), (0, size, lambda i: i), (size, size + after, outside[1])], []
    for start, end, index in runs:
        start, end = max(start, -before), min(end, size + after)
        if start < end:
            axes = make_axes([*input.shape[:dim], end - start, *input.shape[dim + 1 :]])
            place = [index(i + start) if each == dim else i for each, i in enumerate(indices(axes))]
            corner = [(start + before) * (each == dim) for each in range(input.ndim)]
            pieces.append((corner, graph.formula(axes, source[place], input.dtype)))
    return wrap(joined((*input.shape[:dim], size + before + after, *input.shape[dim + 1 :]), pieces, input.dtype))


@operator
@follows(channels_last)
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Pads the last dimensions, listed as (before, after) from the last one back. A negative amount cuts.

    `mode` is "constant", "reflect", "replicate" or "circular".
    """
    input = operand(input)
    if mode not in MODES or (value and mode != "constant"):
        raise ValueError(f"mode must be one of {MODES}, and only 'constant' takes a value; got {mode!r} and {value}")
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise ValueError(f"padding {tuple(pad)} must be a pair for each of at most {input.ndim} dimensions")
    margins = [(0, 0)] * (input.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]
    if any(size + sum(margin) < 0 for size, margin in zip(input.shape, margins)):
        raise ValueError(f"padding {tuple(pad)} cuts more than shape {input.shape} has")
    if mode == "constant":
        return _constant(input, margins, value or 0)
    for dim, margin in enumerate(margins):
        input = _extended(input, dim, *margin, mode) if any(margin) else input
    return clone(input)
