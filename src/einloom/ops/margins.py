"""Hinge losses, and the similarity and the distance that some of them compare."""

from __future__ import annotations

import math

from einloom.core.convert import operand
from einloom.core.formula import (
    broadcast_shapes,
)
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir.expr import Expr
from einloom.ops.cast import to
from einloom.ops.create import zeros_like
from einloom.ops.embedding import one_hot
from einloom.ops.loss import check_same_shape, class_dim, pointwise_loss, reduced
from einloom.ops.norm import norm
from einloom.ops.normalise import normalize
from einloom.ops.pointwise import where


def _hinge(x: Expr) -> Expr:
    return (x < 0).where(0, x)


@operator
def hinge_embedding_loss(input: Tensor, target: Tensor, margin: float = 1.0, *, reduction: str = "mean") -> Tensor:
    """`input` where the target is 1, and `max(0, margin - input)` where it is -1."""

    def formula(x: Expr, y: Expr, margin: Expr) -> Expr:
        return y.ne(-1).where(x, 0) + y.ne(1).where(_hinge(margin - x), 0)

    return pointwise_loss(formula, reduction, input, target, margin)


@operator
def margin_ranking_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    """`max(0, margin - target * (input1 - input2))`."""
    return pointwise_loss(
        lambda a, b, y, margin: _hinge(margin - y * (a - b)), reduction, input1, input2, target, margin
    )


@operator
def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """The hinge loss of the target's score against each other class, to the power `p`, averaged over the classes."""
    input, target = operand(input), operand(target)
    if p not in (1, 2) or input.ndim > 2:
        raise ValueError(f"multi_margin_loss takes p of 1 or 2 and at most a matrix, not {p} and {input.shape}")
    classes = input.shape[class_dim(input, weight)]
    if target.ndim > 1 or target.numel() != math.prod(input.shape[:-1]):
        raise ValueError(f"scores of shape {input.shape} need one class for each row, not shape {target.shape}")
    own = one_hot(target, classes) == 1
    hinges = (margin - where(own, input, 0).sum(-1, True) + input).relu() ** p
    losses = where(own, 0, hinges).mean(-1)
    return reduced(losses if weight is None else losses * operand(weight)[target], reduction)


@operator
def multilabel_margin_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The hinge loss of each target class against each other class. A row of `target` lists classes up to a -1."""
    check_same_shape(input, target)
    input, target = operand(input), operand(target)
    classes, listed = input.shape[-1], (target < 0).cumsum(-1) == 0
    labels = where(listed, target, 0)
    is_target = zeros_like(labels).scatter_add(-1, labels, to(listed, labels.dtype)) > 0
    hinges = (1 - input.gather(-1, labels)[..., None] + input[..., None, :]).relu()
    return reduced(where(listed[..., None] & ~is_target[..., None, :], hinges, 0).sum((-2, -1)) / classes, reduction)


@operator
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`. A length counts as at least `eps`."""
    shape = broadcast_shapes(operand(x1).shape, operand(x2).shape)
    a, b = (normalize(operand(x).expand(shape), 2, dim, eps) for x in (x1, x2))
    return (a * b).sum(dim)


@operator
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float = 0.0, *, reduction: str = "mean"
) -> Tensor:
    """`1 - cosine` where the target is 1, and `max(0, cosine - margin)` where it is -1."""

    def formula(cosine: Expr, y: Expr, margin: Expr) -> Expr:
        return y.eq(1).where(1 - cosine, 0) + y.eq(-1).where(_hinge(cosine - margin), 0)

    return pointwise_loss(formula, reduction, cosine_similarity(input1, input2, -1), target, margin)


@operator
def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The `p`-norm of `x1 - x2 + eps` along the last dimension."""
    return norm(operand(x1) - x2 + eps, p, -1, keepdim)


@operator
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Tensor:
    """How far the anchor is from being `margin` nearer to the positive example than to the negative one."""
    if not margin > 0:
        raise ValueError(f"margin must be positive, not {margin}")
    near, far = (pairwise_distance(anchor, other, p, eps) for other in (positive, negative))
    far = far.minimum(pairwise_distance(positive, negative, p, eps)) if swap else far
    return pointwise_loss(lambda near, far, margin: _hinge(margin + near - far), reduction, near, far, margin)
