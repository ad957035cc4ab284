"""A program writes what it was told to write, when it may, and nothing else."""

import numpy as np
import pytest

import einloom as el

both_ways = pytest.mark.parametrize("wrap", [lambda function: function, el.jit], ids=["eager", "jit"])


def _keeps_the_old_values(x):
    old = x.clone()
    x[1:] = x[:-1].clone() ^ True
    return (old ^ x).cumsum(0)


@both_ways
@pytest.mark.parametrize(
    "write",
    [lambda x: x.logical_not_(), lambda x: x.copy_(x.flip(0)), lambda x: x[1:].mul_(x[:-1]), _keeps_the_old_values],
)
def test_a_write_leaves_the_memory_between_its_elements_alone(write, wrap, rng):
    records = np.zeros(50, [("flag", "?"), ("neighbour", "u1")])
    records["flag"], records["neighbour"] = rng.random(50) < 0.7, 200
    write(dense := el.tensor(records["flag"]))
    wrap(write)(el.asarray(records["flag"]))
    assert records.tolist() == [(flag, 200) for flag in dense.tolist()]


def test_a_write_that_reads_its_own_tensor_costs_only_what_it_touches():
    def update(x, i, j):
        x[i] = x[j]
        x[j] += 1
        x[:, 0] *= 2

    x = el.arange(64_000.0).reshape(1000, 64)
    assert el.explain(update, x, el.tensor(1), el.tensor(2)).memory < 1000
    update(wanted := x.numpy().copy(), 1, 2)
    el.jit(update)(x, el.tensor(1), el.tensor(2))
    np.testing.assert_array_equal(x, wanted)


@pytest.mark.parametrize("order", [1, -1])
def test_arguments_may_take_each_others_values(order):
    @el.jit
    def exchange(*pair):
        a, b = pair[::order]
        changed = b.clone()
        changed[0] = 5
        b.copy_(a)
        a.copy_(changed)

    a, b = el.zeros(3), el.ones(3)
    exchange(*(a, b)[::order])
    assert (a.tolist(), b.tolist()) == ([5, 1, 1], [0, 0, 0])


def test_a_changed_copy_of_an_argument_has_memory_of_its_own():
    @el.jit
    def function(x, table):
        changed = x.clone()
        changed[0] = 2
        x.fill_(7)
        return changed, table[changed]

    x = el.ones(3, dtype=el.int64)
    with pytest.raises(IndexError):
        function(x, el.zeros(2))
    assert x.tolist() == [1, 1, 1]
    assert (function(x, el.zeros(3))[0].tolist(), x.tolist()) == ([2, 1, 1], [7, 7, 7])
