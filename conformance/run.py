"""Runs one entry: its samples through the public function, forward and gradient, the ATen calls that PyTorch makes
for them through `einloom.aten`, and its error inputs."""

import warnings
from contextlib import ExitStack
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import einloom as el
from conformance.bridge import compare, device, flat, to_einloom, to_torch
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
    found = public(entry)(*ours[0], **ours[1])
    compare(found, wanted, values)
    for place in {each.device for each in flat(ours) if isinstance(each, el.Tensor)}:
        assert all(each.device == place for each in flat(found) if each is not None), f"a result is not on {place}"
    # Without autograd, the operators that PyTorch composes from others reach the replay too.
    with torch.inference_mode(), Replay(ATEN.get(entry, ()), values):
        info.op(*tree_map_only(torch.Tensor, torch.Tensor.detach, arguments), **options)
    if weights:
        _check_gradient(entry, given, wanted, weights, gradients)


def check_error(entry, sample):
    try:
        public(entry)(*to_einloom((sample.input, *sample.args)), **to_einloom(_options(sample.kwargs)))
        if device.get() != "cpu":
            el.cuda.synchronize()
    except REFUSALS:
        return
    raise NotRefused("no error was raised")


def check_transforms(entry, sample):
    """The first operand under `jit`, `vmap` and `jvp`, against the eager call and its `vjp`."""
    if not isinstance(sample.input, torch.Tensor) or _is_random(entry, sample):
        return
    x = to_einloom(sample.input.contiguous())
    args, options = to_einloom((sample.args, _options(sample.kwargs)))

    def traced(x):
        copies = tree.map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, el.Tensor) else leaf, (args, options))
        return flat(public(entry)(x.clone(), *copies[0], **copies[1]))

    wanted = [to_torch(each) for each in traced(x)]
    try:
        compare(el.jit(traced)(x), wanted)
    except el.TraceError as error:
        assert "depends on the data" in str(error) or "other memory" in str(error), error
        return
    if "batch_norm" not in entry:  # which writes its running statistics
        compare(el.vmap(traced)(el.stack([x, x])), [torch.stack([each, each]) for each in wanted])
    if x.is_floating_point() and wanted and wanted[0].is_floating_point():
        direction, (result, pullback) = el.ones_like(x), el.vjp(lambda x: traced(x)[0], x)
        forward = el.jvp(lambda x: traced(x)[0], (x,), (direction,))[1].double().sum()
        compare(forward, to_torch(pullback(el.ones_like(result))[0].double().sum()), tolerance=1e-2)


def checks(entry, dtype, strided, transforms):
    """Each sample and error input, with the message that PyTorch gives for it and the function that checks it."""
    info = op_info(entry)
    supported = info.supported_dtypes("cpu")
    chosen = getattr(torch, dtype) if dtype else torch.float32 if torch.float32 in supported else torch.int64
    torch.manual_seed(0)
    varies = info.supports_autograd and chosen in (torch.float32, torch.float64)
    for sample in info.sample_inputs("cpu", chosen, requires_grad=varies) if chosen in supported else ():
        sample = sample.noncontiguous() if strided and not entry.startswith("as_strided") else sample
        yield sample, None, partial(check_sample, entry, sample)
        if transforms:
            yield sample, None, partial(check_transforms, entry, sample)
    for error in info.error_inputs("cpu") if info.error_inputs_func and not dtype else ():
        yield error.sample_input, str(error.error_regex), partial(check_error, entry, error.sample_input)


def run(entry, choose=list, dtype=None, strided=False, transforms=False, on="cpu"):
    """The number of checks that passed, the number that differ on purpose, and the failures."""
    passed, excused, failures = 0, 0, []
    with warnings.catch_warnings(action="ignore"), ExitStack() as undo:
        undo.callback(device.reset, device.set(on))
        for sample, message, check in choose(list(checks(entry, dtype, strided, transforms))):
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
