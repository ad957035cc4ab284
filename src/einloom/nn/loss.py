"""Losses and distances as layers."""

from __future__ import annotations

from einloom.nn import functional as F
from einloom.nn.stateless import Stateless

__all__ = [
    "BCELoss", "BCEWithLogitsLoss", "CTCLoss", "CosineEmbeddingLoss", "CosineSimilarity", "CrossEntropyLoss",
    "GaussianNLLLoss", "HingeEmbeddingLoss", "HuberLoss", "KLDivLoss", "L1Loss", "MSELoss", "MarginRankingLoss",
    "MultiLabelMarginLoss", "MultiLabelSoftMarginLoss", "MultiMarginLoss", "NLLLoss", "PairwiseDistance",
    "PoissonNLLLoss", "SmoothL1Loss", "SoftMarginLoss", "TripletMarginLoss",
]  # fmt: skip


class _OfPair(Stateless):
    inputs = 2


class _OfTriple(Stateless):
    inputs = 3


class BCELoss(_OfPair):
    """`functional.binary_cross_entropy` as a layer."""

    function = F.binary_cross_entropy


class BCEWithLogitsLoss(_OfPair):
    """`functional.binary_cross_entropy_with_logits` as a layer."""

    function = F.binary_cross_entropy_with_logits


class CrossEntropyLoss(_OfPair):
    """`functional.cross_entropy` as a layer."""

    function = F.cross_entropy


class HingeEmbeddingLoss(_OfPair):
    """`functional.hinge_embedding_loss` as a layer."""

    function = F.hinge_embedding_loss


class HuberLoss(_OfPair):
    """`functional.huber_loss` as a layer."""

    function = F.huber_loss


class KLDivLoss(_OfPair):
    """`functional.kl_div` as a layer."""

    function = F.kl_div


class L1Loss(_OfPair):
    """`functional.l1_loss` as a layer."""

    function = F.l1_loss


class MSELoss(_OfPair):
    """`functional.mse_loss` as a layer."""

    function = F.mse_loss


class MultiLabelSoftMarginLoss(_OfPair):
    """`functional.multilabel_soft_margin_loss` as a layer."""

    function = F.multilabel_soft_margin_loss


class MultiMarginLoss(_OfPair):
    """`functional.multi_margin_loss` as a layer."""

    function = F.multi_margin_loss


class NLLLoss(_OfPair):
    """`functional.nll_loss` as a layer."""

    function = F.nll_loss


class PoissonNLLLoss(_OfPair):
    """`functional.poisson_nll_loss` as a layer."""

    function = F.poisson_nll_loss


class SmoothL1Loss(_OfPair):
    """`functional.smooth_l1_loss` as a layer."""

    function = F.smooth_l1_loss


class SoftMarginLoss(_OfPair):
    """`functional.soft_margin_loss` as a layer."""

    function = F.soft_margin_loss


class CosineSimilarity(_OfPair):
    """`functional.cosine_similarity` as a layer."""

    function = F.cosine_similarity


class PairwiseDistance(_OfPair):
    """`functional.pairwise_distance` as a layer."""

    function = F.pairwise_distance


class CosineEmbeddingLoss(_OfTriple):
    """`functional.cosine_embedding_loss` as a layer."""

    function = F.cosine_embedding_loss


class GaussianNLLLoss(_OfTriple):
    """`functional.gaussian_nll_loss` as a layer."""

    function = F.gaussian_nll_loss


class MarginRankingLoss(_OfTriple):
    """`functional.margin_ranking_loss` as a layer."""

    function = F.margin_ranking_loss


class TripletMarginLoss(_OfTriple):
    """`functional.triplet_margin_loss` as a layer."""

    function = F.triplet_margin_loss


class MultiLabelMarginLoss(_OfPair):
    """`functional.multilabel_margin_loss` as a layer."""

    function = F.multilabel_margin_loss


class CTCLoss(Stateless):
    """`functional.ctc_loss` as a layer."""

    function = F.ctc_loss
    inputs = 4
