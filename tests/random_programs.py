"""Random graphs, compiled and compared with the interpreter. Run it as `random_programs.py FIRST_SEED COUNT`.

Every value is a small integer, so that sums are exact in any order and results must match bit for bit. Inputs and
results end at an unreadable page, so that an access past either end of one crashes.
"""

import math
import random
import sys

import numpy as np
from interpreter import interpret

from einloom.codegen.machine import host_target
from einloom.compiler.pipeline import make_plan
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import DTYPES, bool_, float32, float64, int32, int64
from einloom.ir.index import Axis, fixed, indices, make_axes, within
from einloom.runtime.executable import Argument, load
from einloom.transforms.batching import moved_axis
from einloom.transforms.derivative import pull_back
from fuzz.guard import fenced

SIZES = [1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 31, 33, 48, 64, 70, 130, 257, 600, 2500]
MAX_POINTS = 1_500_000


class Program:
    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.inputs, self.nodes = {}, []
        self.main = self.random.choice([float32, float32, float32, float64, int32])
        self.nodes.append(self.input(self.shape()))
        steps = [self.pointwise] * 3 + [self.product] * 3 + [self.reduction] * 2 + [self.view] * 2
        steps += [self.window, self.window, self.gather, self.scatter, self.normalise, self.select]
        for _ in range(self.random.randint(1, 6)):
            self.nodes.append(self.random.choice(steps)(self.random.choice(self.nodes[-2:])))
        self.outputs = [self.nodes[-1], *self.random.sample(self.nodes, self.random.randint(0, 1))]
        if self.outputs[0].dtype.is_floating_point and self.random.random() < 0.4:
            real = [node for node in self.inputs if node.dtype is self.main]
            seed = self.input(self.outputs[0].shape, self.outputs[0].dtype)
            self.outputs += [each for each in pull_back([(self.outputs[0], seed)], real) if each]
        self.updates = {}
        for old in self.inputs:
            fitting = [
                n for n in self.nodes + self.outputs if (n.shape, n.dtype) == (old.shape, old.dtype) and n is not old
            ]
            if fitting and self.random.random() < 0.5:
                self.updates[old] = self.random.choice(fitting)

    def size(self, budget):
        return self.random.choice([size for size in SIZES if size <= max(budget, 1)])

    def shape(self):
        shape, budget = [], self.random.choice([300, 20_000, 200_000])
        for _ in range(self.random.choice([0, 1, 2, 2, 2, 3, 3, 4])):
            shape.insert(self.random.randint(0, len(shape)), self.size(budget // math.prod(shape)))
        return tuple(shape)

    def input(self, shape, dtype=None, low=-2, high=3):
        dtype = dtype or (self.random.choice(DTYPES) if self.random.random() < 0.15 else self.main)
        node = graph.Input(len(self.inputs), tuple(shape), dtype)
        self.inputs[node] = self.rng.integers(max(low, dtype.lowest), high, shape).astype(dtype.numpy)
        return node

    def fresh(self, axes):
        """An element of a new input over these axes, in any order in memory."""
        axes = self.random.sample(list(axes), len(axes))
        return self.element(self.input([axis.extent for axis in axes]), indices(axes))

    def element(self, node, index):
        return node[index].cast(self.main)

    def bounded(self, node):
        return graph.pointwise(lambda x: (abs(x) > 3).where(1, x), node) if node.dtype is self.main else node

    def some(self, axes):
        return [axis for axis in axes if self.random.random() < 0.6]

    def pointwise(self, node):
        axes = make_axes(node.shape)
        alike = [each for each in self.nodes if each.shape == node.shape]
        a = self.element(node, indices(axes))
        b = (
            self.element(self.random.choice(alike), indices(axes))
            if self.random.random() < 0.5
            else self.fresh(self.some(axes))
        )
        position = ex.position(self.random.choice(indices(axes)) % 3 if axes else fixed(1)).cast(self.main)
        value = self.random.choice([a + b, a * b, a - b + position, (a < b).where(a, -b), abs(a).apply("relu") - b])
        return self.bounded(graph.formula(axes, value)) if self.random.random() < 0.8 else graph.formula(axes, a < b)

    def reduced(self, kept, over, term, conditions=()):
        op = self.random.choice(["sum", "sum", "sum", "argmax", "argmin", "max", "min"])
        kept = self.random.sample(kept, len(kept)) if self.random.random() < 0.3 else kept
        state = [term, ex.position(sum(indices(over), fixed(0)), int32)] if op.startswith("arg") else [term]
        if op.startswith("arg") and len(over) == 1 and self.random.random() < 0.5:
            return graph.formula(
                kept, graph.formula(kept, ex.reduce(op, over, state, conditions, 1))[indices(kept)] & 3
            )
        total = graph.formula(kept, ex.reduce(op, over, state, conditions))
        if op in ("max", "min"):  # ties would share a gradient in inexact fractions
            total = graph.pointwise(lambda x: x.apply("detach"), total)
        return self.bounded(total)

    def product(self, node):
        axes = make_axes(node.shape)
        over = self.random.sample(axes, min(len(axes), self.random.choice([1, 1, 1, 2])))
        rows = [axis for axis in axes if axis not in over]
        column = Axis(len(axes), self.size(min(MAX_POINTS // node.size, 200_000 // math.prod(a.extent for a in rows))))
        a, b = self.element(node, indices(axes)), self.fresh([*rows[: self.random.random() < 0.3], *over, column])
        conditions = [rows[-1].index - over[0].index] if rows and over and self.random.random() < 0.1 else []
        return self.reduced([*rows, column], over, self.random.choice([a * b, a * b, a + b, abs(a - b)]), conditions)

    def reduction(self, node):
        axes = make_axes(node.shape)
        over = self.some(axes)
        return self.reduced([axis for axis in axes if axis not in over], over, self.element(node, indices(axes)))

    def normalise(self, node):
        axes = make_axes(node.shape)
        over, x = self.some(axes), self.element(node, indices(axes))
        kept = [axis for axis in axes if axis not in over]
        peak = graph.formula(kept, ex.reduce("max", over, [x]))[indices(kept)].apply("detach")
        shifted = graph.formula(axes, x - peak)[indices(axes)]
        total = graph.formula(kept, ex.reduce("sum", over, [shifted]))[indices(kept)]
        return self.bounded(graph.formula(axes, shifted + total))

    def view(self, node):
        kind, rank = self.random.randrange(4), len(node.shape)
        if kind == 0 and rank:
            return moved_axis(node, self.random.randrange(rank), self.random.randrange(rank))
        if kind == 1:
            factor = self.random.choice([n for n in range(1, min(node.size, 70) + 1) if node.size % n == 0])
            return graph.reshape(node, tuple(self.random.sample([factor, node.size // factor], 2)))
        axes, index, conditions = [], [], []
        for size in node.shape:  # strided, reversed, shifted or padded
            step, start = self.random.choice([1, 1, 1, 2, 3, 5, -1, -2]), self.random.randint(-2, 2) * (kind == 3)
            axes.append(Axis(len(axes), -(-size // abs(step)) + (kind == 3) * self.random.randint(0, 2)))
            index.append(axes[-1].index * step + start + (size - 1) * (step < 0))
            conditions += within(index[-1], size)
        return graph.formula(axes, ex.guard(conditions, node[index]), node.dtype)

    def window(self, node):
        rank, kept, over, index, conditions, points = len(node.shape), [], [], [], [], node.size
        for dim, size in enumerate(node.shape):
            kernel = self.random.choice([2, 3, 3, 5]) if self.random.random() < 0.5 and points < MAX_POINTS // 5 else 1
            stride, dilation = (self.random.choice([1, 1, 2, 3]) if kernel > 1 else 1 for _ in range(2))
            points *= kernel
            kept.append(Axis(dim, -(-size // stride)))
            over.append(Axis(rank + dim, kernel))
            index.append(
                kept[-1].index * stride + over[-1].index * dilation - self.random.randint(0, kernel // 2) * dilation
            )
            conditions += within(index[-1], size)
        term = self.element(node, index)
        channels = [axis for axis, offset in zip(kept, over) if offset.extent == 1][:1]
        if self.random.random() < 0.7:
            filters = Axis(2 * rank, self.size(min(MAX_POINTS // points, 70)))
            term *= self.fresh([*(axis for axis in over if axis.extent > 1), *channels, filters])
            kept, over = [*(axis for axis in kept if axis not in channels), filters], over + channels
        return self.reduced(kept, over, term, conditions)

    def looked_up(self, node):
        dim = self.random.randrange(len(node.shape))
        budget = 20_000 * node.shape[dim] // node.size
        axes = make_axes([self.size(budget) if each == dim else size for each, size in enumerate(node.shape)])
        by = self.random.choice([[axes[dim]], list(axes), []])
        index = list(indices(axes))
        places = self.input([axis.extent for axis in by], int64, -1, node.shape[dim] + 1)
        index[dim] = ex.lookup(places[indices(by)], node.shape[dim])
        return axes, index

    def gather(self, node):
        if not node.shape:
            return node
        axes, index = self.looked_up(node)
        return graph.formula(axes, node[index], node.dtype)

    def scatter(self, node):
        if not node.shape or node.size > 20_000 or node.dtype is not self.main:
            return node
        axes, index = self.looked_up(node)
        if self.random.random() < 0.4:
            axes = make_axes([-(-size // 2) for size in node.shape])
            index = [axis.index * self.random.choice([1, 2]) for axis in axes]
        value = self.fresh(self.some(axes))
        return self.bounded(graph.scatter(node, axes, index, value, accumulate=self.random.random() < 0.5))

    def select(self, node):
        if not node.shape or node.shape[-1] < 2 or node.dtype is bool_:
            return node
        count = min(self.random.choice([2, 3, 20]), node.shape[-1], max(MAX_POINTS // node.size, 2))
        *rows, rank, along = make_axes([*node.shape[:-1], count, node.shape[-1]])
        term = [node[indices([*rows, along])], ex.position(rank.index)]
        found = graph.formula(
            [*rows, rank], ex.reduce(self.random.choice(["largest", "smallest"]), [along], term, (), 1)
        )
        return graph.pointwise(lambda x: x & 3, found)


def check(seed):
    program = Program(seed)
    inputs, outputs, updates = list(program.inputs), program.outputs, program.updates
    expected = interpret([*outputs, *(updates.get(node, node) for node in inputs)], program.inputs)
    arrays = [fenced(node.shape, node.dtype.numpy, seed % 2) for node in (*inputs, *outputs)]
    for array, values in zip(arrays, program.inputs.values()):
        array[...] = values
    assert load(make_plan(host_target(), inputs, outputs, updates), [Argument()] * len(inputs))(*arrays) is None
    for found, wanted in zip(arrays[len(inputs) :] + arrays[: len(inputs)], expected):
        np.testing.assert_array_equal(found.astype(np.float64), wanted.astype(np.float64), f"seed {seed}")


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        print("seed", seed, flush=True)
        check(seed)
