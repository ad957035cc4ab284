"""Shares memory with other libraries through DLPack. NumPy makes and reads the capsules."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from einloom.core.layout import address_of, bytes_at, layout_of
from einloom.core.tensor import Tensor, TraceError, active, concrete, from_array, over
from einloom.ir.dtype import DType, bfloat16
from einloom.runtime.buffers import Array
from einloom.runtime.cuda.driver import STREAM
from einloom.runtime.cuda.gpu import gpu_of
from einloom.runtime.cuda.memory import DeviceArray
from einloom.runtime.device import CPU, as_device

_DLPACK_UINT, _DLPACK_BFLOAT = 1, 4
_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_NO_STREAM = -1
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _described(capsule: Any) -> int:
    """The address of the `DLTensor` inside a DLPack capsule."""
    name = _capsule_name(capsule)
    return _capsule_pointer(capsule, name) + (32 if name.endswith(b"versioned") else 0)


def _dtype_code(capsule: Any) -> ctypes.c_uint8:
    """NumPy knows no bfloat16, so it crosses as uint16."""
    return ctypes.c_uint8.from_address(_described(capsule) + 20)


def _device_code(capsule: Any) -> Any:
    """The device's type and number. NumPy reads no element, so it can carry a GPU's memory as if it were the CPU's."""
    return (ctypes.c_int32 * 2).from_address(_described(capsule) + 8)


def dlpack_device(tensor: Tensor) -> tuple[int, int]:
    return (_DLPACK_CUDA, tensor.device.index or 0) if tensor.is_cuda else (_DLPACK_CPU, 0)


class _Exporter:
    def __init__(self, source: Any) -> None:
        self.source, self.is_bfloat16 = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        if (code := _dtype_code(capsule)).value == _DLPACK_BFLOAT:
            code.value, self.is_bfloat16 = _DLPACK_UINT, True
        return capsule


class _GpuExporter(_Exporter):
    def __dlpack__(self, **options: Any) -> Any:
        capsule = super().__dlpack__(**options | {"stream": STREAM})
        self.code = _device_code(capsule)
        self.code[:] = _DLPACK_CPU, 0
        return capsule


def _from_gpu(source: Any, number: int) -> Tensor:
    gpu, exporter = gpu_of(as_device(number)), _GpuExporter(source)
    with gpu:
        carrier = np.from_dlpack(exporter)
    exporter.code[:] = _DLPACK_CUDA, number
    dtype = bfloat16.numpy if exporter.is_bfloat16 else carrier.dtype
    layout = layout_of(dtype, carrier.shape, carrier.strides, carrier.flags.writeable).on(gpu.device)
    start, owner = address_of(carrier) + layout.lowest * dtype.itemsize, carrier.base
    del carrier  # a debugger that showed it would read the GPU's memory
    if start % dtype.itemsize:
        raise ValueError(f"this {layout.dtype.name} array on {gpu.device} is not aligned to its elements")
    memory = DeviceArray(gpu, start, (layout.span,), dtype, owner)
    return over(layout, memory, -layout.lowest)


def from_dlpack(source: Any) -> Tensor:
    """A tensor that shares the memory of any object with `__dlpack__`."""
    if isinstance(source, Tensor):
        return source
    if isinstance(source, np.ndarray):
        made = from_array(np.asarray(source).view())
        if trace := active.get():
            trace.borrowed.append(made._array)
        return made
    if not hasattr(source, "__dlpack__"):
        raise TypeError(f"{type(source).__name__} does not support DLPack; einloom.tensor copies any data")
    if getattr(source, "requires_grad", False):
        raise ValueError("this PyTorch tensor requires grad, which einloom cannot pass back: call `.detach()` on it")
    exporter = _Exporter(source.resolve_neg() if hasattr(source, "resolve_neg") else source)
    try:
        array = np.from_dlpack(exporter)
    except (BufferError, RuntimeError):  # asking for the device first would slow every call on the CPU
        kind, number = source.__dlpack_device__()
        if kind != _DLPACK_CUDA:
            raise
        return _from_gpu(exporter.source, number)
    return from_array(array.view(bfloat16.numpy) if exporter.is_bfloat16 else array)


def _export_from_gpu(
    tensor: Tensor, stream: int | None = None, dl_device: Any = None, copy: bool | None = None, **options: Any
) -> Any:
    if active.get():
        raise TraceError("a tensor on a GPU cannot be exported while a function is traced; return it first")
    layout, elsewhere = concrete(tensor)._layout, tuple(dl_device or dlpack_device(tensor)) != dlpack_device(tensor)
    if copy or elsewhere or not layout.writable or min(layout.strides, default=0) < 0:
        if copy is False:
            raise BufferError("this tensor can only be exported as a copy: it is read-only, reversed or on a GPU")
        if elsewhere:
            return to_dlpack(tensor.cpu(), dl_device=dl_device, **options)
        tensor = tensor.clone()
    array, layout = tensor._array, tensor._layout
    if stream not in (None, STREAM, _NO_STREAM):
        array.gpu.hand_over(stream or STREAM)
    memory = bytes_at(array, array.address, layout.span * layout.dtype.itemsize, True)
    capsule = _capsule(layout.on(CPU).array(memory, 0), layout.dtype, options)
    _device_code(capsule)[:] = dlpack_device(tensor)
    return capsule


def _capsule(array: Array, dtype: DType, options: dict[str, Any]) -> Any:
    if dtype is not bfloat16:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _dtype_code(capsule).value = _DLPACK_BFLOAT
    return capsule


def to_dlpack(tensor: Tensor, **options: Any) -> Any:
    """PyTorch aborts on negative strides and writes through read-only memory, so both are exported as copies."""
    if tensor._layout.device is not CPU:
        return _export_from_gpu(tensor, **options)
    array = tensor.numpy()
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        if options.get("copy") is False:
            raise BufferError("a read-only or reversed tensor can only be exported as a copy")
        array = array.copy()
    return _capsule(array, tensor.dtype, options)
