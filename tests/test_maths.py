"""The elementary functions against higher precision, over their whole range."""

import platform

import mpmath
import numpy as np
import pytest
import torch
from checks import script

import einloom as el
from einloom.core.operators import operator
from einloom.ops.softmax import decay

NAMES = ["exp", "log", "log2", "expm1", "log1p", "sin", "cos", "tanh", "sqrt", "rsqrt"]
WIDER = {np.float32: np.float64, np.float64: np.longdouble}
extended = pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="needs a float wider than float64")


def samples(dtype, count=100_000):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    special = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    every_exponent = np.frombuffer(rng.bytes(count * info.bits // 8), dtype)
    ranges = [rng.uniform(-high, high, count) for high in (1, 4, 110, 750, 2e6)]
    near_zeros = np.arange(1, 5000) * (np.pi / 2), 1 + rng.uniform(-1e-3, 1e-3, 5000)
    return np.concatenate([np.array(each, dtype) for each in (special, every_exponent, *ranges, *near_zeros)])


def worst_error(found, exact):
    """In units in the last place. Infinities and NaN must match exactly."""
    rounded = exact.astype(found.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(found[~finite], rounded[~finite])
    size = np.minimum(np.abs(rounded[finite]), np.finfo(found.dtype).max / 1.5)
    return float((np.abs(found[finite] - exact[finite]) / np.spacing(size)).max())


def function_error(name, dtype):
    with np.errstate(all="ignore"):
        x = samples(dtype)
        wide = x.astype(WIDER[dtype])
        return worst_error(
            getattr(el, name)(x).numpy(), 1 / np.sqrt(wide) if name == "rsqrt" else getattr(np, name)(wide)
        )


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=extended)])
@pytest.mark.parametrize("name", NAMES)
def test_within_two_ulp(name, dtype):
    assert function_error(name, dtype) <= 2


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these targets are x86-64")
@pytest.mark.parametrize("cpu", ["haswell", "x86-64"])
def test_older_targets_are_as_accurate(cpu):
    source = """
        import test_maths as t
        for dtype in (el.float16, el.bfloat16):
            t.test_half_types_round_as_numpy_does(dtype)
        print(max((t.function_error(name, dtype), name) for name in t.NAMES for dtype in t.WIDER))
    """
    worst = script(source, EINLOOM_CPU=cpu)
    assert float(worst[1:].split(",")[0]) <= 2, worst


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=extended)])
def test_pow(dtype, rng):
    edges = np.array([0.0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, np.inf, -np.inf, np.nan, 1e30])
    base = np.exp(rng.uniform(-1, 1, 50_000) * 10.0 ** rng.uniform(-6, 1.9, 50_000))
    exponent = rng.uniform(-1, 1, 50_000) * np.log(np.finfo(dtype).max) / np.log(base)
    x, y = (
        np.concatenate([grid.ravel(), more]).astype(dtype)
        for grid, more in zip(np.meshgrid(edges, edges), (base, exponent))
    )
    with np.errstate(all="ignore"):
        assert worst_error(el.pow(x, y).numpy(), x.astype(WIDER[dtype]) ** y) <= 2


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=extended)])
def test_erf(dtype, rng):
    x = np.concatenate([rng.uniform(-7, 7, 2000), rng.uniform(0.9, 1.1, 500), [0, 1e-30, np.inf, -np.inf]]).astype(
        dtype
    )
    with mpmath.workdps(30):
        exact = np.array([np.longdouble(str(mpmath.erf(float(each)))) for each in x])
    assert worst_error(el.erf(x).numpy(), exact) <= 2


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gelu_is_no_worse_than_pytorchs(dtype, rng):
    x = rng.uniform(-9, 9, 2000).astype(dtype)
    with mpmath.workdps(30):
        exact = np.array([np.longdouble(str(mpmath.ncdf(float(each)) * float(each))) for each in x])
    ours, theirs = el.nn.functional.gelu(x).numpy(), torch.nn.functional.gelu(torch.tensor(x)).numpy()
    assert np.abs(ours - exact).max() <= np.abs(theirs - exact).max()
    assert np.abs(ours / exact - 1).max() < 100 * np.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [el.float16, el.bfloat16])
def test_half_types_round_as_numpy_does(dtype):
    with np.errstate(all="ignore"):
        every = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
        wide = every.astype(np.float32)
        np.testing.assert_array_equal(el.tensor(every).float(), wide)
        x = np.concatenate([samples(np.float32), wide[:-1] / 2 + wide[1:] / 2])
        np.testing.assert_array_equal(
            el.tensor(x).to(dtype).numpy().astype(np.float32), x.astype(dtype.numpy).astype(np.float32)
        )


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=extended)])
def test_the_exp_inside_softmax_is_as_accurate(dtype):
    with np.errstate(all="ignore"):
        x = -np.abs(samples(dtype))
        assert worst_error(operator(decay)(x).numpy(), np.exp(x.astype(WIDER[dtype]))) <= 2
