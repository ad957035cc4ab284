"""The nested tensor, its constructors and its conversions."""

from __future__ import annotations

import operator as builtin
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from einloom.core.convert import operand
from einloom.core.formula import known, table
from einloom.core.kind import Kind, TensorLayout
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.ir.dtype import bool_
from einloom.ops.create import asarray, full, tensor
from einloom.ops.join import cat
from einloom.ops.segments import Segments, rows_at

Lengths = tuple[int, ...]


def segments(lengths: Lengths) -> Segments:
    return Segments(table(np.cumsum([0, *lengths])), table(np.repeat(np.arange(len(lengths)), lengths)))


def _padded_rows(lengths: Lengths, longest: int) -> Tensor:
    return table(np.flatnonzero(np.arange(longest) < np.array(lengths, np.int64)[:, None]))


@operator
def _padded(rows: Tensor, lengths: Lengths, padding: Any, shape: tuple[int, ...]) -> Tensor:
    whole = full((shape[0] * shape[1], *shape[2:]), padding, dtype=rows.dtype)
    whole[(_padded_rows(lengths, shape[1]), *map(slice, rows.shape[1:]))] = rows
    return whole.reshape(shape)


@operator
def _unpadded(padded: Tensor, lengths: Lengths) -> Tensor:
    return rows_at(padded.flatten(0, 1), _padded_rows(lengths, padded.shape[1]))


@dataclass(eq=False, repr=False)
class Nested(Kind):
    """A batch whose members differ in the size of one dimension, `ragged`, along which `data` joins them.

    The `lengths` are part of the shape, so `jit` compiles for each set of them.
    """

    data: Tensor
    lengths: Lengths
    ragged: int = 1

    layout = TensorLayout.jagged
    is_nested = True

    @property
    def shape(self) -> Any:  # type: ignore[override]
        """The sizes, with None for the ragged one."""
        return len(self.lengths), *(None if dim == self.ragged else n for dim, n in enumerate(self.data.shape, 1))

    def numel(self) -> int:
        return self.data.numel()

    def values(self) -> Tensor:
        return self.data

    def offsets(self) -> Tensor:
        return tensor(np.cumsum([0, *self.lengths]))

    def unbind(self, dim: int = 0) -> tuple[Tensor, ...]:
        if dim != 0:
            raise ValueError("a nested tensor unbinds only along its batch")
        return self.data.split(self.lengths, self.ragged - 1)

    def __iter__(self) -> Any:
        return iter(self.unbind())

    def __getitem__(self, member: int) -> Tensor:
        if not -len(self) <= (member := builtin.index(member)) < len(self):
            raise IndexError(f"index {member} is out of range for a nested tensor of {len(self)} members")
        return self.data.narrow(self.ragged - 1, sum(self.lengths[:member]), self.lengths[member])

    def to_padded_tensor(self, padding: float, output_size: Sequence[int] | None = None) -> Tensor:
        least = [max(self.lengths, default=0) if size is None else size for size in self.shape]
        sizes = list(least if output_size is None else output_size)
        if len(sizes) != len(least) or any(size < needed for size, needed in zip(sizes, least)):
            raise ValueError(f"a padded size of {tuple(sizes)} cannot hold {tuple(least)}")
        sizes.insert(1, sizes.pop(self.ragged))
        rows = self.data.movedim(self.ragged - 1, 0)
        return _padded(rows, self.lengths, padding, tuple(sizes)).movedim(1, self.ragged).contiguous()

    def __repr__(self) -> str:
        return "nested_tensor([" + ",".join(f"\n{each!r}".replace("\n", "\n  ") for each in self) + "\n])"


Nested.rules.update(clone=Nested.clone, detach=Nested.detach, unbind=Nested.unbind)


def ragged_dim(shapes: Sequence[Sequence[int]]) -> int:
    """The one dimension of a batch in which its members' shapes differ. If none does, it is their first."""
    differing = [dim for dim, sizes in enumerate(zip(*shapes), 1) if len(set(sizes)) > 1]
    if not shapes or len(differing) > 1 or len(set(map(len, shapes))) > 1 or not len(shapes[0]):
        raise ValueError(
            f"a nested tensor needs members whose shapes differ in at most one size, not {list(shapes)[:8]}"
        )
    return differing[0] if differing else 1


def nested_tensor(tensor_list: Any, *, dtype: Any = None, device: Any = None, layout: Any = None) -> Nested:
    """A copy of tensors whose shapes differ in one size.

    >>> import einloom as el
    >>> el.nested.nested_tensor([[1, 2, 3], [4]]).to_padded_tensor(0).tolist()
    [[1, 2, 3], [4, 0, 0]]
    """
    members = [asarray(each, dtype, device) for each in tensor_list]
    ragged = ragged_dim([each.shape for each in members])
    return Nested(cat(members, ragged - 1), tuple(each.shape[ragged - 1] for each in members), ragged)


as_nested_tensor = nested_tensor


def _lengths(lengths: Any) -> Lengths:
    found = known(lengths, "a nested tensor's shape") if isinstance(lengths, Tensor) else np.asarray(lengths)
    if found.ndim != 1 or (found.size and (found.dtype.kind not in "iu" or found.min() < 0)):
        raise ValueError("lengths must be a vector of non-negative integers, and offsets must not fall")
    return tuple(found.tolist())


def nested_tensor_from_jagged(values: Tensor, offsets: Any = None, lengths: Any = None, jagged_dim: int = 1) -> Nested:
    """A nested tensor over `values`, cut along one dimension at `offsets` or into `lengths`."""
    values = operand(values)
    if (offsets is None) == (lengths is None) or not 1 <= jagged_dim <= values.ndim:
        raise ValueError(f"give either offsets or lengths, and a jagged_dim from 1 to {values.ndim}")
    starts = () if offsets is None else _lengths(offsets)
    found = _lengths(lengths if offsets is None else np.diff(starts).astype(np.int64))
    if sum(found) != values.shape[jagged_dim - 1] or any(starts[:1]):
        raise ValueError(f"the sequences must cover all {values.shape[jagged_dim - 1]} positions of the values")
    return Nested(values, found, jagged_dim)


def from_padded(padded: Tensor, lengths: Any, jagged_dim: int = 1) -> Nested:
    """The first `lengths[b]` positions of each member of a padded batch."""
    padded, found = operand(padded), _lengths(lengths)
    fits = 1 <= jagged_dim < padded.ndim and len(found) == len(padded)
    if not fits or max(found, default=0) > padded.shape[jagged_dim]:
        raise ValueError(f"lengths {found[:8]} do not fit dimension {jagged_dim} of shape {padded.shape}")
    return Nested(_unpadded(padded.movedim(jagged_dim, 1), found).movedim(0, jagged_dim - 1), found, jagged_dim)


def from_mask(padded: Tensor, mask: Tensor) -> Nested:
    """The positions of each member of a padded batch where `mask`, of shape `(batch, length)`, is true."""
    padded, mask = operand(padded), operand(mask)
    if mask.dtype is not bool_ or mask.ndim != 2 or mask.shape != padded.shape[:2]:
        raise ValueError(f"the mask must be bool of shape {padded.shape[:2]}, not {mask.dtype.name} {mask.shape}")
    return Nested(padded[mask], _lengths(mask.sum(1)))


def to_padded_tensor(input: Nested, padding: float, output_size: Sequence[int] | None = None) -> Tensor:
    """A dense batch, in which each member is filled up with `padding`."""
    if not isinstance(input, Nested):
        raise TypeError(f"expected a nested tensor, not {type(input).__name__}")
    return input.to_padded_tensor(padding, output_size)
