"""ATen's operators that make, rearrange, index and store tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einloom.aten.packet import Packet, Table, factory, formula, in_place, numbered, plain
from einloom.core.convert import operand
from einloom.core.operators import eager_operator
from einloom.core.tensor import Tensor
from einloom.ir.dtype import int64
from einloom.notation.einsum import einsum
from einloom.ops import (
    cast,
    create,
    dynamic,
    gamma,
    join,
    pointwise,
    random,
    samplers,
    scatter,
    shuffle,
    storage,
    view,
)


def _split_heads(qkv: Tensor, qkv_bias: Tensor, num_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = einsum("b t (part h d) -> part b h t d", qkv + qkv_bias, part=3, h=num_heads)
    return q * q.shape[-1] ** -0.5, k.clone(), v.clone()


SHAPE: Table = {
    **{
        name: Packet(getattr(shuffle, name))
        for name in (
            "channel_shuffle",
            "pixel_shuffle",
            "pixel_unshuffle",
            "repeat",
            "repeat_interleave",
            "roll",
            "rot90",
        )
    },
    "flip": Packet(join.flip),
    "unbind": plain(view.unbind),
    "unsafe_split": plain(lambda self, split_size, dim=0: view.split(self, split_size, dim)),
    "unsafe_split_with_sizes": plain(lambda self, split_sizes, dim=0: view.split(self, split_sizes, dim)),
    "unsqueeze": plain(view.unsqueeze),
    "unsqueeze_": Packet(lambda self, dim: storage.set_(self, self.unsqueeze(dim))),
    "_unsafe_view": plain(lambda self, size: view.reshape(self, size)),
    "_transform_bias_rescale_qkv": formula(_split_heads, *numbered(3)),
}


def _blank(gradient: Tensor, sizes: Sequence[int]) -> Tensor:
    return create.zeros(sizes, dtype=gradient.dtype)


INDEX: Table = {
    **{
        name: Packet(getattr(scatter, name))
        for name in ("diagonal_scatter", "index_fill", "masked_scatter", "put", "select_scatter", "slice_scatter")
    },
    "as_strided_scatter": Packet(storage.as_strided_scatter),
    "masked_fill": Packet(pointwise.masked_fill),
    "select_backward": formula(
        lambda grad_output, input_sizes, dim, index: scatter.select_scatter(
            _blank(grad_output, input_sizes), grad_output, dim, index
        )
    ),
    "slice_backward": formula(
        lambda grad_output, input_sizes, dim, start, end, step: scatter.slice_scatter(
            _blank(grad_output, input_sizes), grad_output, dim, start, end, step
        )
    ),
}
INDEX |= {f"{name}_": in_place(INDEX[name]) for name in ("index_fill", "masked_fill", "masked_scatter", "put")}


def _distinct(self: Tensor, dim: int | None, consecutive: bool, inverse: bool, counts: bool) -> tuple[Tensor, ...]:
    """What was not asked for is empty."""
    found = dynamic.distinct(self, dim, consecutive, inverse, counts)
    return tuple(create.zeros(0, dtype=int64, device=operand(self).device) if each is None else each for each in found)


def _unique(self: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    return _distinct(self, None, False, return_inverse, return_counts)


def _unique_dim(
    self: Tensor, dim: int, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    return _distinct(self, dim, False, True, True)  # as ATen does, whatever was asked for


def _consecutive(
    self: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    everything = dim is not None and (dim, self.ndim) != (0, 1)  # as ATen does, whatever was asked for
    return _distinct(self, dim, True, return_inverse or everything, return_counts or everything)


UNIQUE: Table = {
    "_unique": plain(
        lambda self, sorted=True, return_inverse=False: _unique(self, sorted, return_inverse)[:2], *numbered(2)
    ),
    "_unique2": plain(_unique, *numbered(3)),
    "unique_dim": plain(_unique_dim, *numbered(3)),
    "unique_consecutive": plain(_consecutive, *numbered(3)),
    "unique_dim_consecutive": plain(
        lambda self, dim, *args, **named: _consecutive(self, True, True, dim), *numbered(3)
    ),
}


CREATE: Table = {
    **{
        name: factory(getattr(create, name), name.endswith("like"))
        for name in ("ones", "ones_like", "scalar_tensor", "zeros", "zeros_like")
    },
    "_efficientzerotensor": factory(create.zeros),
    "zero": Packet(create.zeros_like),
    "zero_": Packet(lambda self: self.zero_()),
}


def _random_(self: Tensor, *bounds: Any, generator: Any = None, **named: Any) -> Tensor:
    return samplers.random_(self, *bounds, *(named[key] for key in ("from", "to") if key in named), generator=generator)


RANDOM: Table = {
    **{
        name: factory(getattr(random, name), name.endswith("like"))
        for name in ("rand", "rand_like", "randint_like", "randn", "randn_like")
    },
    "binomial": Packet(samplers.binomial),
    "poisson": Packet(samplers.poisson),
    "random": plain(lambda self, *args, **named: _random_(create.empty_like(self), *args, **named)),
    "random_": Packet(_random_),
    "_dirichlet_grad": Packet(gamma.dirichlet_grad),
    "_sample_dirichlet": Packet(gamma.sample_dirichlet),
    "_standard_gamma": Packet(gamma.standard_gamma),
    "_standard_gamma_grad": Packet(gamma.standard_gamma_grad),
}

STORAGE: Table = {
    "clone": factory(cast.clone, preserves=True),
    "lift": plain(operand),
    "lift_fresh_copy": Packet(cast.clone),
    "resize_as": plain(
        lambda self, the_template, **options: storage.resize_as_(cast.clone(self), the_template, **options)
    ),
    "resize_as_": Packet(storage.resize_as_),
    "set": plain(lambda self, *args, **named: storage.set_(view.detach(self), *args, **named)),
    "set_": Packet(storage.set_),
    "_pin_memory": plain(lambda self, device=None: storage.pin_memory(self)),
    "_to_copy": factory(
        eager_operator(lambda self, **options: cast.to(operand(self), copy=True, **options)), preserves=True
    ),
    "_to_cpu": plain(lambda tensors: [operand(each).cpu() for each in tensors]),
}
