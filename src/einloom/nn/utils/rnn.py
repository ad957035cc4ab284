"""Batches of sequences of different lengths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from einloom.core.convert import operand
from einloom.core.formula import known
from einloom.core.tensor import Tensor
from einloom.ops.create import tensor
from einloom.ops.join import stack
from einloom.ops.pad import pad
from einloom.ops.recurrent import batch_sizes_of, packed, presence, unpacked

__all__ = ["PackedSequence", "pack_padded_sequence", "pack_sequence", "pad_packed_sequence", "pad_sequence"]


class PackedSequence(NamedTuple):
    """The rows of the sequences step by step, longest sequence first. `batch_sizes` is a tuple, since it is a shape."""

    data: Tensor
    batch_sizes: tuple[int, ...]
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, *args: Any, **kwargs: Any) -> PackedSequence:
        """The same sequences, with `Tensor.to` applied to their data."""
        data, orders = self.data.to(*args, **kwargs), (self.sorted_indices, self.unsorted_indices)
        return PackedSequence(
            data, self.batch_sizes, *(each if each is None else each.to(data.device) for each in orders)
        )


def pack_padded_sequence(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Packs a padded batch. Under `jit`, give the lengths as a list: they decide the size of the result."""
    padded = operand(input).transpose(0, 1) if batch_first else operand(input)
    if enforce_sorted:
        sizes = batch_sizes_of(lengths, padded)
        return PackedSequence(packed(padded, sizes), sizes)
    lengths = known(lengths, "the size of a packed sequence") if isinstance(lengths, Tensor) else np.asarray(lengths)
    order = np.argsort(-lengths.astype(np.int64), kind="stable")
    sizes = batch_sizes_of(lengths[order], padded)
    forth, back = (tensor(each, device=padded.device) for each in (order, np.argsort(order)))
    return PackedSequence(packed(padded[:, forth], sizes), sizes, forth, back)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The padded batch in its original order, and the lengths."""
    padded = unpacked(sequence.data, sequence.batch_sizes, padding_value)
    lengths = tensor(presence(sequence.batch_sizes).sum(0))
    if total_length is not None:
        if total_length < len(padded):
            raise ValueError(f"total_length {total_length} is less than the longest sequence, {len(padded)}")
        padded = _lengthened(padded, total_length, padding_value)
    if sequence.unsorted_indices is not None:
        padded, lengths = padded[:, sequence.unsorted_indices], lengths[sequence.unsorted_indices.cpu()]
    return padded.transpose(0, 1) if batch_first else padded, lengths


def _lengthened(sequence: Tensor, length: int, value: float, side: str = "right") -> Tensor:
    extra = length - len(sequence)
    return pad(sequence, [0, 0] * (sequence.ndim - 1) + ([extra, 0] if side == "left" else [0, extra]), value=value)


def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Stacks sequences, each padded to the longest at its end, or with "left" at its start."""
    if padding_side not in ("left", "right"):
        raise ValueError(f"padding_side must be 'left' or 'right', not {padding_side!r}")
    longest = max(map(len, sequences), default=0)
    rows = [_lengthened(operand(each), longest, padding_value, padding_side) for each in sequences]
    return stack(rows, 0 if batch_first else 1)


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Packs a list of sequences."""
    return pack_padded_sequence(pad_sequence(sequences), list(map(len, sequences)), enforce_sorted=enforce_sorted)
