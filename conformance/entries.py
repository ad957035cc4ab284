"""Which of PyTorch's OpInfo entries einloom is held to, and what answers to each."""

import csv
from collections import defaultdict
from functools import cache
from pathlib import Path

import einloom as el
import einloom.nn.functional as F

with (Path(__file__).parent / "operators.tsv").open() as _file:
    OPERATORS = list(csv.DictReader(_file, delimiter="\t"))

# For each entry, the ATen operators whose calls are replayed while PyTorch runs its samples.
ATEN = defaultdict(set)
KINDS = ("sparse", "quant", "nested", "layout")  # tests/test_aten_kinds.py runs these, and their OpInfo entries
for _row in OPERATORS:
    for _entry in set(_row["opinfo"].split(",")) - {"-"} if _row["family"] not in KINDS else ():
        ATEN[_entry].add(_row["operator"])

EVERYDAY = """
    acos acosh addcdiv addcmul argsort as_strided asin asinh atan atan2 atanh bincount cat copysign cosh cummax cumprod
    cumsum erfc exp2 fmax fmin frac gather hypot index_add index_copy index_select lerp log10 logcumsumexp logit
    masked_select nan_to_num nonzero scatter scatter_add sinh sort split take tan tile topk tril triu xlogy
""".split()  # noqa: SIM905
EVERYDAY += """
    argwhere atleast_1d atleast_2d atleast_3d baddbmm broadcast_tensors bucketize column_stack count_nonzero
    cross diag diag_embed diff dstack expand_as fliplr flipud hstack inner isclose kron meshgrid.list_of_tensors
    meshgrid.variadic_tensors new_full new_ones new_zeros ravel reshape_as searchsorted take_along_dim tensor_split
    tensordot trace view_as vstack aminmax deg2rad isin kthvalue nanmean nanmedian nansum quantile rad2deg
    round.decimals_3 round.decimals_neg_3 signbit tril_indices triu_indices
""".split()  # noqa: SIM905
EVERYDAY += [
    f"nn.functional.{name}"
    for name in """
    adaptive_avg_pool1d adaptive_max_pool1d avg_pool1d binary_cross_entropy binary_cross_entropy_with_logits gelu
    group_norm hardshrink interpolate.area kl_div l1_loss layer_norm linear mish mse_loss normalize prelu relu6
    rms_norm selu silu softsign threshold
    """.split()  # noqa: SIM905
]
ENTRIES = sorted([*ATEN, *EVERYDAY])

# Entries whose values are random: only shapes and dtypes are compared here, and tests/test_samplers.py does the rest.
RANDOM = {"randint", "randint_like", "randn", "randn_like"}


def _batch_norm_legit(input, weight, bias, *rest):
    return el.native_batch_norm(input, weight, bias, *[None, None][: 5 - len(rest)], *rest)


def _pool_backward(input, *args, **kwargs):
    kwargs |= {"return_indices": True}
    values, indices = F.max_pool2d(input, *args, **kwargs)
    settings = [kwargs[name] for name in ("kernel_size", "stride", "padding", "dilation", "ceil_mode")]
    return el.aten.max_pool2d_with_indices_backward(el.ones_like(values), input, *settings, indices)


SPELLED = {
    "_native_batch_norm_legit": _batch_norm_legit,
    "_upsample_bilinear2d_aa": el.aten._upsample_bilinear2d_aa,
    "max_pool2d_with_indices_backward": _pool_backward,
    "nn.functional.upsample_bilinear": lambda *args, **kwargs: F.interpolate(
        *args, **kwargs, mode="bilinear", align_corners=True
    ),
    "nn.functional.upsample_nearest": F.interpolate,
    "where": el.Tensor.where,
    "slice": lambda x, dim=0, start=None, end=None, step=1: x[(*[slice(None)] * dim, slice(start, end, step))],
}


@cache
def op_info(entry):
    from torch.testing._internal.common_methods_invocations import op_db

    return next(info for info in op_db if info.full_name == entry)


def public(entry):
    name = op_info(entry).name
    if name in SPELLED:
        return SPELLED[name]
    if name.startswith("nn.functional."):
        return getattr(F, name.rpartition(".")[2])
    return getattr(el.Tensor if name in ("double", "to") or not hasattr(el, name) else el, name)
