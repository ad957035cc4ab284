"""Matrix products, and the Vandermonde matrix."""

from __future__ import annotations

from typing import Any

from einloom.core.convert import operand
from einloom.core.formula import broadcast_shapes, element, result_type, wrap
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import DType, as_dtype, bool_, promote_types
from einloom.ir.index import indices, make_axes
from einloom.notation.einsum import einsum
from einloom.ops.cast import to
from einloom.ops.create import arange
from einloom.ops.pointwise import where

__all__ = ["addmm", "bmm", "compose", "dot", "matmul", "mm", "mv", "outer", "vander"]


def product(a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    """`a @ b`, as a tensor of `dtype`. A wider one than the operands' lets a caller round only once."""
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-2 if b.ndim > 1 else 0]:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}: their inner sizes must agree")
    batch, rows, columns = broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2:-1], b.shape[-1:] * (b.ndim > 1)
    *axes, inner = make_axes([*batch, *rows, *columns, a.shape[-1]])
    index = indices(axes)
    left = element(a, [*index[: len(batch) + len(rows)], inner.index], dtype)
    right = element(b, [*index[: len(batch)], inner.index, *index[len(batch) + len(rows) :]], dtype)
    return wrap(graph.formula(axes, ex.reduce("max" if dtype is bool_ else "sum", [inner], [left * right]), dtype))


@operator
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """`input @ other`. Leading dimensions broadcast, and a vector counts as a row or a column."""
    a, b = operand(input), operand(other)
    return product(a, b, promote_types(a.dtype, b.dtype))


def _of_ranks(name: str, a: Any, b: Any, *ranks: int) -> Tensor:
    a, b = operand(a), operand(b)
    if (a.ndim, b.ndim) != ranks or a.shape[:-2] != b.shape[:-2]:
        raise ValueError(f"{name} takes {ranks[0]} and {ranks[1]} dimensions, not shapes {a.shape} and {b.shape}")
    return matmul(a, b)


@operator
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    return _of_ranks("mm", input, mat2, 2, 2)


@operator
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two equally long batches of matrices."""
    return _of_ranks("bmm", input, mat2, 3, 3)


@operator
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix and a vector."""
    return _of_ranks("mv", input, vec, 2, 1)


@operator
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The inner product of two vectors."""
    return _of_ranks("dot", input, tensor, 1, 1)


@operator
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The outer product of two vectors."""
    return to(einsum("i, j -> i j", input, vec2), result_type(input, vec2))


@operator
def compose(a: Tensor, b: Tensor, axes: int = 1) -> Tensor:
    """Contracts the last `axes` axes of `a` with the first of `b`."""
    if axes < 0:
        raise ValueError(f"cannot contract {axes} axes")
    inner = " ".join(f"inner{n}" for n in range(axes))
    return einsum(f"..left.. {inner}, {inner} ..right.. -> ..left.. ..right..", a, b)


@operator
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    input, weight = operand(input), operand(weight)
    if weight.ndim > 2 or input.shape[-1:] != weight.shape[-1:]:
        raise ValueError(f"an input of shape {input.shape} does not fit a weight of shape {weight.shape}")
    dtype = promote_types(input.dtype, weight.dtype)
    result = product(input, weight.t(), dtype.compute)
    return to(result if bias is None else result + bias, dtype)


@operator
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, out_dtype: Any = None, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`beta * input + alpha * (mat1 @ mat2)`. With `beta=0`, not even a NaN in `input` counts."""
    input, a, b = operand(input), operand(mat1), operand(mat2)
    if (a.ndim, b.ndim) != (2, 2) or broadcast_shapes(input.shape, (len(a), b.shape[1])) != (len(a), b.shape[1]):
        raise ValueError(f"addmm cannot add shape {input.shape} to a product of shapes {a.shape} and {b.shape}")
    dtype = as_dtype(out_dtype) if out_dtype else result_type(input, a, b)
    total = product(a, b, dtype.compute) * alpha
    return to(total if beta == 0 else total + to(input, dtype.compute) * beta, dtype)


@operator
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input1 @ weight[k] @ input2 + bias[k]` for each `k`."""
    total = einsum("..batch.. i, k i j, ..batch.. j -> ..batch.. k", input1, weight, input2)
    return to(total if bias is None else total + bias, result_type(input1, input2, weight))


@operator
def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    """The first `N` powers of a vector as columns, by default with the highest first."""
    x = operand(x)
    count = x.numel() if N is None else N
    if x.ndim != 1 or count < 0:
        raise ValueError(f"vander takes a vector and N >= 0, not shape {x.shape} and N={N}")
    powers = where(arange(count) == 0, 1, x[:, None]).cumprod(1)
    return powers if increasing else powers.flip(1)
