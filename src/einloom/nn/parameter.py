"""Parameters and buffers, and those that are declared before their shapes are known."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Self

from einloom.core import opened
from einloom.core.operators import operator
from einloom.core.tensor import Tensor, Weight, active, become
from einloom.ir.dtype import DType, as_dtype, float32
from einloom.ir.graph import Shape
from einloom.ops.cast import clone, to
from einloom.ops.create import as_shape, asarray, full
from einloom.ops.random import rand

Start = float | Callable[[Shape, int, DType], Tensor]  # a constant, or a function of the shape, fan-in and dtype

_deferring = ContextVar("einloom deferring", default=False)


class Parameter(Weight):
    """A tensor that is trained when it is an attribute of a module. It shares the memory of `data`."""

    __slots__ = ("_frozen",)

    def __init__(self, data: Any = (), requires_grad: bool = True) -> None:
        become(self, asarray(data))
        self.requires_grad = requires_grad

    @property
    def requires_grad(self) -> bool:
        """Whether the module's gradient has an entry for it."""
        frozen = getattr(self, "_frozen", False)
        if (trace := active.get()) and not trace.is_eager:
            trace.script.require(f"getattr({trace.script.constant(self)}, '_frozen', False) is {frozen}")
        return not frozen

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self._frozen = not value

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or thaws the parameter."""
        self.requires_grad = requires_grad
        return self

    @property
    def data(self) -> Tensor:
        """The same memory, without a gradient. Assigning to it gives the parameter other memory."""
        return self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        self.set_(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (declaration_of(self) or self.detach(), self.requires_grad)


def _restored(source: Tensor | Declaration, requires_grad: bool) -> Tensor:
    made: Any = opened.new(source, True, Parameter) if isinstance(source, Declaration) else Parameter(clone(source))
    return made.requires_grad_(requires_grad)


class Buffer(Tensor):
    """A tensor that becomes a buffer of the module that it is assigned to. It shares the memory of `data`."""

    __slots__ = ("persistent",)

    def __init__(self, data: Any, *, persistent: bool = True) -> None:
        become(self, asarray(data))
        self.persistent = persistent


class Statistic(Tensor):
    """A layer's buffer, which like a parameter can be copied while it is open."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        declaration = declaration_of(self)
        return (opened.new, (declaration, True, Statistic)) if declaration else super().__reduce__()


@operator
def fan_in_uniform(shape: Shape, fan_in: int, dtype: DType) -> Tensor:
    return (rand(shape, dtype=dtype) * 2 - 1) / math.sqrt(max(fan_in, 1))


@dataclass(frozen=True)
class Declaration:
    """How to fill an open parameter or buffer. `shape` has None for each size that is still unknown."""

    shape: tuple[int | None, ...] | None = None
    start: Start = fan_in_uniform
    dtype: DType = float32
    device: Any = "cpu"
    later: tuple[Callable[[Tensor], Any], ...] = ()  # the initialisers that were applied while it was open

    def fits(self, shape: Shape) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(own in (None, size) for own, size in zip(self.shape, shape))

    def __call__(self, shape: Shape, fan_in: int) -> Tensor:
        if not self.fits(shape):
            raise ValueError(f"a parameter that was declared with shape {self.shape} cannot take shape {shape}")
        start, dtype = self.start, self.dtype
        made = to(
            start(shape, fan_in, dtype) if callable(start) else full(shape, start, dtype=dtype), device=self.device
        )
        for initialise in self.later:
            initialise(made)
        return made


def declaration_of(tensor: Tensor) -> Declaration | None:
    """The declaration of a parameter or a buffer that is still open."""
    fill = tensor._storage.fill if opened.is_open(tensor) else None
    return fill if isinstance(fill, Declaration) else None


def redeclare(tensor: Tensor, **changes: Any) -> None:
    tensor._storage.fill = replace(tensor._storage.fill, **changes)


def declared(
    shape: Sequence[int | None],
    start: Start = fan_in_uniform,
    fan_in: int | None = 1,
    device: Any = None,
    dtype: Any = None,
    kind: type[Tensor] = Parameter,
) -> Any:
    """A layer's parameter or buffer. It stays open while a size or the fan-in is None."""
    sizes = as_shape([[size or 0 for size in shape]])
    made = opened.new(
        Declaration(tuple(shape), start, as_dtype(dtype or float32), "cpu" if device is None else device), True, kind
    )
    if None not in shape and fan_in is not None and not _deferring.get():
        opened.close(made, sizes, fan_in)
    return made


def infer(size: int, fan_in: int, *tensors: Tensor | None) -> None:
    """Fills those of a layer's tensors that are open, with `size` for each size that was None."""
    for tensor in tensors:
        if tensor is not None and (found := declaration_of(tensor)) and found.shape is not None:
            opened.close(tensor, [size if each is None else each for each in found.shape], fan_in)


def restart(start: Start, fan_in: int | None, *tensors: Tensor | None) -> None:
    """Fills a layer's tensors afresh. Those that are open will be filled anyway."""
    for tensor in tensors:
        if tensor is not None and not opened.is_open(tensor):
            tensor.copy_(Declaration(None, start, tensor.dtype, tensor.device)(tensor.shape, fan_in or 1))


def size_of(tensor: Tensor, dim: int) -> Any:
    """A size of a layer's tensor, or None until it has been inferred."""
    return ((declaration_of(tensor) or tensor).shape or (None,) * (dim + 1))[dim]


@contextmanager
def deferred() -> Iterator[None]:
    """Leaves open every tensor that layers declare."""
    token = _deferring.set(True)
    try:
        yield
    finally:
        _deferring.reset(token)


def param() -> Tensor:
    """An open parameter. It takes its shape at first use, and is uniform in ±1/√fan-in."""
    return opened.new(Declaration(), lasting=True, kind=Parameter)
