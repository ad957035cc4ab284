"""The ATen operators that have no OpInfo entry, or that PyTorch's samples never call, against their references."""

import numpy as np
import pytest
import torch
from checks import assert_close

import einloom as el
from conformance.bridge import compare, flat, to_einloom

aten = torch.ops.aten


def r(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + len(shape)))


X, IMAGES, VOLUMES = r(4, 6), r(2, 3, 7, 6), r(1, 2, 5, 4, 6)
MASK, V, G = r(4, 6) > 0.5, r(4, 3, 2), r(4, 1, 1)
PLACES = (r(4, 6).abs() * 3).long() % 6
NORMS = torch.norm_except_dim(V)
STATS = (r(3), r(3).abs() + 1)
SAME = {
    "frobenius_norm": (X, [0, 1]),
    "norm_except_dim": (V, 3, 1),
    "positive": (X,),
    "subtract": (X, 2.0, 3),
    "where": (MASK,),
    "__lshift__": (MASK.long(), 3),
    "__rshift__": ((X * 99).int(), MASK.int()),
    "elu": (X, 1.5, 2, 0.5),
    "elu_backward": (X * 2, 1.5, 2, 0.5, True, X),
    "glu_jvp": (aten.glu(X), X, X.flip(0), 1),
    "glu_backward_jvp": (aten.glu_backward(r(4, 3), X, 1), r(4, 3), X, r(4, 3) * 2, X.flip(0), 1),
    "_masked_softmax": (X, MASK, 1, 2),
    "_masked_softmax_backward": (X, aten._masked_softmax(X, MASK, 1, 2), MASK, 1),
    "rrelu_with_noise_backward": (X, X.flip(0), X.abs(), 0.1, 0.3, True, False),
    "_adaptive_avg_pool3d": (VOLUMES, [2, 3, 4]),
    "_pad_circular": (IMAGES, [1, 2, -1, 3]),
    "_pad_enum": (IMAGES, [1, 2, 0, 1], 1),
    "_upsample_bicubic2d_aa": (IMAGES, [3, 11], False),
    "upsample_bilinear2d": (IMAGES, None, False, [1.7, 0.6]),
    "upsample_nearest2d": (IMAGES, [9, 9], 1.3, 1.5),
    "batch_norm_update_stats": (IMAGES, *STATS, 0.3),
    "_native_batch_norm_legit_functional": (IMAGES, r(3), None, *STATS, True, 0.3, 1e-3),
    "_weight_norm": (V, G),
    "_weight_norm_interface": (V, G, 0),
    "_weight_norm_interface_backward": (V * 2 + 1, V, G, NORMS, 0),
    "_weight_norm_differentiable_backward": (V * 2 + 1, V, G, NORMS, 0),
    "_euclidean_dist": (X, X[:3] + 1),
    "_trilinear": (X, r(2, 6, 5), r(4, 5), [1, 3], [0], [1, 2], [2, 3]),
    "nuclear_norm": (V, [0, 2], True),
    "vander": (X[0], 4),
    "_transform_bias_rescale_qkv": (r(2, 5, 24), r(24), 2),
    "unsafe_split_with_sizes": (X, [1, 5], 1),
    "_unsafe_view": (X, [3, 8]),
    "repeat_interleave": (torch.tensor([2, 0, 3]),),
    "_unique": (MASK.long(), True, True),
    "unique_dim_consecutive": (MASK[:, :1].long(), 0),
    "zero": (X,),
    "any": (MASK, []),
    "constant_pad_nd": (IMAGES, [1, -2, 0, 3], 1.5),
    "copy": (X, MASK[0]),
    "embedding_dense_backward": (V, PLACES[:, :3], 7, 1, True),
    "index_put": (V, [None, PLACES[0, :4] % 2], r(4, 1), True),
    "linalg_vector_norm": (V, 3, [0, 2], True),
    "masked_scatter_backward": (X, MASK, [5, 6]),
    "signbit": (X * MASK,),
    "_foreach_addcmul": ([X, V], [X, G], [X, V], torch.tensor([2.0, 3.0])),
    "_foreach_clamp_min": ([X, V], [0.5, -1]),
    "_foreach_norm": ([X, V], 1),
    "native_group_norm": (IMAGES, r(3), None, 2, 3, 42, 3, 1e-3),
    "native_layer_norm": (V, [3, 2], r(3, 2), None, 1e-3),
    "_safe_softmax": (X.masked_fill(MASK[:, :1], float("-inf")), 1),
    "lift": (X,),
    "lift_fresh_copy": (X,),
    "_to_cpu": ([X, V],),
}


@pytest.mark.parametrize("name", SAME)
def test_same_as_aten(name):
    ours, theirs = to_einloom(SAME[name]), torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, SAME[name])
    compare(getattr(el.aten, name)(*ours), getattr(aten, name)(*theirs))
    compare([each for each in flat(ours) if isinstance(each, el.Tensor)], list(filter(torch.is_tensor, flat(theirs))))


CONV = torch.nn.functional.conv2d
W, B = r(6, 1, 3, 2), r(6)
OTHERWISE = {
    "_s_where": ((MASK, X, -X), lambda *args: torch.where(*args)),
    "_pin_memory": ((X,), torch.clone),
    "_efficientzerotensor": (([2, 3],), torch.zeros),
    "mkldnn_adaptive_avg_pool2d": ((IMAGES, [3, 2]), aten._adaptive_avg_pool2d),
    "mkldnn_adaptive_avg_pool2d_backward": ((r(2, 3, 3, 4), IMAGES), aten._adaptive_avg_pool2d_backward),
    "adaptive_avg_pool3d_backward": ((r(1, 2, 2, 3, 4), VOLUMES), aten._adaptive_avg_pool3d_backward),
    "_weight_norm_cuda_interface": ((V, G, 0), aten._weight_norm_interface),
    "_weight_norm_cuda_interface_backward": ((V + 1, V, G, NORMS, 0), aten._weight_norm_interface_backward),
    "miopen_convolution": (
        (IMAGES, W, B, [1, 0], [2, 1], [1, 2], 3, False, True),
        lambda *_: CONV(IMAGES, W, B, (2, 1), (1, 0), (1, 2), 3),
    ),
    "miopen_depthwise_convolution": (
        (IMAGES, W, None, [1, 1], [1, 1], [1, 1], 3, False, True),
        lambda *_: CONV(IMAGES, W, None, 1, 1, 1, 3),
    ),
    "miopen_convolution_transpose": (
        (IMAGES, W[:3], B[:3], [1, 0], [1, 0], [2, 1], [1, 2], 3, False, True),
        lambda *_: torch.conv_transpose2d(IMAGES, W[:3], B[:3], (2, 1), (1, 0), (1, 0), 3, (1, 2)),
    ),
    "_nnpack_spatial_convolution": (
        (IMAGES[:, :1], W, B, [1, 0], [2, 1]),
        lambda *_: CONV(IMAGES[:, :1], W, B, (2, 1), (1, 0)),
    ),
}


@pytest.mark.parametrize("name", OTHERWISE)
def test_same_as_another_operator(name):
    arguments, reference = OTHERWISE[name]
    compare(getattr(el.aten, name)(*to_einloom(arguments)), reference(*arguments))


@pytest.mark.parametrize("name", [name for name in (*SAME, *OTHERWISE) if name not in ("where", "_to_cpu")])
def test_out_and_jit(name):
    arguments = SAME[name] if name in SAME else OTHERWISE[name][0]
    function = getattr(el.aten, name)
    wanted = function(*to_einloom(arguments))
    for blank in (el.zeros_like, lambda like: el.zeros(0, dtype=like.dtype)):
        out = el.core.tree.map_leaves(blank, wanted)
        assert all(a is b for a, b in zip(flat(function(*to_einloom(arguments), out=out)), flat(out)))
        assert_close(out, wanted, 0)
    if "unique" in name or name == "repeat_interleave":
        with pytest.raises(el.TraceError, match="depends on the data"):
            el.jit(function)(*to_einloom(arguments))
    else:
        assert_close(el.jit(function)(*to_einloom(arguments)), wanted)


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
@pytest.mark.parametrize("include_self", [True, False])
def test_scatter_reduce(reduce, include_self):
    def function(lib, base, source):
        return lib.scatter_reduce(
            base, 1, PLACES[:3, :5] if lib is torch else places, source, reduce, include_self=include_self
        )

    base, source = (X * 2).round().requires_grad_(), (X.flip(1) * 2).round().requires_grad_()  # with ties and zeros
    wanted, places = function(torch, base, source[:3, :5]), to_einloom(PLACES[:3, :5])
    found, pullback = el.vjp(lambda *args: function(el, *args), *to_einloom((base, source)))
    compare([found, pullback(to_einloom(X))], [wanted, torch.autograd.grad(wanted, (base, source), X)])
    if include_self:
        compare(function(el, *to_einloom((base.long(), source.long()))), function(torch, base.long(), source.long()))


def test_scatter_with_a_reduction_over_long_rows():
    places, source = (r(2, 300).abs() * 3).long() % 6, 1 + r(2, 300) / 9
    for reduce, src in (("multiply", source), ("add", source), ("multiply", 1.01)):
        wanted = torch.scatter(X, 1, places, src, reduce=reduce)
        compare(el.scatter(*to_einloom((X, 1, places, src)), reduce=reduce), wanted)


def test_overloads_and_atens_names_for_out():
    x, values, indices = to_einloom(X), el.zeros(4), el.zeros(4, dtype=el.int64)
    el.aten.max.dim_max(x, 1, max=values, max_values=indices)
    compare((values, indices), X.max(1))
    gradient = el.zeros(4, 6)
    assert el.aten.softshrink_backward.grad_input(x, self=x, lambd=0.5, grad_input=gradient) is gradient
    assert el.aten.hardtanh_(x) is x and x.abs().max().item() == 1
    with pytest.raises(AttributeError, match="no operator 'nothing'"):
        el.aten.nothing  # noqa: B018


@pytest.mark.parametrize("name", ["max", "mean", "median", "min", "norm", "prod", "std", "sum", "var"])
def test_reductions_of_everything_give_numbers(name):
    found = getattr(el.aten, f"{name}all")(X)
    assert type(found) is float and found == pytest.approx(getattr(X, name)().item(), rel=1e-5)
    if name in ("std", "var"):
        assert getattr(el.aten, f"{name}all")(X, biased=True) == pytest.approx(getattr(X, name)(False).item())


def test_batch_norm_across_unequal_shards():
    x, gradient, weight = r(9, 3, 5) * 2 + 7, r(9, 3, 5).flip(0), r(3)
    running = [each.clone() for each in STATS]
    normal, mean, invstd = aten.native_batch_norm(x, weight, None, *running, True, 0.2, 1e-3)
    wanted = aten.native_batch_norm_backward(gradient, x, weight, *running, mean, invstd, True, 1e-3, [True] * 3)

    shards, gradients = (to_einloom(each.split([1, 0, 6, 2])) for each in (x, gradient))
    means, invstds = map(el.stack, zip(*(el.batch_norm_stats(shard, 1e-3) for shard in shards)))
    ours, counts = to_einloom(STATS), el.tensor([5, 0, 30, 10])
    stats = el.batch_norm_gather_stats_with_counts(shards[0], means, invstds, *ours, 0.2, 1e-3, counts)
    compare([stats, ours], [mean, invstd, running])
    compare(el.cat([el.batch_norm_elemt(shard, weight, None, *stats) for shard in shards]), normal)
    parts = [el.batch_norm_backward_reduce(g, s, *stats, weight, True, True, True) for g, s in zip(gradients, shards)]
    plain, moment, *by_parameters = map(sum, zip(*parts))
    by_input = [
        el.batch_norm_backward_elemt(g, s, *stats, weight, plain, moment, counts) for g, s in zip(gradients, shards)
    ]
    compare([el.cat(by_input), by_parameters], wanted)

    means, invstds = map(el.stack, zip(*(el.batch_norm_stats(shard, 1e-3) for shard in x.split(3))))
    compare(el.batch_norm_gather_stats(x, means, invstds, None, None, 0.2, 1e-3, 15), [mean, invstd])


def test_weight_norm_as_a_parametrisation():
    theirs = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(6, 2))
    ours = el.nn.utils.parametrizations.weight_norm(el.nn.Linear(6, 2))
    ours.load_state_dict(theirs.state_dict())
    theirs(X).square().sum().backward()
    gradients = el.jit(el.grad(lambda model: model(X).square().sum()))(ours)
    compare([gradients[name] for name, _ in theirs.named_parameters()], [each.grad for each in theirs.parameters()])


def test_memory_formats():
    x, last = to_einloom(IMAGES), IMAGES.contiguous(memory_format=torch.channels_last).stride()
    for make in (el.clone, el.zeros_like, el.rand_like, el.Tensor.contiguous, lambda x, **kw: x.to(el.half, **kw)):
        made = make(x, memory_format=el.channels_last)
        assert made.stride() == last and made.is_contiguous(el.channels_last) and not made.is_contiguous()
    assert el.zeros(1).resize_as_(x, memory_format=el.channels_last).stride() == last
    assert el.aten.clone(x.mT).stride() == x.mT.stride() == x.mT.clone().stride()
    compare(el.clone(x, memory_format=el.channels_last), IMAGES)


def test_storage_is_checked_and_never_stale():
    base, x = el.arange(6.0), el.zeros(2)
    compiled = el.jit(lambda: x + 1)
    assert compiled().tolist() == [1, 1]
    assert x.set_(base.storage(), 1, (2, 2), (3, 1)).tolist() == [[1, 2], [4, 5]]
    assert compiled().tolist() == [[2, 3], [5, 6]] and x.storage_offset() == 1
    assert el.aten.set(x, base).shape == (6,) and el.aten.set(x).shape == (0,) and x.shape == (2, 2)
    for bad in (
        lambda: x.set_(base, 2, (2, 2), (3, 1)),
        lambda: base.as_strided((2,), (-1,)),
        lambda: x.as_strided((7,), (1,), 0),
    ):
        with pytest.raises(ValueError, match="leaves elements 0 to 6"):
            bad()
    with pytest.raises(el.TraceError, match="other memory"):
        el.jit(lambda x: x.resize_(9))(base)
    assert base[4:].resize_(3).tolist() == [4, 5, 0]


def test_an_error_in_a_host_call_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(np.linalg, "svd", lambda *args, **kwargs: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        el.nuclear_norm(el.ones(300, 300) @ el.ones(300, 200))


@pytest.mark.parametrize("name", ["floor_divide", "fmod", "remainder"])
def test_dividing_no_integers_is_no_error(name):
    for shape in ((0, 3), (3,)):
        operands = torch.ones(0, 3, dtype=torch.int64), torch.zeros(shape, dtype=torch.int64)
        compare(getattr(el.aten, name)(*to_einloom(operands)), getattr(aten, name)(*operands))
