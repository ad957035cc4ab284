"""The samples on which einloom differs from PyTorch on purpose. docs/pytorch-differences.md gives each reason."""

import torch
from torch.utils._pytree import tree_map_only

from conformance.bridge import compare, flat, to_einloom
from conformance.entries import op_info, public


class WrongGradient(AssertionError):
    pass


class NotRefused(AssertionError):
    pass


def _has_a_number(sample):
    return any(isinstance(each, int) for each in (sample.input, *sample.args[:1]))


def _repeats_an_index(sample, rank):
    rows = sample.args[0].flatten(-rank).flatten(0, -2)
    return any(len(torch.unique(row)) < len(row) for row in rows)


def _agrees(entry, sample, wanted):
    try:
        compare(public(entry)(*to_einloom((sample.input, *sample.args)), **to_einloom(sample.kwargs)), wanted)
    except AssertionError:
        return False
    return True


def _is_stable(entry, sample):
    """Whether einloom gives what PyTorch's stable sort does."""

    def stable(input, dim=-1, descending=False, stable=None):
        return torch.sort(input, dim=dim, descending=descending, stable=True)

    def best(input, k, dim=-1, largest=True, sorted=True):
        return [each.narrow(dim, 0, k) for each in stable(input, dim, largest)]

    wanted = (best if entry == "topk" else stable)(sample.input, *sample.args, **sample.kwargs)
    return _agrees(entry, sample, wanted[1] if entry == "argsort" else wanted)


def _is_rounded_once(entry, sample):
    """Whether einloom gives PyTorch's float64 result, rounded to a half type."""
    if getattr(sample.input, "dtype", None) not in (torch.float16, torch.bfloat16):
        return False
    given = (sample.input, *sample.args), sample.kwargs
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, given)
    exact = flat(op_info(entry).op(*args, **kwargs))
    return _agrees(entry, sample, [each.to(sample.input.dtype) if each.is_floating_point() else each for each in exact])


def deliberate(entry, sample, message, error):
    """The heading in the document that explains this failure, if there is one."""
    if isinstance(error, NotRefused):
        if message == "" and _has_a_number(sample):
            return "Numbers as operands"
        if "dtype" in message or (".conv" in entry and "should be the same" in message):
            return "Mixed dtypes"
        if "out" in sample.kwargs and ("single memory location" in message or "unsupported operation" in message):
            return "Overlap with `out`"
        if "non-batch dimensions to have positive length" in message and not sample.input.shape[0]:
            return "No channels"
    if type(error) is AssertionError and "Not equal to tolerance" in str(error) and _is_rounded_once(entry, sample):
        return "Half precision"
    if type(error) is AssertionError and entry in ("sort", "argsort", "topk") and _is_stable(entry, sample):
        return "Ties"
    overwrites = entry == "as_strided_scatter" or (
        entry.endswith(("unpool2d", "unpool3d")) and _repeats_an_index(sample, int(entry[-2]))
    )
    if isinstance(error, WrongGradient) and overwrites:
        return "Overwritten elements"
    return "No channels" if entry == "nn.functional.batch_norm" and sample.input.shape == (0,) else None
