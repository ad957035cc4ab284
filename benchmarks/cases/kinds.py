"""Sparse matrices with about a million stored values, and int8 weights."""

from functools import partial

import numpy as np

from benchmarks.case import Case


def _pattern(size, count, power_law, rng):
    """Coordinates, with repeats. Under a power law, a few rows and columns hold most of the entries."""
    if not power_law:
        return rng.integers(0, size, (2, count))
    chances = np.arange(1, size + 1) ** -power_law
    return np.stack([rng.permutation(size)[rng.choice(size, count, p=chances / chances.sum())] for _ in range(2)])


def _values(result):
    return result.values() if "sparse" in str(result.layout) else result


def _tensors(library, function, layout):
    """A runner for einloom or PyTorch, of `function(lib, sparse, *dense)`."""

    def runner(coordinates, values, size, *dense):
        lib = __import__(library)
        x = lib.sparse_coo_tensor(lib.tensor(coordinates), lib.tensor(values), (int(size),) * 2)
        x = {"raw": lambda: x, "coo": x.coalesce, "csr": lambda: x.coalesce().to_sparse_csr()}[layout]()
        dense = list(map(lib.tensor, dense))
        return lambda: _values(function(lib, x, *dense))

    return runner


def _scipy(function, layout):
    def runner(coordinates, values, size, *dense):
        from scipy.sparse import coo_array

        x = coo_array((values, tuple(coordinates.astype(np.int32))), (int(size),) * 2)
        return partial(function, x if layout == "raw" else x.tocsr(), *dense)

    return runner


def _sorted_product(x):
    product = x @ x
    product.sort_indices()
    return product.data


def _scipy_softmax(x):
    lengths = np.diff(x.indptr)
    starts, lengths = x.indptr[:-1][lengths > 0], lengths[lengths > 0]
    weights = np.exp(x.data - np.maximum.reduceat(x.data, starts).repeat(lengths))
    return weights / np.add.reduceat(weights, starts).repeat(lengths)


def _sparse(rng, label, power_law):
    size, count, width = map(
        int, (rng.integers(90_000, 130_000), rng.integers(950_000, 1_100_000), rng.integers(50, 80))
    )

    def case(name, target, function, layouts, scipy, dense=(), power_law=power_law, **options):
        inputs = (partial(_pattern, size, count, power_law), (count,), lambda rng: np.array(size), *dense)
        runners = {"einloom": _tensors("einloom", function, layouts[0])}
        runners |= {"torch" + f" {each}" * bool(n): _tensors("torch", function, each) for n, each in enumerate(layouts)}
        runners |= {"numpy scipy": _scipy(scipy, layouts[0])} if scipy else {}
        return Case(f"sparse/{name}-{label}", target, inputs, runners, **options)

    tall = (size, width)
    yield case("times-dense", 2, lambda lib, x, b: x @ b, ["csr", "coo"], lambda x, b: x @ b, [tall])
    yield case("times-vector", 2, lambda lib, x, b: x @ b, ["csr"], lambda x, b: x @ b, [(size,)])
    yield case("sampled", 2, lambda lib, x, a, b: lib.sparse.sampled_addmm(x, a, b.T), ["csr"], None, [tall, tall])
    yield case("coalesce", 1.2, lambda lib, x: x.coalesce(), ["raw"], lambda x: x.tocsr().data)
    yield case("softmax", 1.2, lambda lib, x: lib.sparse.softmax(x, 1), ["coo"], _scipy_softmax)
    # A gentler law keeps the product sparse. Its values are compared in order of size, as PyTorch's rows are unsorted.
    options = {"power_law": power_law * 0.75, "summary": lambda values: np.sort(values)[::997]}
    yield case("times-sparse", 1.2, lambda lib, x: x @ x, ["csr"], _sorted_product, **options)


def _matrix_vector(library, quantised, weights, x):
    lib = __import__(library)
    weights = lib.quantize_per_tensor(lib.tensor(weights), 0.04, 0, lib.qint8)
    weights = weights if quantised else weights.dequantize()
    return partial(lib.nn.functional.linear, lib.tensor(x), weights)


def cases(rng):
    yield from _sparse(rng, "uniform", 0)
    yield from _sparse(rng, "power-law", 0.8)
    # The peers are float32 products, einloom's own among them.
    runners = {"einloom": partial(_matrix_vector, "einloom", True), "torch": partial(_matrix_vector, "torch", False)}
    runners["float32"] = partial(_matrix_vector, "einloom", False)
    yield Case("quantised/matvec-4096", 2.5, ((4096, 4096), (4096,)), runners, nbytes=4096 * 4096)
