"""Grows a program line by line. PyTorch runs each line at once, and one that it refuses is dropped.

Inputs are small integers, so most results are exact in any dtype and order, and must match exactly. A line that
rounds gives its result an error. Only exact values reach what is discontinuous, such as a comparison.
"""

import math
import random
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch

import einloom as el
from fuzz.program import Input, Line, Program
from fuzz.reference import DTYPES, FLOATS, Reference, dtype_name, largest

SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 31, 33, 48, 70, 130, 257, 600, 2500]
MAX_SIZE = 200_000
MAX_EXACT = 256  # the largest of the consecutive integers in bfloat16
MAX_VALUE = 10_000


class Unsuitable(Exception):
    """The step does not apply to this operand."""


def need(condition):
    if not condition:
        raise Unsuitable


@dataclass
class Memory:
    """What views share. `depth` is that of the only function that may write it, or None if none may."""

    depth: int | None
    epsilon: float = 0
    scale: float = 1


@dataclass(eq=False)
class Variable:
    name: str
    value: torch.Tensor
    memory: Memory
    repeats: bool = False

    def __post_init__(self):
        self.shape, self.ndim, self.size = tuple(self.value.shape), self.value.ndim, self.value.numel()
        self.dtype, self.is_float = dtype_name(self.value), self.value.is_floating_point()

    def __str__(self):
        return self.name

    @property
    def is_exact(self):
        return not self.memory.epsilon


class Generator:
    def __init__(self, seed, steps):
        self.random, self.rng, self.steps = random.Random(seed), np.random.default_rng(seed), steps
        self.pick, self.between = self.random.choice, self.random.randint
        self.reference, self.numbers = Reference(), count()
        self.inputs, self.lines, self.variables, self.every = {}, [], [], []
        self.depth, self.used = 0, []
        if self.chance(0.4):  # a few kinds of step meet each other more often
            self.steps = self.random.sample(steps, 5)
        self.dtype = self.pick(["float32"] * 6 + ["float64"] * 2 + ["int64", "int32", "bfloat16", "float16"])

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, letter):
        return f"{letter}{next(self.numbers)}"

    def size(self, budget):
        return 0 if self.chance(0.02) else self.pick([size for size in SIZES if size <= max(budget, 1)])

    def shape(self):
        shape, budget = [], self.pick([30, 300, 300, 5000, 60_000])
        for _ in range(self.pick([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4])):
            shape.insert(self.between(0, len(shape)), self.size(budget // max(math.prod(shape), 1)))
        return tuple(shape)

    def dim(self, x):
        need(x.ndim)
        return self.between(-x.ndim, x.ndim - 1)

    def dims(self, x):
        need(x.ndim)
        return tuple(self.random.sample(range(x.ndim), self.between(1, x.ndim)))

    def input(self, shape, dtype=None, values=None):
        """A new input, in any order in memory, perhaps reversed or with gaps."""
        dtype = dtype or (self.pick(DTYPES) if self.chance(0.2) else self.dtype)
        need(math.prod(shape) <= MAX_SIZE)
        if values is None:
            values = self.rng.integers(0 if dtype[0] == "u" else -2, 3, shape)
        order, steps = list(range(len(shape))), [1] * len(shape)
        if self.chance(0.3):
            self.random.shuffle(order)
            steps = [self.pick([1, 1, 1, 2, -1, -3]) for _ in shape]
        name = self.name("x")
        self.inputs[name] = Input(np.asarray(values).astype(getattr(el, dtype).numpy), order, steps)
        self.reference.put(name, self.inputs[name].values)
        return self.use(self.declare(name, Memory(0)))

    def declare(self, name, memory, repeats=False):
        self.every.append(Variable(name, self.reference.plain[name], memory, repeats))
        return self.every[-1]

    def use(self, x):
        self.used.append(x)
        return x

    def partner(self, shape, dtype=None, broadcast=True):
        """An older value or a new input, of this shape or one that broadcasts to it."""
        fitting = [x for x in self.variables if x.shape == tuple(shape) and dtype in (None, x.dtype)]
        if fitting and self.chance(0.5):
            return self.use(self.pick(fitting))
        if broadcast and self.chance(0.5):
            shape = [1 if self.chance(0.4) else size for size in shape][self.between(0, len(shape)) :]
        return self.input(shape, dtype)

    def need_exact(self):
        need(all(x.is_exact for x in self.used))

    def run(self, source):
        try:
            self.reference.run(source)
        except (RuntimeError, ValueError, IndexError, TypeError, ZeroDivisionError):
            raise Unsuitable from None

    def assess(self, name, rounds):
        """What the line that has just run does to the precision of `name`."""
        plain, wide = self.reference.plain[name], self.reference.wide[name]
        need(plain.numel() <= MAX_SIZE)
        if not plain.is_floating_point():
            self.need_exact()
            need(torch.equal(plain, wide))
            return Memory(self.depth)
        scale = largest(wide)
        need(scale < MAX_VALUE)
        need(all(self.reference.drift(scope, name) <= 0.05 * max(scale, 1) for scope in self.reference.scopes))
        epsilon = max([x.memory.epsilon for x in self.used], default=0)
        if rounds or epsilon or scale > MAX_EXACT or not torch.equal(wide, wide.round()):
            floats = [x.value.dtype for x in self.used if x.is_float] or [torch.float32]
            epsilon = max(epsilon, *(torch.finfo(dtype).eps for dtype in [plain.dtype, *floats]))
            if not all(x.is_float for x in self.used):  # integers may be computed with as float32
                epsilon = max(epsilon, torch.finfo(torch.float32).eps)
        return Memory(self.depth, epsilon, max([scale, *(x.memory.scale for x in self.used)]))

    def emit(self, text, reference):
        self.lines.append(Line("    " * self.depth + text, "    " * self.depth + reference))

    def define(self, text, reference=None, rounds=False, base=None, repeats=False):
        """Adds `v = text`. With `base`, the result is a view of that."""
        name = self.name("v")
        text, reference = f"{name} = {text}", f"{name} = {reference or text}"
        self.run(reference)
        memory = self.assess(name, rounds) if base is None else base.memory
        need(self.reference.plain[name].numel() <= MAX_SIZE)
        self.emit(text, reference)
        self.variables.append(self.declare(name, memory, repeats or (base is not None and base.repeats)))

    def write(self, target, template, *sources, reference=None):
        """Adds a line that writes `target`. PyTorch's overlaps are undefined, so it reads copies of the sources."""
        need(target.memory.depth == self.depth and not target.repeats)
        reference = (reference or template).format(*(f"{x}.clone()" for x in sources))
        saved = [(scope[target.name], scope[target.name].clone()) for scope in self.reference.scopes]
        try:
            self.run(reference)
            after = self.assess(target.name, False)
        except Unsuitable:
            for tensor, values in saved:
                tensor.copy_(values)
            raise
        target.memory.epsilon, target.memory.scale = after.epsilon, after.scale
        self.emit(template.format(*sources), reference)

    def grow(self, count):
        for _ in range(count):
            for _ in range(30):
                x = self.pick(self.variables[-2:] if self.chance(0.8) else self.variables)
                self.used, length = [x], len(self.lines)
                with suppress(Unsuitable):
                    self.pick(self.steps)(self, x)
                    break
                if self.lines[length:] and self.lines[length].text.lstrip().startswith("def "):
                    del self.lines[length:]  # nothing calls it

    @contextmanager
    def function(self, *examples):
        """Grows a function, on an example of each argument. The block adds its `return` with `finish`.

        Afterwards all that it touched counts as used, since any of that may limit the precision of its result.
        """
        name, outer, used, first = self.name("f"), self.variables, self.used, len(self.every)
        parameters = []
        for example, memory in examples:
            self.run(f"{(parameter := self.name('p'))} = {example}")
            parameters.append(self.declare(parameter, Memory(None, memory.epsilon, memory.scale)))
        header, start = f"def {name}({', '.join(map(str, parameters))}):", len(self.lines)
        self.emit(header, header)
        self.depth, self.variables = self.depth + 1, [*outer, *parameters]
        try:
            self.grow(self.between(1, 3))
            yield name, parameters, self.variables[-1]
        finally:
            self.depth, self.variables, self.used = self.depth - 1, outer, [*used, *outer, *self.every[first:]]
        self.run("\n".join(line.reference[4 * self.depth :] for line in self.lines[start:]))

    def finish(self, result):
        self.emit(f"return {result}", f"return {result}")

    def program(self):
        self.variables.append(self.input(self.shape(), self.pick(FLOATS) if self.chance(0.1) else None))
        eager = self.pick([0, 0, 0, 1, 2, None, None])
        self.grow(self.between(2, 5) if eager is None else eager)
        first = len(self.lines)
        self.grow(0 if eager is None else self.between(2, 7))
        lines = self.lines[:first] + [line._replace(compiled=True) for line in self.lines[first:]]
        returned, closed = ({x.name for x in self.every if self.chance(share)} for share in (0.25, 0.15))
        errors = {x.name: x.memory.epsilon * x.memory.scale for x in self.every}
        return Program(self.inputs, lines, returned, closed, errors).tidied()
