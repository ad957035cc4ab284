import random

import numpy as np
import pytest
from interpreter import Grid

from einloom.ir.index import indices, make_axes, ravel, unravel


@pytest.mark.parametrize("seed", range(5))
def test_simplified_indices_keep_their_values(seed):
    choose = random.Random(seed)
    for _ in range(200):
        axes = make_axes(choose.choices([1, 2, 3, 4, 6, 12], k=3))
        grid = Grid(axes, {})
        pool = [(axis.index, grid.axes[axis]) for axis in axes]
        for _ in range(8):
            (a, x), (b, y), n = choose.choice(pool), choose.choice(pool), choose.choice([1, 2, 3, 4, 6, 12])
            index, values = choose.choice(
                [(a * n + b, x * n + y), (a // n, x // n), (a % n, x % n), (n - a, n - x), (a // n * n + a % n, x)]
            )
            np.testing.assert_array_equal(grid.whole(grid.index(index)), grid.whole(values))
            assert index.low <= values.min() and values.max() <= index.high
            pool.append((index, values))


def test_a_reshape_and_its_inverse_cancel():
    axes = make_axes([5, 64, 7, 7])
    flat = unravel(ravel(indices(axes), [5, 64, 7, 7]), [5, 3136])
    assert unravel(ravel(flat, [5, 3136]), [5, 64, 7, 7]) == indices(axes)
