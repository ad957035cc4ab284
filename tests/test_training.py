"""Modules, optimisers and the demo."""

import copy
import gzip
import struct

import digits
import numpy as np
import pytest
import torch
from checks import assert_close, python
from emulator import emulated

import einloom as el
import einloom.nn.functional as F
from einloom import nn
from einloom.core import tree


def network(nn):
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True}),
        ("AdamW", {"betas": (0.8, 0.9), "maximize": True, "fused": False}),
        ("RMSprop", {"centered": True, "momentum": 0.5, "eps": 0.1}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    ],
)
@pytest.mark.parametrize("wrap", [lambda function: function, el.jit], ids=["eager", "jit"])
def test_training_follows_pytorch(name, settings, wrap, rng):
    torch.manual_seed(0)
    theirs, ours = network(torch.nn), network(nn)
    ours.load_state_dict(theirs.state_dict())
    reference, optimiser = (
        getattr(lib.optim, name)(m.parameters(), **settings) for lib, m in ((torch, theirs), (el, ours))
    )

    @wrap
    def step(x, labels):
        optimiser.step(el.grad(lambda model: F.cross_entropy(model(x), labels))(ours))

    for number in range(4):
        x, labels = rng.standard_normal((5, 1, 4, 4), np.float32), rng.integers(0, 3, 5)
        optimiser.param_groups[0]["lr"] = reference.param_groups[0]["lr"] = 0.1 / (number + 1)
        before = el.cache_info()
        step(x, labels)
        assert not number or el.cache_info() == before
        reference.zero_grad()
        torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(labels)).backward()
        reference.step()
    assert_close(ours.state_dict(), dict(theirs.state_dict()))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.5}),
        ("AdamW", {}),
        ("Adadelta", {"rho": 0.5, "weight_decay": 0.1}),
        ("Adamax", {"weight_decay": 0.1}),
        ("NAdam", {"weight_decay": 0.1, "momentum_decay": 0.5, "decoupled_weight_decay": True}),
        ("RAdam", {"betas": (0.8, 0.9), "weight_decay": 0.1}),
    ],
)
def test_an_optimiser_goes_on_from_the_state_of_pytorch(name, settings):
    weight, gradient = torch.ones(3), torch.tensor([1.0, -2, 3])
    weight.grad, reference = gradient, getattr(torch.optim, name)([weight], 0.1, **settings)
    reference.step()
    optimiser = getattr(el.optim, name)([ours := el.tensor(weight)])
    optimiser.load_state_dict(reference.state_dict())
    for _ in range(8):  # RAdam starts to adapt at its sixth step
        gradient += 0.7
        reference.step()
        optimiser.step([gradient])
    assert_close(ours, weight)


SCHEDULES = [
    "LambdaLR(o, [lambda n: np.cos(n / 10), lambda n: n])",
    "MultiplicativeLR(o, lambda n: 1 / (n + 1))",
    "StepLR(o, 3)",
    "MultiStepLR(o, [2, 5, 5], 0.5)",
    "PolynomialLR(o, 7, 2)",
    "CosineAnnealingLR(o, 4, 0.01)",
    "CosineAnnealingWarmRestarts(o, 2, 2, 0.01)",
    "OneCycleLR(o, [1, 2], 12)",
    "OneCycleLR(o, 1, epochs=4, steps_per_epoch=3, anneal_strategy='linear', three_phase=True)",
    "ChainedScheduler([ConstantLR(o, 0.5, 4), ExponentialLR(o, 0.9)])",
    "SequentialLR(o, [LinearLR(o, 0.1, total_iters=3), CosineAnnealingLR(o, 5), ConstantLR(o)], [3, 8])",
    "ReduceLROnPlateau(o, patience=1, cooldown=2, min_lr=[0.005, 0])",
]


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("source", SCHEDULES)
def test_a_schedule_follows_pytorch_across_a_checkpoint(source, tmp_path):
    def made(lib):
        optimiser = lib.optim.Adam([{"params": [lib.ones(1)], "lr": 0.3}, {"params": [lib.ones(1)]}], 0.1)
        return eval(source, vars(lib.optim.lr_scheduler) | {"o": optimiser, "np": np})

    ours, theirs = made(el), made(torch)
    for number in range(11):
        found, wanted = ([(g["lr"], *g["betas"]) for g in each.optimizer.param_groups] for each in (ours, theirs))
        assert_close(found, wanted, 1e-12)
        for each in (ours, theirs):
            each.step(*[max(3 - number, 1)] * ("Plateau" in source))
        if number == 4:
            el.save(ours.state_dict(), tmp_path / "schedule")
            (ours := made(el)).load_state_dict(el.load(tmp_path / "schedule"))


def test_warm_restarts_take_a_fractional_epoch():
    ours, theirs = (
        lib.optim.lr_scheduler.CosineAnnealingWarmRestarts(lib.optim.SGD([lib.ones(1)], 1.0), 2, 2)
        for lib in (el, torch)
    )
    theirs.optimizer.step()
    for epoch in (0.5, 2.25, 7.5):
        ours.step(epoch), theirs.step(epoch)
        assert_close(ours.get_last_lr(), theirs.get_last_lr(), 1e-12)


def test_a_resumed_run_has_the_same_bits_and_a_step_is_traced_once(tmp_path):
    def run(seed, steps, resume=None):
        el.manual_seed(seed)
        model, traces = nn.Sequential(nn.Linear(None, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)), []
        optimiser = el.optim.AdamW([{"params": model[:2].parameters()}, {"params": model[3].parameters(), "eps": 0.1}])
        parts = {"model": model, "optimiser": optimiser, "schedule": el.optim.lr_scheduler.OneCycleLR(optimiser, 1, 9)}

        @el.jit
        def step():
            traces.append(None)
            grads = el.grad(lambda model: model(el.randn(8, 3)).square().mean())(model)
            nn.utils.clip_grad_norm_(grads, 0.1)
            optimiser.step(grads)

        if resume:
            for name, part in parts.items():
                part.load_state_dict(resume[name])
            el.set_rng_state(resume["random"])
        for _ in range(steps):
            step()
            parts["schedule"].step()
        assert len(traces) == 1
        el.save({name: part.state_dict() for name, part in parts.items()} | {"random": el.get_rng_state()}, path)
        return el.load(path)

    path = tmp_path / "run"
    resumed, unbroken = (
        tree.map_leaves(lambda leaf: leaf.numpy().tobytes() if isinstance(leaf, el.Tensor) else leaf, state)
        for state in (run(1, 3, resume=run(0, 3)), run(0, 6))
    )
    assert resumed == unbroken


@pytest.mark.parametrize("norm_type", [2, float("inf")])
def test_clipping_follows_pytorch(norm_type, rng):
    arrays = [rng.standard_normal(shape, np.float32) for shape in ((3, 2), (4,), ())]
    ours, theirs = dict(enumerate(map(el.tensor, arrays))), list(map(torch.tensor, arrays))
    for each in theirs:
        each.grad = each.clone()
    for bound in (100.0, 1.0):
        totals = (lib.nn.utils.clip_grad_norm_(given, bound, norm_type) for lib, given in ((el, ours), (torch, theirs)))
        assert_close(*totals)
        assert_close(ours, [each.grad for each in theirs])
    nn.utils.clip_grad_value_(ours.values(), 0.2)
    assert_close(ours, [each.grad.clamp(-0.2, 0.2) for each in theirs])
    with pytest.raises(RuntimeError, match="not finite"):
        nn.utils.clip_grad_norm_([el.tensor(np.nan)], 1.0, norm_type, True)
    with pytest.raises(el.TraceError, match="not the parameters"):
        nn.utils.clip_grad_norm_(nn.Linear(1, 1).parameters(), 1.0)


def test_a_run_moves_to_a_gpu_and_back_through_a_checkpoint(tmp_path):
    def run(device):
        el.manual_seed(0)
        model = nn.Sequential(nn.Linear(None, 2), nn.BatchNorm1d(None)).to(device)
        optimiser, x = el.optim.Adam(model.parameters(), eps=0.1), el.arange(6.0).view(3, 2).to(device)

        def step():
            grads = el.grad(lambda model: (model(x) * x).sum())(model)
            nn.utils.clip_grad_norm_(grads, 1.0)
            optimiser.step(grads)

        el.jit(step)()
        el.save([model.state_dict(), optimiser.state_dict()["state"]], tmp_path / "run")
        assert {str(each.device) for each in tree.leaves(el.load(tmp_path / "run", device))} == {str(x.device)}
        return el.load(tmp_path / "run"), model.cpu().state_dict()

    with emulated():
        assert_close(run("cuda"), run("cpu"))


def test_frozen_parameters_have_no_gradient():
    model = nn.Sequential(nn.Embedding.from_pretrained(el.ones(2, 1)), nn.Linear(1, 1))
    gradient = el.jit(el.grad(lambda model: model(el.tensor([1])).sum()))
    assert list(gradient(model)) == list(gradient(copy.deepcopy(model))) == ["1.weight", "1.bias"]
    model.requires_grad_()[1].bias.requires_grad = False
    assert list(gradient(model)) == ["0.weight", "1.weight"]


def test_an_optimiser_refuses_what_does_not_fit():
    weight = el.ones(2)
    optimiser = el.optim.Adam([weight])
    with pytest.raises(ValueError, match="only once"):
        optimiser.add_param_group({"params": weight})
    with pytest.raises(ValueError, match="lr must not be negative"):
        optimiser.add_param_group({"params": el.ones(1), "lr": -1})
    with pytest.raises(TypeError, match="no setting 'momentum'"):
        el.optim.Adam([weight], momentum=0.9)
    before = optimiser.state_dict()
    with pytest.raises(ValueError, match=r"'exp_avg' of shape \(3,\)"):
        optimiser.load_state_dict({"state": {0: {"exp_avg": el.ones(3)}}, "param_groups": [{"params": [0], "lr": 5}]})
    assert optimiser.state_dict() == before
    with pytest.raises(el.TraceError, match="outside the compiled function"):
        el.jit(el.optim.lr_scheduler.StepLR(optimiser, 1).step)()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)]
        self.layers[1].weight = self.layers[0].weight
        self.layers[0].weight.fill_(3)
        self.gain = 1.0
        self.register_buffer("calls", el.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.layers[1](self.layers[0](x)).sum() * self.gain


def test_tied_weights_appear_once_and_attributes_are_never_stale():
    model, traces = Tied(), []
    gradient = el.jit(el.grad(lambda model: traces.append(None) or model(el.ones(1))))
    assert {name: each.item() for name, each in gradient(model).items()} == {"layers.0.weight": 6}
    model.gain = 2.0
    assert gradient(model)["layers.0.weight"].item() == 12 and len(traces) == 1 and model.calls.item() == 2
    model.layers[1].weight = nn.Parameter(el.ones(1, 1))
    assert [each.item() for each in gradient(model).values()] == [2, 6]
    assert list(copy.deepcopy(model).state_dict()) == ["calls", "layers.0.weight", "layers.1.weight"]


def test_a_parameter_that_two_modules_share_gets_the_sum_of_their_gradients():
    first, second = nn.Linear(1, 1, False), nn.Linear(1, 1, False)
    second.weight = nn.init.zeros_(first.weight)
    grads = el.grad(lambda a, b: (a(el.ones(1)) * 2 + b(el.ones(1)) * 3).sum(), (0, 1))(first, second)
    el.optim.SGD(first.parameters(), 1.0).step(grads[::-1])
    assert first.weight.item() == -5


def test_eval_reaches_a_compiled_function():
    model = nn.Sequential(nn.Dropout(0.5))
    forward = el.jit(model)
    assert set(forward(el.ones(100)).tolist()) == {0, 2}
    model.eval()
    assert set(forward(el.ones(100)).tolist()) == {1}


def test_an_optimiser_takes_gradients_for_its_own_parameters():
    model, other = network(nn), network(nn)
    head, before = el.optim.SGD(model[-1].parameters(), 1.0), copy.deepcopy(model.state_dict())
    grads = el.grad(lambda model: model(el.ones(1, 1, 4, 4)).sum())(model)
    head.step({name: each * 2 for name, each in grads.items()})
    assert_close([model[0].bias, model[-1].bias], [before["0.bias"], before["4.bias"] - 2])
    with pytest.raises(ValueError, match="none of these gradients"):
        el.optim.SGD(other.parameters()).step(grads)
    with pytest.raises(el.TraceError, match="value_and_grad"):
        head.step()


def test_a_state_that_does_not_fit_changes_nothing():
    model = nn.Linear(2, 2)
    before = model.weight.clone()
    with pytest.raises(ValueError, match="'bias' has shape"):
        model.load_state_dict({"weight": el.zeros(2, 2), "bias": el.zeros(3)})
    with pytest.raises(KeyError, match="missing"):
        model.load_state_dict({"weight": el.zeros(2, 2)})
    assert_close(model.weight, before, 0)


def test_the_demo_reaches_its_accuracy(tmp_path):
    last = python(digits.__file__, "--picture", tmp_path / "digits.png").splitlines()[-1]
    assert last.startswith("test accuracy: ") and float(last.split()[-1]) >= 0.97
    assert (tmp_path / "digits.png").stat().st_size > 1000


def test_the_demo_reads_idx_files(tmp_path):
    images, labels = np.arange(32, dtype=np.uint8).reshape(2, 4, 4), np.array([1, 0], ">i4")
    for name in ("train-images-idx3-ubyte.gz", "t10k-images.idx3-ubyte", "train-labels-idx1-ubyte", "test-labels.gz"):
        array, code = (images, 8) if "images" in name else (labels, 12)
        data = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith("gz") else data)
    assert_close(digits.load(tmp_path), [images, images, labels, labels], 0)
    (tmp_path / "train-labels-idx1-ubyte").write_bytes(data[:-1])
    with pytest.raises(ValueError, match="train-labels-idx1-ubyte should hold"):
        digits.load(tmp_path)
