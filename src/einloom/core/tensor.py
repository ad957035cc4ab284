"""`Tensor`: a strided view of memory or, while a function is traced, of a value in the graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from einloom.core.layout import Layout, MemoryFormat, Names, address_of, layout_of, make_layout, span_of
from einloom.ir.dtype import DType, as_dtype
from einloom.ir.graph import Shape
from einloom.ir.index import Index
from einloom.runtime.buffers import Array, allocator, shared
from einloom.runtime.cuda.memory import DeviceArray, allocator_on, is_pinned
from einloom.runtime.device import CPU, Device

if TYPE_CHECKING:
    from einloom.conversions import Conversions as Methods
    from einloom.core.trace import Trace
else:
    Methods = object  # later layers add the methods

active: ContextVar[Trace | None] = ContextVar("einloom trace", default=None)


class TraceError(RuntimeError):
    """Python code did something that a compiled function could not repeat."""


class Tensor(Methods):
    """An n-dimensional array. Make one with `einloom.tensor`, `einloom.asarray` or a factory such as `zeros`."""

    # A concrete tensor has an `_array`, at `_offset` in the contiguous array `_storage`. A traced one has no array,
    # and its storage is a cell of the trace. An open one has no layout yet, and its storage is a recipe.
    __slots__ = ("__weakref__", "_array", "_label", "_layout", "_offset", "_storage")
    _layout: Layout
    _array: Any
    _label: str  # set only by `label`
    _storage: Any
    _offset: Any

    def __init__(self, *args: Any) -> None:
        raise TypeError("make a tensor with einloom.tensor(data) or a factory such as einloom.zeros(shape)")

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def dtype(self) -> DType:
        return self._layout.dtype

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    @property
    def device(self) -> Device:
        return CPU if self._layout is OPEN else self._layout.device

    @property
    def is_cuda(self) -> bool:
        return self.device is not CPU

    @property
    def is_cpu(self) -> bool:
        return self.device is CPU

    def is_pinned(self) -> bool:
        """Whether the tensor lies in the page-locked memory that `pin_memory` gives."""
        return type(self._array) is np.ndarray and is_pinned(address_of(self._array))

    @property
    def names(self) -> Names:
        """A name, or None, for each dimension."""
        return self._layout.names or (None,) * self.ndim

    def position(self, dim: Any) -> Any:
        """The number of the dimension that has a name. Anything but a name stays as it is."""
        if isinstance(dim, str) and dim not in self.names:
            raise ValueError(f"no dimension is named {dim!r}; the names are {self.names}")
        return self.names.index(dim) if isinstance(dim, str) else dim

    def dim(self) -> int:
        """The number of dimensions."""
        return self.ndim

    def size(self, dim: int | str | None = None) -> Any:
        """The shape, or the size of one dimension."""
        return self.shape if dim is None else self.shape[axis_number(self.position(dim), self.ndim)]

    def stride(self, dim: int | str | None = None) -> Any:
        """How many elements apart neighbours lie along each dimension, or along one."""
        return self._layout.strides if dim is None else self._layout.strides[axis_number(self.position(dim), self.ndim)]

    def numel(self) -> int:
        """The number of elements."""
        return self._layout.size

    def element_size(self) -> int:
        """The bytes in one element."""
        return self.dtype.itemsize

    def is_contiguous(self, memory_format: MemoryFormat = MemoryFormat.contiguous_format) -> bool:
        """Whether the elements lie in the order of a memory format, with no gaps."""
        shape, strides, order = self.shape, self._layout.strides, memory_format.order(self._layout)
        return self._layout.restrided([shape[dim] for dim in order], [strides[dim] for dim in order]).is_contiguous

    def is_floating_point(self) -> bool:
        """Whether the dtype is a floating-point one."""
        return self.dtype.is_floating_point

    def numpy(self) -> Array:
        """A NumPy array over the same memory."""
        if self._layout.device is not CPU:
            raise TypeError(f"NumPy cannot reach a tensor on {self.device}: copy it first, with `.cpu()`")
        return shared(peek(self)).view()

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.numel() != 1:
            raise ValueError(f"a tensor of shape {self.shape} has {self.numel()} elements, so it is not one number")
        return peek(self).item()

    def tolist(self) -> Any:
        """The elements, as nested lists of Python numbers."""
        return peek(self).tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if self.dtype.is_floating_point or self.numel() != 1:
            raise TypeError("only a tensor of one integer can be used as an index")
        return int(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return iter([self[row] for row in range(len(self))])

    def __hash__(self) -> int:
        return id(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (type(self), self.dtype, self.shape, peek(self).tobytes(), self._layout.names, self.device)

    def __format__(self, spec: str) -> str:
        readable = self._array is not None or (self._layout is not OPEN and self._storage.trace.is_eager)
        return format(self.item(), spec) if spec or (readable and not self.shape) else repr(self)

    def __repr__(self) -> str:
        if self._layout is OPEN:
            return "tensor(<open>)"
        trace = active.get()
        if not (trace.can_read if trace else self._array is not None):
            return f"tensor(<traced>, shape={self.shape}, dtype={self.dtype})"
        values, options = peek(self), np.get_printoptions()
        if brief := values.size > options["threshold"]:  # convert only what is shown, and one more to elide
            edge = options["edgeitems"]
            values = values[np.ix_(*(np.r_[: edge + 1, -edge:0] if n > 2 * edge else range(n) for n in values.shape))]
        values = values.astype(self.dtype.compute.numpy, copy=False)
        text = np.array2string(values, precision=4, separator=", ", prefix="tensor(", threshold=0 if brief else None)
        notes = {
            f"shape={self.shape}": not self.numel() and self.ndim > 1,
            f"device='{self.device}'": self.is_cuda,
            f"dtype={self.dtype}": self.dtype.name not in ("float32", "int64", "bool"),
            f"names={self.names}": self._layout.names,
        }
        return f"tensor({', '.join([text, *(note for note, is_shown in notes.items() if is_shown)])})"

    def backward(self, *args: Any, **kwargs: Any) -> None:
        """Raises an error that shows how to use `einloom.grad` instead."""
        raise TraceError(NO_TAPE)

    @property
    def grad(self) -> None:
        raise AttributeError(NO_TAPE)


class Weight(Tensor):
    """A tensor that is expected to change far less often than it is read, so products keep packed copies of it."""

    __slots__ = ()


NO_TAPE = (
    "einloom differentiates functions, not tensors. Write\n"
    "    loss, grads = einloom.value_and_grad(lambda model: loss_of(model))(model)\n"
    "    optimiser.step(grads)"
)


_IS_OPEN = "this tensor is open: it has no shape until einsum or a pointwise operation gives it one"


class _NoLayout:
    def __getattr__(self, name: str) -> Any:
        raise ValueError(_IS_OPEN)


OPEN: Any = _NoLayout()


def make(layout: Layout, array: Any, storage: Any, offset: Index | int = 0, kind: type[Tensor] = Tensor) -> Tensor:
    made = object.__new__(kind)
    made._layout, made._array, made._storage, made._offset = layout, array, storage, offset
    return made


def over(layout: Layout, memory: Any, offset: int = 0) -> Tensor:
    """The concrete tensor that starts `offset` elements into contiguous memory."""
    return make(layout, layout.array(memory, offset), memory, offset)


def become(tensor: Tensor, other: Tensor) -> None:
    """Gives `tensor` the memory of `other`, and keeps its identity."""
    tensor._layout, tensor._array = other._layout, other._array
    tensor._storage, tensor._offset = other._storage, other._offset


def from_array(array: Any) -> Tensor:
    """A tensor over an array's memory. Kernels cannot read swapped or unaligned elements, so those are copied."""
    if type(array) is DeviceArray:
        return make(make_layout(as_dtype(array.dtype), array.shape, device=array.gpu.device), array, array)
    flags = array.flags
    if not (flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="))
        array.flags.writeable = False  # a write would not reach the original
        flags = array.flags
    layout = layout_of(array.dtype, array.shape, array.strides, flags.writeable)
    if flags.c_contiguous:
        return make(layout, array, array)
    memory = span_of(array, layout.lowest * array.itemsize, layout.span * array.itemsize)
    return make(layout, array, memory, -layout.lowest)


def transferred(tensor: Tensor, device: Device, non_blocking: bool = False) -> Tensor:
    """A copy on another device, with the same strides, of a concrete tensor that is dense."""
    old = concrete(tensor)._layout
    if CPU not in (old.device, device):
        return transferred(transferred(tensor, CPU), device)
    layout = make_layout(old.dtype, old.shape, old.strides, True, old.names, device)
    nbytes = old.size * old.dtype.itemsize
    memory, source = allocator_on(device, (old.size,), old.dtype.numpy)(), tensor._array
    if device is CPU:
        source.gpu.download(address_of(memory), source.address, nbytes)
    elif non_blocking and nbytes and tensor.is_pinned():
        memory.gpu.start_upload(memory.address, address_of(source), nbytes, source)
    else:
        memory.gpu.upload(memory.address, address_of(source), nbytes)
    return over(layout, memory)


def _unpickle(
    kind: type[Tensor], dtype: DType, shape: Shape, data: bytes, names: Names | None, device: Device = CPU
) -> Tensor:
    array = allocator(shape, dtype.numpy)()
    array[...] = np.frombuffer(data, dtype.numpy).reshape(shape)
    made = make(make_layout(dtype, shape, names=names), array, array, kind=kind)
    if device is not CPU:
        become(made, transferred(made, device))
    return made


def concrete(tensor: Tensor) -> Tensor:
    """The tensor, which must have memory."""
    if tensor._array is None:
        if tensor._layout is OPEN:
            raise ValueError(_IS_OPEN)
        raise TraceError(
            "this tensor was made while a function was being traced, and has no value outside it. Return it from "
            "the function, or copy it into an existing tensor with `existing.copy_(tensor)`"
        )
    return tensor


def peek(tensor: Tensor) -> Array:
    """The tensor's values, for code that will neither write them nor hand them on."""
    if trace := active.get():
        return trace.value_of(tensor)
    if type(array := tensor._array) is np.ndarray:
        return array
    layout = concrete(tensor)._layout
    if layout.device is CPU:
        return array
    memory = span_of(array, layout.lowest * layout.dtype.itemsize, layout.span * layout.dtype.itemsize)
    return layout.on(CPU).array(memory.to_host(), -layout.lowest)


def view(
    tensor: Tensor, shape: Sequence[int], strides: Sequence[int], shift: Index | int = 0, names: Names | None = None
) -> Tensor:
    """Another tensor over the same memory, starting `shift` elements on. The caller keeps it in bounds."""
    layout = tensor._layout.restrided(shape, strides, names)
    if trace := active.get():
        tensor = trace.adopt(tensor)
        return trace.tensor(layout, tensor._storage, tensor._offset + shift)
    return over(layout, concrete(tensor)._storage, tensor._offset + shift)


def axis_number(dim: Any, ndim: int) -> int:
    """`dim` counted from the front. A 0-d tensor takes 0 and -1, as in PyTorch."""
    if isinstance(dim, bool) or not isinstance(dim, int | np.integer):
        raise TypeError(f"a dimension is an integer, or one of the tensor's names, not {dim!r}")
    count = max(ndim, 1)
    if not -count <= dim < count:
        raise IndexError(f"dimension {dim} is out of range for a tensor with {ndim} dimensions")
    return int(dim) % count
