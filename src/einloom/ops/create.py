"""Making tensors."""

from __future__ import annotations

import math
import operator as builtin
from collections.abc import Sequence
from typing import Any

import numpy as np

from einloom.core import opened, tree
from einloom.core.convert import copied, from_data, is_array, operand
from einloom.core.dlpack import from_dlpack
from einloom.core.formula import define, element, is_number, joined, node, result_type, wrap
from einloom.core.layout import MemoryFormat
from einloom.core.names import takes_names
from einloom.core.operators import eager_operator, operator, shortcut
from einloom.core.script import Number
from einloom.core.tensor import Tensor, active, peek
from einloom.core.trace import current
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import DType, as_dtype, float32, float64, int64
from einloom.ir.graph import Shape
from einloom.ir.index import ravel
from einloom.ops.cast import converted, in_format, on, to
from einloom.runtime.device import as_device

__all__ = [
    "arange", "asarray", "empty", "empty_like", "eye", "from_numpy", "full", "full_like", "linspace",
    "offsets", "ones", "ones_like", "scalar_tensor", "stretch", "tensor", "zeros", "zeros_like",
]  # fmt: skip


def as_shape(sizes: Sequence[Any], least: int = 0) -> Shape:
    """A shape given as one sequence, or as several integers."""
    if len(sizes) == 1 and isinstance(sizes[0], tuple | list):
        sizes = sizes[0]
    shape = tuple(map(builtin.index, sizes))
    if shape and min(shape) < least:
        raise ValueError(f"a shape cannot have a negative size: {shape}")
    if abs(math.prod(filter(None, shape))) >= 1 << 60:
        raise MemoryError(f"a tensor of shape {shape} has too many elements to address")
    return shape


def chosen_dtype(dtype: Any, device: Any, default: DType | Tensor | None = None) -> DType:
    """`dtype` if it is given, or else `default`, which may be an `out` tensor, or else float32."""
    if device is not None:
        as_device(device)
    return as_dtype(dtype if dtype is not None else float32 if default is None else getattr(default, "dtype", default))


@takes_names
def tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """A copy of an array, a tensor, or nested lists of numbers. Python floats become float32.

    >>> import einloom as el
    >>> el.tensor([[1, 2], [3, 4]]).sum(0)
    tensor([4, 6])
    """
    if device is not None:
        return to(tensor(data, dtype), device=device)
    dtype = None if dtype is None else as_dtype(dtype)
    if active.get() is None and not isinstance(data, Tensor):
        if not is_array(data):
            return from_data(data, dtype)
        source = operand(data)
        if not source.is_cuda:
            return copied(peek(source), dtype or source.dtype)
    if is_number(data):
        return full((), data, dtype=dtype)
    if isinstance(data, list | tuple) and any(isinstance(x, Tensor) or type(x) is Number for x in tree.leaves(data)):
        rows = [tensor(row, dtype) for row in data]
        if len({row.shape for row in rows}) > 1:
            raise ValueError(f"the rows of a tensor must have one shape, not {[row.shape for row in rows]}")
        shape = rows[0].shape
        pieces = [((n, *[0] * len(shape)), graph.reshape(node(row), (1, *shape))) for n, row in enumerate(rows)]
        return wrap(joined((len(rows), *shape), pieces, result_type(*rows)))
    source = operand(data) if is_array(data) else from_data(data, dtype)
    return converted(source, dtype or source.dtype)


def asarray(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor that shares the memory of an array where it can, and is otherwise a copy."""
    return to(from_dlpack(data), dtype=dtype, device=device) if is_array(data) else tensor(data, dtype, device)


def from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    """A tensor that shares the memory of a NumPy array."""
    return from_dlpack(array)


@takes_names
@operator
def full(size: Sequence[int], fill_value: Any, *, dtype: Any = None, device: Any = None) -> Tensor:
    """A tensor with one value throughout."""
    dtype = chosen_dtype(dtype, device, result_type(fill_value))
    if is_number(fill_value) and dtype.is_integer and not dtype.lowest <= fill_value <= dtype.highest:
        raise OverflowError(f"{fill_value} does not fit in {dtype.name}")
    if not is_number(fill_value) and operand(fill_value).shape:
        raise ValueError(f"a fill value is a number or a 0-d tensor, not a tensor of shape {operand(fill_value).shape}")
    return define(as_shape([size]), lambda *index: element(fill_value, (), dtype), dtype)


@shortcut
@takes_names
def zeros(*size: Any, dtype: Any = None, device: Any = None, out: Tensor | None = None) -> Tensor:
    """A tensor of zeros, float32 by default."""
    return full(as_shape(size), 0, dtype=chosen_dtype(dtype, None, out), out=out, **on(device))


@shortcut
@takes_names
def ones(*size: Any, dtype: Any = None, device: Any = None, out: Tensor | None = None) -> Tensor:
    """A tensor of ones, float32 by default."""
    return full(as_shape(size), 1, dtype=chosen_dtype(dtype, None, out), out=out, **on(device))


@shortcut
@takes_names
def empty(*size: Any, dtype: Any = None, device: Any = None, out: Tensor | None = None) -> Tensor:
    """A tensor to be overwritten. It holds zeros, so that no earlier data can leak through it."""
    return zeros(*size, dtype=dtype, device=device, out=out)


@eager_operator
def full_like(
    input: Tensor, fill_value: Any, *, dtype: Any = None, device: Any = None, memory_format: MemoryFormat | None = None
) -> Tensor:
    """`full`, with the shape, dtype and device of `input`."""
    input = operand(input)
    dtype, place = chosen_dtype(dtype, None, input.dtype), on(device, input)
    if input._layout.order != sorted(input._layout.order):
        memory_format = memory_format or MemoryFormat.preserve_format
    return in_format(lambda like: full(like.shape, fill_value, dtype=dtype, **place), input, memory_format)


@shortcut
def zeros_like(input: Tensor, **options: Any) -> Tensor:
    """`zeros`, with the shape and dtype of `input`. It takes the options of `full_like`."""
    return full_like(input, 0, **options)


@shortcut
def ones_like(input: Tensor, **options: Any) -> Tensor:
    """`ones`, with the shape and dtype of `input`. It takes the options of `full_like`."""
    return full_like(input, 1, **options)


@shortcut
def empty_like(input: Tensor, **options: Any) -> Tensor:
    """`empty`, with the shape and dtype of `input`. It takes the options of `full_like`."""
    return zeros_like(input, **options)


def scalar_tensor(s: Any, *, dtype: Any = None, device: Any = None, out: Tensor | None = None) -> Tensor:
    """A 0-d tensor, float32 by default."""
    return full((), s, dtype=chosen_dtype(dtype, None, out), out=out, **on(device))


@operator
def arange(start: Any = 0, end: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None) -> Tensor:
    """The numbers from `start` up to but not including `end`. With one argument, from 0 up to it."""
    start, end = (0, start) if end is None else (start, end)
    start, end, step = (value if is_number(value) else value.item() for value in (start, end, step))
    kind = result_type(start, end, step)
    if step == 0 or not math.isfinite(end - start) or (end - start) * step < 0:
        raise ValueError(f"cannot count from {start} to {end} in steps of {step}")
    wide, dtype = float64 if kind.is_floating_point else int64, chosen_dtype(dtype, device, kind)
    count = math.ceil((end - start) / step) if kind.is_floating_point else -((start - end) // step)
    number = current().number
    return define(
        as_shape([count]),
        lambda i: (ex.position(i).cast(wide) * number(step, wide) + number(start, wide)).cast(dtype.compute),
        dtype,
    )


@operator
def linspace(start: Any, end: Any, steps: int, *, dtype: Any = None, device: Any = None) -> Tensor:
    """`steps` evenly spaced numbers from `start` to `end`, both included."""
    dtype = chosen_dtype(dtype, device)
    first, last = element(start, (), float64), element(end, (), float64)
    step = (last - first) / max(steps - 1, 1)

    def value(i: Any) -> ex.Expr:  # each half counts from its own end, so that both ends are exact
        forward, backward = (ex.position(each).cast(float64) * step for each in (i, steps - 1 - i))
        return ex.holds([(steps - 1) // 2 - i]).where(first + forward, last - backward).cast(dtype.compute)

    return define(as_shape([steps]), value, dtype)


@operator
def eye(n: int, m: int | None = None, *, dtype: Any = None, device: Any = None) -> Tensor:
    """A matrix with ones on its diagonal."""
    dtype = chosen_dtype(dtype, device)
    return define(
        as_shape([n, n if m is None else m]), lambda i, j: ex.holds([i - j, j - i]).cast(dtype.compute), dtype
    )


def stretch(value: Any) -> Tensor:
    """An open tensor: `value`, broadcast to whatever shape its first use needs."""

    def fill(shape: Shape, fan_in: int) -> Tensor:
        return (tensor(value) if is_number(value) else operand(value)).expand(shape)

    return opened.new(fill, lasting=active.get() is None)


@operator
def _flat_positions(shape: Shape) -> Tensor:
    return define(shape, lambda *index: ex.position(ravel(index, shape)))


def offsets() -> Tensor:
    """An open tensor that holds each cell's flat row-major index."""
    return opened.new(lambda shape, fan_in: _flat_positions(shape), lasting=active.get() is None)
