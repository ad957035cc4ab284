"""PyTorch's other spellings. `make conformance` covers those that have samples there."""

import pytest
import torch

import einloom as el

CASES = [
    "lib.equal(x, x.clone()), lib.equal(x, x + 1), lib.equal(x, x[None]), x[:0].equal(x[:0])",
    "lib.allclose(x, x + 1e-9), x.allclose(x + 1e-3), x.allclose(x / 0 * 0), (x / 0).allclose(x / 0, equal_nan=True)",
    "x.type_as(x.long()), x.byte(), x.char(), x.short(), x.clamp_min(2), x.clamp_max(2), x.clip(1, 3), x.data",
    "x.half().new_tensor([1, 2]), x.new_empty(0, 2, dtype=lib.int8), x.nbytes, x.nelement(), lib.numel(x)",
    "lib.is_tensor(x), lib.is_tensor(x.to_sparse()), lib.is_tensor(x.numpy()), lib.is_floating_point(x.int())",
    "lib.as_tensor([1, 2]), lib.as_tensor(x, dtype=lib.float64), lib.concatenate([x, x]), x.swapaxes(0, 1), lib.pi",
    "lib.searchsorted(x[1], lib.tensor([-lib.inf, 4, lib.nan])), lib.bucketize(4.5, x[1]), lib.bucketize(x, x[0, :0])",
    "1 in x, 7 in x, x.type(lib.int8), x.any(dim=[]), lib.max(x, other=x * 2 - 3), (x / 7).round(decimals=2)",
    "x.clone().unsqueeze_(0).squeeze_().t_(), x.clone().fill_diagonal_(9), x.clone().bernoulli_(1.0)",
    "lib.isin(x, lib.tensor([1, 4])), lib.isin(x, (lib.arange(99.0) - 9).sqrt() * 2, invert=True), lib.isin(2, x)",
    "(lib.nn.utils.rnn.pad_sequence([x, x[:1]], padding_side='left'), x.nan_to_num(None), x.clone().clip_(1, 3))",
    "((x - 1).sqrt().square().round().nanmedian(), *(x * (x / x)).nanmedian(1), x.nanmedian(0, True).values)",
    *(
        f"(info := lib.finfo(lib.{name})).bits, info.eps, info.max, info.min, info.tiny"
        for name in ("float16", "bfloat16", "float32", "float64")
    ),
    *(f"(info := lib.iinfo(lib.{name})).bits, info.max, info.min" for name in ("uint8", "int64")),
]


def described(value):
    return (str(value.dtype).split(".")[1], tuple(value.shape), value.tolist()) if hasattr(value, "shape") else value


@pytest.mark.parametrize("source", CASES)
def test_it_matches_pytorch(source):
    ours, theirs = (eval(source, {"lib": lib, "x": lib.arange(6.0).view(2, 3)}) for lib in (el, torch))
    assert [*map(described, ours)] == [*map(described, theirs)]


def test_every_method_with_a_trailing_underscore_is_an_in_place_form():
    methods = {name: each for name, each in vars(el.Tensor).items() if name[-1] == "_" and name[0] != "_"}
    assert len(methods) > 100 and not [name for name, each in methods.items() if each is vars(el.Tensor).get(name[:-1])]
