"""Linear layers and embeddings."""

from __future__ import annotations

from functools import partial
from typing import Any, Self

from einloom.core.convert import operand
from einloom.core.tensor import Tensor
from einloom.ir.dtype import DType
from einloom.ir.graph import Shape
from einloom.nn import functional as F
from einloom.nn.module import Module
from einloom.nn.parameter import Parameter, declared, fan_in_uniform, infer, restart, size_of
from einloom.ops.random import randn

__all__ = ["Bilinear", "Embedding", "EmbeddingBag", "Identity", "Linear"]


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Linear(Module):
    """`input @ weight.T + bias`. If `in_features` is None, the first input sets it."""

    def __init__(
        self, in_features: int | None, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        new = partial(declared, fan_in=in_features, device=device, dtype=dtype)
        self.out_features = out_features
        self.weight = new((out_features, in_features))
        self.bias = new((out_features,)) if bias else None

    @property
    def in_features(self) -> int | None:
        return size_of(self.weight, 1)

    def reset_parameters(self) -> None:
        restart(fan_in_uniform, self.in_features, self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        input, weight = operand(input), self.weight
        if input.shape:
            infer(input.shape[-1], input.shape[-1], weight, self.bias)
        return F.linear(input, weight, self.bias)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"


class Bilinear(Module):
    """`input1 @ weight[k] @ input2 + bias[k]` for each output feature `k`."""

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        new = partial(declared, fan_in=in1_features, device=device, dtype=dtype)
        self.in1_features, self.in2_features, self.out_features = in1_features, in2_features, out_features
        self.weight = new((out_features, in1_features, in2_features))
        self.bias = new((out_features,)) if bias else None

    def reset_parameters(self) -> None:
        restart(fan_in_uniform, self.in1_features, self.weight, self.bias)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return F.bilinear(input1, input2, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{self.in1_features}, {self.in2_features}, {self.out_features}, bias={self.bias is not None}"


def _normal_rows(padding_idx: int | None, shape: Shape, fan_in: int, dtype: DType) -> Tensor:
    rows = randn(shape, dtype=dtype)
    if padding_idx is not None:
        rows[padding_idx] = 0
    return rows


class Embedding(Module):
    """A table of vectors, looked up by number. The row `padding_idx` starts as zeros, and gets no gradient.

    `functional.embedding` describes the other options.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        *,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx {padding_idx} is not one of {num_embeddings} rows")
        shape = num_embeddings, embedding_dim
        if _weight is not None and _weight.shape != shape:
            raise ValueError(f"a table of shape {_weight.shape} does not have shape {shape}")
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        start = partial(_normal_rows, padding_idx)
        self.weight = declared(shape, start, 1, device, dtype) if _weight is None else Parameter(_weight)

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, *args: Any, **options: Any) -> Self:
        """A layer over a given table, which is trained only without `freeze`. The rest goes to the constructor."""
        table = operand(embeddings)
        if table.ndim != 2:
            raise ValueError(f"the embeddings must be a matrix, not shape {table.shape}")
        options["_weight"] = table
        return cls(table.shape[0], table.shape[1], *args, **options).requires_grad_(not freeze)

    def reset_parameters(self) -> None:
        restart(partial(_normal_rows, self.padding_idx), 1, self.weight)

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq)

    def extra_repr(self) -> str:
        given = [name for name in ("padding_idx", "max_norm") if getattr(self, name) is not None]
        return f"{self.num_embeddings}, {self.embedding_dim}" + "".join(f", {n}={getattr(self, n)}" for n in given)


class EmbeddingBag(Embedding):
    """`functional.embedding_bag` over a table of its own."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, _weight
        super().__init__(num_embeddings, embedding_dim, *options, device=device, dtype=dtype)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        names = "max_norm", "norm_type", "scale_grad_by_freq", "mode", "include_last_offset", "padding_idx"
        options = {name: getattr(self, name) for name in names}
        return F.embedding_bag(input, self.weight, offsets, per_sample_weights=per_sample_weights, **options)
