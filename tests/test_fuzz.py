import numpy as np
import pytest
from checks import python

import einloom as el
from fuzz.check import Mismatch, compare
from fuzz.reference import Reference


def test_random_programs_match_pytorch():
    assert python("-m", "fuzz", "--count", 60).endswith("60 of 60 programs passed\n")


@pytest.mark.parametrize(("rate", "caught"), [(2, 1e-14), (4, 1e-8)], ids=["settling", "chaotic"])
def test_the_bound_follows_how_much_a_scan_amplifies_rounding(rate, caught, rng):
    start, reference = rng.uniform(0.1, 0.9, 500), Reference()
    reference.put("x", start)
    reference.run(f"y = el.scan(lambda c, _: ({rate} * c * (1 - c), c), x, range(10), False)[0]")
    right = start
    for _ in range(10):
        right = rate / 4 - rate * (right - 0.5) ** 2  # the same map, rounded in other places
    compare("y", el.tensor(right), reference, np.finfo(float).eps)
    right[7] += caught
    with pytest.raises(Mismatch, match="1 of 500"):
        compare("y", el.tensor(right), reference, np.finfo(float).eps)


def test_a_failure_is_cut_down_and_a_crash_is_one():
    source = """
import ctypes, einloom as el, torch, fuzz.__main__ as fuzz
from fuzz.guard import fenced
torch.set_num_threads(1)
seed = next(seed for seed in range(1000) if ".tanh()" in (text := fuzz.generated(seed).source) and "def f" not in text)
el.Tensor.tanh = lambda x: ctypes.string_at(fenced([1], x.dtype.numpy, False).ctypes.data, 100)
print(fuzz.run([seed]))
"""
    *report, passed = python("-c", source).splitlines()
    lines = [line for line in report[2:] if line and not line.startswith("#")]
    assert passed == "0" and "crash" in report[0] and len(lines) == 1 and ".tanh()" in lines[0], report
