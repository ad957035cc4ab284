"""Samplers beyond the uniform and the normal. Rejection is a reduction that stops at the first accepted trial."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from einloom.core.convert import operand
from einloom.core.formula import (
    broadcast_shapes,
    define,
    element,
    is_number,
    node,
    refuse,
    result_type,
    table,
    wrap,
)
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import DType, float64, int32, int64
from einloom.ir.expr import Expr
from einloom.ir.graph import Shape
from einloom.ir.index import Index, fixed, indices, make_axes, ravel
from einloom.ops.cast import real, to
from einloom.ops.compare import searchsorted
from einloom.ops.create import chosen_dtype, full
from einloom.ops.pointwise import where
from einloom.ops.random import PRECISION, Draw, Generator, rand, randint, randn

__all__ = ["bernoulli", "binomial", "multinomial", "normal", "poisson", "randperm"]

MAX_TRIALS = 256  # each sampler accepts more than half of its trials
SMALL_MEAN, SMALL_TERMS = 10, 42  # below this mean, inverting the first terms leaves out less than 1e-13


def first_accepted(shape: Shape, generator: Generator | None, trial: Callable[..., Expr]) -> Tensor:
    """`trial(index, uniform)` gives a sample, or NaN to reject. `uniform(n)` is one of four values in (0, 1)."""
    draw = Draw(generator)
    *axes, attempt = make_axes([*shape, MAX_TRIALS])
    block = attempt.index * math.prod(shape) + ravel(indices(axes), shape)

    def uniform(which: int) -> Expr:
        return (draw.word(block, fixed(which)).cast(float64) + 0.5) * 2.0**-32

    return wrap(graph.formula(axes, ex.reduce("first", [attempt], [trial(indices(axes), uniform)]))).detach()


def _log(x: Expr) -> Expr:
    return x.apply("log")


def _stirling_error(k: Expr) -> Expr:
    """`log(k!) - ((k + 1/2) log(k + 1) - (k + 1) + log(2 pi) / 2)`."""
    exact = [math.lgamma(n + 1) - (n + 0.5) * math.log(n + 1) + n + 1 - math.log(2 * math.pi) / 2 for n in range(16)]
    inverse = 1 / (k + 1)
    series = (1 / 12 - (1 / 360 - inverse * inverse / 1260) * inverse * inverse) * inverse
    return (k < 16).where(node(table(np.array(exact)))[[ex.lookup((k < 16).where(k, 0).cast(int32), 16)]], series)


def _inverted(uniform: Tensor, first: Tensor, ratio: Callable[..., Expr], *parameters: Tensor) -> Tensor:
    """The count at which a distribution function passes `uniform`, from `P(0)` and `P(k) / P(k - 1)`."""

    def body(*index: Index) -> Expr:
        left, mass = element(uniform, index), element(first, index)
        found: Expr = ex.const(0, float64)
        for k in range(1, SMALL_TERMS):
            left, mass = left - mass, mass * ratio(k, *(element(each, index) for each in parameters))
            found += ((left >= 0) & (mass > 0)).cast(float64)
        return found

    return define(uniform.shape, body)


def _hormann(u: Expr, a: Expr, b: Expr, centre: Expr) -> tuple[Expr, Expr]:
    """The candidate of a transformed rejection (Hörmann, 1993), and the slope of the transformation there."""
    edge = 0.5 - abs(u - 0.5)
    return ((a * 2 / edge + b) * (u - 0.5) + centre).apply("floor"), a / (edge * edge) + b


def refuse_any(fails: Tensor, message: str) -> None:
    refuse(element(fails, indices(make_axes(fails.shape))), ValueError(message))


@operator
def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Poisson counts with the given rates."""
    rate = to(real(input, "poisson"), float64).detach()
    refuse_any(~((rate >= 0) & rate.isfinite()), "a Poisson rate must be finite and non-negative")

    def trial(index: Sequence[Index], uniform: Callable[[int], Expr]) -> Expr:
        mean = element(rate, index)
        b = 0.931 + 2.53 * mean.apply("sqrt")
        k, slope = _hormann(uniform(0), -0.059 + 0.02483 * b, b, mean + 0.43)
        # The logarithm of the mass, arranged so that nothing large cancels.
        gap = k + 1 - mean
        mass = gap - k * (gap / mean).apply("log1p") - _log((k + 1) * (2 * math.pi)) * 0.5 - _stirling_error(k)
        accepted = (k >= 0) & (_log(uniform(1) * (1.1239 + 1.1328 / (b - 3.4)) / slope) <= mass)
        return (accepted | (mean < SMALL_MEAN)).where(k.isnan().where(0, k), math.nan)

    small = _inverted(
        rand(rate.shape, generator=generator, dtype=float64), (-rate).exp(), lambda k, mean: mean * (1 / k), rate
    )
    return to(where(rate < SMALL_MEAN, small, first_accepted(rate.shape, generator, trial)), input.dtype)


@operator
def binomial(count: Tensor, prob: Tensor, generator: Generator | None = None) -> Tensor:
    """The number of successes in `count` trials that each have probability `prob`."""
    shape = broadcast_shapes(operand(count).shape, operand(prob).shape)
    dtype = result_type(count, real(prob, "binomial"))
    total, given = (to(operand(each), float64).detach().expand(shape) for each in (count, prob))
    refuse_any(
        ~((given >= 0) & (given <= 1) & (total >= 0) & total.isfinite()),
        "binomial needs finite counts >= 0, and probabilities",
    )
    total, chance = total.floor(), given.minimum(1 - given)

    def trial(index: Sequence[Index], uniform: Callable[[int], Expr]) -> Expr:
        n, p = element(total, index), element(chance, index)
        spread, mode, odds = (n * p * (1 - p)).apply("sqrt"), ((n + 1) * p).apply("floor"), p / (1 - p)
        b = 1.15 + 2.53 * spread
        k, slope = _hormann(uniform(0), -0.0873 + 0.0248 * b + 0.01 * p, b, n * p + 0.5)
        mass = (mode + 0.5) * _log((mode + 1) / (odds * (n - mode + 1)))
        mass += (n + 1) * ((k - mode) / (n - k + 1)).apply("log1p")
        mass += (k + 0.5) * _log(odds * (n - k + 1) / (k + 1))
        mass += _stirling_error(mode) + _stirling_error(n - mode) - _stirling_error(k) - _stirling_error(n - k)
        accepted = (k >= 0) & (k <= n) & (_log(uniform(1) * (2.83 + 5.1 / b) * spread / slope) <= mass)
        return (accepted | (n * p < SMALL_MEAN)).where(k.isnan().where(0, k), math.nan)

    uniform, none = rand(shape, generator=generator, dtype=float64), (total * (-chance).log1p()).exp()
    small = _inverted(
        uniform, none, lambda k, n, odds: ((n + (1 - k)) * (odds * (1 / k))).maximum(0), total, chance / (1 - chance)
    )
    found = where(total * chance < SMALL_MEAN, small, first_accepted(shape, generator, trial))
    return to(where(given > 0.5, total - found, found), dtype)


@operator
def bernoulli(input: Tensor, p: float | None = None, *, generator: Generator | None = None) -> Tensor:
    """1 with the given probabilities, and otherwise 0. With `p`, `input` gives only the shape and the dtype."""
    input = operand(input)
    chance = real(input, "bernoulli") if p is None else full(input.shape, p, dtype=float64)
    refuse_any(~((chance >= 0) & (chance <= 1)), "a probability must be between 0 and 1")
    return to(rand(chance.shape, generator=generator, dtype=chance.dtype.compute) < chance, input.dtype)


def _deviation(std: Any) -> Any:
    message = "a standard deviation must be non-negative"
    if not is_number(std):
        refuse_any(~(operand(std) >= 0), message)
    elif not std >= 0:
        raise ValueError(f"{message}, not {std}")
    return std


def _exact_integers(dtype: DType) -> int:
    """How many of the integers from 0 up a dtype holds without a gap, as far as int64 goes."""
    return 2 ** PRECISION[dtype] + 1 if dtype.is_floating_point else int(min(dtype.highest, int64.highest)) + 1


@operator
def normal(
    mean: Any = 0.0,
    std: Any = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    dtype: Any = None,
    device: Any = None,
) -> Tensor:
    """Normal samples with the given means and standard deviations."""
    shape = broadcast_shapes(*(getattr(each, "shape", ()) for each in (mean, std))) if size is None else size
    dtype = chosen_dtype(dtype, device, result_type(mean, std, 1.0))
    return to(randn(shape, generator=generator, dtype=dtype) * _deviation(std) + mean, dtype)


@operator
def randperm(n: int, *, generator: Generator | None = None, dtype: Any = int64, device: Any = None) -> Tensor:
    """The integers below `n`, in random order."""
    dtype = chosen_dtype(dtype, device, int64)
    if int(n) > _exact_integers(dtype):
        raise ValueError(f"{dtype.name} cannot hold every integer below {n}")
    return to(randint(int64.highest, (n,), generator=generator).argsort(), dtype)


@operator
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Positions along the last dimension, drawn in proportion to non-negative weights."""
    weights = to(real(input, "multinomial"), float64).detach()
    if not weights.shape or num_samples < 1:
        raise ValueError(f"cannot draw {num_samples} samples from weights of shape {weights.shape}")
    refuse_any(~((weights >= 0) & weights.isfinite()), "the weights must be finite and non-negative")
    refuse_any((weights > 0).sum(-1) < (1 if replacement else num_samples), "too few weights are positive")
    if not replacement:  # a race of exponential clocks
        clocks = -(-rand(weights.shape, generator=generator, dtype=float64)).log1p()
        return where(weights > 0, weights / clocks, -1).topk(num_samples).indices
    ends = (weights / weights.amax(-1, True)).cumsum(-1)  # which cannot overflow
    targets = rand(*weights.shape[:-1], num_samples, generator=generator, dtype=float64) * ends[..., -1:]
    return searchsorted(ends[..., :-1], targets, right=True)


@operator
def random_(input: Tensor, low: int | None = None, high: Any = ..., *, generator: Generator | None = None) -> Tensor:
    """Fills with uniform integers below a bound or between two. With none, up to the largest that is exact."""
    dtype, top = input.dtype, _exact_integers(input.dtype)
    low, high = (0, low) if high is ... else (low or 0, high)
    return input.copy_(randint(low, top if high is None else high, input.shape, generator=generator, dtype=dtype))


@operator
def uniform_(input: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fills with uniform samples between two bounds."""
    if not low <= high:
        raise ValueError(f"the bounds {low} and {high} are not in order")
    if max(-low, high, high - low) > real(input, "uniform_").dtype.largest_finite:
        raise OverflowError(f"the range from {low} to {high} does not fit in {input.dtype.name}")
    return input.copy_(rand(input.shape, generator=generator, dtype=input.dtype) * (high - low) + low)


@operator
def normal_(input: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fills with normal samples."""
    return input.copy_(randn(input.shape, generator=generator, dtype=input.dtype.compute) * _deviation(std) + mean)
