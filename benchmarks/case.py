"""What a benchmark case is, and the wrappers that run one formula in each library."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

device = "cpu"  # where the runners that are portable put their inputs; each worker sets it


@dataclass
class Case:
    """`runners` maps a library to a function from the NumPy inputs to the call to time.

    A case that is `measured` has runners that return their figure themselves, in `unit`: "s" or "B".
    `flops` counts vector operations, with a multiply-add as two; `nbytes` is the least memory traffic. Libraries must
    agree on the `summary` of the results of their first `calls`.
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
    unit: str = "s"

    def arrays(self, seed):
        """Each input is a shape to fill with normal values, or a function of a generator."""
        rng = np.random.default_rng(seed)
        return [each(rng) if callable(each) else rng.standard_normal(each, np.float32) for each in self.inputs]


@dataclass
class Formula:
    bind: Callable


def _in(lib, function):
    """`function` takes the library and then tensors. A `Formula` is given the library beforehand."""
    return function.bind(lib) if isinstance(function, Formula) else partial(function, lib)


def einloom(function, compiled=True):
    def runner(*arrays):
        import einloom as el

        call = _in(el, function)
        return partial(el.jit(call) if compiled else call, *(el.tensor(each).to(device) for each in arrays))

    runner.is_portable = True
    return runner


def example(module, name):
    """A function from one of the programs in examples/."""
    return einloom(lambda el, *args: getattr(importlib.import_module(f"examples.{module}"), name)(*args))


def torch(function, compiled=False):
    def runner(*arrays):
        import torch

        call = _in(torch, function)
        if compiled:
            torch.compiler.reset()
            call = torch.compile(call, dynamic=False)
        return partial(call, *(torch.tensor(each, device=device) for each in arrays))

    runner.is_portable = True
    return runner


def jax(function):
    def runner(*arrays):
        import jax

        call = partial(jax.jit(_in(jax, function)), *map(jax.numpy.asarray, arrays))
        if isinstance(call(), jax.Array):
            return lambda: call().block_until_ready()
        return lambda: jax.block_until_ready(call())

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
