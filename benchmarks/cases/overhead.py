"""Fixed costs: a small eager call, the first call of a new kernel, and the import."""

import os
import subprocess
import sys
import tempfile

from benchmarks.case import Case, einloom, torch

# The library is warmed on one formula, and then timed on its first call of another.
FIRST_CALL = """
import time, numpy as np
{setup}
x, y = (convert(np.ones((317, 129), np.float32)) for _ in range(2))
np.asarray(jit(lambda x: (x * x).sum())(x))
started = time.perf_counter()
np.asarray(jit(lambda x, y: lib.tanh(x * 1.5 + y) * lib.exp(-x * x) + y / 3)(x, y))
print(time.perf_counter() - started)
"""
EINLOOM = FIRST_CALL.format(setup="import einloom as lib; jit, convert = lib.jit, lib.tensor")
JAX = FIRST_CALL.format(setup="import jax, jax.numpy as lib; jit, convert = jax.jit, lib.asarray")
IMPORT = "import time; started = time.perf_counter(); import {}; print(time.perf_counter() - started)"


def _in_new_process(script, warm_cache=False):
    def run():
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"EINLOOM_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
            runs = [
                subprocess.check_output([sys.executable, "-c", script], env=environment) for _ in range(1 + warm_cache)
            ]
        return float(runs[-1])

    return lambda: run


def cases(rng):
    def add(lib, a, b):
        return a + b

    yield Case("overhead/add-24", 1, ((24,), (24,)), {"einloom": einloom(add, compiled=False), "torch": torch(add)})
    first = {"einloom": _in_new_process(EINLOOM), "einloom from disk": _in_new_process(EINLOOM, True)}
    yield Case("overhead/first-call", 1, (), first | {"jax": _in_new_process(JAX)}, measured=True)
    imports = {name: _in_new_process(IMPORT.format(name)) for name in ("einloom", "torch")}
    yield Case("overhead/import", 4, (), imports, measured=True)
