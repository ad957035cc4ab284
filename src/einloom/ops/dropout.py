"""Dropout of elements and of whole channels, with the arguments of `torch.nn.functional`."""

from __future__ import annotations

from einloom.core.convert import operand
from einloom.core.formula import store_result
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ops import random
from einloom.ops.create import ones
from einloom.ops.pointwise import where
from einloom.ops.random import Generator, check_probability, rand
from einloom.ops.window import of_rank

_SATURATION = -1.7580993408473766  # the limit of `selu` for large negative inputs


def _result(input: Tensor, dropped: Tensor, inplace: bool) -> Tensor:
    return store_result(input, dropped) if inplace and dropped is not input else dropped


@operator
def dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Zeroes each element with probability `p`, and scales the others to keep the mean."""
    return _result(input, random.dropout(input, p, training, generator=generator), inplace)


def _dropout(rank: int, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zeroes each channel of each sample with probability `p`, and scales the others to keep the mean."""
    check_probability(p)
    input = operand(input)
    if not training or p == 0:
        return input
    # As in PyTorch, `dropout2d` takes three dimensions to have a batch, and the other two take it to be missing.
    planes = input.shape[: 2 if rank == 2 or input.ndim == rank + 2 else 1]
    factors = random.dropout(ones(*planes, *[1] * (input.ndim - len(planes)), device=input.device), p)
    return _result(input, where(factors > 0, input * factors, 0).to(input.dtype), inplace)


@operator
def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """The dropout for `selu` networks, which keeps a mean of 0 and a variance of 1."""
    check_probability(p)
    input = operand(input)
    if not training or p == 0:
        return input
    scale = ((1 - p) * (1 + p * _SATURATION**2)) ** -0.5 if p < 1 else 0.0
    dropped = where(rand(input.shape, device=input.device) >= p, input, _SATURATION)
    return _result(input, (dropped - p * _SATURATION) * scale, inplace)


dropout1d, dropout2d, dropout3d = (of_rank(_dropout, rank) for rank in (1, 2, 3))
