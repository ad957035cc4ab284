"""The names of the places where a tensor can live."""

from __future__ import annotations

import re
from functools import cache
from typing import Any


class Device(str):
    """`"cpu"` or `"cuda:N"`, with PyTorch's `type` and `index`. There is one object for each."""

    __slots__ = ()

    @property
    def type(self) -> str:
        return self.partition(":")[0]

    @property
    def index(self) -> int | None:  # type: ignore[override]
        return None if self is CPU else int(self.partition(":")[2])

    def __reduce__(self) -> tuple[Any, ...]:
        return as_device, (str(self),)


class DeviceError(ValueError, RuntimeError):
    """Tensors that must be on one device are not."""


CPU = Device("cpu")


@cache
def _gpu(index: int) -> Device:
    return Device(f"cuda:{index}")


def as_device(device: Any, index: int | None = None) -> Device:
    """The device that a string, a GPU's number or a `torch.device` names. `"cuda"` is the first GPU."""
    if index is not None:
        device = f"{device}:{index}"
    if type(device) is Device:
        return device
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    if name in ("cpu", "cpu:0"):
        return CPU
    if not (found := re.fullmatch(r"cuda(?::(\d{1,4}))?", name)):
        raise ValueError(f"a device is 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    return _gpu(int(found[1] or 0))
