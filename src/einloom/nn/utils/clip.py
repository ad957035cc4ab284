"""Clipping of gradients. These functions take what `einloom.grad` returns, and change it in place."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from einloom.core import tree
from einloom.core.convert import operand
from einloom.core.formula import element, refuse
from einloom.core.kind import stored
from einloom.core.operators import operator
from einloom.core.tensor import NO_TAPE, Tensor, TraceError
from einloom.nn.parameter import Parameter
from einloom.ops.create import zeros
from einloom.ops.join import stack
from einloom.ops.norm import norm


def _listed(tensors: Any) -> list[Tensor]:
    whole = list(tensors) if isinstance(tensors, Iterator | type({}.values())) else tensors
    return [operand(leaf) for leaf in tree.leaves(stored(whole)) if leaf is not None]


def _gradients(grads: Any) -> list[Tensor]:
    found = _listed(grads)
    if any(isinstance(each, Parameter) for each in found):
        raise TraceError(f"pass the gradients to clip, not the parameters: {NO_TAPE}")
    return found


@operator
def _total_norm(tensors: list[Tensor], norm_type: float, must_be_finite: bool) -> Tensor:
    norms = [norm(each.to(each.dtype.compute), norm_type) for each in tensors if each.numel()]
    total = norm(stack(norms), norm_type) if norms else zeros(())
    if must_be_finite:
        refuse(element(~total.isfinite(), ()), RuntimeError("the total norm of the gradients is not finite"))
    return total


def get_total_norm(tensors: Any, norm_type: float = 2.0, error_if_nonfinite: bool = False) -> Tensor:
    """The norm of all the tensors' elements together."""
    return _total_norm(_listed(tensors), float(norm_type), error_if_nonfinite)


@operator
def _scale(gradients: list[Tensor], total: Tensor, max_norm: float) -> None:
    factor = (max_norm / (total + 1e-6)).clamp(max=1)
    for gradient, scaled in [(each, each * factor) for each in gradients]:  # a tensor may be listed twice
        gradient.copy_(scaled)


def clip_grad_norm_(grads: Any, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False) -> Tensor:
    """Scales gradients down until their norm, taken together, is at most `max_norm`. Returns the norm before."""
    if not max_norm >= 0:
        raise ValueError(f"max_norm must not be negative, not {max_norm}")
    gradients = _gradients(grads)
    total = get_total_norm(gradients, norm_type, error_if_nonfinite)
    _scale(gradients, total, max_norm)
    return total


@operator
def _clamp(gradients: list[Tensor], bound: float) -> None:
    for gradient in gradients:
        gradient.clamp_(-bound, bound)


def clip_grad_value_(grads: Any, clip_value: float) -> None:
    """Clamps every element of the gradients to ±`clip_value`."""
    if not clip_value >= 0:
        raise ValueError(f"clip_value must not be negative, not {clip_value}")
    _clamp(_gradients(grads), clip_value)
