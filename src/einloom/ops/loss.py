"""Loss functions."""

from __future__ import annotations

from einloom.core.convert import operand
from einloom.core.formula import element, node, wrap
from einloom.core.jit import operator
from einloom.core.tensor import Tensor
from einloom.ir import graph
from einloom.ir.dtype import int64
from einloom.ir.index import indices, make_axes
from einloom.ops.activation import log_softmax
from einloom.ops.create import to
from einloom.ops.pointwise import where
from einloom.ops.view import checked_index


def _reduced(losses: Tensor, reduction: str, total_weight: Tensor | None = None) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    if reduction == "mean":
        return losses.mean() if total_weight is None else losses.sum() / total_weight.sum()
    return losses.sum() if reduction == "sum" else losses


def _class_dim(input: Tensor, weight: Tensor | None) -> int:
    dim = min(1, input.ndim - 1)
    if dim < 0 or not input.dtype.is_floating_point:
        raise ValueError(
            f"the scores must be floating-point with a class dimension, not {input.dtype.name} {input.shape}"
        )
    if weight is not None and operand(weight).shape != (input.shape[dim],):
        raise ValueError(f"weights of shape {operand(weight).shape} do not fit {input.shape[dim]} classes")
    return dim


def _picked(scores: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The weighted, negated score of each target class, and its weight. Both are 0 for an ignored target."""
    dim = _class_dim(scores, weight)
    if target.shape != scores.shape[:dim] + scores.shape[dim + 1 :] or not target.dtype.is_integer:
        raise ValueError(
            f"scores of shape {scores.shape} need one integer class each, not {target.dtype.name} {target.shape}"
        )
    axes = make_axes(target.shape)
    index, label = indices(axes), element(target, indices(axes), int64)
    counts = label.ne(ignore_index)
    place = checked_index(counts.where(label, 0), axes, dim, scores.shape[dim], wraps=False)
    score = node(scores)[[*index[:dim], place, *index[dim:]]]
    factor = counts.cast(score.dtype) if weight is None else counts.where(element(weight, [place], scores.dtype), 0)
    return wrap(graph.formula(axes, counts.where(-score * factor, 0))), wrap(graph.formula(axes, factor))


@operator
def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The negated log-probability of each target class. Classes are dimension 1."""
    losses, weights = _picked(operand(input), operand(target), weight, ignore_index)
    return to(_reduced(losses, reduction, weights), operand(input).dtype)


@operator
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of logits against class numbers, or against probabilities. Classes are dimension 1."""
    input, target = operand(input), operand(target)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    dim = _class_dim(input, weight)
    scores = log_softmax(input, dim, input.dtype.compute)
    classes = scores.shape[dim]
    weighted = scores if weight is None else scores * operand(weight).reshape(classes, *[1] * (input.ndim - dim - 1))
    if target.shape == input.shape and target.dtype.is_floating_point:
        target = target * (1 - label_smoothing) + label_smoothing / max(classes, 1)
        # A class that is ruled out, and has no probability, costs nothing rather than 0 * inf.
        terms = where((target == 0) & weighted.isinf(), 0, weighted) * target
        return to(_reduced(-terms.sum(dim), reduction), input.dtype)
    losses, weights = _picked(scores, target, weight, ignore_index)
    if label_smoothing > 0:
        losses = losses * (1 - label_smoothing) - where(target != ignore_index, weighted.sum(dim), 0) * (
            label_smoothing / classes
        )
    return to(_reduced(losses, reduction, weights), input.dtype)


@operator
def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared difference."""
    return _reduced((operand(input) - target) ** 2, reduction)
