"""What a benchmark case is, and the wrappers that run one formula in each library."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass
class Case:
    """`runners` maps a library to a function from the NumPy inputs to the call to time.

    A case that is `measured` has runners that return seconds themselves. `flops` counts vector operations, with a
    multiply-add as two; `nbytes` is the least memory traffic. Libraries must agree on the `summary` of the results
    of their first `calls`.
    """

    name: str
    target: float
    inputs: tuple
    runners: dict[str, Callable]
    flops: float = 0
    nbytes: float = 0
    tolerance: float = 1e-4
    measured: bool = False
    summary: Callable = np.asarray
    calls: int = 1

    def arrays(self, seed):
        """Each input is a shape to fill with normal values, or a function of a generator."""
        rng = np.random.default_rng(seed)
        return [each(rng) if callable(each) else rng.standard_normal(each, np.float32) for each in self.inputs]


def einloom(function, compiled=True):
    """`function` takes the library, and then tensors."""

    def runner(*arrays):
        import einloom as el

        tensors = [el.tensor(array) for array in arrays]
        call = el.jit(lambda *args: function(el, *args)) if compiled else None
        return (lambda: call(*tensors)) if compiled else (lambda: function(el, *tensors))

    return runner


def example(module, name):
    """A function from one of the programs in examples/."""
    return einloom(lambda el, *args: getattr(importlib.import_module(f"examples.{module}"), name)(*args))


def torch(function, compiled=False):
    def runner(*arrays):
        import torch

        tensors = [torch.tensor(array) for array in arrays]
        if not compiled:
            return lambda: function(torch, *tensors)
        torch.compiler.reset()
        call = torch.compile(lambda *args: function(torch, *args), dynamic=False)
        return lambda: call(*tensors)

    return runner


def jax(function):
    def runner(*arrays):
        import jax

        values, call = [jax.numpy.asarray(array) for array in arrays], jax.jit(lambda *args: function(jax, *args))
        if isinstance(call(*values), jax.Array):
            return lambda: call(*values).block_until_ready()
        return lambda: jax.block_until_ready(call(*values))

    return runner


def numpy(function):
    return lambda *arrays: lambda: function(np, *arrays)


def everywhere(function, **others):
    """Runners for a formula that every library spells alike, unless `others` gives its own spelling or None."""
    spelling = {name: others.pop(name, function) for name in ("einloom", "torch", "jax", "numpy")}
    runners = {
        "einloom": einloom(spelling["einloom"]),
        "torch": torch(spelling["torch"]),
        "torch.compile": torch(spelling["torch"], compiled=True),
        "jax": jax(spelling["jax"]),
        "numpy": numpy(spelling["numpy"]),
    }
    return {name: runner for name, runner in runners.items() if spelling[name.partition(".")[0]]} | others
