"""Dropout layers. They do nothing outside training."""

from __future__ import annotations

from einloom.nn import functional as F
from einloom.nn.stateless import Stateless
from einloom.ops.random import check_probability

__all__ = ["AlphaDropout", "Dropout", "Dropout1d", "Dropout2d", "Dropout3d"]


class _Dropout(Stateless):
    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        check_probability(p)
        super().__init__(p, inplace)


class Dropout(_Dropout):
    """`functional.dropout` as a layer."""

    function = F.dropout


class Dropout1d(_Dropout):
    """`functional.dropout1d` as a layer."""

    function = F.dropout1d


class Dropout2d(_Dropout):
    """`functional.dropout2d` as a layer."""

    function = F.dropout2d


class Dropout3d(_Dropout):
    """`functional.dropout3d` as a layer."""

    function = F.dropout3d


class AlphaDropout(_Dropout):
    """`functional.alpha_dropout` as a layer."""

    function = F.alpha_dropout
