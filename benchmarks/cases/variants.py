"""The large operator cases again, on inputs in other layouts and dtypes. JAX has no strides, and is left out."""

from dataclasses import replace
from functools import partial

from benchmarks.cases import operators


def _transposed(x):
    """Column-major for a matrix, and channels-last for images."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim == 4 else x.t().contiguous().t()


def _sliced(x):
    """The same values, as part of longer rows."""
    length = x.shape[-1]
    return x[..., [0] * 3 + list(range(length)) + [0] * 4].contiguous()[..., 3 : 3 + length]


VARIANTS = {
    "transposed": _transposed,
    "sliced": _sliced,
    "float64": lambda x: x.double() if x.is_floating_point() else x,
    "bfloat16": lambda x: x.bfloat16() if x.is_floating_point() else x,
}
NOT_IN_PYTORCH = {"bfloat16": ("distance/", "linalg/nuclear")}


def _changed(runner, change, *arrays):
    call = runner(*arrays)
    return partial(call.func, *map(change, call.args))


def cases(rng):
    plain = [case for case in operators.cases(rng) if case.name.endswith("-large") and "gradient" not in case.name]
    for name, change in VARIANTS.items():
        scale = {"float64": 2, "bfloat16": 0.5}.get(name, 1)
        for case in plain:
            if not case.name.startswith(NOT_IN_PYTORCH.get(name, ())):
                kept = ("einloom", "torch", "torch.compile")
                runners = {key: partial(_changed, each, change) for key, each in case.runners.items() if key in kept}
                yield replace(
                    case,
                    name=f"{name}/{case.name.removesuffix('-large')}",
                    runners=runners,
                    nbytes=case.nbytes * scale,
                    tolerance=2**-7 if name == "bfloat16" else case.tolerance,
                )
