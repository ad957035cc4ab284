"""The rest of ATen's core set, which PyTorch decomposes its other operators into, and some that are better whole."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from einloom.aten.packet import Packet, Table, factory, formula, plain, transposed
from einloom.core.tensor import Tensor, axis_number
from einloom.ir.dtype import bool_, float64, uint8
from einloom.ops import (
    activation,
    create,
    cumulative,
    gather,
    index,
    join,
    linalg,
    logic,
    pointwise,
    random,
    reduce,
    samplers,
    scatter,
    sort,
    special,
    storage,
    view,
)
from einloom.ops.pad import pad

# These have ATen's names and argument orders already.
_ALIKE = {
    activation: "sigmoid silu",
    cumulative: "cummax cummin cumprod cumsum logcumsumexp",
    gather: "index_select topk",
    join: "cat stack",
    linalg: "bmm dot mm mv",
    logic: "eq ge gt isinf isnan le logical_and logical_not logical_or logical_xor lt ne",
    pointwise: """abs ceil clamp cos div erf exp expm1 floor floor_divide fmod log log1p log2 logaddexp maximum minimum
        neg pow reciprocal remainder rsqrt sign sin sqrt tanh trunc""",
    reduce: "amax amin argmax argmin logsumexp",
    samplers: "multinomial normal",
    scatter: "index_add index_copy scatter scatter_add scatter_reduce tril triu",
    sort: "nonzero",
    special: "acos acosh asin asinh atan atan2 atanh copysign cosh erfc exp2 fmax fmin hypot log10 sinh tan",
    storage: "as_strided",
    view: "detach diagonal permute select split split_with_sizes squeeze t transpose unfold",
}


def _add(self: Any, other: Any, alpha: Any = None, **out: Any) -> Tensor:
    return pointwise.add(self, other, alpha=alpha, **out)


def _round(self: Tensor, *, decimals: int = 0) -> Tensor:
    if not decimals:
        return pointwise.round(self)
    wide, scale = create.to(self, self.dtype.compute), 10.0 ** abs(decimals)
    return create.to((wide * scale).round() / scale if decimals > 0 else (wide / scale).round() * scale, self.dtype)


def _truth(function: Any) -> Packet:
    """In ATen's `any` and `all`, an empty list of dimensions reduces none."""
    return formula(
        lambda self, dim=None, keepdim=False: (
            function(self[None], 0) if dim in ((), []) else function(self, dim, keepdim)
        )
    )


def _slice(self: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    return self[(*[slice(None)] * axis_number(dim, self.ndim), slice(start, end, step))]


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """ATen takes uint8 for a mask, and beside other tensors does not take a 0-d one for an integer."""
    picks = [each if each is None or each.dtype is not uint8 else create.to(each, bool_) for each in indices]
    if any(each is not None and each.shape for each in picks):
        picks = [
            each[None] if each is not None and not each.shape and each.dtype is not bool_ else each for each in picks
        ]
    return tuple(slice(None) if each is None else each for each in picks)


def _index(self: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return self[_key(indices)].clone()


def _index_put(self: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    if not accumulate:
        result = self.clone()
        result[_key(indices)] = values
        return result
    places = _index(create.arange(self.numel()).reshape(self.shape), indices)
    values = create.zeros_like(places, dtype=self.dtype).copy_(values)
    if self.is_floating_point():  # the transpose of a read moves whole rows
        return self + transposed(values, _index, self.shape, indices)
    return scatter.put(self, places, values, True)


def _empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    span = 1 + sum((each - 1) * step for each, step in zip(size, stride)) if math.prod(size) else 0
    return storage.as_strided(create.empty(span, **options), size, stride)


def _empty(size: Sequence[int], memory_format: Any = None, **options: Any) -> Tensor:
    return create.to(create.empty(size, **options), memory_format=memory_format)


def _bernoulli(self: Tensor, p: Any = None, *, generator: Any = None) -> Tensor:
    chance = self if p is None else create.zeros_like(self, dtype=float64).copy_(p)
    return create.to(samplers.bernoulli(chance, generator=generator), self.dtype)


def _filled(fill: Any) -> Packet:
    """The form of an in-place operator that leaves its input alone."""
    return formula(lambda self, *args, **named: fill(create.empty_like(self), *args, **named))


CORE: Table = {
    **{name: Packet(getattr(module, name)) for module, names in _ALIKE.items() for name in names.split()},
    **{name: factory(getattr(create, name)) for name in ("arange", "full")},
    **{name: factory(getattr(create, name), preserves=True) for name in ("empty_like", "full_like")},
    "add": Packet(_add),
    "alias": plain(lambda self: view.expand(self, self.shape)),
    "all": _truth(reduce.all),
    "any": _truth(reduce.any),
    "bernoulli": formula(_bernoulli),
    "constant_pad_nd": formula(lambda self, pad_, value=0: pad(self, pad_, "constant", value)),
    "copy": formula(lambda self, src, non_blocking=False: create.empty_like(self).copy_(src)),
    "copy_": Packet(lambda self, src, non_blocking=False: self.copy_(src)),
    "empty": factory(_empty),
    "empty_permuted": factory(
        lambda size, physical_layout, **options: create.empty(
            [size[dim] for dim in physical_layout], **options
        ).movedim(list(range(len(size))), physical_layout)
    ),
    "empty_strided": factory(_empty_strided),
    "expand": plain(lambda self, size, implicit=False: view.expand(self, size)),
    "fill": _filled(index.copy_),
    "gather": formula(lambda *args, sparse_grad=False: gather.gather(*args)),
    "index": plain(_index),
    "index_put": plain(_index_put),
    "normal_functional": _filled(samplers.normal_),
    "randint": factory(random.randint),
    "randperm": factory(lambda n, device=None, **options: samplers.randperm(n, **options)),
    "round": formula(_round),
    "slice": plain(_slice),
    "sort": Packet(sort.sort, "values", "indices"),
    "uniform": _filled(samplers.uniform_),
    "view": plain(lambda self, size: view.strict_view(self, size)),
}
