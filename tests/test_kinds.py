"""Quantised, nested, blocked and named tensors, and the packed copies of weights."""

import pickle

import numpy as np
import pytest
from checks import assert_close, check_gradients

import einloom as el
import einloom.nn.functional as F


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("rows", [(), (1,), (37,)])
def test_a_quantised_weight_is_read_as_integers(axis, rows):
    weight, x, bias = el.randn(90, 200), el.randn(*rows, 200), el.randn(90)
    if axis is None:
        q = el.quantize_per_tensor_dynamic(weight, el.quint8, False)
    else:
        q = el.quantize_per_channel(
            weight, el.rand(weight.shape[axis]) / 30 + 0.02, el.full([weight.shape[axis]], 3), axis, el.qint8
        )
    assert_close(F.linear(x, q, bias), F.linear(x, q.dequantize(), bias), 1e-4)
    assert_close(el.grad(lambda x: (x @ q.t()).sum())(x), q.dequantize().sum(0).expand(x.shape), 1e-4)
    beside_the_weight = x.numel() + F.linear(x, q).numel()
    assert el.explain(F.linear, x, q).plan.arena < 4 * (beside_the_weight + 1000)


def test_fake_quantisation_at_extremes_and_its_gradient():
    x = el.tensor([[np.inf, 1e30]])
    assert el.fake_quantize_per_channel_affine(x, el.ones(1), el.zeros(1, dtype=el.int32), 0, -128, 127).tolist() == [
        [127, 127]
    ]
    gradient = el.grad(lambda x: el.fake_quantize_per_tensor_affine(x, 0.5, 0, -2, 2).sum())(
        el.tensor([-2, 0.3, 1.2, 1.3])
    )
    assert gradient.tolist() == [0, 1, 1, 0]
    with pytest.raises(ValueError, match="scale must be positive"):
        el.quantize_per_tensor(x, 0.0, 0, el.qint8)
    with pytest.raises(ValueError, match="between 0 and 255"):
        el.quantize_per_tensor(x, 1.0, -1, el.quint8)


def test_a_quantised_tensor_stays_on_a_valid_grid():
    q = el.quantize_per_channel([[1.0, 2.0]], [0.5], [0], 0, el.qint8)
    assert (q @ [1.0, 1.0]).tolist() == [3] and not el.is_floating_point(q)
    for cast in (q.float, q.int):
        with pytest.raises(TypeError, match="a change of dtype"):
            cast()
    for scale, zero_point, message in ((np.inf, 0, "finite"), (1.0, 0.5, "must be an integer")):
        with pytest.raises(ValueError, match=message):
            el.quantize_per_tensor(el.ones(2), scale, zero_point, el.qint8)


@pytest.mark.parametrize("make", [el.Tensor.to_sparse, el.Tensor.to_blocked, el.nested.nested_tensor])
def test_every_kind_answers_the_everyday_questions(make):
    x = make(el.ones(2, 3)).cpu().clone(memory_format=el.preserve_format).type_as(el.ones(1).double())
    assert (x.is_floating_point(), x.element_size(), x.is_cuda, x.half().dtype) == (True, 8, False, el.float16)


def attention(x, weight, **options):
    q, k, v = (each.unflatten(-1, (2, 3)).transpose(1, 2) for each in F.linear(x, weight).chunk(3, -1))
    return F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2).flatten(-2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.gelu(x * 2 + w[0]) - x,
        lambda x, w: F.layer_norm(x, 6) @ w.T,
        lambda x, w: x.softmax(1) + F.log_softmax(x, 1) * x.softmax(-1),
        lambda x, w: x - x.mean(1, True) + x.sum(-1, True),
        attention,
        lambda x, w: attention(x, w, is_causal=True),
    ],
)
def test_a_nested_batch_matches_its_members(rng, function):
    members, weight = [rng.standard_normal((n, 6)) for n in (3, 1, 0, 5)], el.tensor(rng.standard_normal((18, 6)))
    batch = el.nested.nested_tensor(members)
    wanted = [function(el.tensor(each)[None], weight)[0] for each in members]
    assert_close(function(batch, weight).unbind(), wanted)
    assert_close(el.jit(function)(batch, weight).unbind(), wanted)
    check_gradients(
        lambda values, w: function(batch.holding(values), w).values(), batch.values().numpy(), weight.numpy(), order=1
    )


@pytest.mark.parametrize("name", ["sum", "mean"])
@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("dims", [(2,), (1, 3), (-1, 2), (1, 2, 3)])
def test_a_nested_batch_reduces_over_several_dimensions(rng, name, keepdim, dims):
    members = [el.tensor(rng.standard_normal((2, n, 3), np.float32)) for n in (3, 1)]
    found = getattr(el.nested.nested_tensor(members), name)(dims, keepdim, dtype=el.float64)
    assert found.dtype is el.float64
    assert_close(list(found), [getattr(each[None], name)(dims, keepdim)[0] for each in members])


def test_nested_conversions():
    padded, mask = el.arange(12).reshape(2, 3, 2), el.tensor([[True, False, False], [True, True, True]])
    for x in (el.nested.from_mask(padded, mask), el.nested.from_padded(padded, [1, 3])):
        assert x.shape == (2, None, 2) and x.offsets().tolist() == [0, 1, 4]
        assert x.to_padded_tensor(-1).tolist() == el.where(mask[..., None], padded, -1).tolist()
        assert x.transpose(1, 2).to_padded_tensor(0, (3, 2, 4))[1].tolist() == [[6, 8, 10, 0], [7, 9, 11, 0]]
        assert el.nested.nested_tensor_from_jagged(x.values(), x.offsets())[1].tolist() == padded[1].tolist()
    assert x[-1].shape == (3, 2) and x.sum((0, 1, 2), True).shape == (1, 1, 1)
    with pytest.raises(IndexError, match="index 2 is out of range for a nested tensor"):
        x[2]
    for bad in (lambda: x + padded, lambda: el.nested.from_padded(padded, [1, 4]), lambda: x.sum(0)):
        with pytest.raises(ValueError):
            bad()


@pytest.mark.parametrize("dtype", [el.float32, el.float64, el.bfloat16])
@pytest.mark.parametrize("rows", [7, 100])
def test_blocked_weights_give_the_dense_results(dtype, rows):
    weight, filters = el.randn(203, 150).to(dtype), el.randn(72, 20, 3, 3).to(dtype)
    x, images, tolerance = (
        el.randn(rows, 150).to(dtype),
        el.randn(2, 20, rows, 9).to(dtype),
        2e-2 if dtype is el.bfloat16 else 1e-4,
    )
    assert_close(F.linear(x, weight.to_blocked()), F.linear(x, weight), tolerance)
    assert_close(
        F.conv2d(images.to_mkldnn(), filters.to_blocked(), padding=1).relu().to_dense(),
        F.conv2d(images, filters, padding=1).relu(),
        tolerance,
    )
    assert el.explain(F.linear, x, weight.to_blocked()).plan.packed
    assert el.explain(F.linear, x, weight.float().to_blocked().clone().to(dtype)).plan.packed


def test_a_packed_copy_is_never_stale():
    weight, x = el.ones(128, 200), el.ones(40, 200)
    function = el.jit(lambda x: F.linear(x, weight))
    assert el.explain(function, x).plan.packed
    writes = [
        lambda: weight.add_(1),
        lambda: weight[0].add_(1),
        el.jit(lambda: weight.add_(1)),
        lambda: el.jit(lambda w: w.add_(1))(weight[:1, :3]).sum() + weight[0, 3:].add_(1).sum(),
        lambda: el.grad(lambda y: (weight.add_(1), y)[1])(1.0),
        lambda: np.add(shared := weight.numpy(), 1, out=shared),
        lambda: np.add(shared := weight.numpy(), 1, out=shared),
    ]
    for count, write in enumerate(writes, 1):
        assert function(x)[0, 0].item() == 200 * count
        write()
    held = weight.numpy()
    function(x)
    held[:] = 0
    assert function(x)[0, 0].item() == 0


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("x.sum(C)", "N W"), ("x.mean((N, W), keepdim=True)", "N C W"), ("x.max(C).values", "N W"), ("x.var(W)", "N C"),
        ("el.argmax(x, dim=N)", "C W"), ("x.norm(2, C)", "N W"), ("x.softmax(C)", "N C W"), ("x.cumsum(W)", "N C W"),
        ("(x * 2 + x.sum(N)).relu()", "N C W"), ("x.permute(W, N, C)", "W N C"), ("x.transpose(N, W)", "W C N"),
        ("x.T", "W C N"), ("x.movedim(N, W)", "C W N"), ("x.select(C, 1)", "N W"), ("x.narrow(W, 1, 2)", "N C W"),
        ("el.cat([x, x], C)", "N C W"), ("x.split(2, W)[0]", "N C W"), ("x.flip((N, C))", "N C W"),
        ("x.clone().add_(1)", "N C W"),
        ("x.index_select(C, el.tensor([0]))", "N C W"), ("x.topk(2, dim=W).indices", "N C W"), ("x.double()", "N C W"),
        ("x.clone().index_fill_(C, el.tensor([0]), 1.0)", "N C W"), ("el.zeros_like(x)", "N C W"),
        ("x.unbind(N)[0]", "C W"),
        ("x.unsqueeze(0).squeeze(0)", "N C W"), ("x.flatten(C, W)", "_ _"), ("x @ x.mT", "_ _ _"),
        ("el.unique(x, dim=N)", "N C W"),
    ],
)  # fmt: skip
def test_a_call_by_name_matches_the_call_by_position(source, names):
    x = el.randn(2, 3, 4, names=("N", "C", "W"))
    by_name, by_position = (
        eval(f"lambda x: {source}", {"el": el, **dict(zip("NCW", dims))}) for dims in ("NCW", range(3))
    )
    for function in [by_name] + [el.jit(by_name)] * ("unique" not in source):
        assert function(x).names == tuple(name.strip("_") or None for name in names.split())
        assert_close(function(x), by_position(x.rename(None)))


def test_names():
    x = el.ones(2, 3, names=("row", "a column; 'quoted'"))
    assert x.size("row") == 2 and pickle.loads(pickle.dumps(x)).names == x.names and "row" in repr(x)
    assert x.rename(row="r").refine_names("r", x.names[1]).align_to(x.names[1], "new", "r").shape == (3, 1, 2)
    assert el.grad(lambda x: x.sum("row").amax())(x).shape == (2, 3)
    assert "row" not in el.explain(lambda x: x.sum("row"), x).kernels[0].llvm
    for bad, message in (
        (lambda: x.sum("nope"), "no dimension is named"),
        (lambda: x + x.rename("p", "q"), "do not line up"),
        (lambda: el.zeros(2, 2, names=("a", "a")), "distinct names"),
    ):
        with pytest.raises(ValueError, match=message):
            bad()
