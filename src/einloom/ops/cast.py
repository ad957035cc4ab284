"""The same values in another dtype, device or memory format."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from einloom.core import opened
from einloom.core.convert import operand
from einloom.core.formula import node, wrap
from einloom.core.layout import MemoryFormat
from einloom.core.operators import eager_operator, operator, pointwise_operator, shortcut
from einloom.core.placement import across_devices
from einloom.core.tensor import Tensor, active, transferred
from einloom.ir import graph
from einloom.ir.dtype import DType, as_dtype
from einloom.runtime.device import CPU, Device, as_device

__all__ = ["clone"]


def on(device: Any, like: Tensor | None = None) -> dict[str, Any]:
    """The `device` option for a factory, by default that of `like`. The usual case adds nothing to a call's key."""
    if device is None and (like is None or (device := like._layout.device) is CPU):
        return {}
    return {"device": str(device if isinstance(device, str) else as_device(device))}


def real(input: Any, what: str) -> Tensor:
    """The tensor for an argument of `what` that must be floating-point."""
    input = operand(input)
    if not input.dtype.is_floating_point:
        raise TypeError(f"{what} needs a floating-point tensor, not {input.dtype.name}")
    return input


@pointwise_operator
@across_devices
def converted(input: Tensor, dtype: DType, *, device: Any = None) -> Tensor:
    return wrap(graph.convert(node(input), dtype))


def _moved(input: Tensor, dtype: DType, device: Device, non_blocking: bool) -> Tensor:
    """The tensor on another device. Any conversion is the GPU's work."""
    if active.get():
        return converted(input, dtype, **on(device))
    has_gaps = not input._layout.is_dense or input._layout.span != input.numel()
    if has_gaps or (device is CPU and dtype is not input.dtype):
        input = converted(input, dtype if device is CPU else input.dtype)
    return to(transferred(input, device, non_blocking), dtype)


def in_format(make: Callable[[Tensor], Tensor], like: Tensor, memory_format: MemoryFormat | None) -> Tensor:
    """`make(like)`, which must be a fresh row-major tensor of the same shape, but laid out in another format."""
    if memory_format is None:
        return make(like)
    order = memory_format.order(like._layout)
    return make(like.permute(order)).movedim(list(range(like.ndim)), order)


@operator
def _formatted(input: Tensor, dtype: DType, memory_format: MemoryFormat) -> Tensor:
    return in_format(lambda ordered: converted(ordered, dtype), input, memory_format)


@shortcut
@eager_operator
def clone(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """A copy in memory of its own, with its dimensions in the same order unless `memory_format` says otherwise."""
    return to(operand(input), copy=True, memory_format=memory_format)


def to(
    input: Tensor,
    *targets: Any,
    dtype: Any = None,
    device: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """The tensor in a dtype, on a device, or like another tensor. It is the same tensor if nothing changes."""
    flags = []  # `non_blocking` and `copy`, by position
    for target in targets:
        if type(target) is DType:
            dtype = target
        elif isinstance(target, Tensor):
            dtype, device = target.dtype, target.device
        elif isinstance(target, str) or type(target) is int or type(target).__name__ == "device":
            device = target
        elif isinstance(target, bool):
            flags.append(target)
        else:
            dtype = target
    copy = copy or flags[1:] == [True]
    if opened.is_open(input):
        if device is not None and as_device(device) is not CPU:
            return opened.derived([input], lambda: to(input, dtype=dtype, device=device))
        return input if dtype is None else converted(input, as_dtype(dtype))
    dtype = input.dtype if dtype is None else as_dtype(dtype)
    if device is not None and as_device(device) is not input.device:
        input, copy = _moved(input, dtype, as_device(device), non_blocking or flags[:1] == [True]), False
    changes = copy or dtype is not input.dtype
    if memory_format is None:
        return converted(input, dtype) if changes else input
    is_laid_out = memory_format is MemoryFormat.preserve_format or input.is_contiguous(memory_format)
    return _formatted(input, dtype, memory_format) if changes or not is_laid_out else input
