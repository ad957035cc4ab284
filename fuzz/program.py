"""A program is Python source over named inputs. Each line is spelt once for einloom and once for PyTorch."""

import re
import textwrap
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np


class Line(NamedTuple):
    text: str
    reference: str
    compiled: bool = False

    @property
    def result(self):
        """The variable that it defines at the top level, if any."""
        return found[1] if (found := re.match(r"(v\d+) = ", self.text)) else None


class Input(NamedTuple):
    """Values, the order of their dimensions in memory, and the step along each."""

    values: np.ndarray
    order: list[int]
    steps: list[int]

    def placed(self, new):
        """The values in memory that `new(shape, dtype)` gives, and that whole memory."""
        sizes = [max((size - 1) * abs(step) + 1, 0) for size, step in zip(self.values.shape, self.steps)]
        memory = new([sizes[dim] for dim in self.order], self.values.dtype)
        array = memory.transpose(np.argsort(self.order).tolist())[*(slice(None, None, s) for s in self.steps), ...]
        array[...] = self.values
        return array, memory


@dataclass(frozen=True)
class Program:
    """The `compiled` lines come last, in one function under `jit`. It reaches the `closed` tensors by itself.

    `errors` holds the rounding error that each tensor may have; 0 means that it is exact.
    """

    inputs: dict[str, Input]
    lines: list[Line]
    returned: set[str]
    closed: set[str]
    errors: dict[str, float]

    def tidied(self):
        """Without the inputs that no line names."""
        words = set(re.findall(r"\w+", self.reference))
        return replace(self, inputs={name: each for name, each in self.inputs.items() if name in words})

    def results(self, compiled):
        return [line.result for line in self.lines if line.result and line.compiled == compiled]

    @property
    def outputs(self):
        inner = self.results(True)
        return [name for name in inner if name in self.returned or name == inner[-1]]

    @property
    def observed(self):
        return [*self.inputs, *self.results(False), *self.outputs]

    @property
    def reference(self):
        return "\n".join(line.reference for line in self.lines)

    @property
    def source(self):
        eager, body = ("".join(f"{line.text}\n" for line in self.lines if line.compiled == each) for each in (0, 1))
        if not body:
            return eager
        passed = set(re.findall(r"\w+", body)) & {*self.inputs, *self.results(False)} - self.closed
        call, results = f"compiled({', '.join(sorted(passed))})", f"[{', '.join(self.outputs)}]"
        return f"{eager}@el.jit\ndef {call}:\n{textwrap.indent(body, '    ')}    return {results}\n{results} = {call}\n"

    def __str__(self):
        inputs = [
            f"# {name}: {values.dtype}{list(values.shape)}, dimensions in the order {order} with steps {steps}"
            + f", {values.tolist()}" * (0 < values.size <= 12)
            for name, (values, order, steps) in self.inputs.items()
        ]
        return "\n".join([*inputs, self.source])
