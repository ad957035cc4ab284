"""What a new user meets first: the command line, printing, copying, NumPy, plots and an editor."""

import copy
import inspect
import io
import pickle

import jedi
import numpy as np
import pytest
from checks import python
from matplotlib.figure import Figure

import einloom as el

EDITOR = jedi.InterpreterEnvironment()
SPARSE_ONLY = {"coalesce", "resize_as_sparse_", "sparse_resize_", "sparse_resize_and_clear_"}  # errors on a `Tensor`


def test_the_module_prints_what_it_will_run_on(tmp_path):
    title, *lines = python("-m", "einloom", EINLOOM_CACHE_DIR=str(tmp_path)).splitlines()
    facts = dict(line.split(": ", 1) for line in lines)
    assert title.startswith(f"einloom {el.__version__}") and list(facts) == [
        "CPU target",
        "threads",
        "GPU",
        "kernel cache",
    ]
    assert (int(facts["threads"]), facts["kernel cache"]) == (el.runtime.threads.available_cpus(), str(tmp_path))


def test_a_large_tensor_prints_its_corners():
    assert repr(el.arange(5000)) == "tensor([   0,    1,    2, ..., 4997, 4998, 4999])"
    assert repr(el.ones(1, 1, dtype=el.half).expand(2, 2**50)) == (
        "tensor([[1., 1., 1., ..., 1., 1., 1.],\n        [1., 1., 1., ..., 1., 1., 1.]], dtype=einloom.float16)"
    )


@pytest.mark.parametrize("clone", [lambda x: pickle.loads(pickle.dumps(x)), copy.copy, copy.deepcopy])
def test_every_kind_of_tensor_pickles_and_copies(clone):
    x = el.arange(6.0).view(2, 3)
    dense = [x.T[::-1], x[:0], x[0, 0], x > 2, x.to(el.uint64), x.rename("a", "b"), el.nn.Linear(2, 2).weight]
    quantised, nested = el.quantize_per_tensor(x, 0.5, 0, el.qint8), el.nested.nested_tensor([x, x[:1]])
    for each in [*dense, x.to_sparse(), x.to_sparse_csr(), x.to_blocked(), quantised, nested]:
        assert (type(clone(each)), repr(clone(each))) == (type(each), repr(each))


def test_numpy_computes_with_tensors():
    x, array = el.tensor([1.0, np.nan]), np.ones(2, np.float32)
    assert np.shares_memory(np.asarray(x), x.numpy()) and np.asarray(x, np.float64).dtype == np.float64
    assert np.isnan(x).tolist() == [False, True] and np.array([x, x]).shape == (2, 2)
    for result in (array - x, array @ x, array < x, np.float32(2) ** x):
        assert type(result) is el.Tensor
    assert np.sum(x[:1]) == np.mean(x[:1]) == 1 and np.max(x[None], axis=0).shape == np.shape(x) == (2,)
    array += x
    assert type(array) is np.ndarray and array[0] == 2
    assert el.grad(lambda x: (np.float32(3) - x).sum())(x).tolist() == [-1, -1]
    with pytest.raises(el.TraceError, match=r"numpy\.exp"):
        el.grad(lambda x: np.exp(x).sum() + x.sum())(x)
    with pytest.raises(el.TraceError, match=r"numpy\.dot"):
        el.grad(lambda x: np.dot(x, array) + x.sum())(x)


def test_matplotlib_draws_tensors():
    figure, x = Figure(), el.arange(12.0)
    axes = figure.subplots()
    (line,) = axes.plot(x, x * x)
    axes.scatter(x, x, c=x), axes.bar(x, x), axes.hist(x), axes.plot(list(x)), axes.axhline(x.mean())
    image = axes.imshow(x.view(3, 4).T)
    axes.set_xlim(x.min(), x.max())
    figure.savefig(io.BytesIO(), dpi=10)
    assert (line.get_ydata()[-1], image.get_array()[1, 2], axes.get_xlim()) == (121, 9, (0, 11))


def editor(text):
    return jedi.Script(f"import einloom as el; x = el.ones(1); layer = el.nn.Module()\n{text}", environment=EDITOR)


@pytest.mark.parametrize(
    "path", ["el", "x", "layer", "el.nn", "el.nn.functional", "el.nn.init", "el.optim", "el.optim.lr_scheduler"]
)
def test_an_editor_completes_every_public_name_and_shows_its_docstring(path):
    owner = eval(path, {"el": el, "x": el.Tensor, "layer": el.nn.Module})
    names = getattr(owner, "__all__", None) or [name for name in dir(owner) if not name.startswith("_")]
    assert {*names} <= {completion.name for completion in editor(f"{path}.").complete()}
    functions = [name for name in names if callable(getattr(owner, name)) and name not in SPARSE_ONLY]
    for start in range(0, len(functions), 50):  # Jedi gives up on a script that needs too many inferences
        some = functions[start : start + 50]
        script = editor("\n".join(f"{path}.{name}" for name in some))
        for line, name in enumerate(some, 2):
            shown, value = script.infer(line)[0].docstring(raw=True), getattr(owner, name)
            assert shown and shown.splitlines()[0] in inspect.getdoc(getattr(value, "func", value)), name


def test_an_editor_shows_the_arguments_of_derived_operators():
    for text, last in {"el.nn.functional.conv2d(": "groups", "x.clamp_(": "max", "el.clip(": "max"}.items():
        assert editor(text).get_signatures()[0].params[-1].name == last
    assert list(inspect.signature(el.nn.LeakyReLU).parameters) == ["negative_slope", "inplace"]
