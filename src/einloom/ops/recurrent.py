"""Recurrent cells and layers, and packed sequences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from einloom.core.control import scan
from einloom.core.convert import operand
from einloom.core.formula import known, table
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ops.activation import relu, sigmoid
from einloom.ops.join import cat, stack
from einloom.ops.linalg import linear
from einloom.ops.pointwise import add, tanh, where
from einloom.ops.random import Generator, dropout
from einloom.runtime.buffers import Array

State = tuple[Tensor, ...]  # the hidden state, and for an LSTM the cell state too


def _lstm(given: Tensor, recurrent: Tensor, state: State) -> State:
    admit, keep, candidate, emit = (given + recurrent).chunk(4, -1)
    cell = sigmoid(keep) * state[-1] + sigmoid(admit) * tanh(candidate)
    return sigmoid(emit) * tanh(cell), cell


def _gru(given: Tensor, recurrent: Tensor, state: State) -> State:
    (reset, update, new), (own_reset, own_update, own_new) = given.chunk(3, -1), recurrent.chunk(3, -1)
    candidate = tanh(new + sigmoid(reset + own_reset) * own_new)
    return (candidate + sigmoid(update + own_update) * (state[0] - candidate),)


class Cell(NamedTuple):
    """`step` takes the gates' terms from the input and from the hidden state, and gives the next state."""

    gates: int
    states: int
    step: Callable[[Tensor, Tensor, State], State]


CELLS = {  # in the order of MIOpen's modes
    "relu": Cell(1, 1, lambda given, recurrent, state: (relu(add(given, recurrent)),)),
    "tanh": Cell(1, 1, lambda given, recurrent, state: (tanh(add(given, recurrent)),)),
    "lstm": Cell(4, 2, _lstm),
    "gru": Cell(3, 1, _gru),
}


@operator
def cell(kind: str, input: Tensor, state: State, weights: Sequence[Tensor]) -> State:
    """One step. `weights` are those for the input and for the hidden state, then their biases if any, and last, if
    there is one, the matrix that projects the new hidden state."""
    for_input, for_hidden, *others = weights
    projection = others.pop() if len(others) % 2 else None
    input_bias, hidden_bias = others or (None, None)
    widths = for_hidden.shape[-1], len(for_hidden) // CELLS[kind].gates
    wanted, given = [(*input.shape[:-1], width) for width in widths[: CELLS[kind].states]], [x.shape for x in state]
    if given != wanted:
        raise ValueError(f"expected {len(wanted)} state(s) of shape {' and '.join(map(str, wanted))}, not {given}")
    terms = linear(input, for_input, input_bias), linear(state[0], for_hidden, hidden_bias)
    hidden, *rest = CELLS[kind].step(*terms, state)
    return hidden if projection is None else linear(hidden, projection), *rest


def _sweep(
    kind: str, inputs: Tensor, state: State, weights: Sequence[Tensor], present: Tensor | None, reverse: bool
) -> tuple[State, Tensor]:
    def step(old: State, row: tuple[Tensor, Tensor | None]) -> tuple[State, Tensor]:
        new = cell(kind, row[0], old, weights)
        if row[1] is not None:  # outside its sequence, a sample keeps its state
            new = tuple(where(row[1][:, None], *pair) for pair in zip(new, old))
        return new, new[0]

    return scan(step, state, (inputs, present), reverse)


def presence(batch_sizes: Sequence[int]) -> Array:
    """For each step and sample, whether the sample's sequence is still going."""
    sizes = np.array(batch_sizes)
    if not len(sizes) or sizes[-1] < 1 or (np.diff(sizes) > 0).any():
        raise ValueError(
            f"the batch sizes of a packed sequence must be positive and never grow, not {list(batch_sizes)}"
        )
    return np.arange(sizes[0]) < sizes[:, None]


@operator
def unpacked(data: Tensor, batch_sizes: Sequence[int], padding_value: float = 0.0) -> Tensor:
    """Packed rows as `(steps, batch, ...)`."""
    present = presence(batch_sizes)
    if present.sum() != len(data):
        raise ValueError(f"the batch sizes add up to {present.sum()}, but there are {len(data)} packed rows")
    rows = data[table(present.cumsum().reshape(present.shape) - 1)]
    return rows.masked_fill(table(~present.reshape(*present.shape, *[1] * (data.ndim - 1))), padding_value)


@operator
def packed(padded: Tensor, batch_sizes: Sequence[int]) -> Tensor:
    """The inverse of `unpacked`."""
    return padded[tuple(map(table, np.nonzero(presence(batch_sizes))))]


def batch_sizes_of(lengths: Any, padded: Tensor) -> tuple[int, ...]:
    """How many of the sequences in `(steps, batch, ...)`, which are sorted longest first, reach each step."""
    found = known(lengths, "the size of a packed sequence") if isinstance(lengths, Tensor) else np.asarray(lengths)
    if found.shape != padded.shape[1:2] or not found.size or found.min() < 1 or found.max() > len(padded):
        raise ValueError(
            f"expected a length from 1 to {len(padded)} for each of {padded.shape[1]} sequences, not {found.tolist()}"
        )
    if (np.diff(found.astype(np.int64)) > 0).any():
        raise ValueError("the lengths must be sorted longest first; pass enforce_sorted=False to have that done")
    return tuple((found > np.arange(found[0])[:, None]).sum(1).tolist())


@operator
def recurrence(
    kind: str,
    input: Tensor,
    initial: State,
    weights: Sequence[Tensor],
    layers: int,
    bidirectional: bool = False,
    batch_first: bool = False,
    dropout_p: float = 0.0,
    batch_sizes: Sequence[int] = (),
    generator: Generator | None = None,
) -> tuple[Tensor, State]:
    """The outputs of a stack of recurrent layers, and the final states. With `batch_sizes`, the input is packed.

    `weights` lists what `cell` takes for each layer and direction in turn.
    """
    x, directions = operand(input), 1 + bidirectional
    count, spare = divmod(len(weights), max(layers * directions, 1))
    if x.ndim != (2 if batch_sizes else 3) or spare or not 2 <= count <= 5:
        raise ValueError(
            f"{layers * directions} layers and directions do not fit shape {x.shape} and {len(weights)} weights"
        )
    if any(each.shape[:1] != (layers * directions,) for each in initial):
        raise ValueError(
            f"expected {layers * directions} initial states, not shapes {[each.shape for each in initial]}"
        )
    x = unpacked(x, batch_sizes) if batch_sizes else x.transpose(0, 1) if batch_first else x
    present, finals = table(presence(batch_sizes)) if batch_sizes else None, []
    for layer in range(layers):
        x, outputs = dropout(x, dropout_p, layer > 0, generator=generator), []
        for place in range(layer * directions, (layer + 1) * directions):
            state, own = tuple(each[place] for each in initial), weights[place * count : (place + 1) * count]
            state, output = _sweep(kind, x, state, own, present, reverse=place % directions == 1)
            finals.append(state)
            outputs.append(output)
        x = cat(outputs, -1)
    x = packed(x, batch_sizes) if batch_sizes else x.transpose(0, 1) if batch_first else x
    return x, tuple(stack(each) for each in zip(*finals))
