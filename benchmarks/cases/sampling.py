"""Random numbers. The libraries' streams differ, so they are compared by their quantiles."""

import numpy as np

from benchmarks.case import Case, einloom, torch

SAMPLERS = {
    "poisson": lambda aten, rates: aten.poisson(rates),
    "gamma": lambda aten, concentrations: aten._standard_gamma(concentrations),
    "gamma-gradient": lambda aten, concentrations: aten._standard_gamma_grad(concentrations, concentrations),
}


def _quantiles(values):
    return np.quantile(values, np.linspace(0.01, 0.99, 50))


def cases(rng):
    for name in ("rand", "randn"):
        for count in (2_000_000, int(rng.integers(1_900_000, 2_100_000))):

            def draw(lib, name=name, count=count):
                return getattr(lib, name)(count)

            runners = {"einloom": einloom(draw, compiled=False), "torch": torch(draw)}
            yield Case(f"random/{name}-{count}", 3, (), runners, nbytes=4 * count, tolerance=5e-3, summary=_quantiles)
    for size, count in (("small", 3001), ("large", 500_003)):
        for name, source in SAMPLERS.items():

            def sample(lib, parameters, source=source):
                return source(lib.ops.aten if lib.__name__ == "torch" else lib.aten, parameters)

            runners = {"einloom": einloom(sample, compiled=False), "torch": torch(sample)}
            inputs = (lambda rng, count=count: rng.uniform(0.5, 30, count).astype(np.float32),)
            yield Case(f"random/{name}-{size}", 0.9, inputs, runners, tolerance=0.05, summary=np.mean)
