"""Gamma and Dirichlet samples, and how they move with their parameters at a fixed quantile."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from einloom.core.convert import operand
from einloom.core.formula import (
    broadcast_shapes,
    element,
    result_type,
    table,
    with_derivative,
    wrap,
)
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import DType, float32, float64
from einloom.ir.expr import Expr
from einloom.ir.index import Index, indices, make_axes
from einloom.ops.cast import real, to
from einloom.ops.pointwise import where
from einloom.ops.random import PRECISION, Generator
from einloom.ops.samplers import first_accepted, refuse_any
from einloom.runtime.buffers import Array

# By the dtype: the points of a Gauss-Laguerre rule, and the standard deviations in a unit of its axis.
# The largest relative errors are 1e-5 and 3e-12, for concentrations from 1e-4 to 1e6.
_LAGUERRE = {float32: (11, 2.75), float64: (40, 5.0)}
_LIFTED = 4  # under this concentration, the lower tail is too heavy for that rule


def _digamma(x: Tensor) -> Tensor:
    """Ten steps of the recurrence, which are added in pairs over one denominator, and then the asymptotic series."""
    inverse, near = 1 / (x + 10), x.clamp(max=1e20)  # past that, the steps add nothing but could overflow
    z = inverse * inverse
    series = z * (1 / 12 - z * (1 / 120 - z * (1 / 252 - z * (1 / 240 - z * (1 / 132)))))
    square = near * (near + 9)
    above, below = square * 2 + 8, square * (square + 8)
    for n in range(2, 5):
        product = square + n * (9 - n)  # of `x + n` and `x + 9 - n`
        above, below = above * product + below, below * product
    return (x + 10).log() - inverse * 0.5 - series - (near * 2 + 9) * above / below


def _integral(integrand: Callable[..., Expr], rule: Sequence[Array], dtype: DType, *operands: Tensor) -> Tensor:
    """The integral of `integrand(s, *operands)` over `s > 0`, by a rule's points and weights."""
    *axes, point = make_axes([*broadcast_shapes(*(each.shape for each in operands)), len(rule[0])])
    s, weight = (element(table(each.astype(dtype.numpy)), [point.index]) for each in rule)
    term = weight * integrand(s, *(element(to(each, dtype), indices(axes)) for each in operands))
    return wrap(graph.formula(axes, ex.reduce("sum", [point], [term])))


def _laguerre(count: int) -> tuple[Array, Array]:
    points, weights = np.polynomial.laguerre.laggauss(count)
    return points, weights * np.exp(points)


def _double_exponential(step: float = 0.12) -> tuple[Array, Array]:
    """It takes more points than Laguerre's rule, but the integrand's scale need be known only roughly."""
    u = np.arange(-3.2, 4.5, step)
    points = np.exp(u - np.exp(-u))
    return points, points * (1 + np.exp(-u)) * step


def _log_gamma_slope(alpha: Tensor, x: Tensor, log_x: Tensor, dtype: DType) -> Tensor:
    """How `log x` moves with `alpha` at a fixed quantile: an integral over whichever tail is the nearer."""
    count, spread = _LAGUERRE[dtype.compute]
    lower = x < alpha + 1
    lifted = lower & (alpha < _LIFTED)  # the slope then comes from that of `alpha + 1`
    shape = where(lifted, alpha + 1, alpha)
    centred, step = log_x - _digamma(shape), where(lower, -1.0, 1.0) / ((shape - x).abs() + spread * x.sqrt())

    def integrand(s: Expr, shape: Expr, x: Expr, centred: Expr, step: Expr) -> Expr:
        return (centred + s * step) * (shape * (s * step) - x * (s * step).apply("expm1")).apply("exp")

    slope = _integral(integrand, _laguerre(count), dtype.compute, shape, x, centred, step) * step
    return where(lifted, (x * slope - centred) / alpha, slope)


@operator
def standard_gamma_grad(input: Tensor, output: Tensor) -> Tensor:
    """The derivative of a gamma sample `output` by its concentration."""
    x, dtype = to(real(output, "the gamma gradient"), float64), result_type(input, output)
    return to(where(x == 0, 0, x * _log_gamma_slope(to(operand(input), float64), x, x.log(), dtype)), dtype)


@operator
def dirichlet_grad(x: Tensor, alpha: Tensor, total: Tensor) -> Tensor:
    """The derivative of a Beta(alpha, total - alpha) sample `x` by `alpha`, divided by `1 - x`."""
    t, a, n = (to(real(each, "the Dirichlet gradient"), float64) for each in (x, alpha, total))
    sign = where(t * (n + 2) < a + 1, -1.0, 1.0).double()
    step = sign / ((a - n * t).abs() + (n * t * (1 - t)).sqrt().minimum(a.minimum(n - a).sqrt()))

    def integrand(s: Expr, t: Expr, a: Expr, n: Expr, centred: Expr, step: Expr) -> Expr:
        shift = s * step  # in the logit of x
        growth = (shift > 600).where(shift + t.apply("log"), (t * shift.minimum(600).apply("expm1")).apply("log1p"))
        return (centred + shift - growth) * (a * shift - n * growth).apply("exp")

    centred = t.log() - _digamma(a) + _digamma(n)
    slope = _integral(integrand, _double_exponential(), float64, t, a, n, centred, step) * step
    return to(where(t == 0, 0, t * slope), result_type(x, alpha, total))


def _log_gamma_sample(concentration: Tensor, generator: Generator | None) -> Tensor:
    """By Marsaglia and Tsang's method. A small concentration's sample is too small for anything but its logarithm."""
    given = to(real(concentration, "the gamma distribution"), float64)
    alpha = given.detach()
    refuse_any(~((alpha > 0) & alpha.isfinite()), "a concentration must be finite and positive")

    def trial(index: Sequence[Index], uniform: Callable[[int], Expr]) -> Expr:
        a = element(alpha, index)
        d = (a < 1).where(a + 1, a) - 1 / 3
        z = (uniform(0).apply("log") * -2 / (d * 9)).apply("sqrt") * (uniform(1) * (2 * math.pi)).apply("sin")
        log_v = z.apply("log1p") * 3
        accepted = uniform(2).apply("log") < d * (log_v - z * (3 + z * (z - 1.5)))
        return accepted.where(d.apply("log") + log_v + (a < 1).where(uniform(3).apply("log") / a, 0), math.nan)

    sample = first_accepted(alpha.shape, generator, trial)
    return with_derivative(sample, given * _log_gamma_slope(alpha, sample.exp(), sample, operand(concentration).dtype))


def _above_zero(samples: Tensor, like: Tensor, highest: float) -> Tensor:
    dtype = operand(like).dtype
    tiny = 4 / dtype.largest_finite
    return with_derivative(to(samples.clamp(tiny, highest), dtype), samples)


@operator
def standard_gamma(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Gamma samples with the given concentrations. They have a first derivative by them, and are never 0."""
    return _above_zero(_log_gamma_sample(input, generator).exp(), input, math.inf)


@operator
def sample_dirichlet(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Dirichlet samples along the last dimension. They have a first derivative, and are never 0 or 1."""
    highest = 1 - 2.0 ** -PRECISION[real(input, "the Dirichlet distribution").dtype]
    return _above_zero(_log_gamma_sample(input, generator).softmax(-1), input, highest)
