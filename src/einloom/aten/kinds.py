"""ATen's operators on sparse, quantised, nested and blocked tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from einloom.aten.packet import Packet, Table, numbered
from einloom.blocked import Blocked, to_blocked
from einloom.core.formula import known
from einloom.core.kind import Kind, assigned
from einloom.core.operators import written
from einloom.core.tensor import Tensor, axis_number
from einloom.ir.dtype import float32
from einloom.nested import tensor as nested
from einloom.ops.create import chosen_dtype, tensor
from einloom.ops.view import axis_numbers
from einloom.quantized import fake
from einloom.quantized import tensor as quantized
from einloom.sparse import create as sparse
from einloom.sparse import products, reductions, structure
from einloom.sparse.mask import sparse_mask, values_at
from einloom.sparse.tensor import Sparse, blank


def _plain(function: Callable[..., Any], *outs: str) -> Packet:
    """Adds `out=`, and drops the tensor options that the operator's name already settles."""

    def call(*args: Any, out: Any = None, layout: Any = None, pin_memory: Any = None, **kwargs: Any) -> Any:
        return written(out, function(*args, **kwargs))

    return Packet(call, *outs)


def _with_dims(sparse_dim: int, dense_dim: int, size: Sequence[int], *parts: Tensor, **options: Any) -> Sparse:
    made = blank(size, sparse_dim, dense_dim, chosen_dtype(options.get("dtype"), options.get("device")))
    if parts and len((made := sparse.sparse_coo_tensor(*parts, size, **options)).coordinates) != sparse_dim:
        raise ValueError(f"indices of shape {parts[0].shape} do not have {sparse_dim} sparse dimensions")
    return made


def _validate_coo(
    indices: Tensor, values: Tensor, size: Any, is_coalesced: Any = None, check_pinning: Any = None
) -> None:
    sparse.sparse_coo_tensor(indices, values, size, is_coalesced=is_coalesced)


def _validate_csr(
    crow_indices: Tensor, col_indices: Tensor, values: Tensor, size: Any, check_pinning: Any = None
) -> None:
    made = sparse.sparse_csr_tensor(crow_indices, col_indices, values, size)
    if made.col_indices().shape != col_indices.shape or (made.col_indices() != col_indices).any():
        raise ValueError("the col_indices of each row must be sorted and distinct")


def _softmax(
    function: Callable[..., Sparse], self: Sparse, dim: int, dtype: Any = None, half_to_float: bool = False
) -> Sparse:
    return function(self, dim, float32 if half_to_float or dtype is True else dtype or None)


def _softmax_backward(log: bool, grad_output: Sparse, output: Sparse, dim: int, self: Sparse) -> Sparse:
    output = output.coalesce()
    gradient, y = values_at(grad_output, output), output.data
    place = output.coordinates, output.offsets, output.sizes, axis_number(dim, output.ndim)
    if log:
        return output.holding(gradient - y.exp() * reductions.totals(*place, gradient))
    return output.holding(y * (gradient - reductions.totals(*place, gradient * y)))


def _sum_backward(grad: Any, self: Sparse, dim: Sequence[int]) -> Sparse:
    self, dims, count = self.coalesce(), axis_numbers(dim, self.ndim), len(self.coordinates)
    kept = [each for each in range(count) if each not in dims]
    sizes = tuple(self.shape[each] for each in kept)
    coordinates = structure.stacked([self.coordinates[each] for each in kept], sizes, len(self.data))
    values = values_at(grad, Sparse(coordinates, self.data, sizes, False))
    shape = [1 if each in dims else self.shape[each] for each in range(count, self.ndim)]
    return self.holding(values.reshape(len(values), *shape).expand(self.data.shape).contiguous())


def _to_dense_backward(grad: Tensor, input: Any, masked_grad: bool | None = None) -> Any:
    if isinstance(input, Sparse):
        if masked_grad is False:
            return sparse.to_sparse(grad, len(input.coordinates), layout=input.layout)
        return sparse_mask(grad, input)
    return to_blocked(grad, input.dtype) if isinstance(input, Blocked) else grad.to(input.dtype)


SPARSE: Table = {
    "_coalesce": _plain(Sparse.coalesce),
    "hspmm": _plain(products.hspmm),
    "native_norm": _plain(lambda self, p=2, *args, **named: reductions.norm(self, p, *args, **named)),
    "_sparse_addmm": _plain(products.addmm),
    "sparse_coo_tensor": _plain(sparse.sparse_coo_tensor),
    "_sparse_coo_tensor_unsafe": _plain(sparse.sparse_coo_tensor),
    "_sparse_coo_tensor_with_dims": _plain(_with_dims),
    "_sparse_coo_tensor_with_dims_and_tensors": _plain(_with_dims),
    "_sparse_csr_prod": _plain(partial(reductions.reduce, "prod")),
    "_sparse_csr_sum": _plain(reductions.sum),
    "sparse_csr_tensor": _plain(sparse.sparse_csr_tensor),
    "_sparse_csr_tensor_unsafe": _plain(sparse.sparse_csr_tensor),
    "_sparse_log_softmax": _plain(partial(_softmax, reductions.log_softmax)),
    "_sparse_log_softmax_backward_data": _plain(partial(_softmax_backward, True)),
    "sparse_mask": _plain(sparse_mask),
    "sparse_sampled_addmm": _plain(products.sampled_addmm),
    "_sparse_softmax": _plain(partial(_softmax, reductions.softmax)),
    "_sparse_softmax_backward_data": _plain(partial(_softmax_backward, False)),
    "_sparse_sparse_matmul": _plain(products.mm),
    "_sparse_sum": _plain(reductions.sum),
    "_sparse_sum_backward": _plain(_sum_backward),
    "_spdiags": Packet(sparse.spdiags),
    "_to_dense": _plain(lambda self, dtype=None, masked_grad=None: self.to_dense(dtype)),
    "to_dense_backward": _plain(_to_dense_backward),
    "_validate_sparse_coo_tensor_args": Packet(_validate_coo),
    "_validate_sparse_csr_tensor_args": Packet(_validate_csr),
}


def _on_a_copy(method: Callable[..., Any], self: Kind, *args: Any, **kwargs: Any) -> Any:
    return method(self.clone(), *args, **kwargs)


_method: Any
for _name, _method in {
    "_coalesced": Sparse._coalesced_,
    "copy_sparse_to_sparse": Sparse.copy_,
    "resize_as_sparse": Sparse.resize_as_sparse_,
    "sparse_resize": Sparse.sparse_resize_,
    "sparse_resize_and_clear": Sparse.sparse_resize_and_clear_,
}.items():
    SPARSE |= {_name: _plain(partial(_on_a_copy, _method)), f"{_name}_": Packet(_method)}


def _observed_functional(self: Tensor, observer_on: Tensor, fake_quant_on: Tensor, *args: Any, **kwargs: Any) -> Any:
    state = [each.clone() for each in args[:4]]
    return *fake.observed(self, observer_on, fake_quant_on, *state, *args[4:], **kwargs), *state


def _per_tensor(function: Callable[..., Any], *outs: str) -> Packet:
    def call(
        self: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int, *args: Any, **kwargs: Any
    ) -> Any:
        return function(self, scale, zero_point, None, quant_min, quant_max, *args, **kwargs)

    return Packet(call, *outs)


QUANT: Table = {
    **{
        name: Packet(getattr(quantized, name))
        for name in quantized.__all__
        if name not in ("q_scale", "q_zero_point", "q_per_channel_axis")
    },
    "_fake_quantize_learnable_per_channel_affine": Packet(fake.learnable),
    "_fake_quantize_learnable_per_tensor_affine": _per_tensor(fake.learnable),
    "fake_quantize_per_channel_affine_cachemask": Packet(fake.with_mask, *numbered(2)),
    "fake_quantize_per_tensor_affine_cachemask": _per_tensor(fake.with_mask, *numbered(2)),
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _plain(
        lambda self, scale, zero_point, fake_quant_enabled, quant_min, quant_max: fake.with_mask(
            self, scale, zero_point, None, quant_min, quant_max, fake_quant_enabled
        ),
        *numbered(2),
    ),
    "_fused_moving_avg_obs_fq_helper": Packet(fake.observed, *numbered(2)),
    "_fused_moving_avg_obs_fq_helper_functional": Packet(_observed_functional),
    "_make_per_channel_quantized_tensor": _plain(quantized.from_integers),
    "_make_per_tensor_quantized_tensor": _plain(quantized.from_integers),
}


def _from_padded(padded: Tensor, cpu_nested_shape_example: Tensor, fuse_transform_0213: bool = False) -> nested.Nested:
    padded = padded.transpose(1, 2).flatten(2) if fuse_transform_0213 else padded
    shapes = known(cpu_nested_shape_example, "a nested tensor's shape").tolist()
    ragged = nested.ragged_dim(shapes)
    if len(shapes[0]) != padded.ndim - 1 or any(a > b for a, b in zip(np.max(shapes, 0), padded.shape[1:])):
        raise ValueError(f"members of shapes {shapes[:8]} do not fit in a padded batch of shape {padded.shape}")
    kept = padded[(slice(None), *map(slice, np.max(shapes, 0)))]
    return nested.from_padded(kept, [shape[ragged - 1] for shape in shapes], ragged)


def _member_sizes(self: nested.Nested) -> Tensor:
    return tensor(np.array([member.shape for member in self]))


NESTED: Table = {
    "_nested_from_padded": _plain(_from_padded),
    "_nested_from_padded_and_nested_example": _plain(
        lambda padded, nt_example: _from_padded(padded, _member_sizes(nt_example))
    ),
    "_nested_tensor_from_mask": _plain(lambda t, mask, mask_check=True: nested.from_mask(t, mask)),
    "_nested_tensor_size": _plain(_member_sizes),
    "_nested_tensor_strides": _plain(lambda self: tensor(np.array([member.stride() for member in self]))),
}


def _reordered(rank: int, self: Any, *settings: Any, **named: Any) -> Blocked:
    """The packed order follows from each convolution that reads the weight, so the settings are not needed."""
    if self.ndim != rank + 2:
        raise ValueError(f"the weight of a {rank}-d convolution has {rank + 2} dimensions, not shape {self.shape}")
    return to_blocked(self)


LAYOUT: Table = {
    "mkldnn_reorder_conv2d_weight": _plain(partial(_reordered, 2)),
    "mkldnn_reorder_conv3d_weight": _plain(partial(_reordered, 3)),
    "_mkldnn_reshape": _plain(lambda self, shape: self.reshape(shape)),
    "_mkldnn_transpose": _plain(lambda self, dim0, dim1: to_blocked(self.transpose(dim0, dim1))),
    "_mkldnn_transpose_": Packet(lambda self, dim0, dim1: assigned(self, to_blocked(self.transpose(dim0, dim1)))),
    "to_mkldnn": _plain(to_blocked),
}
