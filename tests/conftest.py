import os
import tempfile

import numpy as np
import pytest

# Tests start from an empty cache of their own, before einloom is imported.
_cache = tempfile.TemporaryDirectory(prefix="einloom-tests-")
os.environ["EINLOOM_CACHE_DIR"] = _cache.name


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def pytest_addoption(parser):
    parser.addoption("--full-size", action="store_true", help="run the tests of size and endurance at full size")


@pytest.fixture
def full_size(request):
    return request.config.getoption("--full-size")
