"""Rearranged and repeated copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from einloom.core.convert import operand
from einloom.core.formula import define, element, known, refuse
from einloom.core.operators import eager_operator, operator
from einloom.core.tensor import Tensor, axis_number
from einloom.ir.dtype import int64
from einloom.ir.index import indices, make_axes
from einloom.notation.einsum import einsum
from einloom.ops.cast import clone
from einloom.ops.create import arange, as_shape, ones_like, zeros
from einloom.ops.join import cat, flip
from einloom.ops.view import axis_numbers

__all__ = ["channel_shuffle", "pixel_shuffle", "pixel_unshuffle", "repeat_interleave", "roll", "rot90", "tile"]


@operator
def repeat(input: Tensor, *repeats: Any) -> Tensor:
    """Tiles the tensor, with a count for each dimension. Extra counts add leading dimensions."""
    input, counts = operand(input), as_shape(repeats)
    if len(counts) < input.ndim:
        raise ValueError(f"{len(counts)} counts are too few for a tensor of shape {input.shape}")
    sizes = (1,) * (len(counts) - input.ndim) + input.shape
    tiled = define(
        [each for pair in zip(counts, sizes) for each in pair], lambda *i: element(input, i[1::2]), input.dtype
    )
    return tiled.view([count * size for count, size in zip(counts, sizes)])


@operator
def tile(input: Tensor, *dims: Any) -> Tensor:
    """`Tensor.repeat`, with counts of 1 for any leading dimensions that have none."""
    counts = as_shape(dims)
    return repeat(input, (1,) * (operand(input).ndim - len(counts)) + counts)


@operator
def _repeat_each(input: Tensor, dim: int, count: int) -> Tensor:
    shape = as_shape([*input.shape[: dim + 1], count, *input.shape[dim + 1 :]])
    return clone(input.unsqueeze(dim + 1).expand(shape)).flatten(dim, dim + 1)


@operator
def _owners(repeats: Tensor, total: int) -> Tensor:
    """Each position `i`, `repeats[i]` times: a running count of the runs that have ended."""
    (axis,) = make_axes(repeats.shape)
    refuse(element(repeats, indices([axis])) < 0, ValueError("a number of repeats cannot be negative"))
    refuse(element(repeats.sum(), ()).ne(total), ValueError(f"the repeats do not add up to output_size={total}"))
    ends = repeats.cumsum(0).clamp(0, total)
    return zeros(total + 1, dtype=int64).index_add(0, ends, ones_like(ends))[:total].cumsum(0)


@eager_operator
def repeat_interleave(
    input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Repeats each element, or each slice along `dim`, a number of times or as often as a vector says.

    With only a vector, it repeats the positions. With `output_size`, a vector works under `jit` too.
    """
    if repeats is None:
        repeats = operand(input)
        input = arange(repeats.numel(), dtype=repeats.dtype, device=repeats.device)
    input = operand(input).flatten() if dim is None else operand(input)
    dim = axis_number(dim or 0, input.ndim)
    if not input.shape:
        raise IndexError("a 0-d tensor has no dimension to repeat along")
    if isinstance(repeats, int | np.integer):
        if output_size not in (None, input.shape[dim] * repeats):
            raise ValueError(f"the repeats do not add up to output_size={output_size}")
        return _repeat_each(input, dim, repeats)
    counts = operand(repeats)
    if counts.shape not in ((), (1,), (input.shape[dim],)) or not counts.dtype.is_integer:
        raise ValueError(f"repeats must be one integer or {input.shape[dim]}, not {counts.dtype.name} {counts.shape}")
    counts = counts.flatten().expand(input.shape[dim])
    total = (
        max(int(known(counts.sum(), "without output_size, the size of `repeat_interleave`")), 0)
        if output_size is None
        else output_size
    )
    return input.index_select(dim, _owners(counts, total))


@operator
def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] = ()) -> Tensor:
    """Shifts elements along dimensions, and brings back in those that leave. With no `dims`, in row-major order."""
    input = operand(input)
    shifts, dims = (
        list(each) if isinstance(each, Sequence) else [each] * (each is not None) for each in (shifts, dims)
    )
    if len(shifts) != max(len(dims), 1):
        raise ValueError(f"roll needs one shift for each dimension, not {shifts} for {dims}")
    if not dims:
        return roll(input.flatten(), shifts, 0).view(input.shape)
    for shift, dim in zip(shifts, dims):
        size = input.size(dim)
        kept = size - shift % max(size, 1)
        input = cat(input.split([kept, size - kept], dim)[::-1], dim)
    return input


@operator
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """Turns by `k` quarter turns, from the first of two dimensions towards the second."""
    input = operand(input)
    if len(dims) != 2 or input.ndim < 2:
        raise ValueError(f"rot90 turns two dimensions, not {dims} of shape {input.shape}")
    first, second = axis_numbers(dims, input.ndim)
    flipped = flip(input, [[], [second], [first, second], [first]][k % 4])
    return clone(flipped.transpose(first, second)) if k % 2 else flipped


def _positive(name: str, value: int) -> int:
    if value < 1:
        raise ValueError(f"{name} must be positive, not {value}")
    return value


@operator
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Turns groups of channels into squares of pixels."""
    factor = _positive("upscale_factor", upscale_factor)
    return clone(einsum("... (c p q) h w -> ... c (h p) (w q)", input, p=factor, q=factor))


@operator
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The inverse of `pixel_shuffle`."""
    factor = _positive("downscale_factor", downscale_factor)
    return clone(einsum("... c (h p) (w q) -> ... (c p q) h w", input, p=factor, q=factor))


@operator
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Deals the channels out of `groups` equal groups in turn."""
    return clone(einsum("b (g c) x ... -> b (c g) x ...", input, g=_positive("groups", groups)))
