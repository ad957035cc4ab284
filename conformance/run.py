"""Runs one entry: its samples through the public function, forward and gradient, the ATen calls that PyTorch makes
for them through `einloom.aten`, and its error inputs."""

import warnings
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import einloom as el
from conformance.bridge import compare, flat, to_einloom
from conformance.differences import NotRefused, WrongGradient, deliberate
from conformance.entries import ATEN, RANDOM, op_info, public
from einloom.core import tree

REFUSALS = (ValueError, TypeError, IndexError, OverflowError, ZeroDivisionError)
OPAQUE = {"log_sigmoid_forward": 1}  # how many results are not workspaces


class Replay(TorchDispatchMode):
    def __init__(self, names, values):
        super().__init__()
        self.names, self.values = names, values

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name.removesuffix("_") not in self.names:
            return func(*args, **kwargs)
        ours = getattr(getattr(el.aten, name), func._overloadname)
        found = ours(*to_einloom(args), **to_einloom(kwargs))
        wanted = func(*args, **kwargs)
        try:
            compare(flat(found)[: OPAQUE.get(name)], flat(wanted)[: OPAQUE.get(name)], self.values)
        except AssertionError as error:
            raise AssertionError(f"in aten.{name}: {error}") from None
        return wanted


def _is_random(entry, sample):
    unseeded = "fractional" in entry and "_random_samples" not in sample.kwargs
    return entry in RANDOM or unseeded or (entry.endswith("rrelu") and sample.kwargs.get("training"))


def _options(kwargs):
    return {key: value for key, value in kwargs.items() if key not in ("requires_grad", "layout")}


def _gradients(outputs, operands):
    """Fixed cotangents for `outputs`, and PyTorch's gradients for them."""
    weights = [torch.linspace(-1, 2, each.numel()).reshape(each.shape).to(each.dtype) for each in outputs]
    return weights, outputs and torch.autograd.grad(outputs, operands, weights, materialize_grads=True)


def _varying(tree):
    return [each for each in flat(tree) if getattr(each, "requires_grad", False)]


def _check_gradient(entry, given, wanted, weights, gradients):
    ours = to_einloom(given)
    variables = [mine for theirs, mine in zip(flat(given), flat(ours)) if _varying(theirs)]

    def total(*new):
        swap = dict(zip(map(id, variables), new))
        arguments, options = tree.map_leaves(lambda leaf: swap.get(id(leaf), leaf), ours)
        found = [
            mine for mine, theirs in zip(flat(public(entry)(*arguments, **options)), flat(wanted)) if _varying(theirs)
        ]
        return sum((each * to_einloom(weight)).sum() for each, weight in zip(found, weights))

    found = el.grad(total, range(len(variables)))(*variables)
    try:
        compare(found, gradients)
    except AssertionError:
        # PyTorch's float32 gradient may be the inexact one, so its float64 one decides.
        wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, given)
        exact = _gradients(_varying(op_info(entry).op(*wide[0], **wide[1])), _varying(given))[1]
        try:
            compare(found, exact)
        except AssertionError as error:
            raise WrongGradient(error) from None


def check_sample(entry, sample):
    info, values = op_info(entry), not _is_random(entry, sample)
    arguments, options = given = (sample.input, *sample.args), _options(sample.kwargs)
    ours = to_einloom(given)
    with Replay(ATEN.get(entry, ()), values):
        wanted = info.op(*arguments, **sample.kwargs)
        weights, gradients = _gradients(_varying(wanted) if values and _varying(given) else [], _varying(given))
    compare(public(entry)(*ours[0], **ours[1]), wanted, values)
    # Without autograd, the operators that PyTorch composes from others reach the replay too.
    with torch.inference_mode(), Replay(ATEN.get(entry, ()), values):
        info.op(*tree_map_only(torch.Tensor, torch.Tensor.detach, arguments), **options)
    if weights:
        _check_gradient(entry, given, wanted, weights, gradients)


def check_error(entry, sample):
    try:
        public(entry)(*to_einloom((sample.input, *sample.args)), **to_einloom(_options(sample.kwargs)))
    except REFUSALS:
        return
    raise NotRefused("no error was raised")


def checks(entry):
    """A description and a function for each sample and error input."""
    info = op_info(entry)
    dtype = torch.float32 if torch.float32 in info.supported_dtypes("cpu") else torch.int64
    torch.manual_seed(0)
    for sample in info.sample_inputs("cpu", dtype, requires_grad=info.supports_autograd and dtype.is_floating_point):
        yield sample, None, partial(check_sample, entry, sample)
    for error in info.error_inputs("cpu") if info.error_inputs_func else ():
        yield error.sample_input, str(error.error_regex), partial(check_error, entry, error.sample_input)


def run(entry, choose=list):
    """The number of checks that passed, the number that differ on purpose, and the failures."""
    passed, excused, failures = 0, 0, []
    with warnings.catch_warnings(action="ignore"):
        for sample, message, check in choose(list(checks(entry))):
            try:
                check()
                passed += 1
            except Exception as error:
                if deliberate(entry, sample, message, error):
                    excused += 1
                else:
                    text = " ".join(str(error).split())[:200]
                    what = f"error input {message!r}" if message is not None else "sample"
                    failures.append(f"{entry}: {type(error).__name__}: {text}\n    {what} {sample.summary()}")
    return passed, excused, failures
