"""Runs PyTorch's OpInfo samples through the `torch.compile` backend, forward and backward, against eager PyTorch."""

import argparse
import logging
import sys
import warnings
from collections import Counter

import torch
from torch._functorch.aot_autograd import aot_function, make_boxed_func
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from einloom.interop.backend import Compiled, decompositions

# Their values are arbitrary, or are drawn from other streams.
UNCOMPARED = ("empty", "rand", "dropout", "bernoulli", "multinomial", "normal", "uniform", "rrelu", "resize")


def _outcome(function, tensors):
    """The results and the gradients."""
    tensors = [each.detach().clone().requires_grad_(each.requires_grad) for each in tensors]
    torch.manual_seed(0)
    results = [each for each in tree_leaves(function(*tensors)) if torch.is_tensor(each)]
    outputs, inputs = ([each for each in group if each.requires_grad] for group in (results, tensors))
    weights = [torch.linspace(-1, 2, each.numel()).view(each.shape).to(each.dtype) for each in outputs]
    return results, torch.autograd.grad(outputs, inputs, weights, materialize_grads=True) if outputs else ()


def check(info, sample):
    """Raises if the backend differs from eager PyTorch. Returns False if PyTorch's own tracing fails or differs."""
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))

    def function(*tensors):
        supply = iter(tensors)
        args, kwargs = tree_unflatten([next(supply) if torch.is_tensor(each) else each for each in leaves], structure)
        return info.op(*args, **kwargs)

    def agrees(compiler):
        found = _outcome(aot_function(function, compiler, decompositions=decompositions()), tensors)
        tolerance = 3e-2 if any(each.itemsize == 2 and each.is_floating_point() for each in tensors) else 1e-3
        if any(word in info.name for word in UNCOMPARED):
            assert [(each.shape, each.dtype) for each in found[0]] == [(each.shape, each.dtype) for each in wanted[0]]
        else:
            torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)

    tensors = list(filter(torch.is_tensor, leaves))
    try:
        wanted = _outcome(function, tensors)
        agrees(Compiled)
    except Exception:
        try:
            wanted = _outcome(function, tensors)
            agrees(lambda module, examples: make_boxed_func(module))
        except Exception:
            return False
        raise
    return True


def main():
    parser = argparse.ArgumentParser(prog="python -m conformance.backend", description=__doc__)
    parser.add_argument("names", nargs="*", help="parts of entries' names")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--samples", type=int, default=4, help="how many of each entry's, evenly spaced")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("torch").setLevel(logging.CRITICAL)
    dtype, totals = getattr(torch, options.dtype), Counter()
    for info in op_db:
        if dtype not in info.supported_dtypes("cpu") or not any(n in info.full_name for n in options.names or [""]):
            continue
        torch.manual_seed(0)
        varies = info.supports_autograd and dtype.is_floating_point
        samples = list(info.sample_inputs("cpu", dtype, requires_grad=varies))
        for sample in samples[:: -max(len(samples) // options.samples, 1)][: options.samples]:
            try:
                totals["passed" if check(info, sample) else "untraceable"] += 1
            except Exception as error:
                totals["failed"] += 1
                text = " ".join(str(error).split())[:200]
                print(f"{info.full_name}: {type(error).__name__}: {text}\n    {sample.summary()}", flush=True)
    print("{passed} passed, {failed} failed, {untraceable} that PyTorch cannot trace to its result".format_map(totals))
    sys.exit(bool(totals["failed"]))


if __name__ == "__main__":
    main()
