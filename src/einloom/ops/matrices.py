"""Diagonals, triangles, and the products that are a reshaped matrix product or a broadcast."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from einloom.core.convert import operand
from einloom.core.formula import broadcast_shapes, define, element, result_type
from einloom.core.operators import operator
from einloom.core.tensor import Tensor, axis_number
from einloom.ir import expr as ex
from einloom.ir.dtype import int64
from einloom.ir.index import Index
from einloom.ops.cast import clone, to
from einloom.ops.create import tensor, zeros
from einloom.ops.linalg import product
from einloom.ops.scatter import diagonal_scatter

__all__ = [
    "baddbmm", "cross", "diag", "diag_embed", "inner", "kron", "tensordot", "trace", "tril", "tril_indices", "triu",
    "triu_indices",
]  # fmt: skip


@operator
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices of zeros, with the last dimension of `input` on a diagonal."""
    input = operand(input)
    size = input.size(-1) + abs(offset)
    blank = zeros(*input.shape[:-1], size, size, dtype=input.dtype)
    return clone(diagonal_scatter(blank, input, offset, -2, -1).movedim((-2, -1), (dim1, dim2)))


@operator
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrix with a vector on a diagonal, or a copy of a diagonal of a matrix."""
    input = operand(input)
    if input.ndim not in (1, 2):
        raise ValueError(f"diag needs a vector or a matrix, not shape {input.shape}")
    return diag_embed(input, diagonal) if input.ndim == 1 else clone(input.diagonal(diagonal))


@operator
def trace(input: Tensor) -> Tensor:
    """The sum of the diagonal of a matrix."""
    input = operand(input)
    if input.ndim != 2:
        raise ValueError(f"trace needs a matrix, not shape {input.shape}")
    return input.diagonal().sum()


@operator
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2)`. With a `beta` of 0, the values of `input` are not read."""
    input, a, b = operand(input), operand(batch1), operand(batch2)
    if (a.ndim, b.ndim) != (3, 3) or len(a) != len(b):
        raise ValueError(f"baddbmm takes two equally long batches of matrices, not shapes {a.shape} and {b.shape}")
    dtype = result_type(input, a, b)
    if not dtype.is_floating_point:  # PyTorch truncates the factors
        alpha, beta = int(alpha), int(beta)
    total = product(a, b, dtype.compute) * alpha
    added = to(input, dtype.compute).expand(total.shape)
    return to(total if beta == 0 else total + added * beta, dtype)


@operator
def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] = 2) -> Tensor:
    """Sums products over two lists of dimensions, or over the last `dims` of `a` and the first `dims` of `b`."""
    a, b = operand(a), operand(b)
    if isinstance(dims, int) and not 0 <= dims <= min(a.ndim, b.ndim):
        raise ValueError(f"cannot sum over {dims} dimensions of shapes {a.shape} and {b.shape}")
    given = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    left, right = ([axis_number(dim, x.ndim) for dim in some] for x, some in zip((a, b), given, strict=True))
    if len(left) != len(right):
        raise ValueError(f"the two lists of dimensions differ in length: {dims}")
    a, b = a.movedim(left, list(range(-len(left), 0))), b.movedim(right, list(range(len(right))))
    rows, columns = a.shape[: a.ndim - len(left)], b.shape[len(right) :]
    summed = broadcast_shapes(a.shape[len(rows) :], b.shape[: len(right)])
    a = a.expand((*rows, *summed)).reshape(math.prod(rows), math.prod(summed))
    b = b.expand((*summed, *columns)).reshape(math.prod(summed), math.prod(columns))
    return (a @ b).reshape((*rows, *columns))


@operator
def inner(input: Tensor, other: Tensor) -> Tensor:
    """Sums products over the last dimension of each tensor."""
    a, b = operand(input), operand(other)
    if a.ndim and b.ndim and a.shape[-1] != b.shape[-1]:
        raise ValueError(f"the last dimensions of shapes {a.shape} and {b.shape} differ")
    return tensordot(a, b, ([-1], [-1])) if a.ndim and b.ndim else a * b


@operator
def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product: a copy of `other` for each element of `input`, scaled by it."""
    a, b = operand(input), operand(other)
    sizes = list(zip((1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape))
    a = a.reshape([n for size, _ in sizes for n in (size, 1)])
    b = b.reshape([n for _, size in sizes for n in (1, size)])
    return (a * b).reshape([m * n for m, n in sizes])


@operator
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross product of vectors along a dimension, by default the first of size 3."""
    a, b = operand(input), operand(other)
    dim = next((dim for dim, size in enumerate(a.shape) if size == 3), -1) if dim is None else dim
    if a.ndim != b.ndim or not a.ndim or (a.size(dim), b.size(dim)) != (3, 3):
        raise ValueError(f"cross needs vectors of size 3 in tensors of one rank, not shapes {a.shape} and {b.shape}")
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


def _triangle(input: Tensor, inside: Callable[[Index], Index]) -> Tensor:
    input = operand(input)
    if input.ndim < 2:
        raise ValueError(f"a triangle needs two dimensions, not shape {input.shape}")
    return define(input.shape, lambda *i: ex.guard([inside(i[-1] - i[-2])], element(input, i)), input.dtype)


@operator
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """The elements on and below a diagonal, and zeros above."""
    return _triangle(input, lambda offset: diagonal - offset)


@operator
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """The elements on and above a diagonal, and zeros below."""
    return _triangle(input, lambda offset: offset - diagonal)


def tril_indices(row: int, col: int, offset: int = 0, *, dtype: Any = int64, device: Any = None) -> Tensor:
    """The rows, and under them the columns, of the elements that `tril` keeps."""
    return tensor(np.stack(np.tril_indices(row, offset, col)), dtype, device)


def triu_indices(row: int, col: int, offset: int = 0, *, dtype: Any = int64, device: Any = None) -> Tensor:
    """The rows, and under them the columns, of the elements that `triu` keeps."""
    return tensor(np.stack(np.triu_indices(row, offset, col)), dtype, device)
