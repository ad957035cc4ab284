"""Matrix products, in the ordinary semiring and in others."""

from benchmarks.case import Case, einloom, everywhere, numpy, torch

ORDERS = {
    "nn": lambda lib, a, b: a @ b,
    "nt": lambda lib, a, b: a @ b.T,
    "tn": lambda lib, a, b: a.T @ b,
    "tt": lambda lib, a, b: a.T @ b.T,
}


def _matmul(m, k, n, order):
    shapes = (k, m) if order[0] == "t" else (m, k), (n, k) if order[1] == "t" else (k, n)
    runners = everywhere(ORDERS[order]) | {"einloom eager": einloom(ORDERS[order], compiled=False)}
    return Case(f"matmul/{m}x{k}x{n}-{order}", 0.95, shapes, runners, flops=2 * m * k * n)


def _max_plus(m, k, n):
    runners = everywhere(
        lambda lib, a, b: (a[:, :, None] + b).max(1),
        einloom=lambda el, a, b: el.tropical("i k, k j -> i j", a, b),
        torch=lambda lib, a, b: (a[:, :, None] + b).amax(1),
    )
    # An addition and a maximum each take the slot of one multiply-add.
    return Case(f"semiring/max-plus-{m}x{k}x{n}", 4, ((m, k), (k, n)), runners, flops=2 * m * k * n)


def _l1(n, k, d):
    def scipy(np, a, b):
        from scipy.spatial.distance import cdist

        return cdist(a, b, "cityblock")

    runners = everywhere(
        lambda lib, a, b: abs(a[:, None] - b).sum(-1),
        einloom=lambda el, a, b: el.einsum("n d, k d -> n k", a, b, combine=lambda x, y: abs(x - y)),
    )
    runners |= {"torch cdist": torch(lambda lib, a, b: lib.cdist(a, b, p=1)), "numpy scipy": numpy(scipy)}
    return Case(f"semiring/l1-{n}x{k}x{d}", 4, ((n, d), (k, d)), runners, flops=3 * n * k * d)


def cases(rng):
    sizes = [
        (256,) * 3,
        *(rng.integers(low, high, 3) for low, high in ((256, 512), (512, 1024), (1024, 2048))),
        (2048,) * 3,
    ]
    yield from (_matmul(*map(int, size), order) for size in sizes for order in ORDERS)
    for low, high in ((100, 200), (400, 700)):
        yield _max_plus(*map(int, rng.integers(low, high, 3)))
    for low, high in ((200, 400), (1000, 2000)):
        yield _l1(*map(int, rng.integers(low, high, 2)), int(rng.integers(40, 130)))
