"""The methods of `Tensor` that PyTorch offers as another spelling of a more general one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einloom.core.tensor import NO_TAPE, Tensor, TraceError, view
from einloom.ir import dtype as dtypes
from einloom.ops import aliases, arrange, cast, compare, create, matrices
from einloom.ops.methods import Methods, install


def _like(input: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    return {"dtype": input.dtype, "device": input.device} | {k: v for k, v in options.items() if v is not None}


class Shorthands(Methods):
    """Type checkers see this as a base of `Tensor`."""

    def view_as(self: Any, other: Tensor) -> Tensor:
        """`view`, to the shape of another tensor."""
        return self.view(other.shape)

    def reshape_as(self: Any, other: Tensor) -> Tensor:
        """`reshape`, to the shape of another tensor."""
        return self.reshape(other.shape)

    def expand_as(self: Any, other: Tensor) -> Tensor:
        """`expand`, to the shape of another tensor."""
        return self.expand(other.shape)

    def type_as(self: Any, other: Tensor) -> Tensor:
        """The tensor in the dtype and on the device of another."""
        return self.to(other)

    def new_zeros(self: Any, *size: Any, **options: Any) -> Tensor:
        """`zeros`, by default with this tensor's dtype and device."""
        return create.zeros(*size, **_like(self, options))

    def new_ones(self: Any, *size: Any, **options: Any) -> Tensor:
        """`ones`, by default with this tensor's dtype and device."""
        return create.ones(*size, **_like(self, options))

    def new_full(self: Any, size: Sequence[int], fill_value: Any, **options: Any) -> Tensor:
        """`full`, by default with this tensor's dtype and device."""
        return create.full(size, fill_value, **_like(self, options))

    def new_tensor(self: Any, data: Any, **options: Any) -> Tensor:
        """`tensor`, by default with this tensor's dtype and device."""
        return create.tensor(data, **_like(self, options))

    def clamp_min(self: Any, min: Any) -> Tensor:
        """`clamp`, with only a lower bound."""
        return self.clamp(min=min)

    def clamp_max(self: Any, max: Any) -> Tensor:
        """`clamp`, with only an upper bound."""
        return self.clamp(max=max)

    def clamp_min_(self: Any, min: Any) -> Tensor:
        """`clamp_min`, in place."""
        return self.clamp_(min=min)

    def clamp_max_(self: Any, max: Any) -> Tensor:
        """`clamp_max`, in place."""
        return self.clamp_(max=max)

    def type(self: Any, dtype: Any, non_blocking: bool = False) -> Tensor:
        """The tensor in a dtype."""
        return cast.to(self, dtype=dtype)

    def bernoulli_(self: Any, p: Any = 0.5, *, generator: Any = None) -> Tensor:
        """Fills with 1 at probability `p`, and otherwise 0."""
        chance = create.zeros_like(self, dtype=dtypes.float64).copy_(p)
        return self.copy_(chance.bernoulli(generator=generator))

    def fill_diagonal_(self: Any, fill_value: Any) -> Tensor:
        """Overwrites the elements whose indices are all equal."""
        if self.ndim < 2 or (self.ndim > 2 and len(set(self.shape)) > 1):
            raise ValueError(f"a diagonal needs a matrix, or more dimensions of one size, not shape {self.shape}")
        view(self, [min(self.shape)], [sum(self.stride())]).fill_(fill_value)
        return self

    def squeeze_(self: Any, dim: Any = None) -> Tensor:
        """Makes the tensor its own `squeeze`. Like `set_`, it cannot be traced."""
        return self.set_(self.squeeze(dim))

    def unsqueeze_(self: Any, dim: int) -> Tensor:
        """Makes the tensor its own `unsqueeze`. Like `set_`, it cannot be traced."""
        return self.set_(self.unsqueeze(dim))

    def transpose_(self: Any, dim0: int, dim1: int) -> Tensor:
        """Makes the tensor its own `transpose`. Like `set_`, it cannot be traced."""
        return self.set_(self.transpose(dim0, dim1))

    def t_(self: Any) -> Tensor:
        """Makes the matrix its own transpose. Like `set_`, it cannot be traced."""
        return self.set_(self.t())

    def requires_grad_(self: Any, requires_grad: bool = True) -> Tensor:
        """With True, raises an error that shows how to use `einloom.grad` instead."""
        if requires_grad:
            raise TraceError(NO_TAPE)
        return self

    @property
    def data(self: Any) -> Tensor:
        """`detach()`: the same memory, with no gradient."""
        return self.detach()

    @property
    def nbytes(self: Any) -> int:
        """The bytes that the elements would take side by side."""
        return self.numel() * self.element_size()

    def half(self: Any, **options: Any) -> Tensor:
        """The tensor as float16."""
        return cast.to(self, dtypes.float16, **options)

    def bfloat16(self: Any, **options: Any) -> Tensor:
        """The tensor as bfloat16."""
        return cast.to(self, dtypes.bfloat16, **options)

    def float(self: Any, **options: Any) -> Tensor:
        """The tensor as float32."""
        return cast.to(self, dtypes.float32, **options)

    def double(self: Any, **options: Any) -> Tensor:
        """The tensor as float64."""
        return cast.to(self, dtypes.float64, **options)

    def byte(self: Any, **options: Any) -> Tensor:
        """The tensor as uint8."""
        return cast.to(self, dtypes.uint8, **options)

    def char(self: Any, **options: Any) -> Tensor:
        """The tensor as int8."""
        return cast.to(self, dtypes.int8, **options)

    def short(self: Any, **options: Any) -> Tensor:
        """The tensor as int16."""
        return cast.to(self, dtypes.int16, **options)

    def int(self: Any, **options: Any) -> Tensor:
        """The tensor as int32."""
        return cast.to(self, dtypes.int32, **options)

    def long(self: Any, **options: Any) -> Tensor:
        """The tensor as int64."""
        return cast.to(self, dtypes.int64, **options)

    def bool(self: Any, **options: Any) -> Tensor:
        """The tensor as bool."""
        return cast.to(self, dtypes.bool_, **options)

    new_empty, nelement, ndimension, split_with_sizes = new_zeros, Tensor.numel, Tensor.dim, aliases.split_with_sizes
    clip = clip_ = aliases.clip
    subtract = subtract_ = aliases.subtract
    multiply = multiply_ = aliases.multiply
    divide = divide_ = aliases.divide
    true_divide = true_divide_ = aliases.true_divide
    ravel, tensor_split, take_along_dim = arrange.ravel, arrange.tensor_split, arrange.take_along_dim
    swapaxes, swapdims, moveaxis, argwhere = aliases.swapaxes, aliases.swapdims, aliases.moveaxis, aliases.argwhere
    fliplr, flipud = arrange.fliplr, arrange.flipud
    diag, diag_embed, trace, baddbmm = matrices.diag, matrices.diag_embed, matrices.trace, matrices.baddbmm
    inner, kron, cross = matrices.inner, matrices.kron, matrices.cross
    isclose, allclose, equal = compare.isclose, compare.allclose, compare.equal
    count_nonzero, diff = compare.count_nonzero, compare.diff


install(Shorthands)
