"""Vectors for integers: rows of a table, bags of those rows, and one-hot vectors."""

from __future__ import annotations

from einloom.core.convert import operand
from einloom.core.formula import define, element, refuse, with_derivative
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir.dtype import int64
from einloom.ir.index import Index
from einloom.ops.cast import to
from einloom.ops.create import arange, ones_like, zeros
from einloom.ops.gather import table_rows
from einloom.ops.norm import renorm
from einloom.ops.pointwise import where
from einloom.ops.scatter import scatter_reduce


def _occurrences(numbers: Tensor, count: int) -> Tensor:
    """How often each of the numbers below `count` occurs."""
    return zeros(count, dtype=int64).index_add(0, numbers.flatten(), ones_like(numbers, dtype=int64).flatten())


@operator
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that `input` numbers. The row `padding_idx` gets no gradient.

    With `max_norm`, those rows are first scaled down to that norm, in `weight` itself. `scale_grad_by_freq` divides
    the gradient of each row by how often it is used. The gradient is dense, whatever `sparse` says.
    """
    input, weight = operand(input), operand(weight)
    if weight.ndim != 2 or not -len(weight) <= (padding_idx or 0) < max(len(weight), 1):
        raise ValueError(f"embedding needs a matrix with a row {padding_idx or 0}, not shape {weight.shape}")
    rows = table_rows(weight, input)
    if max_norm is not None:
        listed = rows.reshape(input.numel(), weight.shape[1])
        # As in PyTorch, the gradient is that by the new rows, and takes no account of the scaling.
        listed = with_derivative(renorm(listed, norm_type, 0, max_norm), listed)
        weight[input.flatten()] = listed
        rows = listed.reshape(rows.shape)
    if scale_grad_by_freq:
        uses = table_rows(_occurrences(input, len(weight))[:, None], input)
        rows = with_derivative(rows, to(rows, rows.dtype.compute) / uses)
    if padding_idx is None:
        return rows
    return with_derivative(rows, where(input[..., None] == padding_idx % len(weight), 0, rows))


@operator
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of each bag's rows of `weight`. An empty bag gives zeros.

    A bag is a row of `input`, or the part of a vector that starts at one of the `offsets`. `embedding` describes
    the other options.
    """
    input, weight = operand(input), operand(weight)
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
    if input.ndim != (2 if offsets is None else 1) or (offsets is not None and offsets.ndim != 1):
        raise ValueError(f"the bags are the rows of a matrix, or a vector with a vector of offsets, not {input.shape}")
    rows = to(embedding(input, weight, None, max_norm, norm_type, scale_grad_by_freq), weight.dtype.compute)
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
        bags = (_occurrences(offsets, len(input) + 1).cumsum(0)[:-1] - 1).clamp(min=0)
    # What is in no bag goes to a spare one.
    bags = (bags if padding_idx is None else where(input == padding_idx % len(weight), count, bags)).flatten()
    rows, blank = rows.flatten(0, -2), zeros(count + 1, weight.shape[1], dtype=rows.dtype)
    if mode == "max":
        merged = scatter_reduce(blank, 0, bags[:, None].expand(rows.shape), rows, "amax", include_self=False)
    else:
        merged = blank.index_add(0, bags, rows)
    if mode == "mean":
        merged = merged / _occurrences(bags, count + 1).clamp(min=1)[:, None]
    return to(merged[:count], weight.dtype)


@operator
def _one_hot(labels: Tensor, classes: int) -> Tensor:
    def value(*index: Index) -> ex.Expr:
        label = element(labels, index[:-1], int64)
        refuse((label < 0) | (label >= classes), ValueError(f"a class number is not between 0 and {classes - 1}"))
        return label.eq(ex.position(index[-1])).cast(int64)

    return define((*labels.shape, classes), value, int64)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A last dimension that is 1 at each class number, and 0 elsewhere. By default the largest sets its size."""
    labels = operand(tensor)
    if not labels.dtype.is_integer:
        raise TypeError(f"class numbers must be integers, not {labels.dtype.name}")
    if num_classes != -1 and num_classes < 1:
        raise ValueError(f"num_classes must be positive, not {num_classes}")
    return _one_hot(labels, max(int(labels.max()), 0) + 1 if num_classes == -1 else num_classes)
