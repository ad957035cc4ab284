"""What NumPy's ufuncs do with a tensor."""

from __future__ import annotations

from typing import Any

import numpy as np

from einloom.core import tree
from einloom.core.tensor import Tensor, TraceError, active

# NumPy spells `array + tensor` as a ufunc. These are the methods that Python would have turned to.
_REFLECTED = {
    np.add: "__radd__", np.subtract: "__rsub__", np.multiply: "__rmul__", np.true_divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__", np.remainder: "__rmod__", np.power: "__rpow__", np.matmul: "__rmatmul__",
    np.bitwise_and: "__rand__", np.bitwise_or: "__ror__", np.bitwise_xor: "__rxor__", np.left_shift: "__rlshift__",
    np.right_shift: "__rrshift__", np.less: "__gt__", np.less_equal: "__ge__", np.greater: "__lt__",
    np.greater_equal: "__le__", np.equal: "__eq__", np.not_equal: "__ne__",
}  # fmt: skip


def apply(tensor: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """An operator between an array and a tensor gives a tensor. Any other ufunc is NumPy's to compute."""
    if method == "__call__" and not options and ufunc in _REFLECTED and inputs[1] is tensor:
        return getattr(tensor, _REFLECTED[ufunc])(inputs[0])
    if active.get():
        raise TraceError(f"numpy.{ufunc.__name__} cannot be compiled or differentiated; use einloom's own function")
    inputs, options = tree.map_leaves(lambda x: x.numpy() if isinstance(x, Tensor) else x, (inputs, options))
    return getattr(ufunc, method)(*inputs, **options)
