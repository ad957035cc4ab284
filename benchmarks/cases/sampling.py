"""Random numbers. The libraries' streams differ, so they are compared by their quantiles."""

import numpy as np

from benchmarks.case import Case, einloom, torch


def _quantiles(values):
    return np.quantile(values, np.linspace(0.01, 0.99, 50))


def cases(rng):
    for name in ("rand", "randn"):
        for count in (2_000_000, int(rng.integers(1_900_000, 2_100_000))):

            def draw(lib, name=name, count=count):
                return getattr(lib, name)(count)

            runners = {"einloom": einloom(draw, compiled=False), "torch": torch(draw)}
            yield Case(f"random/{name}-{count}", 3, (), runners, nbytes=4 * count, tolerance=5e-3, summary=_quantiles)
