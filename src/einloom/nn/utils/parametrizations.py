"""Weights that are computed from other parameters each time they are read."""

from __future__ import annotations

from typing import TypeVar

from einloom.core.opened import is_open
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.nn.module import Module
from einloom.nn.parameter import Parameter
from einloom.ops import normalise
from einloom.ops.norm import norm_except_dim
from einloom.ops.random import randn

__all__ = ["remove_spectral_norm", "remove_weight_norm", "spectral_norm", "weight_norm"]

M = TypeVar("M", bound=Module)


class _WeightNorm(Module):
    def __init__(self, weight: Parameter, dim: int) -> None:
        super().__init__()
        self.dim_kept = dim
        self.original0 = Parameter(norm_except_dim(weight, 2, dim), weight.requires_grad)
        self.original1 = Parameter(weight, weight.requires_grad)

    def forward(self) -> Tensor:
        return normalise.weight_norm(self.original1, self.original0, self.dim_kept)


@operator
def _power_method(matrix: Tensor, u: Tensor, v: Tensor, steps: int, eps: float) -> None:
    """Moves `u` and `v`, in place, towards the first left and right singular vectors."""
    for _ in range(steps):
        u.copy_(normalise.normalize(matrix.detach() @ v, dim=0, eps=eps))
        v.copy_(normalise.normalize(u @ matrix.detach(), dim=0, eps=eps))


class _Spectrum(Module):
    """Divides a weight by an estimate of its largest singular value, which improves with each call in training."""

    def __init__(self, weight: Tensor, steps: int, eps: float, dim: int) -> None:
        super().__init__()
        self.steps, self.eps, self.dim = steps, eps, dim
        if weight.ndim > 1:
            matrix = self._matrix(weight)
            for name, size in zip(("_u", "_v"), matrix.shape):
                start = randn(size, dtype=weight.dtype, device=weight.device)
                self.register_buffer(name, normalise.normalize(start, dim=0, eps=eps))
            for _ in range(15):
                _power_method(matrix, self._u, self._v, 1, eps)

    def _matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.dim, 0).flatten(1)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return normalise.normalize(weight, dim=0, eps=self.eps)
        matrix = self._matrix(weight)
        if self.training:
            _power_method(matrix, self._u, self._v, self.steps, self.eps)
        return weight / self._u.dot(matrix @ self._v)


class _SpectralNorm(Module):
    def __init__(self, weight: Parameter, spectrum: _Spectrum) -> None:
        super().__init__()
        self.original = weight
        self.add_module("0", spectrum)  # PyTorch's name for it

    def forward(self) -> Tensor:
        return getattr(self, "0")(self.original)


def _parameter(module: Module, name: str) -> Parameter:
    if not isinstance(found := vars(module).get(name), Parameter):
        raise ValueError(f"{type(module).__name__} has no parameter {name!r}")
    if is_open(found):
        raise ValueError(f"the parameter {name!r} has no shape yet: call the module once first")
    return found


def _attach(module: M, name: str, computed: Module) -> M:
    """From now on, `Module.__getattr__` answers to `name` by calling `computed`."""
    delattr(module, name)
    setattr(vars(module).setdefault("parametrizations", Module()), name, computed.train(module.training))
    return module


def _detach(module: M, name: str, kind: type[Module], what: str) -> M:
    holder = vars(module).get("parametrizations")
    if not isinstance(computed := getattr(holder, name, None), kind):
        raise ValueError(f"{name!r} of {type(module).__name__} has no {what}")
    delattr(holder, name)
    if not list(module.parametrizations.children()):
        del module.parametrizations
    setattr(module, name, Parameter(computed.eval()(), bool(computed.trained_parameters())))
    return module


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Replaces a parameter by a length and a direction for each slice along `dim`, under PyTorch's names for them."""
    return _attach(module, name, _WeightNorm(_parameter(module, name), -1 if dim is None else dim))


def remove_weight_norm(module: M, name: str = "weight") -> M:
    """Makes a weight that `weight_norm` computes a plain parameter again, with its present value."""
    return _detach(module, name, _WeightNorm, "weight norm")


def spectral_norm(
    module: M, name: str = "weight", n_power_iterations: int = 1, eps: float = 1e-12, dim: int | None = None
) -> M:
    """Divides a parameter, as a matrix with the rows `dim`, by its largest singular value (Miyato et al., 2018).

    In training, each read of the weight first improves the estimate of that value. `dim` defaults to the outputs'.
    """
    if n_power_iterations < 1:
        raise ValueError(f"n_power_iterations must be positive, not {n_power_iterations}")
    weight = _parameter(module, name)
    if dim is None:
        dim = 1 if getattr(module, "transposed", False) else 0
    return _attach(module, name, _SpectralNorm(weight, _Spectrum(weight, n_power_iterations, eps, dim)))


def remove_spectral_norm(module: M, name: str = "weight") -> M:
    """Makes a weight that `spectral_norm` computes a plain parameter again, with its present value."""
    return _detach(module, name, _SpectralNorm, "spectral norm")
