"""Reductions over a pairwise formula: k-means, as in examples/kmeans.py."""

import numpy as np

from benchmarks.case import Case, example, jax, torch

POINTS, FEATURES, CENTRES = 1_000_000, 64, 1000
CHUNK = 2000  # peers are quicker on pieces that fit the cache, and need no 4 GB matrix


def _blobs(count):
    """Separated clusters, so that rounding decides no assignment."""

    def make(rng):
        truth = np.random.default_rng(0).standard_normal((CENTRES, FEATURES), np.float32) * 2
        return truth[np.arange(count) % CENTRES] + rng.standard_normal((count, FEATURES), np.float32) / 2

    return make


def _assign(lib, points, centres):
    return ((centres * centres).sum(1) / 2 - points @ centres.T).argmin(1)


def _torch_chunks(lib, points, centres):
    offsets = (centres * centres).sum(1) / 2
    return lib.cat([lib.addmm(offsets, part, centres.T, alpha=-1).min(1).indices for part in points.split(CHUNK)])


def _jax_chunks(lib, points, centres):
    return lib.lax.map(lambda part: _assign(lib, part, centres), points.reshape(-1, CHUNK, FEATURES)).ravel()


def _scikit_learn(points, centres):
    """One Lloyd iteration alone: `KMeans.fit` would add its checks, its centring and a last assignment."""
    from sklearn.cluster._k_means_lloyd import lloyd_iter_chunked_dense
    from sklearn.utils._openmp_helpers import _openmp_effective_n_threads
    from threadpoolctl import threadpool_limits

    weights, labels, new = np.ones(len(points), np.float32), np.zeros(len(points), np.int32), np.zeros_like(centres)
    totals, shifts = np.zeros((2, len(centres)), np.float32)

    def iterate():
        with threadpool_limits(1, "blas"):
            lloyd_iter_chunked_dense(
                points, weights, centres, new, totals, labels, shifts, _openmp_effective_n_threads()
            )
        return new

    return iterate


def cases(rng):
    inputs, flops = (_blobs(POINTS), _blobs(CENTRES)), 2 * POINTS * FEATURES * CENTRES
    runners = {
        "einloom": example("kmeans", "assign"),
        "torch": torch(_torch_chunks),
        "torch.compile": torch(_assign, compiled=True),
        "jax": jax(_assign),
        "jax chunks": jax(_jax_chunks),
    }
    yield Case("kmeans/assign", 4, inputs, runners, flops)
    yield Case(
        "kmeans/iteration", 1, inputs, {"einloom": example("kmeans", "iterate"), "scikit-learn": _scikit_learn}, flops
    )
