from checks import python


def test_random_programs_match_pytorch():
    assert python("-m", "fuzz", "--count", 60).endswith("60 of 60 programs passed\n")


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
