"""The CUDA driver, as `cuda-bindings` offers it. It is loaded on first use, and its failures become exceptions."""

from __future__ import annotations

from functools import cache
from typing import Any

# Work goes to the legacy default stream, as PyTorch's and CuPy's does unless they are told otherwise. Memory that is
# shared with them is then used, freed and reused in program order. The driver and DLPack both number it 1.
STREAM = 1
PORTABLE = 1  # pinned memory that every context may use

_OUT_OF_MEMORY, _NOT_INITIALIZED, _NO_DEVICE, NOT_READY = 2, 3, 100, 600


class CudaError(RuntimeError):
    """The driver is missing, or refused a call."""


class OutOfMemoryError(CudaError, MemoryError):
    """The GPU has no room for a tensor."""


@cache
def bindings() -> Any:
    """The driver's module, initialised."""
    try:
        from cuda.bindings import driver
    except ImportError:
        raise CudaError("the device 'cuda' needs the package cuda-bindings: pip install 'einloom[cuda]'") from None
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise CudaError("the device 'cuda' needs an NVIDIA driver, and none was found") from error
    if status:
        raise CudaError("no NVIDIA GPU was found" if status == _NO_DEVICE else f"CUDA did not start ({status.name})")
    return driver


def failure(name: str, status: Any) -> CudaError:
    hint = "; a forked process cannot use CUDA, so start it with 'spawn'" * (status == _NOT_INITIALIZED)
    return (OutOfMemoryError if status == _OUT_OF_MEMORY else CudaError)(f"{name} failed with {status.name}{hint}")


def call(name: str, *arguments: Any) -> Any:
    """What a function of the driver gives after its status: nothing, one value, or a list of them."""
    status, *values = getattr(bindings(), name)(*arguments)
    if status:
        raise failure(name, status)
    return values[0] if len(values) == 1 else values


def device_count() -> int:
    try:
        return call("cuDeviceGetCount")
    except CudaError:
        return 0
