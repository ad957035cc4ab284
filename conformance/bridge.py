"""Converts PyTorch's arguments to einloom's, and compares the results."""

from contextvars import ContextVar

import numpy as np
import torch

import einloom as el

# Where einloom runs. PyTorch, the reference, always runs on the CPU.
device = ContextVar("device", default="cpu")


def to_einloom(value):
    """A copy with the same strides, over a copy of the whole storage."""
    if isinstance(value, torch.Tensor):
        value = value.detach()
        whole = value.as_strided([value.untyped_storage().nbytes() // value.itemsize], [1], 0)
        memory = el.from_dlpack(whole.clone()).to(device.get())
        return el.as_strided(memory, value.shape, value.stride(), value.storage_offset())
    if isinstance(value, torch.dtype | torch.memory_format):
        return getattr(el, str(value).removeprefix("torch."))
    if isinstance(value, dict):
        return {key: to_einloom(each) for key, each in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(map(to_einloom, value))
    return device.get() if isinstance(value, torch.device | str) and str(value) == "cpu" else value


def to_torch(tensor):
    return torch.from_dlpack(tensor.cpu())


def flat(value):
    if isinstance(value, dict):
        return flat(list(value.values()))
    return [leaf for each in value for leaf in flat(each)] if isinstance(value, tuple | list) else [value]


def compare(found, wanted, values=True, tolerance=1e-4):
    """Shapes and dtypes must be equal, and values within `tolerance` of each other or of the largest one."""
    found, wanted = flat(found), flat(wanted)
    assert len(found) == len(wanted), f"{len(found)} results, not {len(wanted)}"
    for ours, theirs in zip(found, wanted):
        if ours is None or theirs is None:
            assert ours is theirs, "only one result is None"
            continue
        ours, theirs = ours.cpu(), el.from_dlpack(theirs.detach())
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), (
            f"{ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}"
        )
        if values and not ours.is_floating_point():
            np.testing.assert_array_equal(ours, theirs)
        elif values:
            limit = max(tolerance, 2e-2 * (ours.element_size() == 2))
            a, b = (each.numpy().astype(np.float64) for each in (ours, theirs))
            np.testing.assert_allclose(a, b, limit, limit / 10 * np.abs(b[np.isfinite(b)]).max(initial=1))
