"""Modules, optimisers and the demo."""

import copy
import gzip
import struct

import digits
import numpy as np
import pytest
import torch
from checks import assert_close, python

import einloom as el
import einloom.nn.functional as F
from einloom import nn


def network(nn):
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True}),
        ("AdamW", {"betas": (0.8, 0.9)}),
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
