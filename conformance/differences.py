"""The samples on which einloom differs from PyTorch on purpose. docs/pytorch-differences.md gives each reason."""

import torch


class WrongGradient(AssertionError):
    pass


class NotRefused(AssertionError):
    pass


def _has_a_number(sample):
    return any(isinstance(each, int) for each in (sample.input, *sample.args[:1]))


def _repeats_an_index(sample, rank):
    rows = sample.args[0].flatten(-rank).flatten(0, -2)
    return any(len(torch.unique(row)) < len(row) for row in rows)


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
    overwrites = entry == "as_strided_scatter" or (
        entry.endswith(("unpool2d", "unpool3d")) and _repeats_an_index(sample, int(entry[-2]))
    )
    if isinstance(error, WrongGradient) and overwrites:
        return "Overwritten elements"
    return "No channels" if entry == "nn.functional.batch_norm" and sample.input.shape == (0,) else None
