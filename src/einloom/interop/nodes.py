"""One node of a graph of ATen operators: what it is, and its value under a trace."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._inductor import inductor_prims
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils._pytree import tree_leaves

from einloom.aten import OPERATORS
from einloom.core.formula import node as node_of
from einloom.core.formula import wrap
from einloom.core.layout import MemoryFormat
from einloom.core.tensor import Tensor
from einloom.interop.memory import DTYPES, refusal
from einloom.ir import graph
from einloom.ir.dtype import float32
from einloom.ops.pointwise import fma
from einloom.ops.random import Generator

aten = torch.ops.aten
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_SPECIAL: dict[Any, Any] = {
    aten.sym_size.int: Tensor.size,
    aten.sym_numel.default: Tensor.numel,
    torch.ops.prims.convert_element_type.default: lambda input, dtype: input.to(DTYPES[dtype]),
    inductor_prims.fma: fma,
}


def name_of(node: Node) -> str:
    return str(getattr(node.target, "overloadpacket", None) or getattr(node.target, "__name__", node.target))


def is_item(node: Node) -> bool:
    """Whether it takes one of another node's several results."""
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    """Whether it shares the memory of its first argument."""
    if is_item(node):
        return is_view(node.all_input_nodes[0])
    return bool(getattr(node.target, "is_view", False))


def is_write(node: Node) -> bool:
    """A graph is pure, but for the copies into its inputs with which it ends."""
    return node.target is aten.copy_.default


def is_random(node: Node) -> bool:
    """ATen counts attention as random for its dropout, which on the CPU it does not have."""
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) and "attention" not in name_of(node)


def _is_arithmetic(node: Node) -> bool:
    """Whether it is Python's arithmetic on sizes, which are plain numbers by the time that it is traced."""
    return all(isinstance(each.meta.get("val"), _NUMBERS) for each in (node, *node.all_input_nodes))


def _is_restrided(node: Node) -> bool:
    """Whether a later node depends on where in its storage each of this one's elements lies."""
    users = [user for user in node.users if user.args and user.args[0] is node]
    return any("as_strided" in name_of(user) or (is_view(user) and _is_restrided(user)) for user in users)


def _fills_storage(model: torch.Tensor) -> bool:
    """All of einloom's results do."""
    return optimization_hint(model.untyped_storage().nbytes()) == optimization_hint(model.numel()) * model.itemsize


def obstacle(node: Node) -> str | None:
    """Why a node must run in PyTorch, as far as that shows without tracing it."""
    if _is_arithmetic(node):
        return None
    for each in (node, *node.all_input_nodes):
        for value in tree_leaves(each.meta.get("val")):
            if isinstance(value, torch.Tensor) and (reason := refusal(value)):
                return reason
    if node.target in _SPECIAL:
        return None
    if not isinstance(node.target, torch._ops.OpOverload) or node.target.namespace != "aten":
        return "it is not an ATen operator"
    if node.target._schema.is_mutable and not is_write(node):
        return "it changes its arguments"
    if node.kwargs.get("generator") is not None:
        return "it draws from a torch.Generator"
    if not (is_view(node) or is_write(node)) and _is_restrided(node) and not _fills_storage(node.meta["val"]):
        return "as_strided reads its result, which has gaps"
    return None if node.target.overloadpacket.__name__ in OPERATORS else "einloom has no such operator"


def _translated(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_translated(each) for each in value]
    if isinstance(value, torch.memory_format):
        return MemoryFormat[str(value).removeprefix("torch.")]
    if isinstance(value, torch.dtype):
        return DTYPES[value]
    return value.type if isinstance(value, torch.device) else value


def _like(value: Tensor, model: torch.Tensor) -> Tensor:
    """`value` in memory of its own, with the dtype and the order of dimensions that PyTorch would have given it.

    That costs nothing unless it is a result: the compiler chooses the layouts of intermediates.
    """
    sizes = zip(value.shape, model.shape)
    if value.ndim != model.ndim or any(isinstance(wanted, int) and size != wanted for size, wanted in sizes):
        raise ValueError(f"its result would have shape {value.shape}, not {tuple(model.shape)}")
    if model.dtype is torch.float64 and value.dtype is float32:
        raise TypeError("PyTorch's default dtype is float64, and einloom's is float32")
    strides = list(map(optimization_hint, model.stride()))
    moving = iter(sorted((dim for dim in range(value.ndim) if value.shape[dim] > 1), key=lambda dim: -strides[dim]))
    order = [next(moving) if size > 1 else dim for dim, size in enumerate(value.shape)]
    if order == sorted(order):
        return wrap(graph.convert(node_of(value), DTYPES[model.dtype]))
    ordered = wrap(graph.convert(node_of(value.permute(order)), DTYPES[model.dtype]))
    return ordered.movedim(list(range(value.ndim)), order)


def evaluate(node: Node, args: Any, kwargs: Any, generator: Generator | None) -> Any:
    """The value of a node, given those of its arguments."""
    target: Any = node.target
    if target in _SPECIAL or not isinstance(target, torch._ops.OpOverload):
        value = _SPECIAL.get(target, target)(*args, **kwargs)
    else:
        options = {key: _translated(each) for key, each in kwargs.items() if each is not None}
        if "pin_memory" in kwargs:  # a factory, whose default dtype is PyTorch's to choose
            options["dtype"] = DTYPES[node.meta["val"].dtype]
        options |= {"generator": generator} if is_random(node) else {}
        value = OPERATORS[target.overloadpacket.__name__](*_translated(args), **options)
    model = node.meta.get("val")
    return _like(value, model) if isinstance(model, torch.Tensor) and not (is_view(node) or is_write(node)) else value
