"""Inputs on which tensor libraries have given wrong answers. Each runs eagerly and under `jit`."""

from math import inf, nan

import numpy as np
import pytest

import einloom as el
import einloom.nn.functional as F


def summed_gradient(function):
    return el.grad(lambda x: function(x).sum())


def pooled(function, *args, **kwargs):
    return lambda x: function(x[None], *args, **kwargs)[0]


CASES = [
    (el.norm, [3e20, 4e20], 5e20),
    (el.norm, [3e-25, 4e-25], 5e-25),
    (el.grad(el.norm), [3e20, 4e20], [0.6, 0.8]),
    (lambda x: (x.double() * 1e280).norm() * 1e-280, [3e20, 4e20], 5e20),
    (lambda x: x.norm(3), [3e20, 4e20, 5e20], 6e20),
    (lambda x: el.dist(x, -x), [3e20, 4e20], 1e21),
    (lambda x: el.hypot(x[0], x[1]), [3e20, 4e20], 5e20),
    (lambda x: el.cdist(x[None], x[None] * 0), [3e20, 4e20], [[5e20]]),
    (lambda x: el.cdist(x[None], x[None] * 0), [3e-25, 4e-25], [[5e-25]]),
    (lambda x: el.renorm(x[None], 2, 0, 5), [3e20, 4e20], [[3, 4]]),
    (lambda x: F.rms_norm(x, 2), [3e20, -3e20], [1, -1]),
    (lambda x: F.layer_norm(x, 2), [3e20, -3e20], [1, -1]),
    (lambda x: x.std(correction=0), [3e20, -3e20], 3e20),
    (lambda x: el.cdist(x[:26, None], x[26:, None]), [10000] * 26 + [10001, 10000], [[1, 0]] * 26),
    (lambda x: F.batch_norm(x[:, None], None, None, training=True), [1234567] * 3, [[0]] * 3),
    (lambda x: F.layer_norm(x, 3), [1234567] * 3, [0] * 3),
    (el.grad(el.norm), [0, 0], [0, 0]),
    (summed_gradient(lambda x: el.cdist(x[None], x[None].detach())), [1, 2], [0, 0]),
    (el.median, [2, nan, 7, 1], nan),
    (lambda x: x.median(0).values, [2, nan, 7, 1], nan),
    (pooled(F.adaptive_max_pool1d, 2), [2, 7, nan], [7, nan]),
    (lambda x: el.fmax(x, x.flip(0)), [2, nan], [2, 2]),
    (lambda x: F.interpolate(x[None, None], scale_factor=2.25)[0, 0], [0, 1, 2], [0, 0, 0, 1, 1, 2]),
    (lambda x: F.interpolate(x[None, None, None], scale_factor=(1, 2.25)).flatten(), [0, 1, 2], [0, 0, 0, 1, 1, 2]),
    (summed_gradient(lambda x: F.interpolate(x[None, None], scale_factor=2.25)), [0, 1, 2], [3, 2, 1]),
    (
        lambda x: el.stack([F.mish(x), F.hardswish(x), F.softsign(x), F.elu(x)]),
        [-inf, inf],
        [[0, inf], [0, inf], [-1, 1], [-1, inf]],
    ),
    (lambda x: F.binary_cross_entropy_with_logits(x, (x > 0).float()), [-inf, inf], 0),
    (F.gelu, [inf, -inf], [inf, 0]),
    (lambda x: F.gelu(x, approximate="tanh"), [inf, -inf, 1e30], [inf, 0, 1e30]),
    (summed_gradient(F.gelu), [inf, -inf], [1, 0]),
    (F.silu, [-inf, inf, -200], [0, inf, 0]),
    (summed_gradient(el.sigmoid), [0, -200, 200, inf], [0.25, 0, 0, 0]),
    (el.grad(lambda x: el.logaddexp(x[:2].logsumexp(0), x[2])), [-inf, -inf, 0.5], [0, 0, 1]),
    (
        lambda x: el.logaddexp(x, x.flip(0)),
        [inf, -inf, nan, inf, -inf, 1, -inf, inf],
        [inf, -inf, nan, inf, inf, nan, -inf, inf],
    ),
    (el.grad(lambda x: x.logsumexp(0)), [-inf, -inf], [0, 0]),
    (el.grad(lambda x: el.einsum("i ->", x, reduce="logsumexp")), [-inf, -inf], [0, 0]),
    (lambda x: x.logsumexp(0), [inf, 1], inf),
    (pooled(F.max_pool1d, 4), [2, nan, 7, 1], [nan]),
    (el.amax, [2, nan, 7, 1], nan),
    (el.amin, [2.0] * 500 + [nan] + [1.0] * 500, nan),
    (el.argmax, [2, nan, 7, nan], 1),
    (el.relu, [nan, -1], [nan, 0]),
    (el.grad(el.amax), [1, 1], [0.5, 0.5]),
    (el.grad(lambda x: el.einmax("i ->", x)), [1, 1], [0.5, 0.5]),
    (el.grad(lambda x: x.max(0).values), [1, 1], [1, 0]),
    (summed_gradient(pooled(F.max_pool1d, 2)), [1, 1], [1, 0]),
    (el.grad(el.std), [5, 5, 5], [0, 0, 0]),
    (el.var, [1234567] * 3, 0),
    (el.grad(el.prod), [0, 2, 3], [6, 0, 0]),
    (el.grad(lambda x: el.grad(el.prod)(x)[0]), [0, 0, 3], [0, 3, 0]),
    (summed_gradient(el.sat01), [0, 0.5, 1], [0, 1, 0]),
    (pooled(F.max_pool1d, 2, 2, 1, ceil_mode=True), [1, 2, 3], [1, 3]),
    (pooled(F.avg_pool1d, 2, 2, 1, ceil_mode=True), [1, 2, 3], [0.5, 2.5]),
    (lambda x: F.max_pool1d(x[None], 2, return_indices=True)[1][0], [-inf] * 4, [0, 2]),
    (summed_gradient(pooled(F.max_pool1d, 2, 1)), [5, 3, 1, 2, 5], [1, 1, 0, 1, 1]),
    (lambda x: el.fma(x[0], x[0], x[1]), [1 + 2**-12, -(1 + 2**-11)], 2**-24),
    (
        lambda x: el.fake_quantize_per_channel_affine(x, el.ones(2), el.zeros(2).int(), 0, -128, 127),
        [inf, 1e30],
        [127] * 2,
    ),
    (lambda x: el.cdist(x[:, None], x[:, None]).diagonal(), [10000 + n / 3 for n in range(26)], [0] * 26),
    (lambda x: el.stack([el.maximum(x, -x), el.minimum(-x, x), x.clamp(0, 1)]), [nan], [[nan]] * 3),
    (lambda x: el.stack([x.max(0).values, x.min(0).values, x.cummax(0).values[-1]]), [2, nan, 7, 1], [nan] * 3),
    (
        lambda x: F.interpolate(x.view(1, 1, 1, 1, 3), scale_factor=(1, 1, 2.25)).flatten(),
        [0, 1, 2],
        [0, 0, 0, 1, 1, 2],
    ),
]
both_ways = pytest.mark.parametrize("wrap", [lambda function: function, el.jit], ids=["eager", "jit"])


@both_ways
@pytest.mark.parametrize(("function", "values", "expected"), CASES)
def test_right_answer(function, values, expected, wrap):
    np.testing.assert_allclose(wrap(function)(el.tensor(values, el.float32)), expected, rtol=1e-6)


@pytest.mark.parametrize("shape", [(10**6,), (10**6, 3), (3, 10**6), (1000, 1000, 2)])
def test_long_sums_stay_accurate(shape):
    x, dims = el.full(shape, 0.1), [dim for dim, size in enumerate(shape) if size > 3]
    np.testing.assert_allclose(x.sum(dims), 1e5, rtol=1e-6)
    np.testing.assert_allclose(el.jit(lambda x: (x * x).sum(dims).sqrt())(x), 100, rtol=1e-6)
    for wrap in (lambda function: function, el.jit):
        np.testing.assert_allclose(wrap(lambda x: [x.norm(2, dims), x.norm(1, dims) / 1000])(x), 100, rtol=1e-6)


@both_ways
def test_there_is_no_median_of_no_integers(wrap):
    with pytest.raises(ValueError, match="no median"):
        wrap(el.median)(el.zeros(0, dtype=el.int32))


@both_ways
def test_dirichlet_draws_at_tiny_concentrations_lie_near_a_corner(wrap):
    draws = wrap(el.aten._sample_dirichlet)(el.full((2000, 2), 1e-4), el.Generator(0)).numpy()
    assert (abs(draws[:, 0] - 0.5) < 0.1).sum() <= 3 and 900 < (draws[:, 0] > 0.5).sum() < 1100


@both_ways
def test_a_sparse_entry_outside_the_matrix_is_named(wrap):
    with pytest.raises(IndexError, match=r"index 2 .* size 2"):
        wrap(lambda indices: el.sparse_coo_tensor(indices, el.ones(1), (2, 2)).to_dense())(el.tensor([[0], [2]]))


@both_ways
def test_a_reversed_view_through_dlpack(wrap):
    class Foreign:
        __dlpack__ = np.arange(40.0)[::-1].__dlpack__

    assert wrap(lambda x: x + 1)(el.from_dlpack(Foreign())).tolist() == list(range(40, 0, -1))


def test_results_are_never_stale():
    k, function = 2, el.jit(lambda x: x * k)
    kept = [function(el.full((5000,), float(n))) for n in range(4)]
    k = 3
    assert [each[0].item() for each in (*kept, function(el.ones(5000)))] == [0, 2, 4, 6, 3]


def test_half_types_accumulate_in_float32():
    x = el.ones(5000, dtype=el.bfloat16)
    assert x.sum().item() == (x @ x).item() == 4992


def test_distances_by_formula_do_not_cancel():
    x, y = el.full((26, 1), 10000.0), el.full((26, 1), 10001.0)
    assert el.einsum("n d, k d -> n k", x, y, combine=lambda a, b: (a - b) ** 2).unbind()[0].tolist() == [1] * 26


def test_max_plus_keeps_nan(rng):
    a, b = rng.standard_normal((2, 70, 70)).astype(np.float32)
    a[3, 5], a[9, 1], b[1, 40] = nan, inf, -inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(el.tropical("i k, k j -> i j", a, b), (a[:, :, None] + b).max(1))


def test_a_fully_masked_query_attends_to_nothing():
    x = el.ones(2, 3)
    assert F.scaled_dot_product_attention(x, x, x, el.tensor([[False], [True]])).tolist() == [[0] * 3, [1] * 3]


@both_ways
def test_offsets_beyond_32_bits(wrap):
    memory = np.zeros(2**31 + 1, np.uint8)
    memory[:: 2**30] = 1, 2, 4
    x = el.asarray(memory[:: 2**30])
    assert (wrap(el.sum)(x).item(), wrap(el.argmax)(x).item()) == (7, 2)


@pytest.mark.parametrize("dim", [0, 1])
def test_long_float64_norms_out_of_range(dim):
    sizes = np.array([1, 3e200, 3e-200, 0, 1e-160, np.inf, np.nan] * 5)
    x = np.ascontiguousarray(np.moveaxis(sizes[:, None] * np.ones(400), 1, dim))
    np.testing.assert_allclose(el.norm(x, dim=dim), sizes * 20, 1e-14)
    np.testing.assert_allclose([el.norm(np.full(10**6, size)).item() for size in sizes[:7]], sizes[:7] * 1e3, 1e-12)
    np.testing.assert_allclose(el.grad(el.norm)(np.full(400, 3e200)), 0.05, 1e-14)
