"""Comparisons that several test files share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import einloom as el
from einloom.core import tree


def assert_close(found, wanted, tolerance=1e-5):
    found, wanted = tree.leaves(found), tree.leaves(wanted)
    assert len(found) == len(wanted)
    for a, b in zip(found, wanted):
        a, b = (np.asarray(el.asarray(x.detach() if hasattr(x, "detach") else np.asarray(x))) for x in (a, b))
        assert a.shape == b.shape
        np.testing.assert_allclose(a.astype(np.float64), b.astype(np.float64), rtol=tolerance, atol=tolerance)


def check_gradients(function, *arrays, order=2, step=1e-6):
    """Compares forward and reverse mode with central differences along random directions, in float64."""
    rng = np.random.default_rng(1)
    directions = [rng.standard_normal(x.shape) for x in arrays]
    forward = el.jit(function)
    ahead, behind = (
        forward(*(np.asarray(x + sign * step * d) for x, d in zip(arrays, directions))).numpy() for sign in (1, -1)
    )
    slope, weights = (ahead - behind) / (2 * step), rng.standard_normal(ahead.shape)
    assert_close(el.jvp(function, arrays, directions)[1], slope)

    def along_directions(*xs):
        gradients = el.grad(lambda *xs: (function(*xs) * weights).sum(), range(len(xs)))(*xs)
        return sum((gradient * d).sum() for gradient, d in zip(gradients, directions))

    assert_close(el.jit(along_directions)(*arrays), (slope * weights).sum())
    if order > 1:
        check_gradients(along_directions, *arrays, order=order - 1, step=step)


def python(*arguments, **environment):
    """The output of another Python process, which must succeed."""
    tests = os.pathsep.join(
        [*map(str, Path(__file__).parents[:2]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    )
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": tests} | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, f"exit {result.returncode}\n{result.stdout[-1000:]}\n{result.stderr[-3000:]}"
    return result.stdout


def script(source, **environment):
    return python("-c", "import numpy as np, einloom as el\n" + textwrap.dedent(source), **environment)
