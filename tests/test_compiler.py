"""What programs compile to: kernel counts, memory and instructions, which are stable where times are not."""

import platform
import re
from operator import add, mul, sub

import numpy as np
import pytest
import torch
from checks import assert_close, script

import einloom as el
import einloom.nn.functional as F
from einloom.core.formula import element, wrap
from einloom.core.operators import operator
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.index import indices, make_axes

x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="these targets are x86-64")


def by_hand(q, k, v, bias):
    return (q @ k.mT / 8 + bias).softmax(-1) @ v


def squared_distances(points, centres):
    return el.einsum("n d, k d -> n k", points, centres, combine=lambda a, b: (a - b) ** 2)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, y: (x * y + 1).tanh().sum(1), [(300, 500)] * 2),
        (lambda x: x.softmax(-1), [(3000, 500)]),
        (lambda x: (x - x.mean(1, True)) / x.std(1, keepdim=True), [(3000, 500)]),
        (lambda x, w, b: F.linear(x, w, b).relu(), [(300, 200), (500, 200), (500,)]),
        (F.scaled_dot_product_attention, [(4, 1000, 64)] * 3),
    ],
)
def test_one_kernel_and_no_intermediate(function, shapes):
    plan = el.explain(function, *map(el.zeros, shapes))
    assert len(plan.kernels) == 1 and plan.plan.arena == 0, plan


def test_the_nearest_centre_stores_at_most_a_packed_copy_of_the_centres():
    plan = el.explain(lambda x, c: squared_distances(x, c).argmin(1), el.zeros(10000, 64), el.zeros(1000, 64))
    assert len(plan.kernels) <= 2 and plan.plan.arena <= 4 * 1024 * 64, plan


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("function", [F.scaled_dot_product_attention, by_hand])
def test_attention_memory_is_linear_in_the_length(function, gradient):
    def loss(q, k, v, bias):
        return function(q, k, v, bias).sum() if gradient else function(q, k, v, bias)

    for length in (1000, 4000, 16000):
        qkv, bias = np.zeros((2, length, 64), np.float32), np.broadcast_to(np.float32(0), (length, length))
        plan = el.explain(el.grad(loss, (0, 1, 2)) if gradient else loss, qkv, qkv, qkv, bias)
        assert plan.memory < 6000 * length, plan


PAIRWISE = {
    "min": lambda d: d.min(1).values,
    "amin": lambda d: d.amin(0),
    "topk": lambda d: d.topk(5, largest=False).values,
    "logsumexp": lambda d: (-d).logsumexp(1),
    "sum": lambda d: (-d).exp().sum(),
}


@pytest.mark.parametrize("name", PAIRWISE)
def test_a_pairwise_matrix_is_never_stored(name, rng):
    function = el.value_and_grad(lambda x, c: PAIRWISE[name](squared_distances(x, c)).sum(), (0, 1))
    assert el.explain(function, el.zeros(50_000, 16), el.zeros(2000, 16)).memory < 25e6  # the matrix is 400 MB
    x, c = (torch.tensor(rng.standard_normal((n, 8), np.float32) / 2, requires_grad=True) for n in (2100, 300))
    wanted = PAIRWISE[name](((x[:, None] - c) ** 2).sum(-1)).sum()
    assert_close(el.jit(function)(x.detach(), c.detach()), [wanted, *torch.autograd.grad(wanted, (x, c))], 2e-4)


def test_long_attention_and_its_gradient_match_pytorch(rng):
    arrays = [
        torch.tensor(rng.standard_normal(s, np.float32), requires_grad=True) for s in [(2, 701, 32)] * 3 + [(701, 701)]
    ]
    wanted = by_hand(*arrays).square().sum()
    found = el.jit(el.value_and_grad(lambda *args: by_hand(*args).square().sum(), range(4)))(
        *(a.detach() for a in arrays)
    )
    assert_close(found, [wanted, *torch.autograd.grad(wanted, arrays)], 1e-4)


@pytest.mark.parametrize("sizes", [(257, 300, 130), (700, 2500, 520), (40, 30_000, 50), (1, 900, 700), (3, 900, 700)])
def test_blocked_products_in_every_transposition(sizes, rng):
    a, b = rng.integers(-3, 4, sizes[:2]).astype(np.float32), rng.integers(-3, 4, sizes[1:]).astype(np.float32)
    for left in (a, np.asfortranarray(a)):
        for right in (b, np.asfortranarray(b)):
            np.testing.assert_array_equal(el.matmul(left, right), a @ b)


def test_a_formula_gets_the_schedule_of_a_matrix_product():
    a = el.zeros(200, 200)
    for function in (el.matmul, squared_distances, lambda a, b: (a[:, :, None] + b).amax(1)):
        assert "register tile" in repr(el.explain(function, a, a))


@x86
def test_code_is_vectorised_and_calls_no_library():
    a = el.zeros(200, 200)
    (product,) = el.explain(el.matmul, a, a, target="haswell").kernels
    assert len(re.findall(r"vfmadd\w+ps.*ymm", product.assembly)) >= 12
    (maths,) = el.explain(lambda x: x.exp().log1p().tanh(), a, target="haswell").kernels
    assert "<8 x float>" in maths.llvm and "call" not in maths.assembly


def test_updating_one_row_costs_one_row():
    def update(cache, position, row):
        cache[position] = row
        return cache[position] * 2

    plan = el.explain(update, el.zeros(10_000, 64), el.tensor(3), el.zeros(64))
    assert plan.memory < 1000 and plan.plan.cycles < 1000, plan


def test_softmax_over_200_lengths_shares_its_kernels(tmp_path):
    source = """
        for lengths in (range(1, 201), np.random.default_rng(0).integers(5, 20000, 200)):
            for length in lengths:
                x = np.ones((33, length), np.float32)
                assert np.allclose(el.softmax(x, -1), 1 / length)
            print(el.cache_info().compiled)
    """
    short, long = map(int, script(source, EINLOOM_CACHE_DIR=str(tmp_path)).split())
    assert short <= 12 and long - short <= 12


def test_explain_shows_labels():
    plan = el.explain(lambda x: el.label(x * 2, "doubled").sum(), el.label(el.zeros(3), "input"))
    assert "'doubled': float32[3]" in repr(plan) and "'input'" in repr(plan)
    assert "doubled" not in plan.kernels[0].llvm


@pytest.mark.parametrize("seed", range(6))
def test_wide_convolutions_leave_out_their_borders(seed):
    rng = np.random.default_rng(seed)
    side, channels, filters, kernel, stride, dilation = map(
        int, rng.integers([5, 16, 9, 2, 1, 1], [16, 40, 40, 4, 4, 3])
    )
    x = rng.integers(-2, 3, (seed % 2 + 1, channels, side, side + 1)).astype(np.float32)
    w = rng.integers(1, 3, (filters, channels, kernel, kernel)).astype(np.float32)
    x[0, 0, 0, 0] = np.inf  # it must reach only the windows that hold it
    for name, weight in (("conv2d", w), ("conv_transpose2d", w.swapaxes(0, 1))):
        options = {"stride": stride, "padding": int(rng.integers(kernel + 1)), "dilation": dilation}
        wanted = getattr(torch, name)(torch.tensor(x), torch.tensor(weight), **options)
        np.testing.assert_array_equal(getattr(F, name)(x, weight, **options), wanted)


@pytest.mark.parametrize("function", [lambda x: (x[:, None] * x).exp().sum(), lambda x: x.expand(10**6, -1).argmax()])
def test_a_long_reduction_runs_in_tasks_short_enough_to_interrupt(function):
    assert max(launch.cycles / launch.tasks for launch in el.explain(function, el.ones(10**6)).plan.launches) < 5e8


@pytest.mark.parametrize("shape", [(9, 70), (3, 5, 2000), (8, 2)])
def test_a_running_sum_is_one_pass(shape, rng):
    x, weights = rng.standard_normal((2, *shape)).astype(np.float32)
    assert_close(el.cumsum(x, -1), x.cumsum(-1, np.float64).astype(np.float32))
    assert_close(el.cumsum(x.T, 0), x.T.cumsum(0, np.float64).astype(np.float32))
    assert_close(el.cumsum(x, 0), x.cumsum(0, np.float64).astype(np.float32))
    gradient = el.grad(lambda x: (x.cumsum(-1) * weights).sum())
    assert_close(gradient(x), weights[..., ::-1].cumsum(-1, np.float64)[..., ::-1].astype(np.float32))
    for function in (lambda x: x.cumsum(-1), gradient):
        assert el.explain(function, x).plan.cycles < 4 * x.size


@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (45, 131), (131, 33)])
def test_causal_attention_follows_the_diagonal(queries, keys, rng):
    q, k, v = (rng.standard_normal((2, length, 40)).astype(np.float32) for length in (queries, keys, keys))
    given = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in (q, k, v)]
    wanted = torch.nn.functional.scaled_dot_product_attention(*given, is_causal=True).square().sum()
    k[:, queries:] = v[:, queries:] = np.nan  # no query sees these
    loss = el.value_and_grad(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True).square().sum(), (0, 1, 2))
    value, gradients = loss(q, k, v)
    for found, exact in zip((value, *gradients), (wanted, *torch.autograd.grad(wanted, given))):
        np.testing.assert_allclose(found, exact.detach(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_products_over_bands(seed):
    rng = np.random.default_rng(seed)
    sizes, name = rng.integers(33, 90, 3).tolist(), ["sum", "max"][seed % 2]
    a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((sizes[0], sizes[2]), (sizes[2], sizes[1])))
    slopes = [np.delete(np.arange(3), seed % 3), *rng.choice([-2, -1, 1, 3], (2, 2))]
    bands = [(slopes[0], scales.tolist(), int(rng.integers(-9, 60))) for scales in slopes[1:]]

    def conditions(index):
        return [index[i] * first + index[j] * second + shift for (i, j), (first, second), shift in bands]

    @operator
    def banded(a, b):
        i, j, k = indices(axes := make_axes(sizes))
        term = element(a, [i, k]) * element(b, [k, j])
        return wrap(graph.formula(axes[:2], ex.reduce(name, axes[2:], [term], conditions([i, j, k]))))

    counts = np.min(conditions(np.indices(sizes)), 0) >= 0
    wanted = getattr(np, name)(a[:, None] * b.T, 2, where=counts, initial=0 if name == "sum" else -np.inf)
    np.testing.assert_array_equal(banded(a, b), wanted)


def test_logits_that_many_kernels_read_are_computed_once():
    def loss(x, hidden, head, labels):
        return F.cross_entropy(F.linear(F.linear(F.linear(x, hidden).tanh(), hidden.T), head).flatten(0, 1), labels)

    given = el.zeros(16, 94, 128), el.zeros(512, 128), el.zeros(1000, 128), el.zeros(1504, dtype=el.int64)
    kernels = el.explain(el.value_and_grad(loss, (1, 2)), *given).kernels
    products = sum(str(kernel).count("register tile") for kernel in kernels)
    assert products <= 9  # three forward and five backward, and at most one again


def whole_numbers(rng, *shape):
    """Values whose sums are exact in any order."""
    return torch.tensor(rng.integers(-3, 4, shape).astype(np.float32))


@pytest.mark.parametrize(("channels", "filters", "side", "stride"), [(16, 56, 21, 1), (128, 20, 7, 1), (24, 44, 14, 2)])
def test_convolutions_whose_sides_do_not_fit_their_tiles(channels, filters, side, stride, rng):
    x, w = whole_numbers(rng, 2, channels, side, side), whole_numbers(rng, filters, channels, 3, 7)[..., 2:5]
    wanted = torch.conv2d(x, w, stride=stride, padding=1)
    assert_close(F.conv2d(x.contiguous(memory_format=torch.channels_last), w, stride=stride, padding=1), wanted, 0)
    assert_close(F.conv_transpose2d(wanted, w, stride=2), torch.conv_transpose2d(wanted, w, stride=2), 0)


def test_a_packed_panel_is_read_with_no_mask():
    plan = el.explain(el.matmul, el.zeros(300, 200), el.zeros(200, 44), target="haswell")
    loops = [block for block in plan.kernels[-1].llvm.split("\nloop") if "call <8 x float> @llvm.fmuladd" in block]
    assert loops and not any("masked.load" in block for block in loops)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_segments_of_an_axis_that_tiles_divide(dtype, rng):
    x = whole_numbers(rng, 1301, 173).to(dtype)
    for function in (
        lambda lib, x: lib.cat([x[:1], x[5:700] * 2, x[700:]]),
        lambda lib, x: x.roll((650, 3), (0, 1)).softmax(1).argmax(1),
        lambda lib, x: lib.nn.functional.pad(x[None], (2, 1, 1, 300), "reflect"),
    ):
        assert_close(el.jit(function)(el, x), function(torch, x), 0)


def test_a_write_in_place_never_repeats_the_end_of_a_row(rng):
    x, row = whole_numbers(rng, 300, 45), whole_numbers(rng, 45)
    wanted = x + row
    assert_close(el.tensor(x).add_(row), wanted, 0)


def test_layers_that_share_their_planning_keep_their_own_buffers(rng):
    def layers(x, weights):
        for w in weights:
            x = (x @ w).sign() + (x * w[:, 0]).sum(0).sign()
        return x

    x, weights = whole_numbers(rng, 3000, 70), [whole_numbers(rng, 70, 70) for _ in range(3)]
    assert_close(el.jit(layers)(x, [*weights, weights[0]]), layers(x, [*weights, weights[0]]), 0)


def test_a_norm_of_rows_is_one_kernel():
    assert len(el.explain(F.layer_norm, el.zeros(1500, 700), [700]).kernels) == 1


@pytest.mark.parametrize("combine", [add, sub, mul, lambda a, b: abs(a - b)])
@pytest.mark.parametrize("odd", [(0, 0), (np.nan, 0), (np.inf, -np.inf), (np.inf, np.inf), (-np.inf, 0), (3e38, 3e38)])
def test_a_large_maximum_of_pairs_notices_nan(combine, odd, rng):
    a, b = whole_numbers(rng, 110, 100), whole_numbers(rng, 100, 105)
    a[7, 31:33], b[31, 50:52] = odd
    found = el.einsum("i k, k j -> i j", a, b, combine=combine, reduce="max")
    np.testing.assert_array_equal(found, combine(a[..., None], b).amax(1))


def test_short_and_long_sparse_rows_times_a_vector(rng):
    dense = whole_numbers(rng, 1500, 900) * (torch.tensor(rng.random((1500, 900))) < 0.008)
    dense[3], dense[4], vector = 1, 0, whole_numbers(rng, 900)
    assert_close(el.tensor(dense).to_sparse_csr() @ vector, dense @ vector, 0)


def test_the_gradients_of_one_operation_share_a_pass():
    gradients = el.grad(lambda a, b: (a * b).sin().sum(), (0, 1))
    assert len(el.explain(gradients, el.zeros(5000), el.zeros(5000)).kernels) == 1
