"""Every operator against PyTorch, and its derivatives against finite differences."""

import itertools

import numpy as np
import pytest
import torch
from checks import assert_close, check_gradients

import einloom as el
from einloom.core import tree

LABELS = np.array([2, 0, -100, 1, 2])
MASK = np.tril(np.ones((5, 6), bool))

# Each case is an expression in `lib` (einloom or torch) and `F`, and the shapes of its operands a, b, c and d.
CASES = [
    ("a + b * 2 - 1 / (c * c + 1)", (3, 1), (4,), ()),
    ("lib.add(a, b, alpha=3) + lib.sub(a, b, alpha=0.5)", (5,), (5,)),
    ("a.exp() + a.expm1() + a.sin() * a.cos() + a.tanh() + a.erf()", (37,)),
    ("(a.abs() + 1).log() + (a * a).log1p() + (a * a + 1).log2() + (a * a + 1).sqrt() + (a * a + 1).rsqrt()", (37,)),
    ("(a.abs() + 0.5) ** b + a**2 + a**3 + 2**a + (a * a + 1) ** -1.5", (9,), (9,)),
    ("a.floor() + a.ceil() + a.round() + a.trunc() + a.sign() + a.reciprocal() + a.square()", (20,)),
    ("a % b + a.fmod(b) + lib.div(a, b, rounding_mode='floor') + lib.div(a, b, rounding_mode='trunc')", (20,), (20,)),
    ("lib.maximum(a, b) - lib.minimum(a, b) * a.clamp(-0.5, 0.5) + lib.logaddexp(a, b)", (20,), (20,)),
    ("lib.where((a > 0) & ~(b >= 0.5) | (a <= -1), a, b).masked_fill(a != a, 1.0)", (4, 5), (5,)),
    ("F.relu(a) + F.leaky_relu(a, 0.2) + F.silu(a) + a.sigmoid() + F.softplus(a, 2.0)", (40,)),
    ("F.gelu(a) + F.gelu(a, approximate='tanh') * 2", (40,)),
    ("a.sum() + a.mean(0) + a.prod(1, keepdim=True) + a.amax((0, 1)) + a.amin(-1, True)", (4, 5)),
    ("a.max(1).values + a.min(1)[0] * a.max() + a.logsumexp(1) + a.argmax(1) + a.argmin()", (4, 70)),
    ("a.var(1) + a.std(1, correction=0) + a.var()", (4, 70)),
    ("a.softmax(0) + a.log_softmax(-1)", (19, 33)),
    ("a @ b", (2, 1, 13, 7), (3, 7, 20)),
    ("(a @ b) @ (b.T @ a) + lib.outer(a, a).sum()", (7,), (7, 5)),
    ("lib.bmm(a, a.mT)[0].mv(b).dot(b) + lib.mm(a[0], a[1].t()).sum()", (2, 5, 3), (5,)),
    ("F.linear(a, b, c)", (2, 9, 7), (18, 7), (18,)),
    ("F.conv1d(a, b, c, stride=2, padding=3, dilation=2)", (2, 3, 21), (5, 3, 4), (5,)),
    ("F.conv2d(a, b, c, padding=1)", (3, 4, 6, 7), (17, 4, 3, 3), (17,)),
    ("F.conv2d(a, b, stride=(2, 3), padding=(0, 2), groups=2)", (2, 4, 7, 8), (6, 2, 3, 2)),
    ("F.conv2d(a, b, padding='same', groups=3)", (3, 5, 6), (3, 1, 3, 3)),
    ("F.conv3d(a, b, padding=1)", (1, 2, 3, 4, 3), (2, 2, 2, 3, 1)),
    ("F.max_pool2d(a, 2)", (2, 3, 7, 8)),
    ("F.max_pool2d(a, 3, 2, 1, ceil_mode=True, return_indices=True)[0]", (2, 3, 6, 8)),
    ("F.max_pool1d(a, 3, 1, dilation=2, return_indices=True)[1] * a[..., :5]", (2, 3, 9)),
    ("F.avg_pool2d(a, 3, 2, 1, ceil_mode=True) + F.avg_pool2d(a, 3, 2, 1, True, False)", (2, 3, 6, 7)),
    ("F.avg_pool3d(a, 2, divisor_override=3) + F.max_pool3d(a, 2)", (2, 4, 4, 5)),
    ("F.scaled_dot_product_attention(a, b, c, d)", (2, 5, 4), (2, 6, 4), (2, 6, 3), (5, 6)),
    ("F.scaled_dot_product_attention(a, b, b, lib.asarray(MASK), scale=0.3)", (2, 5, 4), (2, 6, 4)),
    ("F.scaled_dot_product_attention(a, b, b, is_causal=True, enable_gqa=True)", (1, 4, 5, 4), (1, 2, 5, 4)),
    ("F.cross_entropy(a, lib.asarray(LABELS))", (5, 3)),
    ("F.cross_entropy(a, lib.asarray(LABELS), lib.arange(1, 4).to(a.dtype), label_smoothing=0.1)", (5, 3)),
    ("F.cross_entropy(a, b.softmax(1), reduction='none') + F.mse_loss(a, b)", (5, 3, 2), (5, 3, 2)),
    ("F.nll_loss(a, lib.asarray(LABELS), reduction='sum')", (5, 3)),
    ("a.permute(2, 0, 1).reshape(8, 3).T.unsqueeze(0).expand(2, -1, -1).flatten(1)[:, 1::2]", (2, 3, 4)),
    (
        "a.diagonal(1, 0, 2) + a.movedim(0, 2).narrow(0, 1, 2)[0, 1] + a.flip(0, 2).split([1, 3], 2)[0][:, 0].T",
        (2, 3, 4),
    ),
    ("a[[2, 0, 2], :, [1, 1, -1]] + a[1, ..., [0]].T + a[:, lib.asarray(LABELS[:2])].sum()", (3, 4, 2)),
    ("lib.cat([a, b, a * 2], 1) + lib.stack([a[:, 0]] * 8, -1)", (3, 2), (3, 4)),
    ("a.gather(1, lib.asarray(LABELS[:2, None])) + a.index_select(0, lib.asarray(LABELS[3:]))", (3, 4)),
    ("a.index_add(0, lib.asarray(LABELS[[0, 1, 4]]), b, alpha=2)", (3, 4), (3, 4)),
    ("a.topk(3, 1).values + a.topk(3, 1, largest=False).indices + a.topk(1, 1)[0]", (3, 50)),
    ("a.cumsum(1) + a.cumprod(0) + a.logcumsumexp(1) + a.cummax(1).values + a.cummin(0).indices", (3, 5)),
    (
        "a.tan() + a.atan() + a.atan2(b) + a.sinh() + a.cosh() + a.asinh() + a.exp2() + a.erfc() + a.hypot(b)",
        (9,),
        (9,),
    ),
    ("(a.tanh() / 2).asin() + (a.tanh() / 2).acos() + (a.tanh() / 2).atanh() + (a * a + 2).acosh()", (9,)),
    ("a.frexp()[0] + a.lerp(b, b) + a.xlogy(b * b) + a.sigmoid().logit() + (a * a).log10() + a.fmax(b)", (9,), (9,)),
    ("F.elu(a) + F.celu(a, 2) + F.selu(a) + F.mish(a) + F.logsigmoid(a) + F.hardswish(a * 3) + F.softsign(a)", (20,)),
    ("F.glu(a) + (F.hardsigmoid(a * 3) + F.hardtanh(a) + F.softshrink(a) + F.prelu(a, b))[:, :3]", (4, 6), (6,)),
    ("F.huber_loss(a, b) + F.smooth_l1_loss(a, b, beta=0.7) + F.soft_margin_loss(a, b.detach().sign())", (9,), (9,)),
    (
        "F.binary_cross_entropy_with_logits(a, b.sigmoid()) + F.kl_div(a, b, reduction='sum', log_target=True)",
        (9,),
        (9,),
    ),
    ("a.norm(dim=1) + a.norm(1, 1) + a.norm(2.5, 1) + a.renorm(2, 0, 1.5).sum(1) + lib.var_mean(a, 1)[1]", (4, 5)),
    ("a.norm('nuc') + a.T.norm('nuc') ** 2 + a[:, :4].norm('nuc')", (4, 5)),
    ("lib.cdist(a, b) + lib.cdist(a, b, 1.5) + F.pdist(a).sum()", (4, 3), (5, 3)),
    ("a.sort(1)[0] + a.median(0)[0] * a.median() + a.argsort(0)", (4, 5)),
    (
        "F.batch_norm(a, None, None, b, b, True) + F.group_norm(a, 2, b) + F.layer_norm(a, (3,)) * F.rms_norm(a, (4, 3), eps=0.1)",
        (2, 4, 3),
        (4,),
    ),
    (
        "F.conv_transpose2d(a, b, c, stride=(2, 1), padding=1, output_padding=(1, 0), groups=2)",
        (2, 4, 3, 4),
        (4, 3, 3, 2),
        (6,),
    ),
    ("F.adaptive_avg_pool2d(a, (3, 4)) + F.adaptive_max_pool2d(a, (3, 4))", (2, 5, 7)),
    ("F.max_unpool2d(*F.max_pool2d(a, 2, return_indices=True), 2)", (2, 4, 6)),
    (
        "F.pad(a, (2, 1, -1, 2), 'reflect') + F.pad(a, (1, 2, 0, 1), 'replicate') * F.pad(a, (3, 0, 1, 0), 'circular')",
        (2, 4, 5),
    ),
    (
        "F.interpolate(a, (7, 3), mode='bicubic') + F.interpolate(a, (7, 3)) * F.interpolate(a, (7, 3), mode='bilinear', antialias=True)",
        (1, 2, 4, 5),
    ),
    (
        "a.roll((1, -2), (0, 1)).rot90().repeat(1, 2).repeat_interleave(2, 0).tril(1) + F.pixel_shuffle(b, 2)",
        (4, 5),
        (4, 5, 4),
    ),
    (
        "a.scatter_add(1, lib.asarray(LABELS[None, :2]), b[:1, :2]).masked_scatter(a > 0, b) + a.index_fill(0, lib.asarray(LABELS[:1]), 2)",
        (3, 4),
        (4, 4),
    ),
    (
        "lib.select_scatter(a, b, 0, 1) * lib.addmm(b, a, a.T @ a, beta=2) + F.embedding(lib.asarray(LABELS[[0, 1, 4]]), a)",
        (3, 4),
        (4,),
    ),
    ("a.cumsum(0) + a.logcumsumexp(0) + a.cummax(0).indices", (300,)),
    ("a.quantile(0.3, 1) + a.kthvalue(2)[0] + a.aminmax(dim=1).max + a.masked_fill(a > 1, lib.nan).nanmean(1)", (4, 5)),
]


def _function(source, lib):
    names = {"lib": lib, "F": lib.nn.functional, "LABELS": LABELS, "MASK": MASK}
    return lambda *operands: eval(source, names | dict(zip("abcd", operands)))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0][:60])
def test_values_and_gradients_match_pytorch(case, rng):
    source, *shapes = case
    arrays = [np.asarray(rng.standard_normal(shape), np.float32) for shape in shapes]
    theirs = [torch.tensor(array, requires_grad=True) for array in arrays]
    wanted, ours = _function(source, torch)(*theirs), _function(source, el)
    assert_close(ours(*map(el.tensor, arrays)), wanted, 2e-5)
    weights = np.asarray(rng.standard_normal(wanted.shape), np.float32)
    gradient = el.grad(lambda *operands: (ours(*operands) * weights).sum(), range(len(arrays)))
    assert_close(el.jit(gradient)(*arrays), torch.autograd.grad(wanted, theirs, torch.tensor(weights)), 1e-4)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0][:60])
def test_derivatives_to_second_order(case, rng):
    source, *shapes = case
    check_gradients(_function(source, el), *(np.asarray(rng.standard_normal(shape)) for shape in shapes))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0][:60])
def test_batching_matches_a_loop(case, rng):
    source, *shapes = case
    first, *others = (
        el.tensor(rng.standard_normal((3,) * (not n) + shape), el.float32) for n, shape in enumerate(shapes)
    )
    function = _function(source, el)
    found = el.vmap(function, (0, *[None] * len(others)))(first, *others)
    assert_close(found, np.stack([function(row, *others) for row in first]), 2e-5)


NAMES = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def test_promotion_matches_pytorch():
    def operands(lib):
        return [lib.ones(shape, dtype=getattr(lib, name)) for name in NAMES for shape in ((2,), ())] + [True, 2, 2.5]

    pairs = zip(itertools.product(operands(el), repeat=2), itertools.product(operands(torch), repeat=2))
    for ours, theirs in pairs:
        assert f"torch.{el.result_type(*ours).name}" == str(torch.result_type(*theirs))


@pytest.mark.parametrize("name", NAMES)
def test_each_dtype_computes_as_in_pytorch(name, rng):
    theirs = torch.tensor(rng.integers(1, 9, (2, 37)) * rng.choice([1, 1, -1], (2, 37))).to(getattr(torch, name))
    sources = ["a + b", "a * 3", "a / b", "a < b", "a.sum()", "a.amax()", "a.exp().dtype == a.sin().dtype", "a.float()"]
    if name != "bool":
        sources += ["a // b", "a % b", "-a.abs()", "a.argmax()", "a ** 2", "a.cumsum(0)", "a.clamp(1, 3)"]
    if "int" in name:
        sources += ["a & b | ~a ^ 5", "(a << 2) + (a >> b.abs() % 7)", "a.abs() ** (b.abs() % 9)", "a.any()"]
    for source in sources:
        found, wanted = _function(source, el)(*el.tensor(theirs)), _function(source, torch)(*theirs)
        assert str(getattr(found, "dtype", "")).partition(".")[2] == str(getattr(wanted, "dtype", "")).partition(".")[2]
        assert_close(found, wanted, 1e-6)


@pytest.mark.parametrize("name", ["uint32", "uint64"])
def test_unsigned_dtypes_match_numpy(name, rng):
    a, b = rng.integers(1, np.iinfo(name).max, (2, 37), name)
    x, y = el.tensor(a), el.tensor(b)
    for found, wanted in [(x + y, a + b), (x // y, a // b), (x < y, a < b), (x >> 3, a >> 3), (x.amax(), a.max())]:
        np.testing.assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize(
    "source",
    ["a + 1", "a.sum(0)", "a.sum(1)", "a.prod()", "a.mean(0)", "a.T @ a", "a @ a.T", "a.softmax(0)", "a.softmax(1)",
     "a.logsumexp(0)", "a.any(0)", "a.amax(1)", "a.cumsum(0)", "lib.cat([a, a])", "a[:, [1]]", "a.topk(2)",
     "a.flip(0)"],
)  # fmt: skip
def test_empty_tensors(source):
    assert_close(
        tree.leaves(_function(source, el)(el.zeros(0, 3))),
        list(tree.leaves(_function(source, torch)(torch.zeros(0, 3)))),
    )


@pytest.mark.parametrize(
    "source",
    ["lib.arange(5)", "lib.arange(1, 2, 0.25)", "lib.arange(9, 0, -4)", "lib.linspace(-1, 2, 7)",
     "lib.linspace(3, 4, 1)", "lib.tensor([[1.5], [2]])",
     "lib.eye(2, 3)", "lib.full((2,), 7)", "lib.ones(2, 1)", "lib.zeros((), dtype=lib.int8)",
     "lib.full_like(lib.arange(2), 3)", "lib.tensor([True])", "lib.tensor([])", "lib.tensor(2**62 + 1) + 2**61"],
)  # fmt: skip
def test_factories(source):
    np.testing.assert_array_equal(_function(source, el)(), _function(source, torch)().numpy(), strict=True)


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("a + a.T", ValueError, r"shapes \(2, 3\) and \(3, 2\) do not broadcast"),
        ("a @ a", ValueError, "inner sizes must agree"),
        ("a.sum(2)", IndexError, "dimension 2 is out of range"),
        ("a.sum((0, -2))", ValueError, "appears twice"),
        ("a.reshape(4, -1)", ValueError, "6 elements"),
        ("a.T.view(6)", ValueError, "use reshape"),
        ("a.long().mean()", TypeError, "floating-point"),
        ("a & a", TypeError, "integers or bools"),
        ("a.long() // 0", ZeroDivisionError, "division by zero"),
        ("a[:0].amax(0)", ValueError, "empty dimension"),
        ("a.long().add_(0.5)", TypeError, "cannot be written"),
        ("lib.exp(a, out=a[0])", ValueError, "to be written to shape"),
        ("lib.exp('a')", TypeError, "expected a tensor"),
        ("a + 'a'", TypeError, "unsupported operand"),
        ("a.to(lib.uint8).fill_(300)", OverflowError, "does not fit"),
        ("a.char().masked_fill(a > 0, 300)", OverflowError, "300 does not fit in int8"),
        ("lib.where(a > 0, a.char(), 300)", OverflowError, "300 does not fit in int8"),
        ("a.char().__setitem__(a > 0, 300)", OverflowError, "300 does not fit in int8"),
        ("a.char().__setitem__([0], 300)", OverflowError, "300 does not fit in int8"),
        ("a.char().scatter(0, a.long(), 300)", OverflowError, "300 does not fit in int8"),
        ("a.char().clamp(min=300)", OverflowError, "300 does not fit in int8"),
        ("a[:, :2].max(dim=(0, 1))", TypeError, "`amax` takes several"),
        ("a.quantile(1.5)", ValueError, "between 0 and 1"),
        ("a.requires_grad_()", el.TraceError, "value_and_grad"),
        ("lib.no_grad()", AttributeError, "leave it out"),
        ("a.long() + 2**70", OverflowError, "does not fit"),
        ("lib.zeros(-1)", ValueError, "negative size"),
        ("lib.zeros(2**40, 2**10)", MemoryError, "allocate"),
        ("lib.tensor([1j])", TypeError, "no dtype for complex128"),
        ("lib.tensor(['x'])", TypeError, "not all numbers"),
        ("a.to('tpu')", ValueError, "'cpu', 'cuda' or 'cuda:N'"),
        ("F.conv1d(a, a[None, :1])", ValueError, "does not fit a weight"),
        ("F.conv2d(a[None], a[None, None], stride=0)", ValueError, "stride must be"),
        ("F.max_pool1d(a, 5)", ValueError, "does not fit"),
        ("F.cross_entropy(a, lib.tensor([0, 3]))", IndexError, "index 3 is out of range for dimension 1 of size 3"),
        ("F.cross_entropy(a, lib.tensor([0, -1]))", IndexError, "index -1 is out of range"),
        ("F.multi_margin_loss(a, lib.tensor([1]))", ValueError, "one class for each row"),
        ("a.sum(lib.tensor(1))", TypeError, "a dimension is an integer"),
        ("a.topk(4)", ValueError, "cannot take 4"),
        ("a.backward()", el.TraceError, "value_and_grad"),
        ("a.grad", AttributeError, "value_and_grad"),
    ],
)
def test_bad_input_names_its_cause(source, error, message):
    with pytest.raises(error, match=message):
        _function(source, el)(el.ones(2, 3))


@pytest.mark.parametrize("shape", [(300_001,), (5, 60_001)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_sorts_are_stable_on_several_threads(shape, dtype, rng):
    x = (1 + rng.integers(0, 5000, shape) * np.finfo(dtype).eps).astype(dtype)  # ties, and keys that differ in low bits
    order, threads = np.argsort(x, kind="stable"), el.get_num_threads()
    try:
        el.set_num_threads(3)
        np.testing.assert_array_equal(el.argsort(x), order)
        np.testing.assert_array_equal(el.median(x, -1).indices, order[..., (shape[-1] - 1) // 2])
    finally:
        el.set_num_threads(threads)


def test_an_integer_baddbmm_stays_integer():
    x = torch.arange(8).view(2, 2, 2)
    found = el.baddbmm(x, x, x, beta=1.2, alpha=2.6)
    assert found.dtype is el.int64 and found.tolist() == torch.baddbmm(x, x, x, beta=1.2, alpha=2.6).tolist()


@pytest.mark.parametrize(
    "source",
    ["lib.add(a.float(), a.char(), alpha=100)", "lib.sub(a.float(), a.byte(), alpha=-1)", "lib.add(a.double(), a, alpha=0.1)",
     "lib.addcmul(a, a.char(), a.char())", "lib.addcmul(a.half(), a.half() * 10, a.half() * 10, value=2**-10)",
     "lib.addcdiv(a.double(), a, a + 200)", "lib.baddbmm(a[0].half(), a.half().view(1, 1, 2), a.half().view(1, 2, 1) * 8, alpha=2**-7)"],
)  # fmt: skip
def test_a_scaled_term_neither_wraps_nor_rounds_before_it_is_added(source):
    found, wanted = (_function(source, lib)(lib.tensor([100.0, 90.0])) for lib in (el, torch))
    assert str(found.dtype).split(".")[1] == str(wanted.dtype).split(".")[1]
    assert_close(found, wanted, 1e-15)


def test_integers_are_clamped_and_compared_without_wrapping_or_rounding():
    assert el.tensor([0, 200], el.uint8).clamp(-1, 300).tolist() == [0, 200]
    x = el.tensor([2**60, 2**60 + 1, -(2**63)])
    assert el.isclose(x, x.flip(0), 0, 0).tolist() == [False, True, False]
    assert el.isclose(x, x[0], 0, 0).tolist() == [True, False, False]
