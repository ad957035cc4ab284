"""einloom against itself: on all threads and on one, and on ten times the data."""

import tracemalloc
from functools import cache, partial

from benchmarks.case import Case, einloom


def _on_one_thread(function, *arrays):
    import einloom as el

    el.set_num_threads(1)  # this runner has a process of its own
    return einloom(function)(*arrays)


def _of_tenths(function, x):
    """Twelve calls on a tenth of the rows. It returns the whole result, once, to be compared."""
    part, whole = einloom(function)(x[: len(x) // 10]), einloom(function)(x)()
    return lambda: [part() for _ in range(12)] and whole


def _peak_bytes(function, rows, columns, times=1):
    """`times` the most memory that a warm call holds: its input, its result and all between. NumPy allocates it all."""
    import einloom as el
    from einloom.runtime import buffers

    compiled = el.jit(partial(function, el))

    @cache
    def measure():
        compiled(el.randn(rows, columns))
        buffers.empty_pool()
        tracemalloc.start()
        compiled(el.randn(rows, columns))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return times * peak

    return measure


def _attention(el, a):
    return el.nn.functional.scaled_dot_product_attention(*[a[None]] * 3, is_causal=True)


def _memory_cases(rng):
    rows, columns = int(rng.integers(20_000, 24_000)), int(rng.integers(60, 70))
    for name, function in (
        ("softmax-gradient", lambda el, a: el.grad(lambda a: a.softmax(1).square().sum())(a)),
        ("attention", _attention),
        ("attention-gradient", lambda el, a: el.grad(lambda a: _attention(el, a).square().sum())(a)),
        ("nearest-neighbours", lambda el, a: el.cdist(a[::2], a[1::2]).argmin(1)),
        ("cumsum", lambda el, a: a.cumsum(0)),
        ("sort", lambda el, a: a.sort(0)),
    ):
        runners = {
            "einloom": partial(_peak_bytes, function, rows, columns),
            "twelve tenths": partial(_peak_bytes, function, rows // 10, columns, 12),
        }
        yield Case(f"memory-growth/{name}", 1, (), runners, measured=True, unit="B")


def cases(rng):
    side, length = int(rng.integers(700, 900)), int(rng.integers(500, 700))
    for name, function, shapes in (
        ("matmul", lambda el, a, b: a @ b, [(side, side)] * 2),
        ("max-plus", lambda el, a, b: el.tropical("i k, k j -> i j", a, b), [(side, side)] * 2),
        ("conv", lambda el, a, b: el.nn.functional.conv2d(a, b, padding=1), [(8, 64, 43, 43), (64, 64, 3, 3)]),
        ("attention", lambda el, *x: el.nn.functional.scaled_dot_product_attention(*x), [(8, length, 64)] * 3),
        ("softplus", lambda el, a: el.nn.functional.softplus(a), [(2 * side, 2 * side)]),
    ):
        runners = {"einloom": einloom(function), "one thread": partial(_on_one_thread, function)}
        yield Case(f"threads/{name}", 1.7, tuple(shapes), runners)
    for name, function in (
        ("sum-columns", lambda el, a: a.sum(0)),
        ("variance", lambda el, a: a.var(1)),
        ("log-sum-exp", lambda el, a: a.logsumexp(1)),
        ("top-10", lambda el, a: a.topk(10).values),
    ):
        runners = {"einloom": einloom(function), "twelve tenths": partial(_of_tenths, function)}
        yield Case(f"growth/{name}", 1, ((200_000, side + 200),), runners)
    yield from _memory_cases(rng)
