"""ATen's reductions, norms, distances and linear algebra."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from einloom.aten.packet import Packet, Table, formula, in_place, numbered, pulled
from einloom.core.autodiff import vjp
from einloom.core.tensor import Tensor
from einloom.notation.einsum import einsum
from einloom.ops import batchnorm, linalg, norm, normalise, nuclear, reduce, sort, statistics
from einloom.ops.create import full, zeros_like
from einloom.ops.view import axis_numbers


def _as_number(function: Callable[..., Tensor]) -> Packet:
    return Packet(lambda self, *args, **named: function(self, *args, **named).item())


REDUCE: Table = {
    **{name: Packet(getattr(reduce, name)) for name in ("mean", "prod", "sum")},
    **{f"{name}all": _as_number(getattr(reduce, name)) for name in ("max", "mean", "min", "prod", "sum")},
    **{name: Packet(getattr(norm, name)) for name in ("frobenius_norm", "norm", "norm_except_dim", "renorm")},
    **{name: Packet(getattr(statistics, name), *numbered(2)) for name in statistics.__all__},
    "max": Packet(reduce.max, "max", "max_values"),
    "min": Packet(reduce.min, "min", "min_indices"),
    "median": Packet(sort.median, "values", "indices"),
    "medianall": _as_number(sort.median),
    "normall": _as_number(norm.norm),
    "stdall": _as_number(lambda self, biased=False: statistics.std(self, unbiased=not biased)),
    "varall": _as_number(lambda self, biased=False: statistics.var(self, unbiased=not biased)),
    "renorm_": in_place(Packet(norm.renorm)),
}


def _cdist_backward(grad: Tensor, x1: Tensor, x2: Tensor, p: float, cdist: Tensor) -> Tensor:
    """ATen leaves it to its caller to sum the gradient over the batch dimensions that were broadcast."""
    return pulled(grad, norm.cdist, x1.expand(*grad.shape[:-1], x1.shape[-1]) if grad.numel() else x1, x2, p)


DISTANCE: Table = {
    "dist": Packet(norm.dist),
    "_cdist_forward": Packet(norm.cdist),
    "_cdist_backward": formula(_cdist_backward),
    "_euclidean_dist": Packet(norm.cdist),
    "_pdist_forward": Packet(norm.pdist),
    "_pdist_backward": formula(lambda grad, self, p, pdist: pulled(grad, norm.pdist, self, p)),
}


def _trilinear(
    i1: Tensor,
    i2: Tensor,
    i3: Tensor,
    expand1: Sequence[int],
    expand2: Sequence[int],
    expand3: Sequence[int],
    sumdim: Sequence[int],
    unroll_dim: int = 1,
) -> Tensor:
    """Each operand lacks the dimensions in its `expand`; their product is summed over `sumdim`."""
    rank = i1.ndim + len(expand1)
    *operands, result = (
        "".join(chr(ord("a") + dim) for dim in range(rank) if dim not in axis_numbers(lacking, rank))
        for lacking in (expand1, expand2, expand3, sumdim)
    )
    lone = {letter: 1 for letter in result if letter not in "".join(operands)}
    return einsum(f"{','.join(operands)}->{result}", i1, i2, i3, **lone)


LINALG: Table = {
    "addmm": Packet(linalg.addmm),
    "addmm_": in_place(Packet(linalg.addmm)),
    "nuclear_norm": Packet(nuclear.nuclear_norm),
    "_trilinear": formula(_trilinear),
    "vander": Packet(linalg.vander),
}


def _batch_norm_functional(
    input: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Tensor,
    running_var: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    running = running_mean.clone(), running_var.clone()
    return *batchnorm.native_batch_norm(input, weight, bias, *running, training, momentum, eps), *running


def _batch_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    weight: Any,
    running_mean: Any,
    running_var: Any,
    save_mean: Any,
    save_invstd: Any,
    train: bool,
    eps: float,
    output_mask: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """The batch is its one shard. Outside training the statistics are constants, so their sums do not count."""
    mean, invstd = (save_mean, save_invstd) if train else (running_mean, (running_var + eps).rsqrt())
    plain, moment, by_weight, by_bias = batchnorm.batch_norm_backward_reduce(
        grad_out, input, mean, invstd, weight, True, True, True
    )
    sums = (plain, moment) if train else (zeros_like(plain), zeros_like(moment))
    count = full((), input.numel() // max(input.shape[1], 1))
    by_input = batchnorm.batch_norm_backward_elemt(grad_out, input, mean, invstd, weight, *sums, count)
    dtype = (input if weight is None else weight).dtype
    return tuple(
        each if wanted else None
        for each, wanted in zip((by_input, by_weight.to(dtype), by_bias.to(dtype)), output_mask)
    )


def _weight_norm_interface(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    norms = norm.norm_except_dim(v.to(v.dtype.compute), 2, dim)
    return normalise.weight_norm(v, g.reshape(norms.shape), dim), norms.reshape(g.shape)


def _weight_norm_backward(
    grad_w: Tensor, saved_v: Tensor, saved_g: Tensor, saved_norms: Tensor, dim: int
) -> tuple[Tensor, ...]:
    return vjp(lambda v, g: _weight_norm_interface(v, g, dim)[0], saved_v, saved_g)[1](grad_w)


NORM: Table = {
    **{name: Packet(getattr(batchnorm, name), *numbered(2)) for name in batchnorm.__all__},
    "batch_norm_backward_reduce": Packet(batchnorm.batch_norm_backward_reduce, *numbered(4)),
    "native_batch_norm": Packet(batchnorm.native_batch_norm, "out", "save_mean", "save_invstd"),
    "native_batch_norm_backward": formula(_batch_norm_backward, *numbered(3)),
    "_native_batch_norm_legit_functional": formula(_batch_norm_functional),
    "_weight_norm": Packet(normalise.weight_norm),
    "_weight_norm_differentiable_backward": formula(_weight_norm_backward),
}
for _name in ("_weight_norm_interface", "_weight_norm_cuda_interface"):
    NORM[_name] = formula(_weight_norm_interface, *numbered(2))
    NORM[f"{_name}_backward"] = formula(_weight_norm_backward, *numbered(2))
