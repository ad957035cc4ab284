"""Views, indexing, writes and exchange with other libraries."""

import copy
import pickle
import random

import numpy as np
import pytest
import torch
from checks import assert_close

import einloom as el

both_ways = pytest.mark.parametrize("wrap", [lambda function: function, el.jit], ids=["eager", "jit"])
KEYS = [
    1, -1, slice(1, None, 2), (..., 0), (None, 1, slice(None), None), (slice(5, 9),), [2, 0], ([0, 1], [1, 2]),
    ([[0], [2]], slice(None), [1, 3]), (0, slice(None), [1, 2]), np.array([True, False, True]), True, [],
    (slice(None), np.arange(20).reshape(4, 5) % 3 == 0), (np.int64(1), np.array(2)),
]  # fmt: skip


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_indexing_matches_pytorch(key):
    theirs = torch.arange(60.0).reshape(3, 4, 5)
    ours = el.tensor(theirs)
    assert_close(ours[key], theirs[key])
    ours[key] = theirs[key] = -theirs[key]
    assert_close(ours, theirs)
    ours[key] = theirs[key] = 7
    ours[key] += 1
    theirs[key] += 1
    assert_close(ours, theirs)


def _random_writes(seed):
    def program(a, b):
        choose = random.Random(seed)
        views = [a, b, a * 2]
        for _ in range(10):
            x, y, n = choose.choice(views), choose.choice(views), choose.randint(1, 3)
            views.append(choose.choice([x.T, x[::-1], x[n:], x[:, ::2], x[:-1, 1:], x + 1]))
            rows, columns = min(x.shape[0], y.shape[0]), min(x.shape[1], y.shape[1])
            if choose.random() < 0.3:
                x[:rows, :columns] = y[:rows, :columns]
            elif choose.random() < 0.5:
                x[:rows, :columns] += y[:rows, :columns] * n
        return views[-3:]

    return program


@both_ways
@pytest.mark.parametrize("seed", range(12))
def test_writes_through_views_match_numpy(seed, wrap):
    results = []
    for convert, run in ((np.asarray, _random_writes(seed)), (el.asarray, wrap(_random_writes(seed)))):
        memory = np.arange(128.0).reshape(16, 8)
        second = [memory[8:], memory[3:11], memory[:8]][seed % 3]  # apart, overlapping, the same
        returned = run(convert(memory[:8]), convert(second))
        results.append([memory, *returned, [np.shares_memory(np.asarray(each), memory) for each in returned]])
    assert_close(results[1], results[0], 0)


@both_ways
def test_a_changing_position(wrap):
    cache = el.zeros(4, 2)

    @wrap
    def write(position, row):
        cache[position] = row
        cache.narrow(0, position, 1).mul_(2)
        return cache[position]

    for position in (1, -1):
        row = write(el.tensor(position), el.tensor([1.0, 2.0]))
    row += 1
    assert cache.tolist() == [[0, 0], [2, 4], [0, 0], [3, 5]]
    with pytest.raises(IndexError, match="index 4 is out of range for dimension 0 of size 4"):
        write(el.tensor(4), el.ones(2))
    assert cache.sum().item() == 14


@both_ways
def test_a_bad_index_is_named_and_writes_nothing(wrap):
    x, index = el.zeros(3), el.tensor([0, 10**11])
    for action in (lambda x: x[index], lambda x: x.__setitem__(index, 1.0), lambda x: x.add_(x[index].sum() + 1)):
        with pytest.raises(IndexError, match="index 100000000000 is out of range for dimension 0 of size 3"):
            wrap(action)(x)
    assert x.tolist() == [0, 0, 0]


@pytest.mark.parametrize("key", [3, (0, 0, 0), 0.5, el.ones(1), (..., ...), np.ones(2, bool), ([0, 1], [0, 1, 2]), "a"])
def test_malformed_indices(key):
    with pytest.raises(IndexError):
        el.zeros(3, 3)[key]


def test_a_mask_under_jit_can_fill_but_not_select():
    x = el.tensor([1.0, -2.0])
    el.jit(lambda x: x.__setitem__(x < 0, 0.0))(x)
    assert x.tolist() == [1, 0]
    with pytest.raises(el.TraceError, match="depends on the data"):
        el.jit(lambda x: x[x > 0])(x)


def test_out_may_overlap_an_input():
    x = el.arange(9.0).reshape(3, 3)
    assert el.matmul(x, x, out=x) is x
    assert x[0].tolist() == [15, 18, 21]
    y = np.arange(100.0)
    el.add(y[:-1], 1, out=y[1:])
    np.testing.assert_array_equal(y, np.arange(100.0))


def _forms(array):
    unaligned = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    fields = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])["value"]
    unaligned[...] = fields[...] = array
    readonly = np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)
    reversed_twice, swapped = array[::-1, ::-1].copy()[::-1, ::-1], array.astype(array.dtype.newbyteorder())
    return [np.asfortranarray(array), reversed_twice, swapped, unaligned, fields, readonly, torch.tensor(array)]


@both_ways
def test_arrays_in_any_form_give_the_same_result(wrap, rng):
    array = rng.standard_normal((5, 20)).astype(np.float32)
    function = wrap(lambda x: el.matmul(el.exp(x), el.transpose(x, 0, 1)))
    for form in _forms(array):
        assert_close(function(form), np.exp(array) @ array.T)
    assert_close(array + el.tensor(array) * np.float32(2), array * 3)


@both_ways
def test_memory_that_cannot_take_a_write_is_refused(wrap):
    for target in (
        el.asarray(np.frombuffer(bytes(8), np.float32)),
        el.asarray(np.zeros(2, ">f4")),
        el.zeros(1).expand(2),
    ):
        with pytest.raises(ValueError, match="cannot write"):
            wrap(lambda x: x.add_(1))(target)
        assert target.tolist() == [0, 0]


@pytest.mark.parametrize("name", ["float32", "bfloat16", "int8", "bool"])
def test_dlpack_shares_memory_both_ways(name):
    theirs = torch.zeros(3, 4, dtype=getattr(torch, name))
    ours = el.from_dlpack(theirs.T)
    ours[0, 1] = 1
    torch.from_dlpack(ours[1:])[0, 0] = 1
    assert theirs[1, 0] == theirs[0, 1] == 1 and ours.dtype is getattr(el, name)


def test_dlpack_traps():
    assert el.from_dlpack(np.arange(3.0)[::-1]).exp().log().round().tolist() == [2, 1, 0]
    assert torch.from_dlpack(el.arange(3)[::-1]).tolist() == [2, 1, 0]
    assert el.from_dlpack(torch.tensor([1j]).conj().imag).tolist() == [-1]
    frozen = np.frombuffer(bytes(8), np.float32)
    torch.from_dlpack(el.asarray(frozen)).add_(1)
    assert not frozen.any()
    with pytest.raises(ValueError, match="requires grad"):
        el.exp(torch.ones(1, requires_grad=True))


def test_tensor_copies_and_asarray_shares():
    array = np.zeros(2)
    copied, shared = el.tensor(array), el.asarray(array)
    array[0] = 1
    shared.numpy()[1] = 2
    assert (copied.tolist(), array.tolist()) == ([0, 0], [1, 2])


def test_printing_pickling_and_copying():
    x = el.tensor([[1.5, 2], [3, 4]], el.bfloat16).T
    assert repr(x) == "tensor([[1.5, 3. ],\n        [2. , 4. ]], dtype=einloom.bfloat16)"
    assert f"{x[0, 0]:.2f} {el.tensor(3)}" == "1.50 3"
    for clone in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x)):
        assert clone.add_(1).tolist() == [[2.5, 4], [3, 5]] and clone.dtype is el.bfloat16
    assert x[0, 0].item() == 1.5


@pytest.mark.parametrize(
    "source",
    [
        "x * 2", "(1 + x).exp()", "x.clone()", "x.double()", "lib.zeros_like(x)", "x.flip(2)", "x.contiguous()",
        "x.softmax(1)", "x[0].T + 1", "x.reshape(2, -1)", "F.pad(x, (1, 1, 1, 1))", "F.max_pool2d(x, 2)", "x.mul_(1)",
        "F.conv2d(x, lib.ones(4, 3, 3, 3))", "F.interpolate(x, scale_factor=2)",
        "F.batch_norm(x, None, None, training=True)", "lib.ones(2, 3, 5, 6) + x", "F.pad(x[0].T, (1, 1))",
    ],
)  # fmt: skip
def test_results_are_laid_out_as_in_pytorch(source, rng):
    source, data = source.replace(".T", ".permute(2, 1, 0)"), rng.standard_normal((2, 5, 6, 3), np.float32)
    wanted = eval(source, {"lib": torch, "F": torch.nn.functional, "x": torch.tensor(data).permute(0, 3, 1, 2)})
    function = eval(f"lambda x: {source}", {"lib": el, "F": el.nn.functional})
    for each in (function, el.jit(function)):
        found = each(el.tensor(data).permute(0, 3, 1, 2))
        assert found.stride() == wanted.stride()
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-5)


def test_an_operator_takes_the_other_keywords_that_pytorch_does():
    x = el.arange(6.0).view(2, 3)
    assert x.sum(axis=0, keepdims=True).tolist() == [[3, 5, 7]] and el.cat([x, x], axis=1).shape == (2, 6)
    assert x.reshape(shape=(3, 2)).shape == x.permute(dims=(1, 0)).shape == (3, 2)
    assert x.split(split_size=1, axis=1)[0].shape == (2, 1) and x.repeat(repeats=(2, 1)).shape == (4, 3)
    assert el.sum(x.to_sparse(), axis=1).to_dense().tolist() == [3, 12] and el.zeros(size=(2, 1)).shape == (2, 1)
    assert el.einsum("i -> i axis", x[0], axis=2).shape == (3, 2)
    with pytest.raises(TypeError, match="axis"):
        x.sum(dim=0, axis=1)


def test_an_eager_operator_takes_a_size_that_is_a_tensor():
    x = el.tensor([1.0, 4.0, 2.0, 3.0])
    assert [x.topk((x > bound).sum()).values.tolist() for bound in (3, 2)] == [[4], [4, 3]]
    two = el.tensor(2)
    assert el.arange(two).shape == el.randperm(two).shape == el.full((two,), 1.0).shape == el.eye(two)[0].shape == (2,)
    with pytest.raises(el.TraceError, match="jit"):
        el.jit(lambda x: x.topk((x > 2).sum()))(x)
