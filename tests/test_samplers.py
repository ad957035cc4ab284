"""Samplers against SciPy's distributions, with fixed seeds, and their gradients against PyTorch and SciPy."""

import numpy as np
import pytest
import torch
from scipy import stats

import einloom as el

COUNT = 40_003


@pytest.fixture
def generator():
    return el.Generator(7)


def assert_discrete(samples, distribution):
    samples = np.asarray(samples)
    edges = np.unique(distribution.ppf(np.linspace(0.002, 0.998, 30)))
    observed = np.bincount(np.searchsorted(edges, samples), minlength=len(edges) + 1)
    expected = np.diff([0, *distribution.cdf(edges), 1]) * len(samples)
    assert np.all(samples == samples.round()) and not observed[expected == 0].any()
    assert stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue > 0.001


@pytest.mark.parametrize("rate", [0.05, 3, 9.99, 10, 57, 1e4, 1e9])
def test_poisson(rate, generator):
    assert_discrete(el.poisson(el.full((COUNT,), rate, dtype=el.float64), generator), stats.poisson(rate))


@pytest.mark.parametrize(("count", "chance"), [(1, 0.3), (19, 0.5), (20, 0.5), (1000, 0.004), (300, 0.9), (1e8, 0.3)])
def test_binomial(count, chance, generator):
    samples = el.binomial(el.full((COUNT,), count, dtype=el.float64), el.tensor(chance, el.float64), generator)
    assert_discrete(samples, stats.binom(int(count), chance))


@pytest.mark.parametrize("alpha", [0.05, 0.9, 1, 4.5, 1e5])
def test_gamma(alpha, generator):
    samples = el.aten._standard_gamma(el.full((COUNT,), alpha, dtype=el.float64), generator)
    assert stats.kstest(samples, stats.gamma(alpha).cdf).pvalue > 0.001


def test_dirichlet(generator):
    samples = el.aten._sample_dirichlet(el.tensor([0.5, 2, 7]).expand(COUNT, 3), generator).numpy()
    for column, alpha in zip(samples.T, (0.5, 2, 7)):
        assert stats.kstest(column, stats.beta(alpha, 9.5 - alpha).cdf).pvalue > 0.001
    extreme = el.aten._sample_dirichlet(el.full((2000, 2), 1e-4), generator).numpy()
    assert ((extreme[:, 0] > 0.4) & (extreme[:, 0] < 0.6)).sum() <= 3 and extreme.min() > 0 and extreme.max() < 1
    assert 900 < (extreme[:, 0] > 0.5).sum() < 1100


def test_the_other_samplers(generator):
    options = {"generator": generator}
    assert_discrete(el.bernoulli(el.full((COUNT,), 0.2), **options), stats.bernoulli(0.2))
    assert_discrete(el.zeros(COUNT).random_(3, 9, **options), stats.randint(3, 9))
    assert_discrete(el.aten.random(el.zeros(COUNT, dtype=el.int8), **options), stats.randint(0, 128))
    assert_discrete(el.randint_like(el.zeros(COUNT), 5, **options), stats.randint(0, 5))
    weights = el.tensor(stats.binom(3, 0.4).pmf(range(5)))
    assert_discrete(el.multinomial(weights, COUNT, True, **options), stats.binom(3, 0.4))
    assert_discrete(el.multinomial(weights.expand(COUNT, 5), 2, **options)[:, 0], stats.binom(3, 0.4))
    assert stats.kstest(el.normal(2.0, el.full((COUNT,), 3.0), **options), stats.norm(2, 3).cdf).pvalue > 0.001
    assert stats.kstest(el.zeros(COUNT).uniform_(-1, 3, **options), stats.uniform(-1, 4).cdf).pvalue > 0.001
    order = el.randperm(100, **options).tolist()
    assert sorted(order) == list(range(100)) != order
    x, noise = el.tensor([-1.0, 2.0]).repeat(COUNT), el.zeros(2 * COUNT)
    assert (el.aten.rrelu_with_noise(x, noise, 0.1, 0.3, True, generator) == x * noise).all() and (
        noise[1::2] == 1
    ).all()
    assert stats.kstest(noise[::2], stats.uniform(0.1, 0.2).cdf).pvalue > 0.001


def test_edges_and_bad_parameters():
    assert el.poisson(el.zeros(3)).tolist() == [0] * 3
    assert el.binomial(el.tensor([0.0, 50, 50]), el.tensor([0.5, 0, 1])).tolist() == [0, 0, 50]
    for sampler in (
        el.poisson,
        el.aten._standard_gamma,
        el.bernoulli,
        lambda x: el.binomial(x, x),
        lambda x: el.multinomial(x, 1),
    ):
        for value in (-1, np.nan, np.inf):
            with pytest.raises(ValueError, match=r"must be|needs"):
                sampler(el.tensor([0.5, value]))


def quantile_slope(distribution, alpha, level):
    return (distribution(alpha * (1 + 1e-6)).ppf(level) - distribution(alpha * (1 - 1e-6)).ppf(level)) / (2e-6 * alpha)


ALPHA, LEVEL = (each.ravel() for each in np.meshgrid([0.02, 0.3, 1, 2.5, 40, 3000], [0.001, 0.2, 0.5, 0.9, 0.9999]))


def test_the_gamma_gradient(generator):
    x = stats.gamma(ALPHA).ppf(LEVEL)
    found = el.aten._standard_gamma_grad(ALPHA, x)
    np.testing.assert_allclose(found, quantile_slope(stats.gamma, ALPHA, LEVEL), rtol=1e-5)
    np.testing.assert_allclose(found, torch._standard_gamma_grad(torch.tensor(ALPHA), torch.tensor(x)), rtol=2e-3)
    a, y = ALPHA[x > 1e-30].astype(np.float32), x[x > 1e-30].astype(np.float32)
    np.testing.assert_allclose(el.aten._standard_gamma_grad(a, y), found.numpy()[x > 1e-30], rtol=1e-4)
    gradient, samples = el.grad(lambda a: ((x := el.aten._standard_gamma(a, generator)).sum(), x), has_aux=True)(ALPHA)
    np.testing.assert_allclose(gradient, el.aten._standard_gamma_grad(ALPHA, samples), rtol=1e-9)


@pytest.mark.parametrize("beta", [0.7, 3, 200])
def test_the_dirichlet_gradient(beta, generator):
    x = stats.beta(ALPHA, beta).ppf(LEVEL)
    found = el.aten._dirichlet_grad(x, ALPHA, ALPHA + beta).numpy()
    inside = x < 1 - 1e-4  # nearer to 1, the differences of the reference are noise
    exact = quantile_slope(lambda alpha: stats.beta(alpha, beta), ALPHA, LEVEL) / (1 - x)
    np.testing.assert_allclose(found[inside], exact[inside], rtol=1e-4)
    theirs = torch._dirichlet_grad(*map(torch.tensor, (x, ALPHA, ALPHA + beta))).numpy()
    assert np.median(np.abs(found / theirs - 1)) < 1e-3  # PyTorch's is a fit
    mean = el.grad(lambda a: el.aten._sample_dirichlet(a.expand(COUNT, 2), generator)[:, 0].mean())(
        el.tensor([2.0, beta])
    )
    np.testing.assert_allclose(mean, np.array([beta, -2]) / (2 + beta) ** 2, rtol=0.03)


@pytest.mark.parametrize(
    "call",
    [
        lambda: el.randperm(257, dtype=el.uint8),
        lambda: el.randperm(2050, dtype=el.float16),
        lambda: el.normal(0.0, -1.0, (2,)),
        lambda: el.normal(el.zeros(2), el.tensor([1.0, -1.0])),
        lambda: el.zeros(2).normal_(0, -1),
        lambda: el.zeros(2).uniform_(-3e38, 3e38),
        lambda: el.zeros(2).uniform_(0, np.inf),
    ],
)
def test_parameters_that_would_give_wrong_samples_are_refused(call):
    with pytest.raises((ValueError, OverflowError), match=r"cannot hold|non-negative|does not fit"):
        call()


def test_weights_whose_sum_overflows(generator):
    weights = el.tensor([1e308, 1e308, 0], dtype=el.float64)
    assert set(el.multinomial(weights, 99, True, generator=generator).tolist()) == {0, 1}
    assert el.multinomial(el.ones(2, 1), 3, True).tolist() == [[0] * 3] * 2


def test_the_keywords_of_pytorch():
    assert el.randint(high=1, size=(2,)).tolist() == el.zeros(size=(2,)).tolist() == [0, 0]
    assert el.rand(size=(2, 3)).shape == (2, 3) and el.arange(end=2).tolist() == [0, 1]
    assert el.normal(1.0, 0.0, (1,), dtype=el.float64).dtype is el.float64
    assert el.bernoulli(el.zeros(2, dtype=el.int64), 1.0).tolist() == [1, 1]
    assert (fresh := el.Generator("cpu")).seed() == fresh.initial_seed()
