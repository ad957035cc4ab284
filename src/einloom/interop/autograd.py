"""`to_torch`: an einloom function as one of PyTorch's, with its derivatives of every order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from einloom.core import tree
from einloom.core.autodiff import jvp, vjp
from einloom.core.control import vmap
from einloom.core.formula import node, wrap
from einloom.core.jit import jit
from einloom.core.tensor import Tensor
from einloom.core.trace import current, suspended
from einloom.interop.memory import borrow, hand_over, refusal
from einloom.ir import graph
from einloom.ir.graph import Input, Node

Tensors = Sequence[Tensor]


class Traced:
    """The graph of one call, as a pure function of its `inputs`.

    Those are the call's tensors and then the `captured` ones: all else that it read, such as weights, floats or the
    generator's state. A derivative is given copies of them, so it belongs to the call whatever has changed since.
    """

    def __init__(self, arguments: Sequence[Node], outputs: Sequence[Node]) -> None:
        nodes = current().resolved([*arguments, *outputs])
        arguments, self.outputs = nodes[: len(arguments)], nodes[len(arguments) :]
        self.captured = [each for each in graph.topological(self.outputs, set(arguments)) if isinstance(each, Input)]
        self.inputs = [*arguments, *self.captured]
        self.real = [place for place, output in enumerate(self.outputs) if output.dtype.is_floating_point]
        self.derivatives: dict[Any, Bridge] = {}

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        return list(map(wrap, graph.replace(self.outputs, dict(zip(self.inputs, map(node, inputs))))))

    def varying(self, inputs: Tensors, places: Sequence[int], outputs: Sequence[int]) -> Callable[..., list[Tensor]]:
        """Some of the outputs, as a function of the inputs at `places`."""

        def function(*chosen: Tensor) -> list[Tensor]:
            found = self(*(dict(enumerate(inputs)) | dict(zip(places, chosen))).values())
            return [found[place] for place in outputs]

        return function

    def pull(self, places: Sequence[int], outputs: Sequence[int], *tensors: Tensor) -> Tensors:
        """Takes the inputs and the cotangents of `outputs`, and gives the gradients by the inputs at `places`."""
        inputs, seeds = tensors[: len(self.inputs)], tensors[len(self.inputs) :]
        return vjp(self.varying(inputs, places, outputs), *(inputs[place] for place in places))[1](list(seeds))

    def push(self, places: Sequence[int], outputs: Sequence[int], *tensors: Tensor) -> Tensors:
        """Takes the inputs and the tangents of those at `places`, and gives the tangents of `outputs`."""
        inputs, seeds = tensors[: len(self.inputs)], tensors[len(self.inputs) :]
        return jvp(self.varying(inputs, places, outputs), [inputs[place] for place in places], seeds)[1]

    def derivative(self, rule: str, places: Sequence[int], outputs: Sequence[int], *tensors: Any) -> dict[int, Any]:
        """`pull` or `push` on PyTorch's tensors, itself differentiable. The results are keyed by their places."""
        key = (rule, tuple(places), tuple(outputs))
        if key not in self.derivatives:
            self.derivatives[key] = Bridge(functools.partial(getattr(self, rule), places, outputs))
        return dict(zip(places if rule == "pull" else outputs, self.derivatives[key](*tensors)))


class _Hole(int):
    """Where a tensor was in a tree. The number counts the outlines that have been made around this one since."""


def _parted(value: Any, kind: type) -> tuple[Any, list[Any]]:
    """The outline of a tree, with holes where its leaves of one kind were; and those leaves."""

    def outlined(leaf: Any) -> Any:
        return _Hole(leaf + 1) if type(leaf) is _Hole else _Hole(0) if isinstance(leaf, kind) else leaf

    return tree.map_leaves(outlined, value), [leaf for leaf in tree.leaves(value) if isinstance(leaf, kind)]


def _filled(outline: Any, leaves: Sequence[Any]) -> Any:
    supply = iter(leaves)
    return tree.map_leaves(
        lambda leaf: leaf if type(leaf) is not _Hole else _Hole(leaf - 1) if leaf else next(supply), outline
    )


def _recorded(function: Callable[..., Any], keeps: bool, outline: Any, *tensors: Tensor) -> tuple[Tensors, Any]:
    """Traces a call. Gives fresh tensors, which with `keeps` end with the captured ones, and what they stand for."""
    variables = [current().variable(node(tensor)) for tensor in tensors]
    args, kwargs = _filled(outline, arguments := list(map(wrap, variables)))
    shape, results = _parted(function(*args, **kwargs), Tensor)
    if any(node(argument) is not variable for argument, variable in zip(arguments, variables)):
        raise ValueError("a function under to_torch cannot write to PyTorch's tensors; return the new value instead")
    traced = Traced(variables, outputs := list(map(node, results)))
    return list(map(wrap, outputs + traced.captured * keeps)), (shape, traced)


def _batched(function: Callable[..., Any], dims: tuple[int | None, ...], outline: Any, tensors: Tensors) -> Any:
    """`_recorded` for each member of a batch."""
    notes = []

    def member(*tensors: Tensor) -> Tensors:
        results, note = _recorded(function, True, outline, *tensors)
        notes.append(note)
        return results

    return vmap(member, dims)(*tensors), notes[0]


class _Opaque:
    """Carries a tree through `torch.func`, which would take it apart."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(bridge: Bridge, outline: _Opaque, *tensors: torch.Tensor) -> Any:
        results, note = bridge.run(True, outline.value, tensors)
        return *results, _Opaque(note)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.traced, ctx.count = output[-1].value[1], len(output)
        captured = output[len(ctx.traced.outputs) : -1]
        ctx.mark_non_differentiable(*captured)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[2:], *captured)
        ctx.save_for_forward(*inputs[2:], *captured)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> Any:
        places = [place for place, needed in enumerate(ctx.needs_input_grad[2:]) if needed]
        seeds = {place: cotangents[place] for place in ctx.traced.real if cotangents[place] is not None}
        found = ctx.traced.derivative("pull", places, list(seeds), *ctx.saved_tensors, *seeds.values())
        return tuple(found.get(place - 2) for place in range(len(ctx.needs_input_grad)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        seeds = {place: tangent for place, tangent in enumerate(tangents[2:]) if tangent is not None}
        found = ctx.traced.derivative("push", list(seeds), ctx.traced.real, *ctx.saved_tensors, *seeds.values())
        return tuple(map(found.get, range(ctx.count)))

    @staticmethod
    def vmap(info: Any, dims: Any, bridge: Bridge, outline: _Opaque, *tensors: torch.Tensor) -> Any:
        results, note = bridge.batched(dims[2:], outline.value, tensors)
        return (*results, _Opaque(note)), (*[0] * len(results), None)


def _is_differentiated(tensors: Sequence[torch.Tensor]) -> bool:
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


class Bridge:
    """A function of einloom's tensors, compiled, and called with PyTorch's."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.compiled = jit(functools.update_wrapper(functools.partial(_recorded, function), function, updated=()))

    @functools.cached_property
    def batched(self) -> Bridge:
        return Bridge(functools.partial(_batched, self.function))

    def run(self, keeps: bool, outline: Any, tensors: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], Any]:
        for tensor in tensors:
            if reason := refusal(tensor):
                raise TypeError(f"to_torch takes dense CPU tensors of einloom's dtypes, but {reason}")
        with suspended():
            results, note = self.compiled(keeps, outline, *map(borrow, tensors))
            return list(map(hand_over, results)), note

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outline, tensors = _parted((args, kwargs), torch.Tensor)
        if _is_differentiated(tensors):
            *results, note = _Call.apply(self, _Opaque(outline), *tensors)  # type: ignore[no-untyped-call]
            return _filled(note.value[0], results)
        results, (shape, _) = self.run(False, outline, tensors)
        return _filled(shape, results)


def to_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of einloom's tensors as a function of PyTorch's, which autograd can differentiate to any order.

    It is compiled as by `jit`, and reads its arguments in place. Its results are fresh tensors.

    >>> import torch, einloom as el
    >>> x = torch.tensor([1.0, 2.0], requires_grad=True)
    >>> torch.autograd.grad(el.to_torch(lambda x: el.einsum("i, i ->", x, x))(x), x)
    (tensor([2., 4.]),)
    """
    if not callable(function):
        raise TypeError(f"to_torch takes a function, not {type(function).__name__}")
    bridge = Bridge(function)

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # TorchDynamo must not trace einloom's own Python code
            return torch.compiler.disable(bridge.__call__)(*args, **kwargs)  # type: ignore[no-untyped-call]
        return bridge(*args, **kwargs)

    return call
