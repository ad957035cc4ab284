"""Counter-based random numbers. A value is a function of the seed, the draw's number and its own position.

So a draw is an ordinary formula: it fuses into its consumers, and has the same bits on any number of threads.
"""

from __future__ import annotations

import math
import operator as builtin
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from einloom.core import opened
from einloom.core.convert import from_data, operand
from einloom.core.formula import broadcast_shapes, define, element
from einloom.core.layout import MemoryFormat
from einloom.core.names import takes_names
from einloom.core.operators import eager_operator, operator, shortcut
from einloom.core.state import Stateful
from einloom.core.tensor import Tensor, active
from einloom.core.trace import current
from einloom.ir import expr as ex
from einloom.ir.dtype import DType, bfloat16, float16, float32, float64, int32, int64, uint32, uint64
from einloom.ir.expr import Expr
from einloom.ir.graph import Shape
from einloom.ir.index import ZERO, Index, fixed, ravel
from einloom.ops.cast import in_format, on
from einloom.ops.create import as_shape, chosen_dtype
from einloom.ops.join import stack
from einloom.ops.pointwise import where
from einloom.runtime.device import as_device

__all__ = [
    "Generator", "default_generator", "get_rng_state", "manual_seed", "rand", "rand_like", "randint", "randint_like",
    "randn", "randn_like", "set_rng_state", "uniform",
]  # fmt: skip

PRECISION = {bfloat16: 8, float16: 11, float32: 24, float64: 53}
_RUN = 16  # neighbours take the same word of neighbouring blocks, so that a vector of them needs no shuffle


class Generator(Stateful):
    """A stream of random numbers. Without a seed, it takes one from the operating system.

    Its state stays on the CPU, and it serves every device with the same numbers.
    """

    def __init__(self, seed: int | str | None = None, *, device: Any = "cpu") -> None:
        if isinstance(seed, str):  # PyTorch's only argument is the device
            seed, device = None, seed
        self.device = as_device(device)
        self.key = from_data(secrets.randbits(64) if seed is None else builtin.index(seed) % (1 << 64), uint64)
        self.draws = from_data(0, uint64)

    def manual_seed(self, seed: int) -> Generator:
        self.set_state(from_data([builtin.index(seed) % (1 << 64), 0], uint64))
        return self

    def seed(self) -> int:
        """Restarts from a seed that the operating system chooses, and returns it."""
        return self.manual_seed(secrets.randbits(64)).initial_seed()

    def initial_seed(self) -> int:
        return int(self.key)

    def get_state(self) -> Tensor:
        """The seed and the number of draws so far, as two uint64 values."""
        return stack([self.key, self.draws])

    def set_state(self, state: Tensor) -> None:
        state = operand(state)
        if state.shape != (2,) or state.dtype is not uint64:
            raise ValueError(f"a generator's state is two uint64 values, not {state.dtype.name} of shape {state.shape}")
        self.key.copy_(state[0])
        self.draws.copy_(state[1])


default_generator = Generator()


def manual_seed(seed: int) -> Generator:
    """Restarts the default generator, for compiled functions too."""
    return default_generator.manual_seed(seed)


def get_rng_state() -> Tensor:
    """The state of the default generator."""
    return default_generator.get_state()


def set_rng_state(state: Tensor) -> None:
    """Restores the default generator to a state from `get_rng_state`."""
    default_generator.set_state(state)


def _halves(value: Expr) -> list[Expr]:
    return [value.cast(uint32), (value.cast(uint64) >> 32).cast(uint32)]


def _word(operands: Sequence[Expr], which: Index) -> Expr:
    words, place = [ex.apply(f"threefry{n}", *operands) for n in range(4)], ex.position(which, int32)
    return (place < 2).where((place < 1).where(words[0], words[1]), (place < 3).where(words[2], words[3]))


class Draw:
    """One draw from a generator, or with `at` the values that its seed gives for that counter."""

    def __init__(self, generator: Generator | None, at: Any = None) -> None:
        generator = generator or default_generator
        self.key = [*_halves(element(generator.key, ())), ex.const(at is not None, uint32), ex.const(0, uint32)]
        self.number = _halves(current().count(generator.draws)[()] if at is None else element(at, (), uint64))

    def word(self, block: Index, which: Index) -> Expr:
        is_wide = block.high >> 32
        low, high = _halves(ex.position(block)) if is_wide else (ex.position(block, uint32), ex.const(0, uint32))
        return _word([*self.key, low, high, *self.number], which)

    def uniform(self, block: Index, part: Index, dtype: DType) -> Expr:
        return _fraction(lambda which: self.word(block, which), part, dtype)


def _fraction(word: Callable[[Index], Expr], part: Index, dtype: DType) -> Expr:
    """A value in [0, 1) from one `part` of a block, which has as many as fit in its 16 bytes."""
    if dtype is float64:
        bits = ((word(part * 2 + 1).cast(uint64) << 32) | word(part * 2).cast(uint64)) >> 11
        return bits.cast(int64).cast(float64) * 2.0**-53
    bits = word(part) if dtype is float32 else word(part // 2) << ex.position(16 - part % 2 * 16, uint32)
    return (bits >> (32 - PRECISION[dtype])).cast(int32).cast(float32) * 2.0 ** -PRECISION[dtype]


def _drawn(shape: Shape, dtype: DType, parts: int, value: Callable[[Index, Index], Expr]) -> Tensor:
    """The tensor of `value(block, part)`. It is a view of whole runs of blocks, so that no block is computed twice."""

    def cell(flat: Index) -> Expr:
        run, lane = divmod(flat, _RUN)
        return value(run // parts * _RUN + lane, run % parts)

    size = math.prod(shape)
    return define([size + -size % (_RUN * parts)], cell, dtype)[:size].view(shape)


def _real(dtype: Any, out: Tensor | None = None) -> DType:
    chosen = chosen_dtype(dtype, None, out)
    if not chosen.is_floating_point:
        raise TypeError(f"these random numbers are floating-point, not {chosen.name}")
    return chosen


@operator
def _uniform(
    shape: Shape, dtype: DType, generator: Generator | None, at: Any = None, packed: bool = True, *, device: Any = None
) -> Tensor:
    draw, parts = Draw(generator, at), 16 // dtype.itemsize if packed else 1
    return _drawn(shape, dtype, parts, lambda block, part: draw.uniform(block, part, dtype))


@shortcut
@takes_names
def rand(
    *size: Any,
    generator: Generator | None = None,
    dtype: Any = None,
    device: Any = None,
    out: Tensor | None = None,
) -> Tensor:
    """Uniform random numbers in [0, 1)."""
    return _uniform(as_shape(size), _real(dtype, out), generator, out=out, **on(device))


@operator
def _normal(shape: Shape, dtype: DType, generator: Generator | None, *, device: Any = None) -> Tensor:
    draw, wide = Draw(generator), dtype.compute

    def box_muller(block: Index, part: Index) -> Expr:
        first, second = (draw.uniform(block, part // 2 * 2 + each, wide) for each in (0, 1))
        angle = (second + ex.position(part % 2, int32).cast(wide) * 0.25) * (2 * math.pi)
        return ((1 - first).apply("log") * -2).apply("sqrt") * angle.apply("sin")

    return _drawn(shape, dtype, 16 // wide.itemsize, box_muller)


@shortcut
@takes_names
def randn(
    *size: Any,
    generator: Generator | None = None,
    dtype: Any = None,
    device: Any = None,
    out: Tensor | None = None,
) -> Tensor:
    """Random numbers from the standard normal distribution."""
    return _normal(as_shape(size), _real(dtype, out), generator, out=out, **on(device))


@eager_operator
def _like(
    draw: Callable[..., Tensor],
    input: Tensor,
    *,
    dtype: Any = None,
    device: Any = None,
    memory_format: MemoryFormat | None = None,
    **options: Any,
) -> Tensor:
    options |= on(device, operand(input))
    return in_format(lambda like: draw(like.shape, dtype=dtype or like.dtype, **options), operand(input), memory_format)


def rand_like(input: Tensor, **options: Any) -> Tensor:
    """`rand`, with the shape and dtype of `input`. It takes `memory_format` too."""
    return _like(rand, input, **options)


def randn_like(input: Tensor, **options: Any) -> Tensor:
    """`randn`, with the shape and dtype of `input`. It takes `memory_format` too."""
    return _like(randn, input, **options)


def randint_like(input: Tensor, low: Any = None, high: Any = None, **options: Any) -> Tensor:
    """`randint`, with the shape and dtype of `input`. It takes `memory_format` too."""
    low, high = (0, low) if high is None else (low or 0, high)
    return _like(partial(randint, int(low), int(high)), input, **options)


@takes_names
@operator
def randint(
    low: int = 0,
    high: Any = None,
    size: Any = None,
    *,
    generator: Generator | None = None,
    dtype: Any = None,
    device: Any = None,
) -> Tensor:
    """Uniform random integers from `low` (0 if left out) up to but not including `high`."""
    if size is None:
        high, size = None, high
    low, high = (0, low) if high is None else (low, high)
    dtype, shape = chosen_dtype(dtype, device, int64), as_shape([size])
    if not max(dtype.lowest, int64.lowest) <= low < high <= min(dtype.highest, int64.highest) + 1:
        raise ValueError(f"cannot draw {dtype.name} values from {low} up to {high}")
    draw = Draw(generator)

    def value(*index: Index) -> Expr:
        """The top 64 bits of the range times a 128-bit fraction, which leaves no measurable bias."""
        words = [draw.word(ravel(index, shape), fixed(which)).cast(uint64) for which in range(4)]
        limbs: list[Any] = [0] * 6
        for shift, factor in enumerate(divmod(min(high - low, (1 << 64) - 1), 1 << 32)[::-1]):
            for place, word in enumerate(words, shift):
                total = word * factor + limbs[place] + (limbs[shift + 4] if place > shift else 0)
                limbs[place], limbs[shift + 4] = total & 0xFFFFFFFF, total >> 32
        return (((limbs[5] << 32) | limbs[4]).cast(int64) + low).cast(dtype.compute)

    return define(shape, value, dtype)


def uniform(at: Any = None, packed: bool = True, *, dtype: Any = None, generator: Generator | None = None) -> Tensor:
    """An open tensor of uniform random numbers in [0, 1): one draw, shaped by its first use.

    With `at`, an integer or a 0-d tensor, the values depend only on the seed, `at` and the cell. Without `packed`,
    each cell uses a block of its own.
    """
    real, counter = _real(dtype), from_data(at % (1 << 64), uint64) if isinstance(at, int | np.integer) else at
    if counter is not None and (operand(counter).shape or not operand(counter).dtype.is_integer):
        raise TypeError("`at` must be an integer or a 0-d integer tensor")
    return opened.new(lambda shape, fan_in: _uniform(shape, real, generator, counter, packed), active.get() is None)


@operator
def fresh_key(generator: Generator | None = None) -> Tensor:
    """A key for `threefry4x32` that starts an independent stream."""
    draw = Draw(generator)
    return define([4], lambda which: draw.word(ZERO, which))


def _blocks(name: str, value: Tensor) -> Tensor:
    value = operand(value)
    if value.dtype is not uint32 or value.shape[-1:] != (4,):
        raise ValueError(f"{name} must be uint32 with a last axis of 4, not {value.dtype.name} of shape {value.shape}")
    return value


@operator
def threefry4x32(key: Tensor, counter: Tensor) -> Tensor:
    """The Threefry-4x32-20 block for each key and counter. All three are uint32, with a last axis of 4."""
    inputs = _blocks("the key", key), _blocks("the counter", counter)

    def word(*index: Index) -> Expr:
        words = [element(each, [*index[:-1], fixed(n)]) for each in inputs for n in range(4)]
        return _word(words, index[-1])

    return define(broadcast_shapes(*(each.shape for each in inputs)), word)


@operator
def bits_to_uniform(bits: Tensor, dtype: Any = float32, packed: bool = True) -> Tensor:
    """Values in [0, 1) from blocks of random bits: a last axis of `16 / itemsize` if `packed`, or else one a block."""
    blocks, real = _blocks("the bits", bits), _real(dtype)
    outer = blocks.shape[:-1]

    def value(*index: Index) -> Expr:
        return _fraction(
            lambda which: element(blocks, [*index[: len(outer)], which]), index[-1] if packed else ZERO, real
        )

    return define((*outer, 16 // real.itemsize) if packed else outer, value, real)


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"the dropout probability must be between 0 and 1, not {p}")


@operator
def dropout(input: Tensor, p: float = 0.5, training: bool = True, *, generator: Generator | None = None) -> Tensor:
    """Zeroes each element with probability `p`, and scales the others to keep the mean."""
    check_probability(p)
    input = operand(input)
    if not training or p == 0:
        return input
    return where(rand(input.shape, generator=generator) >= p, input * (1 / (1 - p) if p < 1 else 0.0), 0)
