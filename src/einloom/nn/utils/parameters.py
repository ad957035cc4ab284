"""A module's parameters as a whole."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from einloom.core.tensor import Tensor
from einloom.nn.module import Module
from einloom.nn.parameter import deferred
from einloom.ops.join import cat

M = TypeVar("M", bound=Module)


def skip_init(module_cls: Callable[..., M], *args: Any, **kwargs: Any) -> M:
    """Builds a module whose layers' parameters are open: they take no memory until `load_state_dict` fills them."""
    with deferred():
        return module_cls(*args, **kwargs)


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    """The elements of all the tensors, as one vector."""
    return cat([each.reshape(-1) for each in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Copies the parts of a vector into the tensors that `parameters_to_vector` would make it from."""
    targets = list(parameters)
    for target, part in zip(targets, vec.split([each.numel() for each in targets])):
        target.copy_(part.reshape(target.shape))
