"""Likelihood and regression losses, and how any loss is reduced."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from einloom.core.convert import operand
from einloom.core.formula import (
    element,
    elementwise,
    floating,
    node,
    refuse,
    result_type,
    wrap,
)
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir import graph
from einloom.ir.dtype import int64
from einloom.ir.expr import Expr
from einloom.ir.index import indices, make_axes
from einloom.ops.activation import soft_relu
from einloom.ops.cast import to
from einloom.ops.pointwise import where
from einloom.ops.positions import checked_index
from einloom.ops.softmax import log_softmax


def reduced(losses: Tensor, reduction: str, total_weight: Tensor | None = None) -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    if reduction == "mean":
        return losses.mean() if total_weight is None else losses.sum() / total_weight.sum()
    return losses.sum() if reduction == "sum" else losses


def class_dim(input: Tensor, weight: Tensor | None) -> int:
    dim = min(1, input.ndim - 1)
    if dim < 0 or not input.dtype.is_floating_point:
        raise ValueError(
            f"the scores must be floating-point with a class dimension, not {input.dtype.name} {input.shape}"
        )
    if weight is not None and operand(weight).shape != (input.shape[dim],):
        raise ValueError(f"weights of shape {operand(weight).shape} do not fit {input.shape[dim]} classes")
    return dim


def picked_scores(scores: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The weighted, negated score of each target class, and its weight. Both are 0 for an ignored target."""
    dim = class_dim(scores, weight)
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
    losses, weights = picked_scores(operand(input), operand(target), weight, ignore_index)
    return to(reduced(losses, reduction, weights), operand(input).dtype)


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
    dim = class_dim(input, weight)
    scores = log_softmax(input, dim, input.dtype.compute)
    classes = scores.shape[dim]
    weighted = scores if weight is None else scores * operand(weight).reshape(classes, *[1] * (input.ndim - dim - 1))
    if target.shape == input.shape and target.dtype.is_floating_point:
        target = target * (1 - label_smoothing) + label_smoothing / max(classes, 1)
        # A class that is ruled out, and has no probability, costs nothing rather than 0 * inf.
        terms = where((target == 0) & weighted.isinf(), 0, weighted) * target
        return to(reduced(-terms.sum(dim), reduction), input.dtype)
    losses, weights = picked_scores(scores, target, weight, ignore_index)
    if label_smoothing > 0:
        spread = where(target != ignore_index, weighted.sum(dim), 0) * (label_smoothing / classes)
        losses = losses * (1 - label_smoothing) - spread
    return to(reduced(losses, reduction, weights), input.dtype)


def pointwise_loss(
    function: Callable[..., Expr], reduction: str, input: Any, target: Any, *settings: Any, weight: Any = None
) -> Tensor:
    """A pointwise loss, reduced before it is rounded. As in PyTorch, a weighted mean divides by the count."""
    dtype = floating(result_type(input, target))
    losses = elementwise(function, to(operand(input), dtype.compute), target, *settings)
    return to(reduced(losses if weight is None else losses * weight, reduction), dtype)


def _weighted_mean(function: Callable[..., Expr], reduction: str, input: Any, target: Any, weight: Any) -> Tensor:
    if weight is None or reduction != "mean":
        return pointwise_loss(function, reduction, input, target, weight=weight)
    return pointwise_loss(function, "sum", input, target, weight=weight) / operand(weight).sum()


@operator
def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
    """The squared difference."""
    return _weighted_mean(lambda x, y: (x - y) * (x - y), reduction, input, target, weight)


@operator
def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None) -> Tensor:
    """The absolute difference."""
    return _weighted_mean(lambda x, y: abs(x - y), reduction, input, target, weight)


def _huber(x: Expr, y: Expr, delta: Expr) -> Expr:
    inner = (x - y < -delta).where(-delta, (x - y > delta).where(delta, x - y))
    return inner * (x - y - inner * 0.5)


@operator
def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """Half the squared difference up to `delta`, and a straight line beyond."""
    if not delta > 0:
        raise ValueError(f"delta must be positive, not {delta}")
    return pointwise_loss(_huber, reduction, input, target, delta, weight=weight)


@operator
def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """The Huber loss divided by its `delta`, here `beta`. At 0 it is `l1_loss`."""
    if not beta >= 0:
        raise ValueError(f"beta must not be negative, not {beta}")
    if beta == 0:
        return l1_loss(input, target, reduction=reduction)
    return pointwise_loss(lambda x, y, beta: _huber(x, y, beta) * (1 / beta), reduction, input, target, beta)


@operator
def soft_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """`log(1 + exp(-target * input))`."""
    return pointwise_loss(lambda x, y: soft_relu(-(x * y)), reduction, input, target)


def check_same_shape(input: Any, target: Any) -> None:
    if operand(input).shape != operand(target).shape:
        raise ValueError(
            f"a target of shape {operand(target).shape} does not match an input of shape {operand(input).shape}"
        )


@operator
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of probabilities. As in PyTorch, a logarithm counts as at least -100."""

    def formula(p: Expr, y: Expr) -> Expr:
        refuse((p < 0) | (p > 1), ValueError("binary_cross_entropy needs probabilities between 0 and 1"))
        yes = p.eq(0).where(-100, p.eq(0).where(1, p).apply("log").maximum(-100))
        return -y * yes - (1 - y) * p.eq(1).where(-100, (-p.eq(1).where(0, p)).apply("log1p"))

    check_same_shape(input, target)
    return pointwise_loss(formula, reduction, input, target, weight=weight)


@operator
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """The cross-entropy of `sigmoid(input)`, without overflow."""

    def formula(x: Expr, y: Expr, boost: Expr) -> Expr:
        # A certain and right prediction costs nothing, rather than 0 * inf.
        yes, no = ((share.eq(0) & z.eq(math.inf)).where(0, z) for share, z in ((y, -x), (1 - y, x)))
        shared = (x < 0).where(x, -x).apply("decay").apply("log1p_unit")
        return y * boost * ((x < 0).where(yes, 0) + shared) + (1 - y) * ((x < 0).where(0, no) + shared)

    check_same_shape(input, target)
    return pointwise_loss(formula, reduction, input, target, 1 if pos_weight is None else pos_weight, weight=weight)


@operator
def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """The Kullback-Leibler divergence from log-probabilities to `target`. "batchmean" divides the sum by the batch."""

    def formula(x: Expr, y: Expr) -> Expr:
        weight = y.apply("exp") if log_target else y
        return weight * weight.eq(0).where(0, (y if log_target else y.eq(0).where(1, y).apply("log")) - x)

    if reduction == "batchmean":
        return pointwise_loss(formula, "sum", input, target) / (operand(input).shape or (1,))[0]
    return pointwise_loss(formula, reduction, input, target)


@operator
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Tensor:
    """The negated log-likelihood of counts. With `full`, it includes Stirling's approximation of `log(target!)`."""

    def formula(x: Expr, y: Expr, eps: Expr) -> Expr:
        loss = x.apply("exp") - y * x if log_input else x - y * (x + eps).apply("log")
        large = (y > 1).where(y, 1)
        stirling = large * large.apply("log") - large + (large * (2 * math.pi)).apply("log") * 0.5
        return loss + (y > 1).where(stirling, 0) if full else loss

    return pointwise_loss(formula, reduction, input, target, eps)


@operator
def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """The negated log-likelihood of `target`, under normal distributions with means `input` and variances `var`."""

    def formula(x: Expr, y: Expr, given: Expr, eps: Expr) -> Expr:
        refuse(given < 0, ValueError("a variance must not be negative"))
        variance = given + (given.maximum(eps) - given).apply("detach")  # as in PyTorch, the floor passes gradients
        return (variance.apply("log") + (x - y) * (x - y) / variance + math.log(2 * math.pi) * full) * 0.5

    if isinstance(var, Tensor) and var.shape == operand(input).shape[:-1]:
        var = var[..., None]
    return pointwise_loss(formula, reduction, input, target, var, eps)


@operator
def multilabel_soft_margin_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """`binary_cross_entropy_with_logits`, averaged over the classes in the last dimension."""
    return reduced(binary_cross_entropy_with_logits(input, target, weight, reduction="none").mean(-1), reduction)
