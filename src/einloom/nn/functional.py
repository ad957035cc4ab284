"""The functions of `torch.nn.functional`."""

from einloom.ops.activation import (
    gelu,
    leaky_relu,
    log_softmax,
    relu,
    scaled_dot_product_attention,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from einloom.ops.linalg import linear
from einloom.ops.loss import cross_entropy, mse_loss, nll_loss
from einloom.ops.pointwise import tanh
from einloom.ops.random import dropout
from einloom.ops.window import (
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    conv1d,
    conv2d,
    conv3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)

__all__ = [
    "avg_pool1d", "avg_pool2d", "avg_pool3d", "conv1d", "conv2d", "conv3d", "cross_entropy", "dropout", "gelu",
    "leaky_relu", "linear", "log_softmax", "max_pool1d", "max_pool2d", "max_pool3d", "mse_loss", "nll_loss", "relu",
    "scaled_dot_product_attention", "sigmoid", "silu", "softmax", "softplus", "tanh",
]  # fmt: skip
