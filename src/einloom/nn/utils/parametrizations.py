"""Weights that are computed from other parameters each time they are read."""

from __future__ import annotations

from typing import TypeVar

from einloom.core.tensor import Tensor
from einloom.nn.module import Module
from einloom.nn.parameter import Parameter
from einloom.ops import normalise
from einloom.ops.norm import norm_except_dim

__all__ = ["remove_weight_norm", "weight_norm"]

M = TypeVar("M", bound=Module)


class _WeightNorm(Module):
    def __init__(self, weight: Parameter, dim: int) -> None:
        super().__init__()
        self.dim_kept = dim
        self.original0 = Parameter(norm_except_dim(weight, 2, dim), weight.requires_grad)
        self.original1 = Parameter(weight, weight.requires_grad)

    def forward(self) -> Tensor:
        return normalise.weight_norm(self.original1, self.original0, self.dim_kept)


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Replaces a parameter by a length and a direction for each slice along `dim`, under PyTorch's names for them."""
    if not isinstance(vars(module).get(name), Parameter):
        raise ValueError(f"{type(module).__name__} has no parameter {name!r}")
    made = _WeightNorm(getattr(module, name), -1 if dim is None else dim)
    delattr(module, name)
    setattr(vars(module).setdefault("parametrizations", Module()), name, made)
    return module


def remove_weight_norm(module: M, name: str = "weight") -> M:
    """Makes a weight that `weight_norm` computes a plain parameter again, with its present value."""
    holder = vars(module).get("parametrizations")
    if not isinstance(made := getattr(holder, name, None), _WeightNorm):
        raise ValueError(f"{name!r} of {type(module).__name__} has no weight norm")
    delattr(holder, name)
    if not any(True for _ in module.parametrizations.children()):
        del module.parametrizations
    setattr(module, name, Parameter(made(), made.original1.requires_grad))
    return module
