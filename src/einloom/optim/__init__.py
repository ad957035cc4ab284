"""Optimisers."""

from einloom.optim.optimizer import Optimizer
from einloom.optim.rules import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]
