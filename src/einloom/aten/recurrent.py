"""ATen's recurrent operators. A backward one runs the forward formula again, from what its workspace holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einloom.aten.packet import Packet, Table, formula, numbered
from einloom.core import tree
from einloom.core.autodiff import vjp
from einloom.core.operators import eager_operator
from einloom.core.tensor import Tensor
from einloom.ir.dtype import uint64
from einloom.ops.create import tensor, zeros, zeros_like
from einloom.ops.join import cat
from einloom.ops.random import Generator, fresh_key
from einloom.ops.recurrent import CELLS, batch_sizes_of, packed, recurrence


def _gradients(function: Any, primals: Sequence[Any], cotangents: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """A cotangent of None is zero."""
    results, pullback = vjp(function, *primals)
    filled = [zeros_like(result) if each is None else each for result, each in zip(tree.leaves(results), cotangents)]
    return pullback(tree.refill(results, filled))


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    input_gates: Tensor, hidden_gates: Tensor, cx: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, ...]:
    given, recurrent = _biased(input_gates, input_bias), _biased(hidden_gates, hidden_bias)
    return *CELLS["lstm"].step(given, recurrent, (cx,)), given + recurrent


def _lstm_cell_backward(
    grad_hy: Any, grad_cy: Any, cx: Tensor, cy: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Any, ...]:
    gates, cell = _gradients(
        lambda gates, cx: CELLS["lstm"].step(gates, zeros(()), (cx,)), (workspace, cx), (grad_hy, grad_cy)
    )
    return gates, cell, gates.sum(0) if has_bias else None


def _gru_cell(
    input_gates: Tensor, hidden_gates: Tensor, hx: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> tuple[Tensor, ...]:
    given, recurrent = _biased(input_gates, input_bias), _biased(hidden_gates, hidden_bias)
    return *CELLS["gru"].step(given, recurrent, (hx,)), cat([given, recurrent, hx], -1)


def _gru_cell_backward(grad_hy: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Any, ...]:
    saved = workspace.split(3 * grad_hy.shape[-1], -1)
    found = _gradients(lambda given, recurrent, hx: CELLS["gru"].step(given, recurrent, (hx,)), saved, [grad_hy])
    return *found, *(each.sum(0) if has_bias else None for each in found[:2])


def _seed(dropout: float, train: bool) -> Tensor:
    """The state of a generator of its own, from which the backward pass draws the same masks."""
    if not (train and dropout > 0):
        return zeros(2, dtype=uint64)
    words = fresh_key().to(uint64)
    return (words[:2] << 32) | words[2:]


def _layers(
    seed: Tensor,
    kind: str,
    layers: int,
    bidirectional: bool,
    batch_first: bool,
    dropout: float,
    train: bool,
    batch_sizes: Sequence[int] = (),
) -> Any:
    def run(input: Tensor, initial: Sequence[Tensor], weights: Sequence[Tensor]) -> Any:
        generator = Generator(0)
        generator.set_state(seed)
        return recurrence(
            kind,
            input,
            tuple(initial),
            weights,
            layers,
            bidirectional,
            batch_first,
            dropout * train,
            batch_sizes,
            generator,
        )

    return run


def _lstm_mps(
    input: Tensor,
    hx: Any,
    params: Any,
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    seed = _seed(dropout, train)
    output, state = _layers(seed, "lstm", num_layers, bidirectional, batch_first, dropout, train)(input, hx, params)
    return output, *state, seed, zeros(0), zeros(0)


def _lstm_mps_backward(
    grad_y: Any,
    grad_hy: Any,
    grad_cy: Any,
    z_state: Tensor,
    cell_state_fwd: Tensor,
    input: Tensor,
    layersOutputs: Tensor,
    hx: Any,
    params: Any,
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Any, ...]:
    run = _layers(z_state, "lstm", num_layers, bidirectional, batch_first, dropout, train)
    return _gradients(run, (input, list(hx), list(params)), (grad_y, grad_hy, grad_cy))


def _miopen_kind(mode: int) -> str:
    if mode not in range(len(CELLS)):
        raise ValueError(f"mode must number one of {list(CELLS)}, not {mode}")
    return list(CELLS)[mode]


def _miopen_rnn(
    input: Tensor,
    weight: Any,
    weight_stride0: int,
    hx: Tensor,
    cx: Any,
    mode: int,
    hidden_size: int,
    num_layers: int,
    batch_first: bool,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_sizes: Sequence[int],
    dropout_state: Any,
) -> tuple[Tensor, ...]:
    seed, kind = _seed(dropout, train), _miopen_kind(mode)
    run = _layers(seed, kind, num_layers, bidirectional, batch_first, dropout, train, batch_sizes)
    output, state = run(input, (hx, cx)[: CELLS[kind].states], weight)
    return output, *(*state, zeros(0))[:2], seed, zeros(0)


def _miopen_rnn_backward(
    input: Tensor,
    weight: Any,
    weight_stride0: int,
    weight_buf: Tensor,
    hx: Tensor,
    cx: Any,
    output: Tensor,
    grad_output: Any,
    grad_hy: Any,
    grad_cy: Any,
    mode: int,
    hidden_size: int,
    num_layers: int,
    batch_first: bool,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_sizes: Sequence[int],
    dropout_state: Any,
    reserve: Tensor,
    output_mask: Sequence[bool],
) -> tuple[Any, ...]:
    kind = _miopen_kind(mode)
    run = _layers(reserve, kind, num_layers, bidirectional, batch_first, dropout, train, batch_sizes)
    by_input, by_state, by_weight = _gradients(
        run, (input, (hx, cx)[: CELLS[kind].states], list(weight)), (grad_output, grad_hy, grad_cy)
    )
    found = (by_input, *(*by_state, None)[:2], by_weight)
    return tuple(each if wanted else None for each, wanted in zip(found, output_mask))


def _pack(input: Tensor, lengths: Any, batch_first: bool) -> tuple[Tensor, Tensor]:
    padded = input.transpose(0, 1) if batch_first else input
    sizes = batch_sizes_of(lengths, padded)
    return packed(padded, sizes), tensor(sizes)


RNN: Table = {
    "_thnn_fused_lstm_cell": formula(_lstm_cell, *numbered(3)),
    "_thnn_fused_lstm_cell_backward_impl": formula(_lstm_cell_backward, *numbered(3)),
    "_thnn_fused_gru_cell": formula(_gru_cell, *numbered(2)),
    "_thnn_fused_gru_cell_backward": formula(_gru_cell_backward, *numbered(5)),
    "_lstm_mps": formula(_lstm_mps, *numbered(6)),
    "lstm_mps_backward": formula(_lstm_mps_backward, *numbered(3)),
    "miopen_rnn": formula(_miopen_rnn, *numbered(5)),
    "miopen_rnn_backward": formula(_miopen_rnn_backward, *numbered(4)),
    "_pack_padded_sequence": Packet(eager_operator(_pack), *numbered(2)),
}
