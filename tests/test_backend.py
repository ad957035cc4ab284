"""`torch.compile(backend="einloom")` against eager PyTorch."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import einloom as el
from benchmarks.cases.backend import ARCHITECTURES, batch_for, build
from einloom.interop import backend


@pytest.fixture(autouse=True)
def left(caplog, monkeypatch):
    """Gives the operators that have been left to PyTorch. A test that does not ask must have left none."""
    torch.compiler.reset()
    torch.manual_seed(0)
    monkeypatch.setenv("PATH", "")  # no C compiler
    monkeypatch.setattr(backend, "_logged", set())

    def names():
        found = [record.args[0] for record in caplog.records if record.name == "einloom"]
        caplog.clear()
        return found

    yield names
    assert not [record.message for record in caplog.get_records("call") if record.name == "einloom"]


def compiled(function, **options):
    return torch.compile(function, backend="einloom", fullgraph=True, **options)


def check(function, *args, ours=None, **tolerances):
    """Results, their strides, gradients and what became of the arguments."""
    outcomes = []
    for each in (ours or compiled(function), function):
        given = tree_map_only(torch.Tensor, copy.deepcopy, args)
        results = tree_leaves(each(*given))
        varying = [result for result in results if getattr(result, "requires_grad", False)]
        if varying:
            weights = [torch.linspace(-1, 2, result.numel()).view(result.shape).to(result) for result in varying]
            torch.autograd.backward(varying, weights)
        tensors = list(filter(torch.is_tensor, results))
        strides = [[step for size, step in zip(x.shape, x.stride()) if size > 1] for x in tensors]
        outcomes.append((results, strides, given, [getattr(leaf, "grad", None) for leaf in tree_leaves(given)]))
    assert_close(*outcomes, **tolerances)


def varying(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_transformers_train_as_they_do_eagerly(name):
    theirs = build(name, tiny=True)
    ours, batch = copy.deepcopy(theirs), batch_for(theirs, 3, 9)
    found, wanted = compiled(ours)(**batch), theirs(**batch)
    (found.loss + wanted.loss).backward()
    assert_close((found.logits, found.loss), (wanted.logits, wanted.loss))
    assert_close(ours.state_dict(), theirs.state_dict())
    for (label, mine), other in zip(ours.named_parameters(), theirs.parameters()):
        assert_close(mine.grad, other.grad, rtol=1e-4, atol=1e-5 * other.grad.abs().max() + 1e-8, msg=label)


def test_changing_batch_sizes():
    def function(x, w):
        return (x.flatten(0, 1) @ w).view(len(x), -1).t() / x.shape[1], len(x) * 2

    ours, w = compiled(function), varying(4, 3)
    for batch, length in ((2, 3), (5, 3), (7, 3), (4, 6)):
        check(function, varying(batch, length, 4), w, ours=ours)


def test_a_changing_float():
    ours = compiled(function := lambda x, rate: x * rate + 1)
    for rate in (0.5, 0.25, 0.125):
        check(function, torch.randn(3), rate, ours=ours)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_gradients(dtype):
    def function(q, k, v, mask):
        shared = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, scale=0.3)
        return shared, F.scaled_dot_product_attention(q[:, :2], k, v, is_causal=True)

    mask = torch.rand(2, 1, 5, 7) > 0.4
    mask[0, 0, 2] = False  # a query that may look nowhere
    operands = [varying(2, heads, length, 8, dtype=dtype) for heads, length in ((4, 5), (2, 7), (2, 7))]
    check(function, *operands, mask, **{"rtol": 0.03, "atol": 0.03} if dtype is torch.bfloat16 else {})


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_inference_path_of_pytorchs_transformer(norm_first):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 12, 0, "gelu" if norm_first else "relu", 1e-5, True, norm_first)
    padding, future = torch.arange(5) > torch.tensor([[4], [2]]), torch.ones(5, 5).triu(1).bool()

    def function(x):
        encoded = layer(x, future if norm_first else None, padding)
        return encoded, layer.self_attn(x, x, x, padding, average_attn_weights=norm_first)

    with torch.no_grad():
        layer.eval()
        check(function, torch.randn(2, 5, 8))


def test_an_optimiser_step():
    ours = torch.nn.Linear(3, 2)
    theirs = copy.deepcopy(ours)
    for model, wrap in ((ours, torch.compile), (theirs, lambda step, backend: step)):
        step = wrap(torch.optim.AdamW(model.parameters(), 0.1, amsgrad=True, foreach=True).step, backend="einloom")
        for _ in range(3):
            model(torch.ones(3)).square().sum().backward()
            step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_writes_to_inputs():
    def function(cache, rows, new, count):
        cache[:, rows] = new
        cache[0].mul_(2)
        count += 1
        return cache, cache.sum(), new + 0

    check(
        function, torch.randn(2, 6, 3).mT.contiguous().mT, torch.tensor([4, -5]), torch.randn(2, 2, 3), torch.tensor(7)
    )
    x = torch.ones(3)
    assert compiled(lambda x: x.add_(1))(x) is x and x._version > 0

    def overlapping(a, b):
        a.mul_(2)
        return b + 1

    ours, theirs = torch.arange(6.0), torch.arange(6.0)
    assert_close((compiled(overlapping)(ours[:4], ours[2:]), ours), (overlapping(theirs[:4], theirs[2:]), theirs))


def test_results_alias_as_they_do_eagerly():
    def function(x):
        y = x.exp()
        return x[1], y, y.t(), y[1:], x.clone(), x.exp(), x.contiguous() * 1, y.expand(2, 3, 4)

    def sharing(tensors):
        return [[a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() for a in tensors] for b in tensors]

    x, ours = torch.randn(3, 4), compiled(function)
    first = ours(x)
    assert sharing([x, *first, *ours(x)]) == sharing([x, *function(x), *function(x)])
    assert_close(first, function(x), check_stride=True)


def test_strides_and_dtypes():
    def function(images, weight, half, flags):
        maps = F.conv2d(images, weight, padding=1).relu()
        return maps, F.adaptive_avg_pool2d(maps, 1), half.t() * 2, flags.cumsum(0), half.t().as_strided((2,), (3,), 1)

    images = torch.randn(2, 3, 5, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    check(function, images, varying(4, 3, 3, 3), torch.randn(3, 4).half(), torch.rand(5) > 0.5, rtol=1e-4, atol=1e-4)


def test_as_strided_counts_from_the_start_of_the_storage(left):
    def function(x):
        return x.as_strided((2,), (2,), 5) + 1

    ours, base = compiled(function), torch.arange(12.0)
    for start in (4, 3, 6):  # the last view reaches outside the input
        assert ours(base[start : start + 5]).tolist() == [6, 8]
    assert left() == ["aten.as_strided"]


def test_a_default_dtype_of_float64(left):
    torch.set_default_dtype(torch.float64)
    try:
        check(lambda n: (n / 3, torch.full((2,), 0.1), torch.arange(0, 1, 0.3)), torch.arange(5), rtol=1e-15, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)
    assert left() == ["aten.div"]


def test_inputs_whose_memory_is_not_their_values(left):
    ours = compiled(lambda x: x + 1)
    raw = bytearray(17)
    unaligned = torch.frombuffer(raw, dtype=torch.float32, offset=1)
    for value in (1.0, 2.0):
        assert ours(unaligned.fill_(value)).tolist() == [value + 1] * 4
    compiled(lambda x: x.mul_(3))(unaligned)
    assert unaligned.tolist() == [6] * 4 and left() == ["aten.copy_"]
    assert ours(torch.tensor([1 + 2j]).conj().imag).tolist() == [-1]
    assert ours(torch.zeros(0, 3)).shape == (0, 3)
    assert ours(torch.ones(1).expand(3)).tolist() == [2] * 3


def test_inputs_are_not_kept_or_pinned():
    x = torch.ones(4)
    result, gone = compiled(lambda x: x * 2)(x), weakref.ref(x.resize_(5000).untyped_storage())
    del x
    gc.collect()
    assert gone() is None and result.tolist() == [2] * 4


def test_random_numbers_follow_pytorchs_seed():
    @compiled
    def function(x):
        return F.dropout(x, 0.25), torch.rand(4000), torch.rand(4000), torch.randn_like(x), torch.randint(5, (9,))

    x, own = torch.ones(4000, requires_grad=True), el.get_rng_state().tolist()
    torch.manual_seed(3)
    first, second = function(x), function(x)
    torch.manual_seed(3)
    assert_close(function(x), first, rtol=0, atol=0)
    assert not any(map(torch.equal, first, second)) and not torch.equal(first[1], first[2])
    assert (first[0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    assert_close(torch.autograd.grad(first[0].sum(), x)[0], first[0].detach())
    assert el.get_rng_state().tolist() == own

    state = torch.get_rng_state()
    compiled(F.scaled_dot_product_attention)(*torch.ones(3, 1, 1, 2, 4))
    assert torch.equal(torch.get_rng_state(), state)


def test_unsupported_operators_run_in_pytorch_and_are_logged_once(left):
    def function(x):
        y = torch.lgamma(x.exp()).t()
        return torch.lgamma(y + 2) * torch.fft.rfft(y).abs().sum(), torch.linalg.slogdet(y + torch.eye(3))[1] * 2

    ours = compiled(function)
    for _ in range(2):
        check(function, varying(3, 3), ours=ours, rtol=1e-4, atol=1e-4)
    names = left()
    assert {"aten.lgamma", "aten._fft_r2c", "aten._linalg_slogdet"} <= set(names) and len(set(names)) == len(names)


def test_sizes_that_depend_on_the_data(left):
    def function(x):
        return (x * 2)[x > 0].exp().sum() + (x + 1).view(torch.int32).sum()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        ours = compiled(function)
        for _ in range(3):
            check(function, torch.randn(9), ours=ours)
    assert set(left()) == {"aten.index", "aten.view", "aten._assert_scalar"}


def test_a_bad_index_is_an_error():
    with pytest.raises(IndexError, match="index 7 is out of range"):
        compiled(F.embedding)(torch.tensor([1, 7]), torch.ones(4, 2))
