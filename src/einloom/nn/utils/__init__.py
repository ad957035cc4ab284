"""Helpers for modules."""

from einloom.nn.utils import parametrizations as parametrizations
from einloom.nn.utils import rnn as rnn
