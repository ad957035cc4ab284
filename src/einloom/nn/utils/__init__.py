"""Helpers for modules."""

from einloom.nn.utils import parametrizations, rnn
from einloom.nn.utils.clip import clip_grad_norm_, clip_grad_value_, get_total_norm
from einloom.nn.utils.parameters import parameters_to_vector, skip_init, vector_to_parameters
from einloom.nn.utils.parametrizations import remove_spectral_norm, remove_weight_norm, spectral_norm, weight_norm

__all__ = [
    "clip_grad_norm_", "clip_grad_value_", "get_total_norm", "parameters_to_vector", "parametrizations",
    "remove_spectral_norm", "remove_weight_norm", "rnn", "skip_init", "spectral_norm", "vector_to_parameters",
    "weight_norm",
]  # fmt: skip
