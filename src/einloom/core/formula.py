"""What operators are written with: tensors as nodes, broadcasting, promotion and the named reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from einloom.core import opened, tree
from einloom.core.convert import operand
from einloom.core.placement import across_devices
from einloom.core.tensor import Tensor, TraceError, active, from_array, peek, transferred
from einloom.core.trace import Complaint, current
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import DType, bool_, float32, int32, int64, promote_types, uint64
from einloom.ir.expr import Expr
from einloom.ir.graph import Node, Shape, Variable
from einloom.ir.index import ZERO, Axis, Index, indices, make_axes, ravel, undecided, volume, within
from einloom.runtime.buffers import Array
from einloom.runtime.device import CPU

FUSED_PIECES = 6  # a join of more is written piece by piece, since each element would test them all
REDUCTION_NAMES = ("sum", "mean", "prod", "max", "min", "logsumexp", "any", "all", "argmax", "argmin")


def node(tensor: Any) -> Node:
    return current().read(operand(tensor))


def wrap(value: Node) -> Tensor:
    return current().wrap(value)


def define(shape: Sequence[int], body: Callable[..., Expr], dtype: DType | None = None) -> Tensor:
    """The tensor whose element at `i, j, ...` is `body(i, j, ...)`."""
    axes = make_axes(shape)
    return wrap(graph.formula(axes, body(*indices(axes)), dtype))


def with_derivative(value: Tensor, carrier: Tensor) -> Tensor:
    """A tensor with the elements of `value` and the derivatives of `carrier`, which is itself never computed."""
    return wrap(Variable(node(value), graph.convert(node(carrier), value.dtype), graph.CUSTOM))


def table(values: Array) -> Tensor:
    """Constants that depend only on shapes, worked out in NumPy while a formula is traced."""
    made, trace = from_array(np.ascontiguousarray(values)), active.get()
    return made if trace is None or trace.placement in (None, CPU) else transferred(made, trace.device)


def known(tensor: Any, what: str) -> Array:
    """The values of a tensor that decide a size."""
    if (trace := active.get()) and not trace.can_read:
        raise TraceError(
            f"{what} depends on the data, so it cannot be traced: call it outside `jit`, `vmap` and `scan`"
        )
    return peek(operand(tensor))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def result_type(*operands: Any) -> DType:
    """PyTorch's promotion: a 0-d tensor, and then a Python number, counts only if it is of a higher category."""
    ranks: list[list[DType]] = [[], [], []]
    for value in operands:
        if is_number(value):
            ranks[2].append(bool_ if isinstance(value, bool) else float32 if isinstance(value, float) else int64)
        else:
            value = operand(value)
            ranks[not value.shape].append(value.dtype)
    found = [reduce(promote_types, dtypes) for dtypes in ranks if dtypes]
    return max(found, key=lambda dtype: dtype.category)


def floating(dtype: DType) -> DType:
    return dtype if dtype.is_floating_point else float32


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """The shape that tensors of these shapes broadcast to."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if size != 1 and result[dim] not in (1, size):
                listed = " and ".join(str(tuple(each)) for each in shapes)
                raise ValueError(
                    f"shapes {listed} do not broadcast: dimension {dim - len(result)} is {result[dim]} and {size}"
                )
            result[dim] = size if size != 1 else result[dim]
    return tuple(result)


def element(value: Any, index: Sequence[Index], dtype: DType | None = None) -> Expr:
    """The element of a tensor or a number at `index`, broadcast, and converted as if to a tensor of `dtype`."""
    if is_number(value):
        dtype = dtype or result_type(value)
        is_whole = not (isinstance(value, float) or dtype.is_floating_point)
        if is_whole and not int64.lowest <= value <= (uint64 if dtype is uint64 else int64).highest:
            raise OverflowError(f"{value} does not fit in {dtype.name}")
        return current().number(value, dtype.compute)
    source = node(value)
    own = index[len(index) - len(source.shape) :]
    found = source[[i if size != 1 else ZERO for i, size in zip(own, source.shape)]]
    return found if dtype is None else found.cast(dtype.compute)


def broadcast(*operands: Any) -> tuple[Shape, list[Any]]:
    """The common shape of tensors and numbers, which open tensors then take."""
    values = [value if is_number(value) else operand(value) for value in operands]
    shape = broadcast_shapes(*(value.shape for value in values if not is_number(value) and not opened.is_open(value)))
    for value in values:
        opened.close(value, shape)
    return shape, values


def elementwise(
    function: Callable[..., Expr], *operands: Any, promote: Callable[[DType], DType] | None = None
) -> Tensor:
    """`function` of broadcast, promoted operands. `promote` may widen their dtype further."""
    shape, values = broadcast(*operands)
    dtype = promote(result_type(*values)) if promote else result_type(*values)
    axes = make_axes(shape)
    # With no elements the function only gives the dtype, and ones pass its checks, such as that of a divisor.
    values = values if volume(axes) else [1] * len(values)
    result = function(*(element(value, indices(axes), dtype) for value in values))
    return wrap(graph.formula(axes, result, dtype if result.dtype is dtype.compute else result.dtype))


def reduction_dtype(name: str, dtype: DType) -> DType:
    if name in ("sum", "prod"):
        return dtype if dtype.is_floating_point or dtype is uint64 else int64
    if name == "mean" and not dtype.is_floating_point:
        raise TypeError(f"the mean needs a floating-point dtype, not {dtype.name}")
    return {"logsumexp": floating(dtype), "any": bool_, "all": bool_, "argmax": int64, "argmin": int64}.get(name, dtype)


def rank_of(over: Sequence[Axis]) -> Index:
    """The row-major position among reduced axes."""
    return ravel(indices(over), [axis.extent for axis in over])


def winner(name: str, over: Sequence[Axis], term: Expr, conditions: Iterable[Index], rank: Index, field: int) -> Expr:
    """The value (field 0) or the rank (field 1) of the first winner. All of the gradient goes to it."""
    place = ex.position(rank, int32 if rank.high < (1 << 31) - 1 else int64)
    return ex.reduce(name, over, [term, place], conditions, field)


def reduced(
    name: str,
    axes: Sequence[Axis],
    over: Sequence[Axis],
    term: Expr,
    dtype: DType,
    conditions: Sequence[Index] = (),
    rank: Index | None = None,
) -> Node:
    """One of `REDUCTION_NAMES`, over the terms where the conditions hold, as a node of `dtype`."""

    def total(op: str, value: Expr) -> Expr:
        return graph.formula(axes, ex.reduce(op, over, [value], conditions))[indices(axes)]

    if name in ("argmax", "argmin"):
        place = graph.formula(axes, winner(name, over, term, conditions, rank or rank_of(over), 1))[indices(axes)]
        reached = undecided(conditions) == () and volume(over)
        return graph.formula(axes, (place if reached else place.eq(place.dtype.highest).where(0, place)).cast(int64))
    term = (term.cast(bool_) if name in ("any", "all") else term).cast(dtype.compute)
    if name == "mean":
        count = total("sum", ex.const(1, int64)).maximum(1) if conditions else ex.const(max(volume(over), 1), int64)
        return graph.formula(axes, total("sum", term) / count.cast(term.dtype), dtype)
    if name == "logsumexp":
        peak = total("max", term).apply("detach")
        shift = graph.formula(axes, (abs(peak) < math.inf).where(peak, 0))[indices(axes)]
        mass = total("sum", (term - shift).apply("exp"))
        # With no mass, the gradient is 0 rather than 0 / 0.
        return graph.formula(axes, mass.eq(0).where(-math.inf, mass.eq(0).where(1, mass).apply("log") + shift), dtype)
    return graph.formula(axes, ex.reduce({"any": "max", "all": "min"}.get(name, name), over, [term], conditions), dtype)


def joined(shape: Sequence[int], pieces: Sequence[tuple[Sequence[int], Node]], dtype: DType) -> Node:
    """The array of `shape` that is tiled by nodes, each given with the coordinates of its corner."""
    if len(pieces) <= FUSED_PIECES:
        axes = make_axes(shape)
        value: Expr = ex.const(0, dtype.compute)
        for number, (corner, piece) in enumerate(pieces):
            index = [axis.index - start for axis, start in zip(axes, corner)]
            inside = [condition for pair in zip(index, piece.shape) for condition in within(*pair)]
            found = ex.guard(inside, piece[index].cast(dtype.compute))
            value = ex.holds(inside).where(found, value) if number else found
        return graph.formula(axes, value, dtype)
    whole = graph.full(shape, 0, dtype)
    for corner, piece in pieces:
        own = make_axes(piece.shape)
        index = [axis.index + start for axis, start in zip(own, corner)]
        whole = graph.scatter(whole, own, index, piece[indices(own)].cast(dtype.compute))
    return whole


def require(axes: Sequence[Axis], fails: Expr, word: Expr, complaint: Complaint) -> None:
    """Raises `complaint(word)` when the program runs, if `fails` at any point. There, `word` must not be 0."""
    current().check(graph.formula((), ex.reduce("max", axes, [fails.where(word.cast(uint64), 0)])), complaint)


def refuse(fails: Expr, complaint: Exception) -> None:
    """Raises `complaint` when the program runs, if `fails` at any point of its axes."""
    axes = sorted(fails.axes, key=lambda axis: axis.id)
    require(axes, fails, ex.const(1, uint64), lambda word: type(complaint)(*complaint.args))


@across_devices
def store_result(out: Any, result: Any, /) -> Any:
    """Writes an operator's results to `out=`."""
    for value, target in zip(tree.leaves(result), tree.matching(result, out, "`out`")):
        if value is None:
            continue
        if not isinstance(target, Tensor):
            raise TypeError(f"`out` must be a tensor, not {type(target).__name__}")
        if target.shape != value.shape:
            raise ValueError(f"the result has shape {value.shape}, but is to be written to shape {target.shape}")
        if value.dtype.category > target.dtype.category:
            raise TypeError(f"a result of dtype {value.dtype.name} cannot be written to dtype {target.dtype.name}")
        current().write(target, graph.convert(node(value), target.dtype))
    return tree.refill(result, tree.leaves(out))
