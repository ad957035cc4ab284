"""Runs lines in PyTorch twice: in their own dtypes, which gives the conventions, and in float64, for the values."""

import numpy as np
import torch

FLOATS = ["float32", "float64", "float16", "bfloat16"]
INTEGERS = ["int64", "int32", "int16", "int8", "uint8"]
DTYPES = [*FLOATS, *INTEGERS, "bool", "uint32", "uint64"]


def dtype_name(tensor):
    return str(tensor.dtype).split(".")[-1]


def as_array(tensor):
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy()


def largest(tensor):
    return float(np.abs(as_array(tensor).astype(np.float64)).max(initial=0))


def _scan(step, carry, xs, reverse):
    ys = [None] * len(xs)
    for place in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[place] = step(carry, xs[place])
    return carry, torch.stack(ys)


class _Library:
    """PyTorch, with the transforms where einloom has them. In a `wide` one, every floating dtype is float64."""

    def __init__(self, wide):
        vars(self).update({name: getattr(torch.func, name) for name in ("grad", "jvp", "vjp", "vmap")}, scan=_scan)
        vars(self).update(dict.fromkeys(FLOATS * wide, torch.float64))

    def __getattr__(self, name):
        return getattr(torch, name)


class Reference:
    def __init__(self):
        self.plain, self.wide = ({"el": _Library(wide), "F": torch.nn.functional} for wide in (False, True))

    def put(self, name, values):
        exact = values.astype(np.float64) if values.dtype.name in FLOATS else values
        for scope in (self.plain, self.wide):
            scope[name] = torch.tensor(exact).to(getattr(scope["el"], values.dtype.name))

    def run(self, source):
        code = compile(source, "<reference>", "exec")
        try:
            torch.set_default_dtype(torch.float64)
            exec(code, self.wide)
        finally:
            torch.set_default_dtype(torch.float32)
        exec(code, self.plain)

    def rounding(self, name):
        """How far PyTorch's own dtypes take a value from the one in float64."""
        return largest(self.plain[name].double() - self.wide[name].double())
