"""Tensors that are built from dense ones, such as sparse and nested tensors, and how operators reach their rules."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from enum import Enum
from typing import Any, ClassVar, Self, TypeVar

from einloom.core import tree
from einloom.core.tensor import Tensor, TraceError, active, axis_number
from einloom.ir import dtype as dtypes
from einloom.ir.graph import Shape
from einloom.runtime.device import Device

F = TypeVar("F", bound=Callable[..., Any])


class TensorLayout(Enum):
    """How a tensor's elements are stored."""

    strided, sparse_coo, sparse_csr, jagged, blocked = range(1, 6)


class Kind:
    """Subclasses are dataclasses of dense tensors and plain values, so `jit` sees through them.

    `data` holds the stored values, which are what a gradient is taken by. `rules` holds the kind's own version of an
    operator under that operator's name, and serves for the methods too.
    """

    data: Tensor
    shape: Shape
    rules: ClassVar[dict[str, Callable[..., Any]]]
    layout: Any = TensorLayout.strided
    is_sparse: Any = False
    is_quantized = is_nested = is_mkldnn = False
    __array_ufunc__ = None

    def __init_subclass__(cls) -> None:
        cls.rules = {}

    @classmethod
    def rule(cls, *names: str) -> Callable[[F], F]:
        def register(function: F) -> F:
            cls.rules.update(dict.fromkeys(names or [function.__name__], function))
            return function

        return register

    def holding(self, data: Tensor) -> Self:
        """The same structure around other values."""
        made = object.__new__(type(self))
        vars(made).update(vars(self), data=data)
        return made

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def device(self) -> Device:
        return self.data.device

    @property
    def is_cuda(self) -> bool:
        return self.data.is_cuda

    def is_floating_point(self) -> bool:
        return self.data.is_floating_point()

    def element_size(self) -> int:
        return self.data.element_size()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[axis_number(dim, self.ndim)]

    def numel(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def refusal(self, what: str) -> TypeError:
        kind = type(self).__name__.lower()
        return TypeError(f"{what} is not defined for a {kind} tensor; convert it to a dense one first")

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        raise self.refusal("conversion to NumPy")

    def __bool__(self) -> bool:
        raise self.refusal("a truth value")

    def fallback(self, function: Callable[..., Any], pointwise: bool, /, *args: Any, **kwargs: Any) -> Any:
        """Applies an operator that has no rule."""
        raise self.refusal(f"`{function.__name__}`")

    def apply(self, function: Callable[..., Any], /, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        name = function.__name__
        if name.endswith("_") and name not in self.rules and hasattr(Tensor, name[:-1]):
            return assigned(args[0], getattr(Tensor, name[:-1])(*args, **kwargs))
        if out is self and first_among(is_kind, args, kwargs) is None:
            return assigned(out, function(*args, **kwargs))
        if name in self.rules:
            return assigned(out, self.rules[name](*args, **kwargs))
        return assigned(out, self.fallback(function, getattr(function, "is_pointwise", False), *args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        if name in self.rules:
            return functools.partial(self.rules[name], self)
        if name.startswith("_") or not callable(method := getattr(Tensor, name, None)):
            raise AttributeError(f"a {type(self).__name__.lower()} tensor has no attribute {name!r}")
        return functools.partial(self.apply, method, self)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        return self.holding(self.data.to(*args, **kwargs))

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: Any = None, non_blocking: bool = False) -> Self:
        return self.to(device="cuda" if device is None else device, non_blocking=non_blocking)

    def type_as(self, other: Any) -> Self:
        return self.to(other.device, other.dtype)

    def clone(self, **options: Any) -> Self:
        return self.holding(self.data.clone(**options))

    def detach(self) -> Self:
        return self.holding(self.data.detach())

    def __hash__(self) -> int:
        return id(self)


def _forward(method: str, reflected: bool) -> Callable[..., Any]:
    return lambda self, *others: self.apply(
        getattr(Tensor, method), *((*others, self) if reflected else (self, *others))
    )


for _symbol, _method in {"truediv": "div", "and": "bitwise_and", "or": "bitwise_or"}.items():
    setattr(Kind, f"__{_symbol}__", _forward(_method, False))
    setattr(Kind, f"__r{_symbol}__", _forward(_method, True))
for _method in ("add", "sub", "mul", "pow", "matmul"):
    setattr(Kind, f"__{_method}__", _forward(_method, False))
    setattr(Kind, f"__r{_method}__", _forward(_method, True))
for _method in ("neg", "abs", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Kind, f"__{_method}__", _forward(_method, False))
for _symbol, _method in {"add": "add_", "sub": "sub_", "mul": "mul_", "truediv": "div_"}.items():
    setattr(Kind, f"__i{_symbol}__", _forward(_method, False))
for _method, _dtype in {
    "half": dtypes.float16, "bfloat16": dtypes.bfloat16, "float": dtypes.float32, "double": dtypes.float64,
    "int": dtypes.int32, "long": dtypes.int64, "bool": dtypes.bool_,
}.items():  # fmt: skip
    setattr(Kind, _method, lambda self, dtype=_dtype: self.to(dtype))


def assigned(target: Any, value: Any) -> Any:
    """Gives `target`, if there is one, the contents of `value`. That is `out=`, and every in-place form."""
    if target is None:
        return value
    if isinstance(target, tuple | list):
        return tuple(map(assigned, target, value))
    both_dense = isinstance(target, Tensor) and isinstance(value, Tensor)
    if not both_dense and type(target) is not type(value):
        raise TypeError(f"a {type(value).__name__} result cannot be written to a {type(target).__name__}")
    dtype = stored(target).dtype
    if stored(value).dtype.category > dtype.category:
        raise TypeError(f"a result of dtype {value.dtype.name} cannot be written to dtype {target.dtype.name}")
    if both_dense:
        return (target if target.numel() else target.resize_(value.shape)).copy_(value)
    old, new = (tree.leaves(each.holding(None)) for each in (target, value))
    same = len(old) == len(new) and all(a is b or (not isinstance(a, Tensor) and a == b) for a, b in zip(old, new))
    if same and target.data.shape == value.data.shape:
        target.data.copy_(value.data)
    elif active.get():
        raise TraceError("a traced function cannot change the structure of a tensor in place; return a new one")
    else:
        vars(target).update(vars(value.to(dtype, copy=True)))
    return target


def first_among(test: Callable[[Any], bool], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The first argument that passes a test, looking inside lists and tuples too."""
    for value in (*args, *kwargs.values()):
        for each in value if isinstance(value, list | tuple) else (value,):
            if test(each):
                return each
    return None


is_kind = Kind.__instancecheck__


def stored(value: Any) -> Any:
    """A tree, with the stored values of each kind in its place."""
    if isinstance(value, Kind):
        return value.data
    found = tree.branches(value)
    return value if found is None else tree.maker(value)([stored(child) for child in found[1]])


def restored(like: Any, value: Any) -> Any:
    """The inverse of `stored`, with the structures of `like`."""
    if isinstance(like, Kind):
        return like.holding(value)
    mine, theirs = tree.branches(like), tree.branches(value)
    return value if mine is None or theirs is None else tree.maker(value)(list(map(restored, mine[1], theirs[1])))
