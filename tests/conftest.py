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
