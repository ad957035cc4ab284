"""An ATen operator: one function behind all of its overloads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from einloom.core.autodiff import vjp
from einloom.core.formula import store_result
from einloom.core.layout import MemoryFormat
from einloom.core.operators import eager_operator, in_front_of, operator, shortcut
from einloom.core.tensor import Tensor
from einloom.ops.create import zeros


class Packet(partial[Any]):
    """Call it, or any overload of it such as `.default` or `.out`: the arguments choose the overload.

    `outs` are ATen's names for the `out` arguments. `out=` with a tensor or a tuple works for every operator.
    It is a `partial` only so that calling it runs no Python of its own.
    """

    def __new__(cls, function: Callable[..., Any], *outs: str) -> Self:
        def renamed(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if not kwargs:
                return function(*args)
            if "self" in kwargs:
                args = (*args, kwargs.pop("self"))
            if outs and outs[-1] in kwargs:
                given = tuple(kwargs.pop(name) for name in outs)
                kwargs["out"] = given if len(given) > 1 else given[0]
            return function(*args, **kwargs)

        return super().__new__(cls, in_front_of(function, renamed))

    def __getattr__(self, overload: str) -> Packet:
        if overload.startswith("_"):
            raise AttributeError(overload)
        vars(self)[overload] = self  # the next look-up finds it at once
        return self


Table = dict[str, Packet]


def formula(function: Callable[..., Any], *outs: str) -> Packet:
    """An operator that is a composition of others, compiled as one."""
    return Packet(operator(function), *outs)


def plain(function: Callable[..., Any], *outs: str) -> Packet:
    """An operator that is plain Python over others: it returns views, or its sizes may depend on the data."""
    return Packet(eager_operator(function), *outs)


def factory(function: Callable[..., Tensor], preserves: bool = False) -> Packet:
    """Takes ATen's tensor options. With `preserves`, the default memory format is that of the input, as in ATen."""

    def make(
        *args: Any, layout: Any = None, pin_memory: Any = None, non_blocking: bool = False, **options: Any
    ) -> Tensor:
        if layout is not None and not str(layout).endswith("strided"):
            raise ValueError(f"einloom's tensors are strided, not {layout}")
        if preserves:
            options["memory_format"] = options.get("memory_format") or MemoryFormat.preserve_format
        return function(*args, *([options.pop("size")] if "size" in options else []), **options)

    return Packet(shortcut(make, "device"))


def with_alpha(function: Callable[..., Tensor]) -> Packet:
    """`add` or `sub`, whose `alpha` ATen also takes by position."""

    def adapter(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        return function(*args[:2], alpha=args[2], **kwargs) if len(args) == 3 else function(*args, **kwargs)

    return Packet(in_front_of(function, adapter))


def backward(function: Callable[..., Any]) -> Packet:
    return formula(function, "grad_input")


def numbered(count: int) -> list[str]:
    return [f"out{n}" for n in range(count)]


def pulled(gradient: Any, function: Callable[..., Any], input: Tensor, *settings: Any, **named: Any) -> Tensor:
    """The gradient of `function(input, *settings)` by its input."""
    return vjp(lambda x: function(x, *settings, **named), input)[1](gradient)[0]


def transposed(gradient: Tensor, function: Callable[..., Tensor], shape: Sequence[int], *settings: Any) -> Tensor:
    """The gradient of a linear `function`, which needs only the shape of its input."""
    return pulled(gradient, function, zeros(shape, dtype=gradient.dtype), *settings)


def derived(forward: Callable[..., Any]) -> Packet:
    """The backward operator that takes a gradient and then the arguments of `forward`."""
    return backward(
        lambda grad_output, self, *settings, **named: pulled(grad_output, forward, self, *settings, **named)
    )


def in_place(packet: Packet) -> Packet:
    return formula(lambda self, *args, **kwargs: store_result(self, packet(self, *args, **kwargs)))
