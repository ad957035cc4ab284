"""The native routines that stand in for NumPy: selection, and the singular value decomposition."""

import numpy as np
import pytest

import einloom as el
from einloom.codegen.machine import object_code
from einloom.codegen.printer import print_module
from einloom.compiler.kernel import Routine
from einloom.compiler.lower.nest import lower
from einloom.compiler.target import Target
from einloom.ir.dtype import float64, int64
from einloom.runtime import selection, singular


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize("length", [1, 64, 300, selection.MAX_LENGTH + 1])
def test_the_median_is_the_middle_of_the_stable_order(dtype, length, rng):
    ramp = np.arange(length)
    patterns = [ramp, ramp[::-1], ramp * 0, ramp % 3, np.minimum(ramp, ramp[::-1]), rng.integers(-999, 999, length)]
    patterns.append(np.where(ramp % 2, np.iinfo(np.int64).max, np.iinfo(np.int64).min))
    rows = np.array(patterns * (1 if length > 300 else 9), dtype)
    values, indices = el.median(rows, 1)
    np.testing.assert_array_equal(indices, np.argsort(rows, stable=True)[:, (length - 1) // 2])
    np.testing.assert_array_equal(values, np.sort(rows)[:, (length - 1) // 2])


def _matrices(rng, rows, columns):
    """Some of them make the shifts, the splitting or the scaling go wrong if they can."""
    u, _, vh = np.linalg.svd(plain := rng.standard_normal((rows, columns)), full_matrices=False)
    rank = len(vh)
    spectra = [np.ones(rank), np.logspace(0, -20, rank), np.arange(rank) % 2, 1 + 1e-9 * np.arange(rank)]
    found = [plain, plain * 1e300, plain * 1e-300, plain * 0, plain * 0 + 1, plain * (rng.random(plain.shape) < 0.1)]
    found += [np.eye(rows, columns, 1), np.eye(rows, columns, 1) + np.eye(rows, columns) * (np.arange(columns) % 3)]
    found += [plain * np.logspace(-200, 0, columns), plain * np.logspace(0, -200, rows)[:, None]]
    return np.array(found + [u * spectrum @ vh for spectrum in spectra])


@pytest.mark.parametrize(
    "shape",
    [
        (1, 1),
        (2, 2),
        (3, 9),
        (17, 17),
        (40, 33),
        (150, 25),
    ],
)
def test_the_nuclear_norm_and_its_gradient(shape, rng):
    matrices = _matrices(rng, *shape)
    u, s, vh = np.linalg.svd(matrices, full_matrices=False)
    gradient, norms = el.grad(lambda a: ((n := el.nuclear_norm(a, (1, 2))).sum(), n), has_aux=True)(matrices)
    np.testing.assert_allclose(norms, s.sum(1), rtol=1e-13)
    is_clear = s[:, -1] > 1e-4 * s[:, 0]
    np.testing.assert_allclose(gradient.numpy()[is_clear], (u @ vh)[is_clear], atol=1e-9)


def test_a_wide_matrix_is_left_to_numpy(rng):
    matrix = rng.standard_normal((singular.MAX_COLUMNS + 1,) * 2)
    assert "call NumPy" in str(el.explain(el.nuclear_norm, matrix))
    u, _, vh = np.linalg.svd(matrix)
    np.testing.assert_allclose(el.grad(el.nuclear_norm)(matrix), u @ vh, atol=1e-9)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_only_the_matrix_that_is_not_finite_gives_nan(bad):
    matrices = np.stack([np.eye(3)] * 3)
    matrices[1, 2, 0] = bad
    np.testing.assert_array_equal(el.nuclear_norm(matrices, (1, 2)), [3, np.nan, 3])


def test_routines_run_inside_a_scan(rng):
    def step(total, x):
        return total + x.norm("nuc"), x.median()

    xs = rng.standard_normal((5, 7, 3))
    total, medians = el.scan(step, el.zeros((), dtype=el.float64), el.tensor(xs))
    np.testing.assert_allclose(total, np.linalg.svd(xs, compute_uv=False).sum())
    np.testing.assert_array_equal(medians, np.median(xs, (1, 2)))


def test_routines_compile_for_aarch64():
    arm = Target("aarch64-unknown-linux-gnu", "generic", "+neon")
    el.codegen.machine.llvm().initialize_all_targets()
    el.codegen.machine.llvm().initialize_all_asmprinters()
    for write, dtype, numbers in ((selection.routine, int64, 4), (singular.routine, float64, 5)):
        assert object_code(print_module([lower(Routine(arm, (), (), (), 2, write, (dtype,) * 2, numbers))], arm), arm)
