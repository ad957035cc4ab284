"""What NumPy's functions do with a tensor."""

from __future__ import annotations

import inspect
from collections.abc import Callable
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
    return _on_arrays(ufunc.__name__, getattr(ufunc, method), inputs, options)


def apply_function(tensor: Tensor, function: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
    """Left alone, `numpy.sum` and its like would call the tensor's method of that name, with NumPy's arguments."""
    plain = inspect.unwrap(function)  # which does not dispatch again
    if function in (np.shape, np.ndim):
        return plain(*args, **kwargs)
    return _on_arrays(function.__name__, plain, args, kwargs)


def _on_arrays(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if active.get():
        raise TraceError(f"numpy.{name} cannot be compiled or differentiated; use einloom's own function")
    args, kwargs = tree.map_leaves(lambda x: x.numpy() if isinstance(x, Tensor) else x, (args, kwargs))
    return function(*args, **kwargs)
