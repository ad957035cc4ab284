"""Optimisers and learning-rate schedules."""

from einloom.optim import lr_scheduler
from einloom.optim.optimizer import Optimizer
from einloom.optim.rules import SGD, Adagrad, Adam, AdamW, RMSprop

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
