"""Pointwise operations and permutations of sparse tensors. Only those that keep zero at zero are defined."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from einloom.core.convert import operand
from einloom.core.formula import broadcast_shapes, is_number
from einloom.core.tensor import axis_number
from einloom.ops import pointwise
from einloom.ops.join import cat
from einloom.ops.segments import rows_at
from einloom.ops.view import axis_numbers
from einloom.sparse import structure
from einloom.sparse.mask import values_at
from einloom.sparse.tensor import Sparse, blank, can_read

_KEEP_ZERO = (
    "abs", "asin", "asinh", "atan", "atanh", "ceil", "erf", "expm1", "floor", "frac", "isinf", "isnan", "log1p",
    "relu", "round", "sign", "sin", "sinh", "sqrt", "square", "tan", "tanh", "trunc",
)  # fmt: skip


def _on_values(name: str) -> Callable[..., Sparse]:
    def apply(input: Sparse, *args: Any, **kwargs: Any) -> Sparse:
        input = input.coalesce()
        return input.holding(getattr(input.data, name)(*args, **kwargs))

    return apply


Sparse.rules.update({name: _on_values(name) for name in _KEEP_ZERO}, clone=Sparse.clone, detach=Sparse.detach)


@Sparse.rule()
def neg(input: Sparse) -> Sparse:
    return input.holding(-input.data)


@Sparse.rule()
def pow(input: Sparse, exponent: float) -> Sparse:
    if not is_number(exponent) or exponent <= 0:
        raise ValueError("a sparse tensor can only be raised to a positive number, which keeps its zeros")
    return _on_values("pow")(input, exponent)


@Sparse.rule()
def mul(input: Any, other: Any) -> Sparse:
    input, other = (input, other) if isinstance(input, Sparse) else (other, input)
    if is_number(other):
        return input.holding(input.data * other)
    other = other if isinstance(other, Sparse) else operand(other)
    shape = other.shape if isinstance(other, Sparse) else broadcast_shapes(input.shape, other.shape)
    if shape != input.shape:
        raise ValueError(f"a sparse tensor of shape {input.shape} cannot be multiplied by shape {other.shape}")
    if isinstance(other, Sparse):
        return input.holding(input.data * values_at(other, input))
    return input.holding(input.data * (values_at(other.expand(input.shape), input) if other.shape else other))


@Sparse.rule()
def div(input: Any, other: Any) -> Sparse:
    if isinstance(other, Sparse) or (not is_number(other) and operand(other).shape):
        raise TypeError("a sparse tensor can only be divided by a number")
    return input.holding(input.data / other)


@Sparse.rule()
def add(input: Any, other: Any, *, alpha: Any = None) -> Any:
    if is_number(input) or is_number(other):
        raise TypeError("adding a number would make a sparse tensor dense; call `.to_dense()` if that is meant")
    other = other if alpha is None else other * alpha
    if not isinstance(input, Sparse) or not isinstance(other, Sparse):
        return pointwise.add(*(each.to_dense() if isinstance(each, Sparse) else each for each in (input, other)))
    if (input.shape, input.sizes) != (other.shape, other.sizes):
        raise ValueError(f"sparse tensors of shapes {input.shape} and {other.shape} cannot be added")
    if input.coordinates is other.coordinates:
        return input.holding(input.data + other.data)
    both = Sparse(cat([input.coordinates, other.coordinates], 1), cat([input.data, other.data]), input.shape, False)
    return both.tidied(input) if input.coalesced and other.coalesced else both


@Sparse.rule()
def sub(input: Any, other: Any, *, alpha: Any = None) -> Any:
    return add(input, -other, alpha=alpha)


@Sparse.rule()
def permute(input: Sparse, *dims: Any) -> Sparse:
    order, count = axis_numbers(dims[0] if len(dims) == 1 else dims, input.ndim), len(input.coordinates)
    if len(order) != input.ndim or max(order[:count], default=-1) >= count:
        raise ValueError(f"{order} is not an order that keeps the {count} sparse dimensions of {input.shape} first")
    data, shape = input.data.permute(0, *(dim - count + 1 for dim in order[count:])), [input.shape[d] for d in order]
    if order[:count] == list(range(count)):
        return Sparse(input.coordinates, data, tuple(shape), input.coalesced, input.offsets)
    coordinates = structure.stacked([input.coordinates[dim] for dim in order[:count]], input.sizes, len(data))
    if not input.coalesced or (input.is_sparse and can_read()):
        return Sparse(coordinates, data, tuple(shape), False)
    moved, coordinates, _ = structure.in_order(coordinates, tuple(shape[:count]))  # entries stay distinct
    return Sparse(coordinates, rows_at(data, moved), tuple(shape), True).tidied(input)


@Sparse.rule()
def transpose(input: Sparse, dim0: int, dim1: int) -> Sparse:
    first, second = axis_number(dim0, input.ndim), axis_number(dim1, input.ndim)
    return permute(input, [{first: second, second: first}.get(dim, dim) for dim in range(input.ndim)])


@Sparse.rule()
def t(input: Sparse) -> Sparse:
    if input.ndim > 2:
        raise ValueError(f"t takes at most 2 dimensions, not {input.ndim}; use transpose")
    return transpose(input, 0, -1)


@Sparse.rule("full_like")
def _zeros_like(input: Sparse, fill_value: Any, dtype: Any = None) -> Sparse:
    if fill_value != 0:
        raise input.refusal("a fill value other than 0")
    made = blank(input.shape, len(input.coordinates), input.dense_dim(), dtype or input.dtype)
    return made.to_sparse(layout=input.layout)


@Sparse.rule()
def zero_(input: Sparse) -> Sparse:
    return input.sparse_resize_and_clear_(input.shape, len(input.coordinates), input.dense_dim())
