import platform

import pytest
import random_programs
from checks import python

x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="these targets are x86-64")


@pytest.mark.parametrize(
    ("cpu", "first", "count"),
    [("native", 0, 200), pytest.param("haswell", 1000, 120, marks=x86), pytest.param("x86-64", 2000, 40, marks=x86)],
)
def test_compiled_programs_match_the_interpreter(cpu, first, count):
    output = python(random_programs.__file__, first, count, EINLOOM_CPU=cpu)
    assert output.count("seed") == count
