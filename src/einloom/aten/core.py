"""The rest of ATen's core set, which PyTorch decomposes its other operators into, and some that are better whole."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from einloom.aten.packet import Packet, Table, factory, formula, plain, transposed, with_alpha
from einloom.core.tensor import Tensor, axis_number
from einloom.ir.dtype import bool_, float64, uint8
from einloom.ops import (
    activation,
    aliases,
    cast,
    create,
    cumulative,
    dynamic,
    gather,
    index,
    join,
    linalg,
    logic,
    matrices,
    norm,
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
    aliases: "split_with_sizes true_divide",
    cumulative: "cummax cummin cumprod cumsum logcumsumexp",
    gather: "index_select topk",
    join: "cat stack",
    linalg: "bmm dot mm mv",
    logic: "eq ge gt isinf isnan le logical_and logical_not logical_or logical_xor lt ne",
    matrices: "tril triu",
    pointwise: """abs ceil clamp cos div erf exp expm1 floor floor_divide fmod log log1p log2 logaddexp maximum minimum
        neg pow reciprocal remainder round rsqrt sign sin sqrt tanh trunc""",
    reduce: "all amax amin any argmax argmin logsumexp",
    samplers: "multinomial",
    scatter: "index_add index_copy scatter scatter_add scatter_reduce",
    dynamic: "nonzero",
    special: "acos acosh asin asinh atan atan2 atanh copysign cosh erfc exp2 fmax fmin hypot log10 signbit sinh tan",
    storage: "as_strided",
    view: "detach diagonal permute select split squeeze t transpose unfold",
}


def _slice(self: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    return self[(*[slice(None)] * axis_number(dim, self.ndim), slice(start, end, step))]


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    """ATen takes uint8 for a mask, and beside other tensors does not take a 0-d one for an integer."""
    picks = [each if each is None or each.dtype is not uint8 else cast.to(each, bool_) for each in indices]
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
    places = _index(create.arange(self.numel(), device=self.device).reshape(self.shape), indices)
    values = create.zeros_like(places, dtype=self.dtype).copy_(values)
    if self.is_floating_point():  # the transpose of a read moves whole rows
        return self + transposed(values, _index, self.shape, indices)
    return scatter.put(self, places, values, True)


def _empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    span = 1 + sum((each - 1) * step for each, step in zip(size, stride)) if math.prod(size) else 0
    return storage.as_strided(create.empty(span, **options), size, stride)


def _empty(size: Sequence[int], memory_format: Any = None, **options: Any) -> Tensor:
    return cast.to(create.empty(size, **options), memory_format=memory_format)


def _bernoulli(self: Tensor, p: Any = None, *, generator: Any = None) -> Tensor:
    return create.empty_like(self).bernoulli_(self if p is None else p, generator=generator)


def _filled(fill: Any) -> Packet:
    """The form of an in-place operator that leaves its input alone."""
    return formula(lambda self, *args, **named: fill(create.empty_like(self), *args, **named))


def _vector_norm(self: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return norm.norm(self, ord, dim or None, keepdim, dtype=dtype)


def _exponential(self: Tensor, lambd: float = 1.0, *, generator: Any = None) -> Tensor:
    """Never 0, since samplers divide by it."""
    uniform = random.rand(self.shape, generator=generator, dtype=float64).clamp(min=2.0**-54)
    return cast.to(-(-uniform).log1p() / lambd, self.dtype)


def _normal(*args: Any, dtype: Any = None, device: Any = None, **named: Any) -> Tensor:
    return cast.to(samplers.normal(*args, **named), dtype=dtype, device=device)


def _masked_scatter_backward(grad_output: Tensor, mask: Tensor, sizes: Sequence[int]) -> Tensor:
    blank = create.zeros_like(grad_output)
    return transposed(grad_output, lambda source: scatter.masked_scatter(blank, mask, source), sizes)


def _for_each(function: Any) -> Packet:
    """An operator over lists, as optimisers call it. An argument that is not a list goes to every item."""

    def mapped(*args: Any, **named: Any) -> list[Tensor]:
        count = max(len(arg) for arg in args if isinstance(arg, list | tuple))
        columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
        return [function(*row, **named) for row in zip(*columns, strict=True)]

    return formula(mapped)


def _weighted(function: Any) -> Packet:
    """`addcmul` or `addcdiv` over lists. The factors may come as one vector."""
    mapped = _for_each(lambda self, first, second, value: function(self, first, second, value=value))
    return formula(
        lambda self, tensor1, tensor2, value=1: mapped(
            self, tensor1, tensor2, list(value) if isinstance(value, Tensor) else value
        )
    )


CORE: Table = {
    **{name: Packet(getattr(module, name)) for module, names in _ALIKE.items() for name in names.split()},
    **{name: factory(getattr(create, name)) for name in ("arange", "full")},
    **{name: factory(getattr(create, name), preserves=True) for name in ("empty_like", "full_like")},
    "add": with_alpha(pointwise.add),
    "alias": plain(lambda self: view.expand(self, self.shape)),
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
    "exponential": formula(_exponential),
    "fill": _filled(index.copy_),
    "gather": formula(lambda *args, sparse_grad=False: gather.gather(*args)),
    "index": plain(_index),
    "index_put": plain(_index_put),
    "linalg_vector_norm": formula(_vector_norm),
    "masked_scatter_backward": formula(_masked_scatter_backward),
    "normal": factory(_normal),
    "normal_functional": _filled(samplers.normal_),
    "randint": factory(random.randint),
    "randperm": factory(samplers.randperm),
    "slice": plain(_slice),
    "sort": Packet(sort.sort, "values", "indices"),
    "uniform": _filled(samplers.uniform_),
    "view": plain(lambda self, size: view.strict_view(self, size)),
}

FOREACH: Table = {
    **{
        f"_foreach_{name}": _for_each(CORE[name])
        for name in (
            "abs",
            "add",
            "copy",
            "div",
            "exp",
            "log",
            "maximum",
            "minimum",
            "neg",
            "pow",
            "reciprocal",
            "rsqrt",
            "sign",
            "sqrt",
        )
    },
    "_foreach_addcdiv": _weighted(special.addcdiv),
    "_foreach_addcmul": _weighted(special.addcmul),
    "_foreach_clamp_max": _for_each(pointwise.minimum),
    "_foreach_clamp_min": _for_each(pointwise.maximum),
    "_foreach_lerp": _for_each(special.lerp),
    "_foreach_mul": _for_each(pointwise.mul),
    "_foreach_norm": _for_each(lambda self, ord=2, dtype=None: _vector_norm(self, ord, dtype=dtype)),
    "_foreach_sub": _for_each(pointwise.sub),
}
