"""Brings arrays, numbers and other libraries' tensors in as tensors."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from einloom.core.kind import Kind
from einloom.core.tensor import Tensor, active, from_array
from einloom.ir.dtype import DType, as_dtype, bfloat16, float32
from einloom.runtime.buffers import Array, allocator

_DLPACK_UINT, _DLPACK_BFLOAT = 1, 4
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _dtype_code(capsule: Any) -> ctypes.c_uint8:
    """The dtype code inside a DLPack capsule. NumPy knows no bfloat16, so it crosses as uint16."""
    name = _capsule_name(capsule)
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + (52 if name.endswith(b"versioned") else 20))


class _Exporter:
    def __init__(self, source: Any) -> None:
        self.source, self.is_bfloat16 = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        if (code := _dtype_code(capsule)).value == _DLPACK_BFLOAT:
            code.value, self.is_bfloat16 = _DLPACK_UINT, True
        return capsule


def from_dlpack(source: Any) -> Tensor:
    """A tensor that shares the memory of any object with `__dlpack__`."""
    if isinstance(source, Tensor | np.ndarray):
        return source if isinstance(source, Tensor) else from_array(np.asarray(source).view())
    if not hasattr(source, "__dlpack__"):
        raise TypeError(f"{type(source).__name__} does not support DLPack; einloom.tensor copies any data")
    if getattr(source, "requires_grad", False):
        raise ValueError("this PyTorch tensor requires grad, which einloom cannot pass back: call `.detach()` on it")
    exporter = _Exporter(source.resolve_neg() if hasattr(source, "resolve_neg") else source)
    array = np.from_dlpack(exporter)
    return from_array(array.view(bfloat16.numpy) if exporter.is_bfloat16 else array)


def to_dlpack(tensor: Tensor, **options: Any) -> Any:
    """PyTorch aborts on negative strides and writes through read-only memory, so both are exported as copies."""
    array = tensor.numpy()
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        if options.get("copy") is False:
            raise BufferError("a read-only or reversed tensor can only be exported as a copy")
        array = array.copy()
    if tensor.dtype is not bfloat16:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _dtype_code(capsule).value = _DLPACK_BFLOAT
    return capsule


def copied(array: Array, dtype: DType) -> Tensor:
    """Loads outside data into aligned, row-major memory."""
    fresh = allocator(array.shape, dtype.numpy)()
    with np.errstate(all="ignore"):
        np.copyto(fresh, array, "unsafe")
    return from_array(fresh)


def from_data(data: Any, dtype: DType | None = None) -> Tensor:
    """A copy of nested sequences of numbers. Python floats are float32 unless `dtype` says otherwise."""
    array = np.array(data, dtype.numpy if dtype and dtype.is_integer else None)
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
