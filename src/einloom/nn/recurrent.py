"""Recurrent layers and cells, with PyTorch's names, arguments and parameter names. `input_size` may be None."""

from __future__ import annotations

from typing import Any

from einloom.core.convert import operand
from einloom.core.tensor import Tensor
from einloom.nn.module import Module
from einloom.nn.parameter import declared, fan_in_uniform, infer, restart, size_of
from einloom.nn.utils.rnn import PackedSequence
from einloom.ops.create import zeros
from einloom.ops.random import check_probability
from einloom.ops.recurrent import CELLS, State, cell, recurrence

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]

_USUAL = {"proj_size": 0, "num_layers": 1, "bias": True, "batch_first": False, "dropout": 0, "bidirectional": False}


class _Recurrent(Module):
    kind: str

    def __init__(
        self,
        hidden_size: int,
        bias: bool,
        device: Any,
        dtype: Any,
        input_sizes: dict[str, int | None],
        proj_size: int = 0,
    ) -> None:
        """`input_sizes` has an entry for each layer and direction, under the suffix of its parameters' names."""
        super().__init__()
        if hidden_size < 1 or not input_sizes:
            raise ValueError("a recurrent layer needs a positive hidden size and number of layers")
        if proj_size and not (self.kind == "lstm" and 0 < proj_size < hidden_size):
            raise ValueError(f"proj_size is for an LSTM, and must be from 0 to under {hidden_size}, not {proj_size}")
        self.hidden_size, self.bias, self.proj_size = hidden_size, bias, proj_size
        rows, names = CELLS[self.kind].gates * hidden_size, []
        for suffix, size in input_sizes.items():
            shapes: dict[str, tuple[int | None, ...]]
            shapes = {"weight_ih": (rows, size), "weight_hh": (rows, proj_size or hidden_size)}
            if bias:
                shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
            if proj_size:
                shapes |= {"weight_hr": (proj_size, hidden_size)}
            for name, shape in shapes.items():
                setattr(self, name + suffix, declared(shape, fan_in=hidden_size, device=device, dtype=dtype))
                names.append(name + suffix)
        self._weight_names = tuple(names)

    @property
    def input_size(self) -> int | None:
        return size_of(getattr(self, self._weight_names[0]), 1)

    def reset_parameters(self) -> None:
        restart(fan_in_uniform, self.hidden_size, *self._weights())

    def _infer(self, input: Tensor) -> None:
        if input.shape:
            infer(input.shape[-1], self.hidden_size, *map(vars(self).get, self._weight_names))

    def _weights(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._weight_names]

    def _initial(self, hx: Any, *shape: int) -> State:
        if hx is None:
            like, widths = self._weights()[0], (self.proj_size or self.hidden_size, self.hidden_size)
            blank = {width: zeros(*shape, width, dtype=like.dtype, device=like.device) for width in set(widths)}
            return tuple(blank[width] for width in widths[: CELLS[self.kind].states])
        return tuple(map(operand, hx if isinstance(hx, tuple | list) else [hx]))

    def extra_repr(self) -> str:
        changed = [name for name, usual in _USUAL.items() if getattr(self, name, usual) != usual]
        return f"{self.input_size}, {self.hidden_size}" + "".join(f", {n}={getattr(self, n)}" for n in changed)


def _nonlinearity(name: str) -> str:
    if name not in ("tanh", "relu"):
        raise ValueError(f"the nonlinearity must be 'tanh' or 'relu', not {name!r}")
    return name


class _Cell(_Recurrent):
    def __init__(
        self, input_size: int | None, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(hidden_size, bias, device, dtype, {"": input_size})

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        self._infer(input)
        state = cell(self.kind, input, self._initial(hx, *input.shape[:-1]), self._weights())
        return state if len(state) > 1 else state[0]


class RNNCell(_Cell):
    """One step of an Elman network."""

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.kind = self.nonlinearity = _nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)


class LSTMCell(_Cell):
    """One step of a long short-term memory. Its state is a pair `(h, c)`."""

    kind = "lstm"


class GRUCell(_Cell):
    """One step of a gated recurrent unit."""

    kind = "gru"


class _Layers(_Recurrent):
    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        check_probability(dropout)
        suffixes = ("", "_reverse")[: 1 + bidirectional]
        sizes = {
            f"_l{n}{suffix}": (proj_size or hidden_size) * len(suffixes) if n else input_size
            for n in range(num_layers)
            for suffix in suffixes
        }
        super().__init__(hidden_size, bias, device, dtype, sizes, proj_size)
        self.num_layers, self.bidirectional = num_layers, bidirectional
        self.batch_first, self.dropout = batch_first, dropout

    def flatten_parameters(self) -> None:
        """Does nothing: the weights need not be in one block of memory."""

    def _run(
        self, input: Tensor, state: State, batch_first: bool = False, batch_sizes: tuple[int, ...] = ()
    ) -> tuple[Tensor, State]:
        settings = self.num_layers, self.bidirectional, batch_first, self.dropout if self.training else 0
        return recurrence(self.kind, input, state, self._weights(), *settings, batch_sizes)

    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        self._infer(input.data if isinstance(input, PackedSequence) else input)
        count = self.num_layers * (1 + self.bidirectional)
        output: Any
        if isinstance(input, PackedSequence):
            state = _reordered(self._initial(hx, count, input.batch_sizes[0]), input.sorted_indices)
            data, state = self._run(input.data, state, batch_sizes=input.batch_sizes)
            output, state = input._replace(data=data), _reordered(state, input.unsorted_indices)
        elif input.ndim == 2:
            state = tuple(each[:, None] for each in self._initial(hx, count))
            output, state = self._run(operand(input)[:, None], state)
            output, state = output[:, 0], tuple(each[:, 0] for each in state)
        else:
            state = self._initial(hx, count, input.shape[0 if self.batch_first else 1])
            output, state = self._run(input, state, self.batch_first)
        return output, state if len(state) > 1 else state[0]


def _reordered(state: State, order: Tensor | None) -> State:
    return state if order is None else tuple(each.index_select(1, order) for each in state)


class RNN(_Layers):
    """Layers of an Elman network. Calling it gives the outputs and the final state."""

    def __init__(
        self,
        input_size: int | None,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.kind = self.nonlinearity = _nonlinearity(nonlinearity)
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)


class LSTM(_Layers):
    """Layers of long short-term memory. Calling it gives the outputs and the final `(h, c)`.

    With `proj_size`, a matrix takes `h`, and so the outputs, down to that size at each step.
    """

    kind = "lstm"


class GRU(_Layers):
    """Layers of gated recurrent units. Calling it gives the outputs and the final state."""

    kind = "gru"
