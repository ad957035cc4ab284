"""Which device an operator's results are on, by PyTorch's rules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from einloom.core.tensor import Tensor
from einloom.core.trace import current
from einloom.runtime.device import CPU, Device, DeviceError, as_device

F = TypeVar("F", bound=Callable[..., Any])
_crossing: set[Callable[..., Any]] = set()


def across_devices(formula: F) -> F:
    """Marks a formula that takes tensors from any device. Its results are on that of the first."""
    _crossing.add(formula)
    return formula


def _common_device(formula: Callable[..., Any], tensors: Sequence[Tensor]) -> Device:
    if formula in _crossing:
        return tensors[0].device if tensors else CPU
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), CPU)
    for tensor in tensors:
        if tensor.device is not device and (tensor.is_cuda or tensor.shape):  # a 0-d CPU tensor counts as a number
            raise DeviceError(
                f"expected all tensors to be on one device, but one of shape {tensor.shape} is on {tensor.device} "
                f"and another is on {device}; move one with `.to(device)`"
            )
    return device


@contextmanager
def placed(formula: Callable[..., Any], tensors: Sequence[Tensor], device: Any) -> Iterator[None]:
    """Puts what a formula makes on the device that its `device` option names, or else on that of its tensors.

    Inside an operator on a GPU, everything is on that GPU, so formulas need not mention devices.
    """
    trace = current()
    outer = trace.placement
    if device is not None:
        trace.placement = trace.use(as_device(device))
    elif outer in (None, CPU):
        trace.placement = trace.use(_common_device(formula, tensors))
    try:
        yield
    finally:
        trace.placement = outer
