"""Operators on nested tensors. Most run on the joined values as they are; none does any work for padding."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from einloom.core.convert import is_array, operand
from einloom.core.formula import floating, reduction_dtype, table
from einloom.core.operators import operator
from einloom.core.tensor import Tensor, axis_number
from einloom.nested.tensor import Lengths, Nested, segments
from einloom.ops import attention, linalg, normalise, random, view
from einloom.ops import softmax as dense
from einloom.ops.cast import to
from einloom.ops.create import full_like
from einloom.ops.embedding import embedding
from einloom.ops.join import cat
from einloom.ops.reduce import Dims
from einloom.ops.segments import rows_at


@operator
def _for_each_row(members: Tensor, lengths: Lengths) -> Tensor:
    return rows_at(members, segments(lengths).ids)


def _values(like: Nested, value: Any) -> Any:
    """An operand of a pointwise operation, in a form that broadcasts against the values of `like`."""
    if isinstance(value, Nested):
        if (value.lengths, value.ragged, value.ndim) != (like.lengths, like.ragged, like.ndim):
            raise ValueError(f"nested tensors of lengths {like.lengths[:8]} and {value.lengths[:8]} do not match")
        return value.data
    if not is_array(value) or (value := operand(value)).ndim < like.ndim - like.ragged:
        return value
    if value.ndim > like.ndim or value.shape[like.ragged - like.ndim] != 1:
        raise ValueError(f"shape {value.shape} does not broadcast against the nested shape {like.shape}")
    if value.ndim < like.ndim or len(value) == 1:
        return value[0] if value.ndim == like.ndim else value
    if len(value) != len(like):
        raise ValueError(f"shape {value.shape} does not broadcast against the nested shape {like.shape}")
    return _for_each_row(value.select(like.ragged, 0), like.lengths).movedim(0, like.ragged - 1)


def _pointwise(like: Nested, function: Callable[..., Any], pointwise: bool, /, *args: Any, **kwargs: Any) -> Nested:
    if not pointwise:
        raise like.refusal(f"`{function.__name__}`")
    options = {name: _values(like, value) for name, value in kwargs.items()}
    return like.holding(function(*(_values(like, each) for each in args), **options))


Nested.fallback = _pointwise  # type: ignore[method-assign, assignment]


def _on_rows(
    function: Callable[..., Tensor], trailing: Callable[..., int], input: Nested, *args: Any, **kwargs: Any
) -> Nested:
    """An operator that works on the last dimensions alone; `trailing` gives their number from its arguments."""
    if not isinstance(input, Nested) or input.ragged >= input.ndim - trailing(*args, **kwargs):
        raise ValueError(f"`{function.__name__}` cannot work along a ragged dimension")
    return input.holding(function(input.data, *args, **kwargs))


def _normalised_dims(normalized_shape: Any, *args: Any, **kwargs: Any) -> int:
    return len(normalized_shape) if isinstance(normalized_shape, tuple | list) else 1


def _matrix(other: Any) -> int:
    if isinstance(other, Nested) or other.ndim > 2:
        raise TypeError("a nested tensor can be multiplied by one dense matrix; for attention, see its own operator")
    return 1


def _register_on_rows(trailing: Callable[..., int], *functions: Callable[..., Tensor]) -> None:
    Nested.rules.update({each.__name__: partial(_on_rows, each, trailing) for each in functions})


_register_on_rows(lambda *args, **kwargs: 0, random.dropout, embedding, full_like)
_register_on_rows(lambda *args, **kwargs: 1, linalg.linear)
_register_on_rows(_matrix, linalg.matmul)
_register_on_rows(_normalised_dims, normalise.layer_norm, normalise.rms_norm)


def _inner(input: Nested, dim: int, may_be_ragged: bool = False) -> int:
    """A dimension of a nested tensor, as one of its values."""
    dim = axis_number(dim, input.ndim)
    if dim == 0 or (dim == input.ragged and not may_be_ragged):
        raise ValueError(f"this operation cannot work along dimension {dim} of the nested shape {input.shape}")
    return dim - 1


@Nested.rule()
def transpose(input: Nested, dim0: int, dim1: int) -> Nested:
    first, second = _inner(input, dim0, True), _inner(input, dim1, True)
    ragged = {first: second, second: first}.get(input.ragged - 1, input.ragged - 1) + 1
    return Nested(input.data.transpose(first, second), input.lengths, ragged)


@Nested.rule()
def unflatten(input: Nested, dim: int, sizes: Any) -> Nested:
    dim = _inner(input, dim)
    ragged = input.ragged + len(sizes) - 1 if dim < input.ragged else input.ragged
    return Nested(input.data.unflatten(dim, sizes), input.lengths, ragged)


@Nested.rule()
def flatten(input: Nested, start_dim: int = 0, end_dim: int = -1) -> Nested:
    start, end = _inner(input, start_dim), _inner(input, end_dim)
    if start < input.ragged:
        raise ValueError(f"only the dimensions after the ragged one of {input.shape} can be flattened")
    return input.holding(input.data.flatten(start, end))


def _parts(function: Callable[..., Any], input: Nested, count: Any, dim: int = 0) -> tuple[Nested, ...]:
    return tuple(map(input.holding, function(input.data, count, _inner(input, dim))))


Nested.rules.update(chunk=partial(_parts, view.chunk), split=partial(_parts, view.split))


@Nested.rule()
def contiguous(input: Nested) -> Nested:
    return input.holding(input.data.contiguous())


@operator
def _ragged_softmax(values: Tensor, lengths: Lengths, dim: int, log: bool) -> Tensor:
    return segments(lengths).softmax(values.movedim(dim, 0), log).movedim(0, dim)


def _softmax(log: bool, input: Nested, dim: int, dtype: Any = None) -> Nested:
    values, dim = to(input.data, dtype or floating(input.dtype)), _inner(input, dim, True)
    if dim == input.ragged - 1:
        return input.holding(_ragged_softmax(values, input.lengths, dim, log))
    return input.holding((dense.log_softmax if log else dense.softmax)(values, dim))


@operator
def _pooled(values: Tensor, lengths: Lengths, ragged: int, dims: tuple[int, ...], name: str, dtype: Any) -> Tensor:
    """The sum or mean of each member, over the `ragged` dimension of the values and their other `dims`."""
    values = to(values, dtype=dtype)
    result = reduction_dtype(name, values.dtype)
    values = to(values, result.compute)
    values = getattr(values, name)(dims, True, dtype=values.dtype) if dims else values
    total = segments(lengths).over("sum", values.movedim(ragged, 0))
    if name == "mean":
        total = total / to(table(np.array(lengths)), total.dtype).reshape(-1, *[1] * (total.ndim - 1))
    return to(total, dtype or result).unsqueeze(ragged + 1)


def _reduced(name: str, input: Nested, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    dims = view.axis_numbers(() if dim is None else dim, input.ndim)
    if len(dims) in (0, input.ndim):
        return getattr(input.data, name)(dtype=dtype).reshape([1] * input.ndim if keepdim else [])
    dense_dims = tuple(_inner(input, each) for each in dims if each != input.ragged)
    if input.ragged in dims:
        pooled = _pooled(input.data, input.lengths, input.ragged - 1, dense_dims, name, dtype)
        return pooled if keepdim else pooled.squeeze(dims)
    ragged = input.ragged if keepdim else input.ragged - sum(each < input.ragged for each in dims)
    return Nested(getattr(input.data, name)(dense_dims, keepdim, dtype=dtype), input.lengths, ragged)


Nested.rules.update(softmax=partial(_softmax, False), log_softmax=partial(_softmax, True))
Nested.rules.update(sum=partial(_reduced, "sum"), mean=partial(_reduced, "mean"))


@Nested.rule()
def scaled_dot_product_attention(
    query: Nested, key: Nested, value: Nested, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Nested:
    operands = query, key, value
    if not all(isinstance(each, Nested) and each.ragged == each.ndim - 2 for each in operands) or attn_mask is not None:
        raise ValueError("nested attention takes three nested tensors that are ragged in dimension -2, and no mask")
    if len(query) != len(key) or key.lengths != value.lengths:
        raise ValueError("the queries, keys and values must be one batch, with a value for each key")
    members = [attention.scaled_dot_product_attention(*each, None, *args, **kwargs) for each in zip(*operands)]
    return query.holding(cat(members, -2))
