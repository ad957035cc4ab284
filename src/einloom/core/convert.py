"""Brings arrays, numbers and other libraries' tensors in as tensors."""

from __future__ import annotations

from typing import Any

import numpy as np

from einloom.core import tree
from einloom.core.dlpack import from_dlpack
from einloom.core.kind import Kind
from einloom.core.tensor import Tensor, active, from_array, peek, transferred
from einloom.ir.dtype import DType, as_dtype, float32
from einloom.runtime.buffers import Array, allocator
from einloom.runtime.device import CPU, Device


def copied(array: Array, dtype: DType, device: Device = CPU) -> Tensor:
    """Loads outside data into aligned, row-major memory."""
    fresh = allocator(array.shape, dtype.numpy)()
    with np.errstate(all="ignore"):
        np.copyto(fresh, array, "unsafe")
    return from_array(fresh) if device is CPU else transferred(from_array(fresh), device)


def from_data(data: Any, dtype: DType | None = None) -> Tensor:
    """A copy of nested sequences of numbers. Python floats are float32 unless `dtype` says otherwise."""
    exact = dtype.numpy if dtype and dtype.is_integer else None
    try:
        array = np.array(data, exact)
    except TypeError:  # NumPy cannot read the items that are tensors on a GPU
        array = np.array(tree.map_leaves(lambda item: peek(item) if isinstance(item, Tensor) else item, data), exact)
    if array.dtype.kind in "OUS":
        raise TypeError(
            f"cannot make a tensor from {type(data).__name__} data that is not all numbers of 64 bits or fewer"
        )
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    from_python = array.dtype == np.float64 and getattr(first, "dtype", None) != np.float64
    return copied(array, dtype or (float32 if from_python else as_dtype(array.dtype)))


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or hasattr(type(value), "__dlpack__")


def operand(value: Any) -> Tensor:
    """The tensor for an operator's argument."""
    if isinstance(value, Tensor):
        return value
    if not is_array(value):
        if isinstance(value, Kind):
            raise value.refusal("this operation")
        if isinstance(value, str | dict) or value is None or callable(value):
            raise TypeError(f"expected a tensor or an array, not {type(value).__name__}")
        return from_data(value)
    if type(value).__name__ == "MaskedArray":
        raise TypeError("a masked array's mask would be lost: pass `array.filled(value)`")
    trace = active.get()
    if trace and trace.is_eager and isinstance(value, np.ndarray):
        return from_array(np.array(value))  # the graph runs later, and by then NumPy may have reused the array
    return from_dlpack(value)


def _is_foreign(value: Any) -> bool:
    return not isinstance(value, Tensor) and (isinstance(value, np.generic) or is_array(value))


def _adopted(value: Any) -> Any:
    return value if not _is_foreign(value) else value.item() if isinstance(value, np.generic) else operand(value)


def as_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What a traced function sees: tensors for arrays, and Python's numbers for NumPy's."""
    if any(map(_is_foreign, tree.leaves((*args, *kwargs.values())))):
        return tree.map_leaves(_adopted, (args, kwargs))
    return args, kwargs
