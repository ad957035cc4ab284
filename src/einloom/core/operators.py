"""Decorators that make a formula, or plain Python over formulas, callable both eagerly and under any transform."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from einloom.core import names, opened, tree
from einloom.core.convert import as_arguments, is_array
from einloom.core.dispatch import Dispatcher, Handler
from einloom.core.dlpack import from_dlpack
from einloom.core.eager import tracing
from einloom.core.formula import store_result
from einloom.core.keywords import respelled
from einloom.core.kind import assigned, first_among, is_kind
from einloom.core.ordering import ordered, same_shape
from einloom.core.placement import placed
from einloom.core.script import MISS
from einloom.core.tensor import OPEN, Tensor, TraceError, active, become, from_array
from einloom.core.trace import current
from einloom.runtime.cuda.memory import allocator_on

P = ParamSpec("P")
R = TypeVar("R")
_OPERANDS = (Tensor, int, float, np.generic, list, tuple)
_NO_KEYWORDS: dict[str, Any] = {}
_dispatchers: WeakKeyDictionary[Callable[..., Any], Dispatcher] = WeakKeyDictionary()


def _is_blank(out: Any) -> bool:
    return isinstance(out, Tensor) and not out.numel()


def written(out: Any, result: Any) -> Any:
    """`result`, in `out` if that is given. Outside a trace an empty `out` takes the result's shape, as in PyTorch."""
    if out is None:
        return result
    if first_among(is_kind, (out, result), {}) is not None:
        return assigned(out, result)
    for value, target in zip(tree.leaves(result), tree.matching(result, out, "`out`")):
        if active.get() is None and value is not None and _is_blank(target):
            become(target, from_array(allocator_on(target.device, value.shape, target.dtype.numpy)()))
    return _store(out, result)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value._array is not None and not value.shape


def _operator(formula: Callable[..., R], pointwise: bool) -> Callable[..., R]:
    rule = getattr(formula, "follows", same_shape if pointwise else None)

    def traced(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        args, kwargs = respelled(formula, args, kwargs)
        tensors = [each for each in tree.tensors((*args, *kwargs.values(), out)) if each._layout is not OPEN]
        named = any(each._layout.names for each in tensors) and first_among(names.is_named, args, kwargs) is not None
        outermost = current().placement is None  # inside a formula, only the compiler chooses orders
        with placed(formula, tensors, kwargs.get("device")):
            result = names.call(formula, pointwise, args, kwargs) if named else formula(*args, **kwargs)
            if rule and outermost and out is None:
                return ordered(result, rule, tensors)
        return result if out is None else store_result(out, result)

    dispatcher = Dispatcher(traced, guarded=False, integers=pointwise)
    keys, versions = dispatcher.keys, dispatcher.versions

    def cold(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        out = kwargs.get("out")
        if out is not None and active.get() is None and (is_kind(out) or any(map(_is_blank, tree.leaves(out)))):
            return written(out, call(*args, **kwargs | {"out": None}))
        try:
            if (result := dispatcher.compile_and_run(args, kwargs)) is not MISS:
                return result
        except TraceError:  # the formula read a tensor, which is right for a size that comes as one
            given = args, kwargs | {"out": None}
            if not any(map(_is_scalar, tree.leaves(given))):
                raise
            args, kwargs = tree.map_leaves(lambda leaf: leaf.item() if _is_scalar(leaf) else leaf, given)
            return call(*args, **kwargs | {"out": out})
        if (kind := first_among(is_kind, args, kwargs)) is not None:
            args, kwargs = respelled(formula, args, kwargs)
            return kind.apply(call, *args, **kwargs)
        if "out" in kwargs:
            kwargs["out"] = tree.map_leaves(lambda out: out if out is None else from_dlpack(out), kwargs["out"])
        args, kwargs = as_arguments(args, kwargs)
        tensors = tree.tensors((*args, *kwargs.values()))
        if pointwise and tensors and all(tensor._layout is OPEN for tensor in tensors):
            return opened.derived(tensors, lambda: call(*args, **kwargs))
        with tracing():
            return traced(*args, **kwargs)

    def binary(a: Tensor, b: Any) -> Any:
        """The same call as one of Python's operators, which leaves an operand of unknown type to its own method."""
        result = keys.recall(versions, (a, b), _NO_KEYWORDS)
        if result is not MISS:
            return result
        return cold((a, b), {}) if isinstance(b, _OPERANDS) or is_array(b) else NotImplemented

    call = functools.update_wrapper(dispatcher.entry(cold), formula)
    _dispatchers[call] = dispatcher
    vars(call).update(binary=binary, is_pointwise=pointwise)
    return call


def operator(formula: Callable[..., R]) -> Callable[..., R]:
    """Makes an operator from a formula. It takes arrays for tensors, and `out=`; a warm call only runs its plan."""
    return _operator(formula, pointwise=False)


def pointwise_operator(formula: Callable[..., R]) -> Callable[..., R]:
    """An operator whose ints are run-time values too, and which stays open if all of its tensors are."""
    return _operator(formula, pointwise=True)


def shortcut(function: Callable[P, R], *unless: str) -> Callable[P, R]:
    """For plain Python around one operator: a warm eager call skips that Python, and runs the operator's plan.

    A call that gives `out`, or one of the keywords in `unless`, always runs the Python.
    """
    dispatcher = Dispatcher(function, guarded=False)

    def cold(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (plain := respelled(function, args, kwargs))[1].keys() != kwargs.keys():
            return call(*plain[0], **plain[1])
        if all(kwargs.get(keyword) is None for keyword in ("out", *unless)):
            with suppress(TraceError):  # such as a size that is a tensor
                if (result := dispatcher.compile_and_run(args, kwargs)) is not MISS:
                    return result
        return function(*args, **kwargs)

    call = functools.update_wrapper(dispatcher.entry(cold), function)
    _dispatchers[call] = dispatcher
    return call


def in_front_of(function: Callable[..., Any], adapter: Handler) -> Callable[..., Any]:
    """Calls `adapter(args, kwargs)`, which must pass on unchanged any call that `function` accepts.

    So a call that `function` has compiled can go straight to its version.
    """
    if (dispatcher := _dispatchers.get(function)) is None:
        return lambda *args, **kwargs: adapter(args, kwargs)
    _dispatchers[call := dispatcher.entry(adapter)] = dispatcher
    return call


def eager_operator(function: Callable[..., R]) -> Callable[..., R]:
    """An operator that is plain Python over other operators: it returns views, or its sizes depend on the data."""

    @functools.wraps(function)
    def call(*args: Any, out: Any = None, **kwargs: Any) -> R:
        if kwargs:
            args, kwargs = respelled(function, args, kwargs)
        first: Any = args[0] if args else next(iter(kwargs.values()), None)
        if is_kind(first):
            return first.apply(call, *args, out=out, **kwargs)
        if names.is_named(first):
            return written(out, names.call(function, False, args, kwargs))
        return written(out, function(*args, **kwargs))

    return call


_store = operator(store_result)
