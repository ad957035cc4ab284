"""Sums, means and maxima over bags of embeddings."""

from __future__ import annotations

from einloom.core.convert import operand
from einloom.core.formula import element, refuse
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir.dtype import int64
from einloom.ops.cast import to
from einloom.ops.create import arange, ones_like, zeros
from einloom.ops.gather import embedding
from einloom.ops.pointwise import where
from einloom.ops.scatter import scatter_reduce


@operator
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    *,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of each bag's rows of `weight`. An empty bag gives zeros.

    A bag is a row of `input`, or the part of a vector that starts at one of the `offsets`.
    """
    input, weight = operand(input), operand(weight)
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
    if input.ndim != (2 if offsets is None else 1) or (offsets is not None and offsets.ndim != 1):
        raise ValueError(f"the bags are the rows of a matrix, or a vector with a vector of offsets, not {input.shape}")
    rows = to(embedding(input, weight), weight.dtype.compute)
    if per_sample_weights is not None:
        if mode != "sum" or per_sample_weights.shape != input.shape:
            raise ValueError(f"per_sample_weights need the mode 'sum', and the input's shape {input.shape}")
        rows = rows * per_sample_weights[..., None]
    if offsets is None:
        count, bags = len(input), arange(len(input))[:, None].expand(input.shape)
    else:
        wrong = (offsets[:1] != 0).any() | (offsets[1:] < offsets[:-1]).any() | (offsets > len(input)).any()
        refuse(element(wrong, ()), ValueError(f"the offsets must rise from 0 to at most {len(input)}"))
        count = max(len(offsets) - include_last_offset, 0)
        starts = zeros(len(input) + 1, dtype=int64).index_add(0, offsets, ones_like(offsets, dtype=int64))
        bags = (starts.cumsum(0)[:-1] - 1).clamp(min=0)
    # What is in no bag goes to a spare one.
    bags = (bags if padding_idx is None else where(input == padding_idx % len(weight), count, bags)).flatten()
    rows, blank = rows.flatten(0, -2), zeros(count + 1, weight.shape[1], dtype=rows.dtype)
    if mode == "max":
        merged = scatter_reduce(blank, 0, bags[:, None].expand(rows.shape), rows, "amax", include_self=False)
    else:
        merged = blank.index_add(0, bags, rows)
    if mode == "mean":
        merged = merged / zeros(count + 1, dtype=int64).index_add(0, bags, ones_like(bags)).clamp(min=1)[:, None]
    return to(merged[:count], weight.dtype)
