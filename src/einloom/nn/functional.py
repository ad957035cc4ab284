"""The functions of `torch.nn.functional`."""

from functools import partial

from einloom.ops.activation import (
    celu,
    elu,
    gelu,
    glu,
    hardshrink,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    logsigmoid,
    mish,
    prelu,
    relu,
    relu6,
    rrelu,
    selu,
    sigmoid,
    silu,
    softmin,
    softplus,
    softshrink,
    softsign,
    tanhshrink,
    threshold,
)
from einloom.ops.alignment import ctc_loss
from einloom.ops.attention import cached_attention, scaled_dot_product_attention
from einloom.ops.batchnorm import batch_norm, instance_norm
from einloom.ops.conv import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from einloom.ops.dropout import alpha_dropout, dropout, dropout1d, dropout2d, dropout3d
from einloom.ops.embedding import embedding, embedding_bag, one_hot
from einloom.ops.interpolate import interpolate
from einloom.ops.linalg import bilinear, linear
from einloom.ops.loss import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    gaussian_nll_loss,
    huber_loss,
    kl_div,
    l1_loss,
    mse_loss,
    multilabel_soft_margin_loss,
    nll_loss,
    poisson_nll_loss,
    smooth_l1_loss,
    soft_margin_loss,
)
from einloom.ops.margins import (
    cosine_embedding_loss,
    cosine_similarity,
    hinge_embedding_loss,
    margin_ranking_loss,
    multi_margin_loss,
    multilabel_margin_loss,
    pairwise_distance,
    triplet_margin_loss,
)
from einloom.ops.norm import pdist
from einloom.ops.normalise import group_norm, layer_norm, local_response_norm, normalize, rms_norm
from einloom.ops.pad import pad
from einloom.ops.patches import fold, lp_pool1d, lp_pool2d, lp_pool3d, unfold
from einloom.ops.pointwise import tanh
from einloom.ops.pool import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    fractional_max_pool2d,
    fractional_max_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
    max_unpool1d,
    max_unpool2d,
    max_unpool3d,
)
from einloom.ops.shuffle import channel_shuffle, pixel_shuffle, pixel_unshuffle
from einloom.ops.softmax import log_softmax, softmax

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "adaptive_max_pool3d", "alpha_dropout", "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm", "bilinear",
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cached_attention", "celu", "celu_", "channel_shuffle",
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cosine_embedding_loss",
    "cosine_similarity", "cross_entropy", "ctc_loss", "dropout", "dropout1d", "dropout2d", "dropout3d", "elu", "elu_",
    "embedding", "embedding_bag", "fold", "fractional_max_pool2d", "fractional_max_pool3d", "gaussian_nll_loss", "gelu",
    "glu", "group_norm", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "hardtanh_", "hinge_embedding_loss",
    "huber_loss", "instance_norm", "interpolate", "kl_div", "l1_loss", "layer_norm", "leaky_relu", "leaky_relu_",
    "linear", "local_response_norm", "log_softmax", "logsigmoid", "lp_pool1d", "lp_pool2d", "lp_pool3d",
    "margin_ranking_loss", "max_pool1d", "max_pool2d", "max_pool3d", "max_unpool1d", "max_unpool2d", "max_unpool3d",
    "mish", "mse_loss", "multi_margin_loss", "multilabel_margin_loss", "multilabel_soft_margin_loss", "nll_loss",
    "normalize", "one_hot", "pad", "pairwise_distance", "pdist", "pixel_shuffle", "pixel_unshuffle", "poisson_nll_loss",
    "prelu", "relu", "relu6", "relu_", "rms_norm", "rrelu", "rrelu_", "scaled_dot_product_attention", "selu", "selu_",
    "sigmoid", "silu", "smooth_l1_loss", "soft_margin_loss", "softmax", "softmin", "softplus", "softshrink", "softsign",
    "tanh", "tanhshrink", "threshold", "threshold_", "triplet_margin_loss", "unfold",
]  # fmt: skip

celu_ = partial(celu, inplace=True)
"""`celu`, in place."""
elu_ = partial(elu, inplace=True)
"""`elu`, in place."""
hardtanh_ = partial(hardtanh, inplace=True)
"""`hardtanh`, in place."""
leaky_relu_ = partial(leaky_relu, inplace=True)
"""`leaky_relu`, in place."""
relu_ = partial(relu, inplace=True)
"""`relu`, in place."""
rrelu_ = partial(rrelu, inplace=True)
"""`rrelu`, in place."""
selu_ = partial(selu, inplace=True)
"""`selu`, in place."""
threshold_ = partial(threshold, inplace=True)
"""`threshold`, in place."""
