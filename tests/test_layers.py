"""Every layer against PyTorch's, with its state loaded, and the machinery of modules."""

import copy
import math
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
from checks import assert_close

import einloom as el
import einloom.nn.functional as F
from einloom import nn
from einloom.core import tree

ROWS, IMAGE, SEQUENCE = (4, 6), (2, 4, 5, 6), (5, 2, 8)
SIGNS, CLASSES = np.array([1, -1, -1, 1], np.float32), np.array([0, 5, 2, 2])
SHARES = np.linspace(0.1, 0.9, 24, dtype=np.float32).reshape(ROWS)
PADDING, LATER = np.array([[0, 0, 0, 1, 1], [0, 0, 0, 0, 0]], bool), np.triu(np.ones((5, 5), bool), 1)


def encoder(nn):
    layer = nn.TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), enable_nested_tensor=False)


def case(source, *inputs, **options):
    return pytest.param(source, inputs, options, id=getattr(source, "__name__", source))


def both(source):
    """The layer from each library. PyTorch's has random values in all of its state, and ours has loaded them."""
    torch.manual_seed(0)
    ours, theirs = (
        source(lib.nn) if callable(source) else eval(source, vars(lib.nn) | {"tensor": lib.tensor})
        for lib in (el, torch)
    )
    for value in theirs.state_dict().values():
        if value.is_floating_point():
            value.mul_(torch.rand_like(value) + 0.5).add_(torch.rand_like(value) / 10)
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    return ours, theirs


def arguments(lib, inputs, options):
    rng = np.random.default_rng(0)

    def made(value):
        value = rng.standard_normal(value, np.float32) if isinstance(value, tuple) else value
        return lib.tensor(value) if isinstance(value, np.ndarray) else value

    return list(map(made, inputs)), {name: made(value) for name, value in options.items()}


def outputs(result):
    return [leaf for leaf in tree.leaves(result) if leaf is not None]


@pytest.mark.parametrize(
    ("source", "inputs", "options"),
    [
        case("Bilinear(6, 6, 3)", ROWS, ROWS),
        case("Embedding(6, 3, padding_idx=-4)", CLASSES),
        case("EmbeddingBag(6, 3, padding_idx=5)", CLASSES, np.array([0, 0, 3])),
        case("Embedding(6, 3, 0, 1.5, 1.0, True)", CLASSES.reshape(2, 2)),
        case("EmbeddingBag(6, 3, 1.0, mode='sum')", CLASSES.reshape(2, 2)),
        case("utils.parametrizations.spectral_norm(ConvTranspose1d(2, 3, 2), n_power_iterations=2)", SEQUENCE),
        case("utils.parametrizations.spectral_norm(LayerNorm(6))", ROWS),
        case("PReLU(4)", IMAGE),
        case("Conv1d(2, 4, 4, padding='same', padding_mode='circular', groups=2)", SEQUENCE),
        case("Conv2d(4, 2, (3, 2), padding=(2, 1), padding_mode='reflect', bias=False)", IMAGE),
        case("ConvTranspose1d(2, 3, 3, 2, 1, 1)", SEQUENCE),
        case("ConvTranspose2d(4, 2, 3, 2, groups=2)", IMAGE, output_size=[12, 13]),
        case("BatchNorm1d(6, momentum=None)", ROWS),
        case("BatchNorm2d(4)", IMAGE),
        case("InstanceNorm2d(4, affine=True, track_running_stats=True)", IMAGE),
        case("GroupNorm(2, 4)", IMAGE),
        case("LayerNorm((5, 6), bias=False)", IMAGE),
        case("RMSNorm(6)", ROWS),
        case("MultiheadAttention(8, 2)", *[SEQUENCE] * 3, PADDING, attn_mask=LATER, average_attn_weights=False),
        case(
            "MultiheadAttention(8, 2, 0.0, True, True, True, 3, 4)",
            *[(5, size) for size in (8, 3, 4)],
            attn_mask=(2, 5, 5),
            need_weights=False,
        ),
        case(encoder, (2, 5, 8), LATER, PADDING, is_causal=True),
        case("Transformer(8, 2, 1, 1, 12, 0.0)", SEQUENCE, SEQUENCE, tgt_mask=LATER, memory_key_padding_mask=PADDING),
    ],
)
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_a_layer_trains_as_in_pytorch(source, inputs, options):
    ours, theirs = both(source)

    def loss_of(lib, layer):
        args, kwargs = arguments(lib, inputs, options)
        results = outputs(layer(*args, **kwargs))
        return sum((each - 0.5).square().sum() for each in results), results

    grads, results = el.jit(el.grad(lambda layer: loss_of(el, layer), has_aux=True))(ours)
    loss, wanted = loss_of(torch, theirs)
    loss.backward()
    assert_close(results, wanted, 2e-5)
    assert_close(grads, [each.grad for each in theirs.parameters()], 2e-4)
    assert_close(ours.state_dict(), dict(theirs.state_dict()))


ACTIVATIONS = """
    CELU(0.5) ELU() GELU('tanh') GLU() Hardshrink() Hardsigmoid() Hardswish() Hardtanh(-0.5,2.0) LeakyReLU(0.2)
    LogSigmoid() Mish() ReLU() ReLU6() SELU() SiLU() Sigmoid() Softplus(2.0) Softshrink() Softsign() Tanh() Tanhshrink()
    Threshold(0.1,3.0) RReLU() Softmax(1) LogSoftmax(dim=0) Softmin(1) Identity(3) Dropout() AlphaDropout()
"""
SPATIAL = """
    MaxPool2d(2,2,0,1,True,True) AvgPool2d(3,2,1) AdaptiveAvgPool2d((2,None)) AdaptiveMaxPool3d(2) Flatten()
    Unflatten(1,(2,2)) Upsample(scale_factor=2) PixelShuffle(2) ChannelShuffle(2) ZeroPad2d(1) ConstantPad1d((1,2),3.0)
    Dropout2d()
    LPPool2d(2,3,2,True) LPPool2d(1e999,2) Unfold((2,3),2,1,2)
    ReflectionPad2d((1,0,2,1)) ReplicationPad3d(1) CircularPad2d(1) LocalResponseNorm(2,0.5) BatchNorm2d(4)
    BatchNorm2d(4,track_running_stats=False) InstanceNorm3d(2) InstanceNorm2d(4,track_running_stats=True)
"""
LOSSES = {
    "MSELoss() L1Loss(reduction='sum') HuberLoss(delta=0.5) SmoothL1Loss(beta=2.0) SoftMarginLoss() CosineSimilarity() "
    "PairwiseDistance(1.0) KLDivLoss(reduction='batchmean',log_target=True)": (ROWS, ROWS),
    "CrossEntropyLoss(tensor([1.,2,3,4,5,6]),label_smoothing=0.1) NLLLoss(ignore_index=2) "
    "MultiMarginLoss(2,0.5,tensor([1.,2,3,4,5,6]))": (ROWS, CLASSES),
    "BCEWithLogitsLoss(pos_weight=tensor([2.])) MultiLabelSoftMarginLoss()": (ROWS, SHARES),
    "BCELoss() PoissonNLLLoss(False)": (SHARES, SHARES[::-1].copy()),
    "PoissonNLLLoss(full=True,reduction='none')": (ROWS, SHARES * 4),
    "GaussianNLLLoss(full=True,eps=0.3)": (ROWS, ROWS, SHARES[:, 0].copy()),
    "HingeEmbeddingLoss(0.5)": ((4,), SIGNS),
    "MarginRankingLoss(0.5)": ((4,), (4,), SIGNS),
    "CosineEmbeddingLoss(-0.2)": (ROWS, ROWS, SIGNS),
    "TripletMarginLoss(swap=True)": (ROWS, ROWS, ROWS),
}


@pytest.mark.parametrize(
    ("source", "inputs", "options"),
    [
        *(case(source, ROWS) for source in ACTIVATIONS.split()),
        *(case(source, IMAGE) for source in SPATIAL.split()),
        *(case(source, *inputs) for sources, inputs in LOSSES.items() for source in sources.split()),
        case("EmbeddingBag(6, 3, mode='max')", CLASSES.reshape(2, 2)),
        case("EmbeddingBag(6, 3, mode='sum', include_last_offset=True)", CLASSES, np.array([0, 1, 4]), (4,)),
        case("MultiLabelMarginLoss()", (2, 4), np.array([[3, 0, -1, 1], [2, 2, 1, -1]])),
        case("CTCLoss(reduction='none')", (4, 2, 6), np.array([1, 5, 2]), np.array([4, 2]), np.array([3, 0])),
        case("Fold((3, 4), 2, padding=1, stride=(1, 2))", (2, 8, 12)),
        case("MaxUnpool1d(2)", (1, 1, 2), np.array([[[1, 2]]]), [1, 1, 5]),
    ],
)
def test_a_layer_evaluates_as_in_pytorch(source, inputs, options):
    found, wanted = (layer.eval()(*arguments(lib, inputs, options)[0]) for lib, layer in zip((el, torch), both(source)))
    assert_close(found, wanted)


def test_causal_attention_needs_no_mask():
    layer, x = nn.MultiheadAttention(8, 2), el.randn(SEQUENCE)
    wanted = layer(x, x, x, attn_mask=nn.Transformer.generate_square_subsequent_mask(5))[0]
    for need_weights in (False, True):
        assert_close(layer(x, x, x, is_causal=True, need_weights=need_weights)[0], wanted)
    with pytest.raises(ValueError, match=r"key_padding_mask must have shape \(2, 5\)"):
        layer(x, x, x, PADDING.T)


def test_dropout_of_channels_and_for_selu():
    el.manual_seed(0)
    planes = nn.Dropout2d(0.25)(el.ones(40, 50, 2, 3)).numpy().reshape(2000, 6)
    assert (planes == planes[:, :1]).all() and abs((planes == 0).mean() - 0.25) < 0.03 and abs(planes.mean() - 1) < 0.05
    x = nn.AlphaDropout(0.3)(el.randn(20000)).numpy()
    assert (
        abs(x.mean()) < 0.03
        and abs(x.std() - 1) < 0.03
        and abs((x == np.median(np.sort(x)[3000:5000])).mean() - 0.3) < 0.02
    )
    x = el.ones(100)
    assert nn.Dropout(inplace=True)(x) is x and set(x.tolist()) == {0, 2}


def test_ctc_has_the_gradient_of_pytorch(rng):
    x, targets = rng.standard_normal((6, 4, 5)), np.array([[1, 1, 2], [3, 4, -1], [-1, -1, -1], [2, 2, 2]])

    def loss_of(lib, x):  # the last target is too long for its frames
        lengths = [6, 3, 2, 4], [3, 2, 0, 3]
        return lib.nn.functional.ctc_loss(x.log_softmax(2), lib.tensor(targets), *lengths, zero_infinity=True)

    (wanted := loss_of(torch, theirs := torch.tensor(x, requires_grad=True))).backward()
    assert_close(el.value_and_grad(lambda x: loss_of(el, x))(x), [wanted, theirs.grad], 1e-10)
    with pytest.raises(ValueError, match="from 0 to 6 frames"):
        F.ctc_loss(x, targets, [7] * 4, [0] * 4)


def test_reset_parameters_draws_the_first_values_again():
    el.manual_seed(0)
    model = lazy_network(int).extend([nn.Embedding(3, 2, 1), nn.PReLU(), nn.Bilinear(2, 3, 1)])
    first = copy.deepcopy(model.state_dict())
    for value in model.state_dict().values():
        value.fill_(7)
    el.manual_seed(0)
    model.apply(lambda module: hasattr(module, "reset_parameters") and module.reset_parameters())
    assert_close(model.state_dict(), first, 0)


def test_one_hot():
    assert_close(F.one_hot(CLASSES), np.eye(6)[CLASSES], 0)
    with pytest.raises(ValueError, match="between 0 and 4"):
        F.one_hot(CLASSES, 5)


def lazy_network(size=lambda n: None):
    image = nn.Conv2d(size(4), 6, 3, groups=2), nn.BatchNorm2d(size(6)), nn.ConvTranspose2d(size(6), 2, 2)
    rows = nn.Flatten(), nn.LayerNorm(size(40)), nn.Linear(size(40), 3), nn.GRUCell(size(3), 2)
    return nn.Sequential(*image, nn.GroupNorm(1, size(2)), *rows)


def test_sizes_given_as_none_come_from_the_first_input():
    model, x, fixed = lazy_network(), el.randn(IMAGE), lazy_network(int)
    twin, optimiser = pickle.loads(pickle.dumps(model)).double(), el.optim.SGD(model.parameters(), 0.1)
    nn.init.constant_(twin[6].weight, 3)
    with pytest.raises(ValueError, match="call the module once"):
        model.state_dict()
    assert model[0].in_channels is None
    el.jit(lambda: optimiser.step(el.grad(lambda model: model(x).sum())(model)))()
    assert repr(model) == repr(fixed) and model[1].num_batches_tracked.item() == 1
    assert twin(x.double()).dtype is el.float64
    assert twin[6].weight.tolist() == [[3] * 40] * 3
    with pytest.raises(ValueError, match="does not fit"):
        model(el.ones(2, 6, 5, 6))
    loaded = lazy_network()
    loaded.load_state_dict(model.state_dict())
    assert_close(loaded.eval()(x), model.eval()(x), 0)
    with pytest.raises(ValueError, match=r"\(3, None\) in the module, but \(4, 2\)"):
        nn.Linear(None, 3, False).load_state_dict({"weight": el.ones(4, 2)})


def test_skip_init_draws_nothing_and_assign_copies_nothing():
    state, before = encoder(nn).state_dict(), el.get_rng_state()
    model = nn.utils.skip_init(encoder, nn)
    model.load_state_dict(state, assign=True)
    assert el.get_rng_state().tolist() == before.tolist()
    assert all(np.shares_memory(value.numpy(), state[name].numpy()) for name, value in model.named_parameters())


def test_containers_name_their_members_as_in_pytorch():
    def build(lib):
        nn, model = lib.nn, lib.nn.Module()
        shared = nn.Linear(1, 1)
        model.steps = nn.Sequential(OrderedDict(a=shared, b=nn.ReLU(), c=nn.Linear(1, 2), d=shared))[1:]
        model.list = nn.ModuleList([nn.PReLU()]) + nn.ModuleList([nn.Linear(1, 1), shared])
        model.list.insert(0, nn.LayerNorm(1))
        del model.list[1]
        model.dict = nn.ModuleDict({"x": nn.PReLU(), "y": nn.PReLU()})
        model.dict.pop("x")
        model.values = nn.ParameterList([lib.ones(1)]).append(lib.ones(2))
        model.table = nn.ParameterDict({"k": lib.ones(1)})
        model.register_buffer("cache", lib.ones(1), persistent=False)
        model.count = nn.Buffer(lib.zeros(1))
        visited = []
        model.apply(lambda module: visited.append(type(module).__name__))
        members = (
            model.named_parameters(),
            model.named_buffers("p"),
            model.named_modules(),
            model.steps.named_children(),
        )
        assert model.get_parameter("list.2.weight") is model.get_submodule("steps.d").weight
        result = model.load_state_dict({"count": lib.ones(1), "other": lib.ones(1)}, strict=False)
        return list(model.state_dict()), [list(dict(each)) for each in members], list(dict.fromkeys(visited)), *result

    assert build(el) == build(torch)


def test_to_converts_in_place_and_reaches_compiled_functions():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval()
    weight, forward = model[0].weight, el.jit(lambda: model(el.ones(1, 2)))
    before = forward()
    assert model.double()[0].weight is weight and forward().dtype is el.float64
    assert [each.dtype for each in model.buffers()] == [el.float64, el.float64, el.int64]
    assert_close(forward(), before)
    with pytest.raises(TypeError, match="floating-point"):
        model.to(el.int32)
    with pytest.raises(TypeError, match="would not be trained"):
        model[0].weight = el.ones(2, 2)


def test_hooks_and_modes_reach_compiled_functions():
    class AlwaysEvaluating(nn.Dropout):
        def train(self, mode=True):
            return super().train(False)

    model = nn.Sequential(nn.ReLU(), AlwaysEvaluating())
    model[0].parent = model
    forward, x = el.jit(model.train()), el.tensor([-1.0, 2.0])
    with model[0].register_forward_pre_hook(lambda module, args: -args[0]):
        model.register_forward_hook(lambda module, args, result: result * 10)
        assert forward(x).tolist() == [10, 0]
    assert forward(x).tolist() == [0, 20] and "ReLU" in repr(model)


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
def test_a_parametrisation_can_be_removed(name):
    ours, theirs = both(lambda nn: getattr(nn.utils.parametrizations, name)(nn.Conv1d(2, 3, 2)).eval())
    plain = getattr(nn.utils, f"remove_{name}")(copy.deepcopy(ours))
    assert list(plain.state_dict()) == ["bias", "weight"]
    assert_close([ours.weight, plain.weight], [theirs.weight] * 2)


def test_spectral_norm_starts_from_a_good_estimate():
    el.manual_seed(0)
    layer = nn.utils.spectral_norm(nn.Linear(3, 4)).eval()
    assert abs(np.linalg.norm(layer.weight.numpy(), 2) - 1) < 0.01


def test_max_norm_scales_only_the_rows_that_are_read():
    table = el.tensor([[3.0, 4.0], [0.3, 0.4], [6.0, 8.0]])
    assert_close(F.embedding(el.tensor([0, 1, 0]), table, max_norm=1.0), np.array([[0.6, 0.8], [0.3, 0.4], [0.6, 0.8]]))
    assert_close(table, np.array([[0.6, 0.8], [0.3, 0.4], [6, 8]]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uniform_", {"a": -1, "b": 3}),
        ("normal_", {"mean": 1, "std": 2}),
        ("trunc_normal_", {"std": 0.5, "a": -0.25, "b": 2}),
        ("trunc_normal_", {"std": 0.02}),
        ("xavier_uniform_", {"gain": 2}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": math.sqrt(5)}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
        ("orthogonal_", {"gain": 2}),
    ],
)
def test_initialisers_have_the_distributions_of_pytorch(name, options):
    el.manual_seed(0), torch.manual_seed(0)
    found, wanted = (getattr(lib.nn.init, name)(lib.zeros(100, 100, 4), **options).numpy() for lib in (el, torch))
    levels = np.linspace(0.02, 0.98, 25)
    assert np.abs(np.quantile(found, levels) - np.quantile(wanted, levels)).max() < 0.06 * wanted.std()


def test_structured_initialisers():
    for shape in ((3, 5), (5, 3)):
        q = nn.init.orthogonal_(el.zeros(shape)).numpy()
        assert_close(q @ q.T if shape[0] == 3 else q.T @ q, np.eye(3))
    assert_close(nn.init.dirac_(el.ones(4, 3, 3, 2), 2), torch.nn.init.dirac_(torch.ones(4, 3, 3, 2), 2), 0)
    assert_close(nn.init.eye_(el.ones(2, 3)), np.eye(2, 3), 0)
    assert (nn.init.sparse_(el.zeros(10, 4), 0.25) == 0).sum(0).tolist() == [3] * 4
    far = nn.init.trunc_normal_(el.zeros(100, 100, 4), a=10, b=20).numpy()
    assert far.min() >= 10 and abs(far.mean() - 10.0981) < 0.003
