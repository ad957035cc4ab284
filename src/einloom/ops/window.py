"""Sliding windows, for convolution and pooling in any number of spatial dimensions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import index
from typing import TYPE_CHECKING, Any, SupportsIndex

from einloom.core.operators import operator
from einloom.core.ordering import channels_last, follows
from einloom.core.tensor import Tensor
from einloom.ir.graph import Shape
from einloom.ir.index import Axis, Index, indices, within

Sizes = int | Sequence[int]


def per_dimension(name: str, value: Sizes, rank: int, least: int = 1) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, rank) or not all(
        isinstance(each, SupportsIndex) and index(each) >= least for each in values
    ):
        raise ValueError(f"{name} must be one integer or {rank} of them, each at least {least}, not {value!r}")
    return tuple(map(index, values)) * (rank // len(values))


@dataclass
class Windows:
    """Windows over the last dimensions of an array of `sizes`. Padding is left out of them, never stored."""

    sizes: Shape
    kernel: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    after: Shape
    ceil_mode: bool = False

    def counts(self) -> list[int]:
        found = []
        for size, kernel, stride, dilation, before, after in zip(
            self.sizes, self.kernel, self.stride, self.dilation, self.before, self.after
        ):
            room = size + before + after - (dilation * (kernel - 1) + 1)
            count = (room + (stride - 1) * self.ceil_mode) // stride + 1
            found.append(count - (self.ceil_mode and (count - 1) * stride >= size + before))
        if min(found) < 1 or min(self.kernel) < 1:
            raise ValueError(f"a window of {self.kernel} does not fit sizes {self.sizes} with padding {self.before}")
        return found

    def place(self, outer: Sequence[Axis], inner: Sequence[Axis]) -> list[Index]:
        steps = zip(indices(outer), indices(inner), self.stride, self.dilation, self.before)
        return [o * stride + k * dilation - before for o, k, stride, dilation, before in steps]

    def inside(self, place: Sequence[Index]) -> list[Index]:
        return [condition for pair in zip(place, self.sizes) for condition in within(*pair)]


def check_rank(name: str, input: Tensor, rank: int) -> None:
    if input.ndim not in (rank + 1, rank + 2):
        raise ValueError(
            f"{name}{rank}d takes channels and {rank} more dimensions, after an optional batch, not shape {input.shape}"
        )


def _of_rank(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """The operator for one number of spatial dimensions, from a function whose first argument that is."""
    bound = functools.partial(function, rank)
    vars(bound).update(__doc__=function.__doc__, __module__=function.__module__)
    vars(bound).update(dict.fromkeys(("__name__", "__qualname__"), f"{function.__name__.lstrip('_')}{rank}d"))
    return operator(follows(channels_last)(bound))


if TYPE_CHECKING:  # editors see through `partial` to the docstring and the remaining arguments
    of_rank = functools.partial
else:
    of_rank = _of_rank
