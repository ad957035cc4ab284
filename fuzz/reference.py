"""Runs lines in PyTorch three times: in their own dtypes for the conventions, in float64 for the values, and with
float32 in place of float64, to see how much the lines amplify their own rounding."""

import numpy as np
import torch

FLOATS = ["float32", "float64", "float16", "bfloat16"]
INTEGERS = ["int64", "int32", "int16", "int8", "uint8"]
DTYPES = [*FLOATS, *INTEGERS, "bool", "uint32", "uint64"]
FINER = torch.finfo(torch.float64).eps / torch.finfo(torch.float32).eps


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
    """PyTorch, with the transforms where einloom has them, and with other dtypes under some names."""

    def __init__(self, **dtypes):
        vars(self).update({name: getattr(torch.func, name) for name in ("grad", "jvp", "vjp", "vmap")}, scan=_scan)
        vars(self).update(dtypes)

    def __getattr__(self, name):
        return getattr(torch, name)


class Reference:
    def __init__(self):
        libraries = _Library(), _Library(**dict.fromkeys(FLOATS, torch.float64)), _Library(float64=torch.float32)
        self.scopes = [{"el": library, "F": torch.nn.functional} for library in libraries]
        self.plain, self.wide, self.narrow = self.scopes

    def put(self, name, values):
        exact = values.astype(np.float64) if values.dtype.name in FLOATS else values
        for scope in self.scopes:
            scope[name] = torch.tensor(exact).to(getattr(scope["el"], values.dtype.name))

    def run(self, source):
        code = compile(source, "<reference>", "exec")
        try:
            torch.set_default_dtype(torch.float64)
            exec(code, self.wide)
        finally:
            torch.set_default_dtype(torch.float32)
        exec(code, self.plain)
        exec(code, self.narrow)

    def drift(self, scope, name):
        """How far a scope's dtypes take a value from the one in float64."""
        return largest(scope[name].double() - self.wide[name].double())

    def error(self, name, usual):
        """The rounding error to expect in a value, given the `usual` one of a well-conditioned program.

        Nothing is wider than float64 to show its error, but that is float32's in proportion, while both are small.
        """
        return max(usual + self.drift(self.plain, name), FINER * self.drift(self.narrow, name))
