"""NVIDIA GPUs: whether there is one, waiting for it, and its memory. The names are those of `torch.cuda`."""

from __future__ import annotations

from typing import Any

from einloom.ops.random import manual_seed
from einloom.runtime.cuda import driver
from einloom.runtime.cuda.driver import CudaError, OutOfMemoryError
from einloom.runtime.cuda.gpu import Gpu, gpu_of, opened
from einloom.runtime.cuda.memory import free_spare_pinned
from einloom.runtime.device import CPU, Device, DeviceError, as_device

__all__ = [
    "CudaError", "DeviceError", "OutOfMemoryError", "current_device", "device_count", "empty_cache",
    "get_device_capability", "get_device_name", "is_available", "manual_seed", "manual_seed_all", "mem_get_info",
    "memory_allocated", "memory_reserved", "synchronize",
]  # fmt: skip

manual_seed_all = manual_seed  # one generator serves every device


def _device(device: Any) -> Device:
    if (chosen := as_device("cuda" if device is None else device)) is CPU:
        raise ValueError("expected a CUDA device, not 'cpu'")
    return chosen


def _gpu(device: Any) -> Gpu:
    return gpu_of(_device(device))


def device_count() -> int:
    """How many GPUs the driver offers. Without a driver, or without `cuda-bindings`, it is 0."""
    return driver.device_count()


def is_available() -> bool:
    """Whether `x.to("cuda")` has a GPU to go to."""
    return device_count() > 0


def current_device() -> int:
    """The number of the GPU that `"cuda"` stands for, which is always the first."""
    return _gpu(None).device.index or 0


def get_device_name(device: Any = None) -> str:
    """The GPU's model."""
    return _gpu(device).name


def get_device_capability(device: Any = None) -> tuple[int, int]:
    """The GPU's compute capability, as a major and a minor number."""
    return _gpu(device).capability


def synchronize(device: Any = None) -> None:
    """Waits for all work on a GPU, and raises the error of any check that has failed there."""
    _gpu(device).synchronize()


def memory_allocated(device: Any = None) -> int:
    """The bytes that tensors hold on a GPU."""
    return gpu.allocated if (gpu := opened.get(_device(device))) else 0


def memory_reserved(device: Any = None) -> int:
    """The bytes that tensors hold on a GPU, and those that are cached for later ones."""
    return gpu.reserved if (gpu := opened.get(_device(device))) else 0


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """The free and the total bytes of a GPU."""
    with _gpu(device):
        free, total = driver.call("cuMemGetInfo")
    return free, total


def empty_cache() -> None:
    """Gives the memory that no tensor holds back to the driver, for other libraries and processes."""
    for gpu in list(opened.values()):
        gpu.empty_cache()
    free_spare_pinned()
