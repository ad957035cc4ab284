"""Lloyd's k-means on a million points. The matrix of distances to the centres, 4 GB, is never stored."""

import argparse
import time

import numpy as np

import einloom as el


@el.jit
def assign(points, centres):
    """The nearest centre of each point.

    Expanding the square makes the search a matrix product. That loses digits far from the origin, so it is done
    around the centres' mean.
    """
    middle = centres.mean(0)
    centred = centres - middle
    offsets = (centred * (centred / 2 + middle)).sum(1)
    return (offsets - el.einsum("n d, k d -> n k", points, centred)).argmin(1)


@el.jit
def iterate(points, centres):
    """Moves each centre to the mean of its points. One with no points stays."""
    nearest = assign(points, centres)
    sums = el.zeros_like(centres).index_add(0, nearest, points)
    counts = el.zeros(len(centres), dtype=el.int64).index_add(0, nearest, el.ones_like(nearest))[:, None]
    return el.where(counts > 0, sums / counts, centres)


@el.jit
def inertia(points, centres):
    return ((points - centres[assign(points, centres)]) ** 2).sum(1).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("points", 1_000_000), ("features", 64), ("centres", 1000), ("iterations", 10)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    @el.jit
    def blobs():
        truth = el.randn(options.centres, options.features) * 2
        return truth[el.randint(options.centres, (options.points,))] + el.randn(options.points, options.features)

    el.manual_seed(0)
    points = blobs()
    centres = points[np.random.default_rng(0).choice(options.points, options.centres, replace=False)]
    print(f"an iteration needs {el.explain(iterate, points, centres).memory / 1e6:.1f} MB beyond the data")
    for number in range(options.iterations):
        started = time.perf_counter()
        centres = iterate(points, centres)
        seconds = time.perf_counter() - started
        print(f"iteration {number + 1}: {seconds:.2f} s, mean squared distance {inertia(points, centres):.2f}")


if __name__ == "__main__":
    main()
