"""Blocked tensors: private memory that nothing outside can write, so that its packed copies are always kept."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from einloom.core import tree
from einloom.core.convert import operand
from einloom.core.kind import Kind, TensorLayout, stored
from einloom.core.tensor import Tensor, Weight, active, make
from einloom.ir.graph import Shape
from einloom.ops.cast import to


@dataclass(eq=False, repr=False)
class Blocked(Kind):
    """Every dense operator takes one. The result is blocked if the first operand is."""

    data: Tensor

    layout = TensorLayout.blocked
    is_mkldnn = True

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return self.data.shape

    def holding(self, data: Tensor) -> Blocked:
        return Blocked(_as_weight(data) if isinstance(data, Tensor) else data)

    def to_dense(self, dtype: Any = None, *, masked_grad: bool = True) -> Tensor:
        return to(self.data, dtype=dtype, copy=True)

    def fallback(self, function: Callable[..., Any], pointwise: bool, /, *args: Any, **kwargs: Any) -> Any:
        if function.__name__ in ("numpy", "storage"):
            raise self.refusal(f"`{function.__name__}`")
        result = function(*stored(args), **stored(kwargs))
        if not args or args[0] is not self:
            return result
        return tree.map_leaves(lambda leaf: self.holding(leaf) if isinstance(leaf, Tensor) else leaf, result)

    def __repr__(self) -> str:
        return f"{repr(self.data)[:-1]}, layout=blocked)"


def _as_weight(data: Tensor) -> Tensor:
    return data if active.get() else make(data._layout, data._array, data._storage, data._offset, Weight)


def to_blocked(input: Any, dtype: Any = None) -> Blocked:
    """A copy for use as a weight. Products and convolutions pack it at their first call, and never again."""
    return Blocked(_as_weight(to(operand(stored(input)), dtype=dtype, copy=True)))
