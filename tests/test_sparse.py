import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from checks import assert_close, check_gradients

import einloom as el

INDICES = np.array([[0, 2, 2, 3, 0, 2], [1, 0, 4, 4, 1, 2]])


def random(rng, rows, columns, count, dtype=np.float32):
    places = rng.integers(0, rows, count), rng.integers(0, columns, count)
    return scipy.sparse.coo_array((rng.standard_normal(count).astype(dtype), places), (rows, columns))


@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.parametrize("count", [0, 1, 700, 30_000])
def test_products_agree_with_scipy(rng, layout, count):
    a, b = (random(rng, *shape, count).asformat(layout) for shape in ((301, 170), (170, 4500)))
    x, y, dense = el.sparse.from_scipy(a), el.sparse.from_scipy(b), rng.standard_normal((170, 83), np.float32)
    assert_close(x @ dense, a @ dense, 1e-4)
    assert_close(el.jit(lambda x, v: x @ v)(x, dense[:, 0]), a @ dense[:, 0], 1e-4)
    assert_close(dense.T @ x.T, dense.T @ a.T, 1e-4)
    assert_close(x @ np.stack([dense, -dense]), np.stack([a @ dense, -a @ dense]), 1e-4)
    assert_close(el.nn.functional.linear(dense.T, x, el.ones(301)), dense.T @ a.T + 1, 1e-4)
    product = (x @ y).to_scipy()
    assert product.format == layout and product.tocsr().has_canonical_format
    assert_close(product.toarray(), (a @ b).toarray(), 1e-4)


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_pointwise_operations_match_the_dense_ones(rng, layout):
    x, y = (el.sparse.from_scipy(random(rng, 6, 5, 20).asformat(layout)) for _ in range(2))
    row = el.arange(5.0)
    for f in (
        lambda a, b: a + b, lambda a, b: a - 2 * b, lambda a, b: a * b, lambda a, b: row * a / 4,
        lambda a, b: el.relu(-a) ** 2, lambda a, b: a.t().abs(), lambda a, b: el.transpose(a, 0, 1).double(),
        lambda a, b: a.clone().mul_(3).add_(b), lambda a, b: el.zeros_like(a), lambda a, b: el.ones(6, 5) + a,
        lambda a, b: el.norm(a, 1), lambda a, b: a.norm(-np.inf), lambda a, b: el.sum(a, 0), lambda a, b: a.sum(),
    ):  # fmt: skip
        assert_close(f(x, y).to_dense(), f(x.to_dense(), y.to_dense()))
    assert_close(pickle.loads(pickle.dumps(x)).to_dense(), x.to_dense())
    assert layout in repr(x)
    for refused in (x.exp, lambda: x + 1, lambda: el.cumsum(x, 0), lambda: np.asarray(x)):
        with pytest.raises(TypeError, match="dense"):
            refused()


@pytest.mark.parametrize("layout", [el.sparse_coo, el.sparse_csr])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, m: a @ m,
        lambda a, m: m.T @ a.T,
        lambda a, m: el.sparse.softmax(a, 1) @ m,
        lambda a, m: el.sparse.log_softmax(a, 0) @ m,
        lambda a, m: el.sparse.sampled_addmm(a, m[:4], m.T, alpha=2).values(),
        lambda a, m: a.sum(1).to_dense() * a.norm() + (a * a.tanh()).sum(),
        lambda a, m: (m[:4] @ m.T).sparse_mask(a).to_dense() + a,
    ],
)
def test_derivatives_under_jit(rng, layout, function):
    pattern = el.sparse_coo_tensor(INDICES, np.ones(6), (4, 5)).coalesce().to_sparse(layout=layout)
    check_gradients(lambda values, m: function(pattern.holding(values), m), *map(rng.standard_normal, (5, (5, 3))))


def test_the_gradient_by_a_sparse_tensor_has_its_pattern(rng):
    a, b = (el.sparse.from_scipy(random(rng, 6, 6, 15)) for _ in range(2))
    found = el.grad(lambda a, b: (a @ b).square().sum() + el.hspmm(a, b.to_dense()).sum(), (0, 1))(
        a.coalesce(), b.coalesce()
    )
    dense = el.grad(lambda a, b: (a @ b).square().sum() + (a @ b).sum(), (0, 1))(a.to_dense(), b.to_dense())
    for ours, whole, like in zip(found, dense, (a, b)):
        assert_close(ours.to_dense(), whole.sparse_mask(like).to_dense(), 1e-4)


def test_a_compiled_function_sees_a_tensor_that_changes_in_place():
    x = el.sparse_coo_tensor([[0]], [1.0], (3,))
    function = el.jit(lambda: x.to_dense())
    assert function().tolist() == [1, 0, 0]
    x += el.sparse_coo_tensor([[2]], [5.0], (3,))
    assert function().tolist() == [1, 0, 5]


@pytest.mark.parametrize("wrap", [lambda f: f, el.jit])
def test_bad_indices_raise_on_every_path(wrap):
    values, entry = el.ones(1), el.tensor([[0], [2]])
    for make in (el.sparse_coo_tensor, el.aten._sparse_coo_tensor_unsafe, el.aten._validate_sparse_coo_tensor_args):
        for indices in (entry, -entry, entry * 10**11):
            with pytest.raises(IndexError, match=f"index {indices[1, 0].item()} .* size 2"):
                wrap(lambda indices, make=make: make(indices, values, (2, 2)))(indices)
    for make in (el.sparse_csr_tensor, el.aten._sparse_csr_tensor_unsafe):
        with pytest.raises(IndexError, match=r"index 2 .* size 2"):
            wrap(lambda *parts, make=make: make(*parts, values, (2, 2)))(el.tensor([0, 1, 1]), el.tensor([2]))
        for crow in ([0, 2, 1], [1, 1, 1], [0, 0, 0], [0, -5, 1]):
            with pytest.raises(ValueError, match="crow_indices must rise"):
                wrap(lambda *parts, make=make: make(*parts, values, (2, 2)))(el.tensor(crow), el.tensor([1]))
    with pytest.raises(ValueError, match="not sorted and distinct"):
        wrap(lambda indices: el.sparse_coo_tensor(indices, el.ones(6), (4, 5), is_coalesced=True))(INDICES)


def test_indices_cannot_be_changed_after_their_check():
    indices = np.array([[0, 1]], np.int32)
    x = el.sparse_coo_tensor(indices, [1.0, 2.0], (2,))
    indices[:], x._indices()[:] = 9, 9
    assert x.to_dense().tolist() == [1, 2]


def test_unsorted_and_repeated_csr_columns_are_coalesced():
    x = el.sparse_csr_tensor([0, 3, 3], [2, 0, 2], [1, 2, 3])
    assert (x.crow_indices().tolist(), x.col_indices().tolist(), x.values().tolist()) == ([0, 2, 2], [0, 2], [2, 4])


def test_a_write_keeps_the_dtype_or_is_refused():
    integers, floats = el.tensor([[0, 3]]).to_sparse(), el.tensor([[0.5, 0]]).to_sparse()
    for write in (lambda: integers.mul_(2.5), lambda: integers.add_(floats), lambda: el.tensor([[1, 1]]).add_(floats)):
        with pytest.raises(TypeError, match="float32 cannot be written to dtype int64"):
            write()
    floats += integers.double()
    assert (floats.dtype, floats.to_dense().tolist()) == (el.float32, [[0.5, 3]])


def test_bad_constructions_are_named():
    with pytest.raises(ValueError, match="sparse_coo or sparse_csr"):
        el.ones(2, 2).to_sparse(layout=el.strided)
    with pytest.raises(TypeError, match="or a size"):
        el.sparse_coo_tensor()


def test_sizes_beyond_any_memory():
    far = 1 << 50
    x = el.sparse_coo_tensor([[far, 1, far], [1, far, 1]], [1.0, 2, 3], (far + 1, far + 1))
    assert (x @ x).indices().tolist() == [[1, far], [1, far]] and (x @ x).values().tolist() == [8, 8]
    assert x.softmax(0).values().tolist() == [1, 1] and x.sum(1).values().tolist() == [2, 4]


def test_a_million_by_a_million_stays_small(rng):
    matrix, dense = random(rng, 10**6, 10**6, 10**6), el.ones(10**6, 8)
    tracemalloc.start()
    try:
        x = el.sparse.from_scipy(matrix).coalesce().to_sparse_csr()
        assert_close((x @ dense)[:, 0], matrix.sum(1), 1e-4)
        assert (x @ x)._nnz() == (matrix @ matrix).nnz
        assert el.sparse.sampled_addmm(x, dense, dense.T, beta=0).sum().item() == 8 * x._nnz()
        assert el.sparse.softmax(x, 1).sum().item() == pytest.approx(len(np.unique(matrix.coords[0])))
        assert tracemalloc.get_traced_memory()[1] < 500e6
    finally:
        tracemalloc.stop()
