"""The table of scalar operations: one record each for the dtype rule, the reference and the derivative."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ScalarOp:
    """A scalar operation on operands of one dtype.

    `derivative(t, out, *operands)` gives `t` times each partial derivative. Scaling is its own transpose, so
    the one rule serves forward and reverse mode. `cost` is roughly a count of vector instructions.
    """

    reference: Callable[..., Any]
    derivative: Callable[..., tuple[Any, ...]] | None = None
    cost: int = 1
    is_predicate: bool = False


def _quotient(a: Any, b: Any) -> Any:
    safe = np.where(b == 0, 1, b).astype(a.dtype)
    return (a - np.fmod(a, safe)) // safe


def _fmod(a: Any, b: Any) -> Any:
    return np.fmod(a, np.where(b == 0, 1, b).astype(a.dtype) if a.dtype.kind in "iu" else b)


def _fma(a: Any, b: Any, c: Any) -> Any:
    return (a.astype(np.longdouble) * b + c).astype(a.dtype)


def _each(function: Callable[[float], float]) -> Callable[[Any], Any]:
    return lambda x: np.vectorize(function, otypes=[x.dtype])(x)


def threefry(word: int, *operands: Any) -> Any:
    """Threefry-4x32-20 (Salmon et al., 2011) on uint32 values, whether NumPy's or the loop IR's."""
    rotations = ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20))
    key, counter = operands[:4], operands[4:]
    keys = [*key, key[0] ^ key[1] ^ key[2] ^ key[3] ^ 0x1BD11BDA]
    state = [each + part for each, part in zip(counter, key)]
    for turn in range(20):
        for (first, second), bits in zip(((0, 3), (2, 1)) if turn % 2 else ((0, 1), (2, 3)), rotations[turn % 8]):
            state[first] = state[first] + state[second]
            state[second] = ((state[second] << bits) | (state[second] >> (32 - bits))) ^ state[first]
        if turn % 4 == 3:
            injection = turn // 4 + 1
            state = [each + (keys[(injection + n) % 5] + injection * (n == 3)) for n, each in enumerate(state)]
    return state[word]


def _share(t: Any, wins: Any, tied: Any) -> Any:
    return tied.where(t * 0.5, wins.where(t, 0))


def _extremum(t: Any, loses_a: Any, loses_b: Any, tied: Any) -> tuple[Any, Any]:
    return _share(t, ~loses_a, tied), _share(t, ~loses_b, tied)


def _pow(t: Any, out: Any, x: Any, y: Any) -> tuple[Any, Any]:
    flat = x.eq(0) & (y >= 0)
    by_base = y.eq(0).where(0, t * y * x.apply("pow", y.eq(0).where(1, y - 1)))
    return by_base, flat.where(0, t * out * flat.where(1, x).apply("log"))


def _signed(t: Any, x: Any) -> Any:
    return (x > 0).where(t, (x < 0).where(-t, 0))


OPS: dict[str, ScalarOp] = {
    "add": ScalarOp(np.add, lambda t, out, a, b: (t, t)),
    "sub": ScalarOp(np.subtract, lambda t, out, a, b: (t, -t)),
    "mul": ScalarOp(np.multiply, lambda t, out, a, b: (t * b, t * a)),
    "div": ScalarOp(np.divide, lambda t, out, a, b: (t / b, -(t * out / b)), cost=6),
    "fma": ScalarOp(_fma, lambda t, out, a, b, c: (t * b, t * a, t)),
    "neg": ScalarOp(np.negative, lambda t, out, x: (-t,)),
    "abs": ScalarOp(np.abs, lambda t, out, x: (_signed(t, x),)),
    "copysign": ScalarOp(np.copysign, lambda t, out, x, sign: (_signed(_signed(t, x), out), None)),
    # Both round towards zero. Integers divide by 1 in place of 0, so that no lane can trap.
    "quotient": ScalarOp(_quotient, cost=60),
    "fmod": ScalarOp(_fmod, lambda t, out, a, b: (t, -t * (a / b).apply("trunc")), cost=60),
    "maximum": ScalarOp(np.maximum, lambda t, out, a, b: _extremum(t, a < b, b < a, a.eq(b)), cost=2),
    "minimum": ScalarOp(np.minimum, lambda t, out, a, b: _extremum(t, a > b, b > a, a.eq(b)), cost=2),
    # Its rule reads the result, so that a backward pass need not keep the operand as well.
    "relu": ScalarOp(lambda x: np.where(x < 0, 0, x).astype(x.dtype), lambda t, out, x: ((out <= 0).where(0, t),)),
    "where": ScalarOp(np.where, lambda t, out, test, a, b: (None, test.where(t, 0), test.where(0, t))),
    "lt": ScalarOp(np.less, is_predicate=True),
    "le": ScalarOp(np.less_equal, is_predicate=True),
    "eq": ScalarOp(np.equal, is_predicate=True),
    "ne": ScalarOp(np.not_equal, is_predicate=True),
    "and": ScalarOp(np.bitwise_and),
    "or": ScalarOp(np.bitwise_or),
    "xor": ScalarOp(np.bitwise_xor),
    "not": ScalarOp(np.invert),
    # The count must be less than the width.
    "shl": ScalarOp(np.left_shift),
    "shr": ScalarOp(np.right_shift),
    "floor": ScalarOp(np.floor),
    "ceil": ScalarOp(np.ceil),
    "trunc": ScalarOp(np.trunc),
    "round": ScalarOp(np.rint),
    "detach": ScalarOp(np.asarray, cost=0),
    # The compiler's note on a term: it is never NaN unless the second operand, one value for all terms, is.
    "vouched": ScalarOp(lambda x, witness: x, cost=0),
    "sqrt": ScalarOp(np.sqrt, lambda t, out, x: (t / (out + out),), cost=8),
    "exp": ScalarOp(np.exp, lambda t, out, x: (t * out,), cost=16),
    "decay": ScalarOp(np.exp, lambda t, out, x: (t * out,), cost=12),  # exp, only up to 0
    "expm1": ScalarOp(np.expm1, lambda t, out, x: (t * x.apply("exp"),), cost=24),
    "log": ScalarOp(np.log, lambda t, out, x: (t / x,), cost=30),
    "log2": ScalarOp(np.log2, lambda t, out, x: (t / (x * math.log(2)),), cost=34),
    "log1p": ScalarOp(np.log1p, lambda t, out, x: (t / (x + 1),), cost=40),
    "log1p_unit": ScalarOp(np.log1p, lambda t, out, x: (t / (x + 1),), cost=12),  # only from 0 to 1
    "sin": ScalarOp(np.sin, lambda t, out, x: (t * x.apply("cos"),), cost=40),
    "cos": ScalarOp(np.cos, lambda t, out, x: (-t * x.apply("sin"),), cost=40),
    "tanh": ScalarOp(np.tanh, lambda t, out, x: (t * ((1 - out) * (1 + out)),), cost=34),
    "atan": ScalarOp(np.arctan, lambda t, out, x: (t / (x * x + 1),), cost=30),
    "erf": ScalarOp(
        _each(math.erf), lambda t, out, x: (t * (-x * x).apply("decay") * (2 / math.sqrt(math.pi)),), cost=40
    ),
    "normal_pdf": ScalarOp(
        lambda x: np.exp(x * x / -2) / math.sqrt(2 * math.pi), lambda t, out, x: (-t * x * out,), cost=14
    ),
    "normal_tail": ScalarOp(  # the normal distribution function, only up to 0
        _each(lambda x: math.erfc(-x * math.sqrt(0.5)) / 2), lambda t, out, x: (t * x.apply("normal_pdf"),), cost=28
    ),
    "pow": ScalarOp(np.power, _pow, cost=120),
    # One word of the block for four words of key and four of counter. The four share their rounds.
    **{f"threefry{n}": ScalarOp(partial(threefry, n), cost=40) for n in range(4)},
}
