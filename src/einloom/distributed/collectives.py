"""The collectives of `torch.distributed`. Those on tensors work in place, eagerly and under `jit`."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Any

from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.distributed.exchange import exchanged
from einloom.distributed.group import get_rank, get_world_size, untraced
from einloom.ops.create import zeros
from einloom.ops.pad import pad

__all__ = [
    "ReduceOp", "all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "broadcast",
    "broadcast_object_list", "reduce", "reduce_scatter_tensor",
]  # fmt: skip


class ReduceOp(Enum):
    """How a collective combines the ranks' values. Gradients pass through `SUM` and `AVG`."""

    SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR, BXOR = range(8)


def checked_rank(rank: int) -> int:
    if not 0 <= rank < get_world_size():
        raise ValueError(f"there is no rank {rank} among {get_world_size()}")
    return rank


def _reduced(tensor: Tensor, op: ReduceOp, name: str) -> Tensor:
    if not isinstance(op, ReduceOp):
        raise TypeError(f"op must be a ReduceOp, not {op!r}")
    real = tensor.is_floating_point()
    if (op is ReduceOp.AVG and not real) or (op.name.startswith("B") and real):
        raise TypeError(f"{op} is not defined for {tensor.dtype.name}")
    label, operation = f"{name} {op.name} {tensor.shape}", "SUM" if op is ReduceOp.AVG else op.name
    if real and op in (ReduceOp.MIN, ReduceOp.MAX):  # MPI may drop a NaN, so whether there was one travels too
        flag = tensor.isnan().to(tensor.dtype) * (1 if op is ReduceOp.MAX else -1)
        result, flag = exchanged([tensor, flag], label, operation)
        return result.masked_fill(flag != 0, float("nan"))
    (result,) = exchanged([tensor], label, operation)
    return result / get_world_size() if op is ReduceOp.AVG else result


@operator
def all_reduce(tensor: Tensor, op: ReduceOp = ReduceOp.SUM) -> None:
    """Replaces the tensor by the combination of all ranks' tensors."""
    tensor.copy_(_reduced(tensor, op, "all_reduce"))


@operator
def reduce(tensor: Tensor, dst: int, op: ReduceOp = ReduceOp.SUM) -> None:
    """`all_reduce`, which changes only the tensor of rank `dst`."""
    result = _reduced(tensor, op, f"reduce to {checked_rank(dst)}")
    if get_rank() == dst:
        tensor.copy_(result)


@operator
def reduce_scatter_tensor(output: Tensor, input: Tensor, op: ReduceOp = ReduceOp.SUM) -> None:
    """Combines all ranks' inputs, and gives each rank its own slice of the result, along the first dimension."""
    _check_parts(input, output)
    output.copy_(_reduced(input, op, "reduce_scatter_tensor").reshape(get_world_size(), *output.shape)[get_rank()])


@operator
def broadcast(tensor: Tensor, src: int) -> None:
    """Replaces the tensor by that of rank `src`."""
    tensor.copy_(exchanged([tensor], f"broadcast from {checked_rank(src)} {tensor.shape}", None, src)[0])


def gathered(tensor: Tensor, label: str) -> Tensor:
    """Every rank's tensor, stacked. As a sum of rows that are otherwise zero, it has a gradient."""
    rows = zeros(get_world_size(), *tensor.shape, dtype=tensor.dtype, device=tensor.device)
    rows = -rows if tensor.is_floating_point() else rows  # adding -0.0 changes no value, not even -0.0
    rows[get_rank()] = tensor
    return exchanged([rows], f"{label} {tensor.shape}", "SUM")[0]


def _check_parts(whole: Tensor, part: Tensor) -> None:
    ranks = get_world_size()
    first, *rest = part.shape or (1,)
    if whole.shape not in ((ranks, *part.shape), (ranks * first, *rest)):
        raise ValueError(f"shape {whole.shape} is not {ranks} tensors of shape {part.shape}, stacked or joined")


@operator
def all_gather(tensor_list: Sequence[Tensor], tensor: Tensor) -> None:
    """Copies the tensor of each rank into that entry of the list. Their shapes may differ."""
    if len(tensor_list) != get_world_size() or tensor_list[get_rank()].shape != tensor.shape:
        raise ValueError(f"all_gather needs a tensor for each of {get_world_size()} ranks, shaped like that rank's")
    longest = max(each.numel() for each in tensor_list)
    rows = gathered(pad(tensor.reshape(-1), (0, longest - tensor.numel())), "all_gather")
    for target, row in zip(tensor_list, rows):
        target.copy_(row[: target.numel()].reshape(target.shape))


@operator
def all_gather_into_tensor(output_tensor: Tensor, input_tensor: Tensor) -> None:
    """Joins or stacks all ranks' tensors along the first dimension of the output."""
    _check_parts(output_tensor, input_tensor)
    output_tensor.copy_(gathered(input_tensor, "all_gather_into_tensor").reshape(output_tensor.shape))


def broadcast_object_list(object_list: list[Any], src: int = 0) -> None:
    """Replaces the items of the list by those of rank `src`. They travel by pickle."""
    group = untraced("broadcast_object_list")
    group.meet(f"broadcast_object_list from {checked_rank(src)}")
    object_list[:] = group.ranks.bcast(object_list, src)


def all_gather_object(object_list: list[Any], obj: Any) -> None:
    """Fills the list with the object of each rank. They travel by pickle."""
    group = untraced("all_gather_object")
    group.meet("all_gather_object")
    object_list[:] = group.ranks.allgather(obj)
