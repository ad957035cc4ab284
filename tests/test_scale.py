"""Size and endurance. `make stress` runs these at full size, and `make test` at a small one."""

import sys

import numpy as np
import pytest
from checks import script

import einloom as el

LONG = 2**31 + 77
RESIDENT = """
        import gc
        def resident():
            gc.collect()
            return int(open("/proc/self/statm").read().split()[1]) * 4096
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's /proc")


def test_a_reduction_of_more_than_2_to_the_31_terms():
    assert el.ones(1, dtype=el.uint8).expand(LONG).sum().item() == LONG
    assert el.full((1,), 0.1).expand(LONG).mean().item() == pytest.approx(0.1, rel=1e-6)
    assert el.jit(lambda: el.arange(LONG).argmax())().item() == LONG - 1


@pytest.mark.parametrize("wrap", [lambda function: function, el.jit], ids=["eager", "jit"])
def test_a_reduction_over_more_than_2_to_the_31_bytes(wrap, full_size):
    size = LONG if full_size else 2**20 + 77
    memory = np.zeros(size, np.uint8)
    memory[[5, -3]] = 1, 7
    x = el.asarray(memory)
    found = wrap(lambda x: [x.sum(), x.argmax(), x.topk(2).indices, x[:-13].view(-1, 64).sum(0)[5], x[::-1].argmax()])
    assert [each.tolist() for each in found(x)] == [8, size - 3, [size - 3, 5], 1, 2]


@linux
def test_memory_stays_flat_over_many_calls(full_size):
    source = f"""{RESIDENT}
        x, index = el.ones(50, 200), el.tensor([99])
        function = el.jit(lambda x, k: ((x * k).softmax(1) @ x.T)[0].sort())
        def call(n):
            function(x[:] + float(n), float(n))
            try:
                x[index]
            except IndexError:
                pass
        for count in (500, {100_000 if full_size else 5000}):
            for n in range(count):
                call(n)
            print(resident())
    """
    before, after = map(int, script(source).split())
    assert after - before < 200_000


@linux
def test_memory_stays_bounded_over_many_shapes(full_size):
    """The small run shrinks what einloom remembers to match."""
    source = f"""{RESIDENT}
        if not {full_size}:
            el.core.dispatch.MAX_KINDS = 16
        function = el.jit(lambda x: (x * 2).sum(1))
        shapes = [(rows, columns) for columns in range(100, 200) for rows in range(20, 120)]
        shapes = shapes[:{10_000 if full_size else 600}]
        for part in (shapes[: len(shapes) // 2], shapes[len(shapes) // 2 :]):
            for shape in part:
                x = el.asarray(np.ones(shape, np.float32))
                assert function(x)[-1].item() == 2 * shape[1] and (x + 1).shape == shape
            print(resident(), el.cache_info().compiled)
    """
    before, _, after, kernels = map(int, script(source).split())
    assert after - before < (20 if full_size else 3) << 20 and kernels < 30


def _chain(x, operations):
    for _ in range(operations // 4):
        x = (x * 0.5 + 0.25).tanh() - x
    return x.sum()


def _layers(x, operations):
    for _ in range(operations // 5):
        x = x - (x @ x.T).tanh().mean(0)
    return x.sum()


def _writes(x, operations):
    x = x.clone()
    for turn in range(operations // 4):
        x[turn % 4] = x[(turn + 1) % 4] * 0.5 + 1
    return x


def _gradient(x, operations):
    return el.grad(_chain)(x, operations // 3)


def _python_calls(function):
    """How many calls it makes, which stands for time and does not vary."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.settrace(note)
    try:
        function()
    finally:
        sys.settrace(None)
    return count


@pytest.mark.parametrize("function", [_chain, _layers, _writes, _gradient])
def test_compiling_is_proportional_to_the_size_of_the_graph(function, full_size):
    x, size = el.full((4, 4), 0.125), 20_000 if full_size else 600
    small, large = (_python_calls(lambda n=n: el.explain(function, x, n)) for n in (size // 4, size))
    assert large < 4.6 * small
    if full_size:
        np.testing.assert_allclose(el.jit(function)(x, size), function(x, size), rtol=1e-4, atol=1e-4)
