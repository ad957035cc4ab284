"""Each ATen operator on sparse, quantised, nested and blocked tensors, against PyTorch's."""

import numpy as np
import pytest
import torch

import einloom as el
from conformance.bridge import compare, flat
from conformance.entries import KINDS, OPERATORS, op_info

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
aten = torch.ops.aten


def ours(value):
    if isinstance(value, list | tuple):
        return type(value)(map(ours, value)) if not isinstance(value, torch.Size) else tuple(value)
    if isinstance(value, dict):
        return {key: ours(each) for key, each in value.items()}
    if isinstance(value, torch.dtype | torch.layout):
        return getattr(el, str(value).removeprefix("torch."))
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach()
    if value.is_nested:
        return el.nested.nested_tensor(ours(value.unbind()))
    if value.is_mkldnn:
        return ours(value.to_dense()).to_blocked()
    if value.is_quantized and value.qscheme() == torch.per_tensor_affine:
        return el.aten._make_per_tensor_quantized_tensor(value.int_repr(), value.q_scale(), value.q_zero_point())
    if value.is_quantized:
        grid = value.q_per_channel_scales(), value.q_per_channel_zero_points(), value.q_per_channel_axis()
        return el.aten._make_per_channel_quantized_tensor(value.int_repr(), *grid)
    if value.is_sparse:
        parts = ours((value._indices(), value._values()))
        return el.sparse_coo_tensor(*parts, value.shape, is_coalesced=value.is_coalesced())
    if value.is_sparse_csr:
        return el.sparse_csr_tensor(*ours((value.crow_indices(), value.col_indices(), value.values())), value.shape)
    return el.tensor(value)


def parts(value):
    """The dense tensors and plain values that describe a result in either library."""
    if value is None:
        return []
    if value.is_nested:
        return list(value.unbind())
    if value.is_mkldnn:
        return ["blocked", value.to_dense()]
    if value.is_quantized:
        return [value.int_repr(), value.dequantize()]
    if str(value.layout).endswith("strided"):
        return [value]
    stored = value.coalesce() if value.is_sparse else value.to_sparse().coalesce()
    return [str(value.layout).rpartition(".")[2], str(tuple(value.shape)), stored.indices(), stored.values()]


def same(found, wanted):
    found, wanted = ([part for each in flat(side) for part in parts(each)] for side in (found, wanted))
    assert [each for each in found if isinstance(each, str)] == [each for each in wanted if isinstance(each, str)]
    compare(*([each for each in side if not isinstance(each, str)] for side in (found, wanted)), tolerance=1e-5)


def coo(*shape, dense=0, count=9):
    """Uncoalesced, with repeated entries."""
    sizes = shape[: len(shape) - dense]
    indices = torch.stack([torch.randint(size, (count,)) for size in sizes]).repeat(1, 2)[:, : count + 3]
    return torch.sparse_coo_tensor(indices, torch.randn(count + 3, *shape[len(sizes) :]), shape)


def csr(*shape):
    return coo(*shape).coalesce().to_sparse_csr()


def softmaxes():
    return [(x, dim) for x in (coo(4, 5), coo(3, 2, 4, 2, dense=1), coo(7)) for dim in range(x.ndim)]


def softmax_backwards(forward):
    return [(y * 3 + y * y, y, dim, x) for x, dim in softmaxes() for y in [forward(x.coalesce(), dim)]]


def sum_dims():
    return [(coo(3, 4, 2, 2, dense=1), dims) for dims in ([0], [1, 3], [3], [0, 1, 2], [-2, 0], [0, 1, 2, 3])]


def observers():
    def state(count):
        return [torch.full([count], value) for value in (np.inf, -np.inf, 1.0)] + [
            torch.zeros(count, dtype=torch.int32)
        ]

    def flags(*values):
        return [torch.tensor([value]) for value in values]

    seen = [torch.tensor([-1.0]), torch.tensor([2.0]), *state(1)[2:]]
    return [
        *(
            (randn(3, 8), *flags(1, 1), *state(3 if rows else 1), 0.1, -128, 127, 0, rows, even)
            for rows in (False, True)
            for even in (False, True)
        ),
        *(
            (randn(3, 8), *flags(*on), *(each.clone() for each in seen), 0.1, 0, 255, 0)
            for on in ((1, 1), (0, 1), (1, 0))
        ),
    ]


def channels(dtype=torch.int64):
    return torch.rand(3) / 20 + 0.01, torch.tensor([0, 5, 100], dtype=dtype)


def per_channel():
    return torch.quantize_per_channel(randn(4, 3), *channels(), 1, torch.qint8)


def compressed():
    x = csr(4, 6)
    return x.crow_indices(), x.col_indices(), x.values()


def ragged():
    return torch.nested.nested_tensor([randn(2, 6), randn(5, 6), randn(1, 6)])


randn, tensor = torch.randn, torch.tensor
COO = {"layout": torch.sparse_coo, "dtype": torch.float32}
TRIPLE = tensor([[0, 2, 0], [1, 1, 1]]), tensor([1.0, 2, 3])
CASES = {
    "_coalesce": lambda: [(coo(4, 5),), (coo(3, 4, 2, dense=1),), (coo(1 << 30, 1 << 30),)],
    "_coalesced": lambda: [(coo(4, 5).coalesce(), flag) for flag in (True, False)],
    "copy_sparse_to_sparse": lambda: [(coo(4, 5), coo(4, 5, count=4))],
    "hspmm": lambda: [(coo(20, 5), randn(5, 3))],
    "native_norm": lambda: [(coo(4, 5),), (coo(4, 5), 1), (coo(4, 5, 2, dense=1), 3, [], False, None)],
    "resize_as_sparse": lambda: [(coo(4, 5), coo(6, 7))],
    "_sparse_addmm": lambda: [(randn(4, 3), x, randn(5, 3), {"beta": 2, "alpha": -1}) for x in (coo(4, 5), csr(4, 5))],
    "sparse_coo_tensor": lambda: [TRIPLE, (*TRIPLE, [4, 5]), ([2, 3], COO)],
    "_sparse_coo_tensor_unsafe": lambda: [(*TRIPLE, [4, 5])],
    "_sparse_coo_tensor_with_dims": lambda: [(2, 1, [3, 4, 5], COO)],
    "_sparse_coo_tensor_with_dims_and_tensors": lambda: [(2, 0, [3, 4], *TRIPLE, COO)],
    "_sparse_csr_prod": lambda: [(csr(9, 7), dims, True) for dims in ([0], [1])],
    "_sparse_csr_sum": lambda: [(csr(9, 7), dims, True) for dims in ([0], [1], [0, 1])],
    "sparse_csr_tensor": lambda: [(*compressed(), *size, {"layout": torch.sparse_csr}) for size in ((), ([4, 9],))],
    "_sparse_csr_tensor_unsafe": lambda: [(*compressed(), [4, 6], {"layout": torch.sparse_csr})],
    "_sparse_log_softmax": softmaxes,
    "_sparse_log_softmax_backward_data": lambda: softmax_backwards(aten._sparse_log_softmax),
    "sparse_mask": lambda: [
        (randn(x.shape), x) for x in (coo(4, 5).coalesce(), csr(4, 5), coo(4, 3, dense=1).coalesce())
    ],
    "sparse_resize": lambda: [(coo(4, 5), [6, 7], 2, 0)],
    "sparse_resize_and_clear": lambda: [(coo(4, 5), [2, 3, 4], 2, 1)],
    "sparse_sampled_addmm": lambda: [(csr(4, 5), randn(4, 19), randn(19, 5), {"beta": 0.5, "alpha": 2})],
    "_sparse_softmax": softmaxes,
    "_sparse_softmax_backward_data": lambda: softmax_backwards(aten._sparse_softmax),
    "_sparse_sparse_matmul": lambda: [(coo(4, 5), coo(5, 6)), (coo(70, 50, count=300), coo(50, 9000, count=2000))],
    "_sparse_sum": lambda: [(coo(4, 5),), *sum_dims()],
    "_sparse_sum_backward": lambda: [(aten._sparse_sum(x, dims) * 2, x, dims) for x, dims in sum_dims()[:5]],
    "_spdiags": lambda: [(randn(3, 4), tensor([0, -1, 2]), [4, 5], layout) for layout in (None, torch.sparse_csr)],
    "_to_dense": lambda: [(coo(4, 5),), (csr(4, 5),), (coo(3, 4, dense=1),)],
    "to_dense_backward": lambda: [
        (randn(4, 5), coo(4, 5)),
        (randn(4, 5), coo(4, 5), False),
        (randn(2, 2), randn(2, 2).to_mkldnn()),
    ],
    "_validate_sparse_coo_tensor_args": lambda: [(*TRIPLE, [3, 2])],
    "_validate_sparse_csr_tensor_args": lambda: [(*compressed(), [4, 6])],
    "dequantize": lambda: [(per_channel(),), (torch.quantize_per_tensor(randn(9), 0.1, 3, torch.quint8),)],
    "_fake_quantize_learnable_per_channel_affine": lambda: [(randn(4, 3), *channels(torch.float32), 1, 0, 127)],
    "_fake_quantize_learnable_per_tensor_affine": lambda: [(randn(40), tensor([0.01]), tensor([3.4]), 0, 127)],
    "fake_quantize_per_channel_affine_cachemask": lambda: [
        (randn(40, 3), *channels(d), 1, 0, 127) for d in (torch.int32, torch.float32)
    ],
    "fake_quantize_per_tensor_affine_cachemask": lambda: [(randn(99), 0.01, 3, -128, 127)],
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": lambda: [
        (randn(99), tensor([0.01]), tensor([3], dtype=torch.int32), tensor([on]), 0, 255) for on in (0, 1)
    ],
    "_fused_moving_avg_obs_fq_helper": observers,
    "_fused_moving_avg_obs_fq_helper_functional": observers,
    "int_repr": lambda: [(per_channel(),)],
    "_make_per_channel_quantized_tensor": lambda: [(torch.randint(99, (3, 2), dtype=torch.uint8), *channels(), 0)],
    "_make_per_tensor_quantized_tensor": lambda: [(torch.randint(99, (5,), dtype=torch.int8), 0.3, -2)],
    "q_per_channel_scales": lambda: [(per_channel(),)],
    "q_per_channel_zero_points": lambda: [(per_channel(),)],
    "quantize_per_channel": lambda: [
        (randn(5000, 3) * 3, *channels(d), 1, q) for d, q in ((torch.int64, torch.qint8), (torch.float32, torch.quint8))
    ],
    "quantize_per_tensor": lambda: [
        *(
            (torch.cat([randn(20000) * 9, torch.arange(-300, 300) * 0.05]), 0.1, 3, q)
            for q in (torch.qint8, torch.quint8)
        ),
        (randn(9) * 1e4, 0.1, 3, torch.qint32),
        (randn(9), tensor(0.1), tensor(3), torch.qint8),
        ([randn(9), randn(2)], tensor([0.1, 0.2]), tensor([3, 4]), torch.qint8),
    ],
    "quantize_per_tensor_dynamic": lambda: [
        (x, q, narrow)
        for x in (randn(999), torch.rand(99) + 1, torch.zeros(3), randn(9) * 1e-4)
        for q in (torch.qint8, torch.quint8)
        for narrow in (False, True)
    ],
    "_nested_from_padded": lambda: [
        (randn(2, 4, 6), tensor([[2, 6], [4, 6]])),
        (randn(2, 3, 4, 2), tensor([[2, 6], [4, 6]]), True),
    ],
    "_nested_from_padded_and_nested_example": lambda: [(randn(3, 5, 6), ragged())],
    "_nested_tensor_from_mask": lambda: [(randn(2, 3, 4), tensor([[True, True, False], [True, False, False]]))],
    "_nested_tensor_size": lambda: [(ragged(),)],
    "_nested_tensor_strides": lambda: [(ragged(),)],
    "mkldnn_reorder_conv2d_weight": lambda: [(randn(4, 3, 3, 3).to_mkldnn(), [1, 1])],
    "mkldnn_reorder_conv3d_weight": lambda: [(randn(4, 3, 2, 3, 3).to_mkldnn(),)],
    "_mkldnn_reshape": lambda: [(randn(4, 6).to_mkldnn(), [3, -1])],
    "_mkldnn_transpose": lambda: [(randn(4, 6).to_mkldnn(), 0, 1)],
    "to_mkldnn": lambda: [(randn(4, 6),)],
}


@pytest.mark.parametrize("name", [row["operator"] for row in OPERATORS if row["family"] in KINDS])
def test_operator(name):
    torch.manual_seed(0)
    for case in CASES[name]():
        args, options = (case[:-1], case[-1]) if isinstance(case[-1], dict) else (case, {})
        mine, again = ours(args), ours(args)
        found, wanted = getattr(el.aten, name)(*mine, **ours(options)), getattr(aten, name)(*args, **options)
        same(found, wanted)
        same(
            [each for each in mine if isinstance(each, el.Tensor)],
            [each for each, twin in zip(args, mine) if isinstance(twin, el.Tensor)],
        )
        if found is not None and not name.endswith("functional"):
            out = type(found)(each.clone() for each in found) if isinstance(found, tuple | list) else found.clone()
            for each in flat(out):
                getattr(each, "data", each).zero_()
            getattr(el.aten, name).out(*again, **ours(options), out=out)
            same(out, wanted)


@pytest.mark.parametrize("entry", ["sparse.sampled_addmm", "to_sparse"])
def test_pytorchs_samples(entry):
    function, info = el.sparse.sampled_addmm if "addmm" in entry else el.Tensor.to_sparse, op_info(entry)
    for sample in list(info.sample_inputs("cpu", torch.float32))[::3]:
        args = sample.input, *sample.args
        same(function(*ours(args), **sample.kwargs), info.op(*args, **sample.kwargs))


@pytest.mark.parametrize("axis", [(), (1,)])
def test_gradients_of_learnable_fake_quantisation(axis):
    torch.manual_seed(0)
    name = f"_fake_quantize_learnable_per_{'channel' if axis else 'tensor'}_affine"
    given, weights = (
        [randn(50, 3), *(channels(torch.float32) if axis else (tensor([0.02]), tensor([9.0])))],
        randn(50, 3),
    )
    found = el.grad(lambda *xs: (getattr(el.aten, name)(*xs, *axis, 0, 127, 0.5) * weights).sum(), (0, 1, 2))(
        *ours(given)
    )
    result = getattr(aten, name)(*(each.requires_grad_() for each in given), *axis, 0, 127, 0.5)
    compare(found, torch.autograd.grad(result, given, weights))
