"""Tensors that share their memory between PyTorch and einloom."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import torch

from einloom.core.dlpack import from_dlpack
from einloom.core.layout import make_layout
from einloom.core.tensor import Tensor, from_array, make
from einloom.ir import dtype as dtypes

DTYPES = {getattr(torch, dtype.name): dtype for dtype in dtypes.DTYPES}


def refusal(tensor: torch.Tensor) -> str | None:
    """Why einloom cannot read a tensor, if it cannot."""
    if tensor.device.type != "cpu":
        return f"a tensor is on the device {tensor.device.type}"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return f"a tensor is {'nested' if tensor.is_nested else tensor.layout}"
    return None if tensor.dtype in DTYPES else f"a tensor has the dtype {tensor.dtype}"


@lru_cache(8192)
def _at(address: int, offset: int, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """The tensor whose first element is at an address, and `offset` elements into its storage."""
    layout, size = make_layout(DTYPES[dtype], shape, strides), dtype.itemsize
    interface = {"data": (address - offset * size, False), "typestr": "|u1", "shape": ((offset + layout.span) * size,)}
    memory = np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))
    return make(layout, layout.array(memory, offset), memory, offset)


def borrow(tensor: torch.Tensor) -> Tensor:
    """A tensor over the same memory, which it does not keep alive: it is for one call, and no result may alias it.

    Owning nothing, it can be kept for the next call, in which a model's weights are at the same addresses.
    """
    address = tensor.data_ptr()
    if address and not address % tensor.itemsize and not tensor.is_neg():
        return _at(address, int(tensor.storage_offset()), tensor.dtype, tensor.shape, tensor.stride())
    if not tensor.numel():
        return from_array(np.empty(tensor.shape, DTYPES[tensor.dtype].numpy))
    if not address and not tensor._is_zerotensor():
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has no memory: its storage has been freed")
    copy = from_dlpack(tensor.detach().clone()).numpy()  # it is unaligned, or its memory does not hold its values
    copy.flags.writeable = False  # a write would not reach the original
    return from_array(copy)


def hand_over(tensor: Tensor) -> torch.Tensor:
    """A PyTorch tensor that shares a result's memory, and keeps it alive."""
    if tensor.dtype is dtypes.bfloat16:  # which PyTorch does not take from NumPy
        return torch.utils.dlpack.from_dlpack(tensor)
    return torch.from_numpy(tensor.numpy())
