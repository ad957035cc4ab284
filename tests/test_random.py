import numpy as np
import pytest
import randomgen
from scipy import stats

import einloom as el
import einloom.nn.functional as F


def test_threefry_matches_the_published_vector_and_randomgen(rng):
    zeros = np.zeros(4, np.uint32)
    assert el.random.threefry4x32(zeros, zeros).tolist() == [0x9C6CA96A, 0xE17EAE66, 0xFC10ECD4, 0x5256A7D8]
    key, counter = (int.from_bytes(rng.bytes(16), "little") for _ in range(2))
    wanted = randomgen.ThreeFry(number=4, width=32, key=key, counter=counter).random_raw(4 * 50).reshape(50, 4)

    def words(number):
        return np.frombuffer(number.to_bytes(16, "little"), np.uint32)

    counters = np.stack([words(counter + n) for n in range(1, 51)])  # it counts up before each block
    np.testing.assert_array_equal(el.random.threefry4x32(words(key), counters), wanted)
    np.testing.assert_array_equal(el.vmap(el.random.threefry4x32, (None, 0))(words(key), counters), wanted)


@pytest.mark.parametrize("dtype", [el.float16, el.bfloat16, el.float32, el.float64])
def test_bits_to_uniform_never_reaches_one(dtype, rng):
    ends = np.array([[0] * 4, [2**32 - 1] * 4], np.uint32)
    low, high = el.random.bits_to_uniform(ends, dtype).double().tolist()
    assert low == [0] * (16 // dtype.itemsize) and all(0.99 < value < 1 for value in high)
    bits = rng.integers(0, 2**32, (500, 4), np.uint32)
    packed = el.random.bits_to_uniform(bits, dtype).double().numpy()
    assert stats.kstest(packed.ravel(), "uniform").pvalue > 0.01
    assert np.abs(np.corrcoef(packed.T) - np.eye(packed.shape[1])).max() < 0.2
    assert el.random.bits_to_uniform(bits, dtype, packed=False).double().tolist() == packed[:, 0].tolist()


@pytest.mark.parametrize("dtype", [el.float32, el.float64])
@pytest.mark.parametrize("shape", [(100_003,), (250, 384), (317, 313)])
def test_distributions(shape, dtype):
    generator = el.Generator(1)
    for draw, name in ((el.rand, "uniform"), (el.randn, "norm")):
        values = draw(shape, generator=generator, dtype=dtype).numpy().ravel()
        assert stats.kstest(values, name).pvalue > 0.001
        for lag in (1, 16, 32, 48, 64):
            assert abs(np.corrcoef(values[lag:] ** 2, values[:-lag] ** 2)[0, 1]) < 0.015


def test_randint():
    generator = el.Generator(1)
    values, counts = np.unique(el.randint(-2, 5, (7000,), generator=generator), return_counts=True)
    assert values.tolist() == list(range(-2, 5)) and stats.chisquare(counts).pvalue > 0.001
    assert stats.kstest(el.randint(3 << 61, (5000,), generator=generator).numpy() / (3 << 61), "uniform").pvalue > 0.001


def test_a_compiled_function_draws_afresh_and_a_seed_repeats_it():
    def draws():
        return el.stack([el.rand(130), el.randn(130), el.zeros(130) + el.uniform()])

    compiled = el.jit(draws)
    el.manual_seed(5)
    first, state, second = compiled(), el.get_rng_state(), compiled()
    assert not (first == second).any() and not (first[0] == first[2]).any()
    el.manual_seed(5)
    assert draws().tolist() == first.tolist()
    compiled()
    el.set_rng_state(state)
    assert compiled().tolist() == second.tolist()


def test_a_draw_fuses_and_its_gradient_sees_the_same_values():
    x = el.ones(300, 256)
    assert el.explain(lambda x: (x * (el.uniform() > 0.1)).sum(1), x).memory < 1000
    for wrap in (lambda f: f, el.jit):
        (_, kept), gradient = wrap(el.value_and_grad(lambda x: ((y := F.dropout(x, 0.25)).sum(), y), has_aux=True))(x)
        assert gradient.tolist() == kept.tolist() and 0.74 < (kept > 0).float().mean().item() < 0.76


def test_draws_differ_across_steps_and_members():
    def step(total, _):
        return total, el.vmap(lambda x: el.vmap(lambda y: y * el.rand(()) + el.rand(()))(x))(el.ones(3, 4))

    assert len(np.unique(el.scan(step, 0.0, length=5)[1])) == 60
    value, gradient = el.value_and_grad(lambda x: el.scan(lambda c, _: (c * el.rand(()), None), x, length=4)[0])(1.0)
    assert value.item() == pytest.approx(gradient.item())


def test_uniform_at_is_a_pure_function():
    def at(counter, **options):
        return (el.zeros(70) + el.uniform(at=counter, **options)).tolist()

    el.manual_seed(1)
    first = at(3)
    el.rand(2)
    compiled = el.jit(lambda counter: el.zeros(70) + el.uniform(at=counter))
    assert first == at(3) == compiled(el.tensor(3)).tolist() != at(4) == compiled(el.tensor(4)).tolist()
    assert first != at(3, packed=False)
    el.manual_seed(2)
    assert first != at(3)
    assert el.random.fresh_key().tolist() != el.random.fresh_key().tolist()
