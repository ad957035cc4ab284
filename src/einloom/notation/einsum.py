"""`einsum` and its relatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from einloom.core import opened
from einloom.core.autodiff import as_node
from einloom.core.convert import operand
from einloom.core.formula import REDUCTION_NAMES, is_number, joined, reduction_dtype, result_type, wrap
from einloom.core.operators import operator
from einloom.core.tensor import Tensor
from einloom.core.trace import current
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import DType, as_dtype
from einloom.ir.expr import Expr, Load, Reduce
from einloom.ir.graph import Formula, Node
from einloom.ir.rewrite import Rewriter
from einloom.notation.build import Block, Semiring, blocks
from einloom.notation.solve import Solved, solve_spec

__all__ = ["concat_sum", "einmax", "einsum", "outer_sum", "solve", "tropical"]

Combine = str | Callable[..., Any]


def _scalar_function(
    function: Callable[..., Any], dtypes: Sequence[DType]
) -> tuple[Callable[[Sequence[Expr]], Expr], DType]:
    """Traces `function` on 0-d tensors, and folds its graph into one expression."""
    trace = current()
    holes: list[Node] = [trace.placeholder((), dtype) for dtype in dtypes]
    checks = len(trace.checks)
    with trace.scope():
        result = as_node(function(*map(wrap, holes)))
    varying = set(holes)
    order = graph.topological([result])
    for each in order:
        if not varying.isdisjoint(each.sources):
            varying.add(each)
            if each.shape or not isinstance(each, Formula) or isinstance(each.expr, Reduce):
                raise TypeError("`combine` receives scalars, and may use only pointwise operations on them")
    if result.shape:
        raise TypeError(f"`combine` must return a scalar, not a tensor of shape {result.shape}")
    pending = {node: trace.checks.pop(node) for node in list(trace.checks)[checks:]}

    def apply(values: Sequence[Expr]) -> Expr:
        found = dict(zip(holes, values))

        def inlined(load: Load) -> Expr:
            return found.get(load.source, load)

        for each in graph.topological([result, *pending]):
            if isinstance(each, Formula) and any(source in found for source in each.sources):
                value = Rewriter(on_load=inlined)(each.expr)
                found[each] = value.cast(each.dtype).cast(value.dtype)
        for node, complaint in pending.items():
            word = found.get(node, node[()])
            over = sorted(word.axes, key=lambda axis: axis.id)
            trace.check(graph.formula((), ex.reduce("max", over, [word])), complaint)
        return found.get(result, result[()])

    return apply, result.dtype


def _combines(combine: Combine, parts: Sequence[Block], promoted: DType) -> tuple[list[Any], DType]:
    """How each block combines its operands' values, and the dtype that all of them give together."""
    found: list[Any] = [combine] * len(parts)
    samples = []
    for place, part in enumerate(parts):
        if callable(combine) and part.members:
            found[place], dtype = _scalar_function(combine, [tensor.dtype for _, tensor in part.members])
            samples.append(wrap(graph.full((), 0, dtype)))
    return found, result_type(*samples) if samples else promoted


def _solved(spec: str, operands: Sequence[Any], sizes: dict[str, Any]) -> tuple[Solved, list[Any]]:
    if len(operands) == 1 and isinstance(operands[0], list | tuple) and all(isinstance(x, Tensor) for x in operands[0]):
        operands = operands[0] or operands
    values = [value if is_number(value) else operand(value) for value in operands]
    shapes = [None if opened.is_open(value) else getattr(value, "shape", ()) for value in values]
    labels = [f" ({value._label!r})" if hasattr(value, "_label") else "" for value in values]
    return solve_spec(spec, shapes, [f"operand {n}{label}" for n, label in enumerate(labels, 1)], sizes), values


def _close(solved: Solved, values: Sequence[Any]) -> None:
    """Gives each open operand the shape of its term. Its fan-in is the product of its reduced axes."""
    kept = {name for item in solved.spec.result for name in item.names}
    for term, value in zip(solved.spec.operands, values):
        fan_in = 1
        for name in {name for item in term for name in item.names} - kept:
            fan_in *= solved.sizes[name]
        opened.close(value, solved.shape(term), fan_in)


@operator
def einsum(
    spec: str,
    /,
    *operands: Any,
    combine: Combine = "mul",
    reduce: str = "sum",
    dtype: DType | None = None,
    **sizes: Any,
) -> Tensor:
    """Loops over every axis of `spec`, combines the operands' values, and reduces the axes that the result lacks.

    `combine` is "mul", "add" or a function of scalars. `reduce` is "sum", "mean", "prod", "max", "min",
    "logsumexp", "any", "all", "argmax" or "argmin". `sizes` fixes what the operands leave open, and `dtype` converts
    them first. docs/notation.md teaches the spec.

    >>> import einloom as el
    >>> el.einsum("2*o+k, k -> o", el.tensor([1, 2, 3, 4, 5]), el.tensor([1, 1, 1]))
    tensor([ 6, 12])
    """
    if reduce not in REDUCTION_NAMES:
        raise ValueError(f"`reduce` must be one of {', '.join(REDUCTION_NAMES)}, not {reduce!r}")
    if not callable(combine) and combine not in ("mul", "add"):
        raise ValueError(f"`combine` must be 'mul', 'add' or a function, not {combine!r}")
    solved, values = _solved(spec, operands, sizes)
    _close(solved, values)
    if any(map(opened.is_open, operands)):  # one open operand may have served two terms
        solved, values = _solved(spec, values, sizes)
    promoted = as_dtype(dtype) if dtype else result_type(*values)
    tensors = [wrap(as_node(value, promoted)) if is_number(value) else value for value in values]
    if dtype:
        tensors = [wrap(graph.convert(as_node(t), promoted)) for t in tensors]
    parts = blocks(solved, tensors)

    # Where no two values meet, the spec only moves them: they keep their dtype, and may need no copy.
    moves = not callable(combine) and reduce in ("sum", "prod", "max", "min", "mean")
    moves = moves and all(len(part.members) <= 1 and not part.reduces for part in parts)
    if moves and len(parts) == 1 and parts[0].members and (result := parts[0].as_view()) is not None:
        return result
    combines, promoted = _combines(combine, parts, promoted)
    final = promoted if moves else reduction_dtype(reduce, promoted)
    name = "sum" if moves and reduce == "mean" else reduce
    nodes = [part.node(Semiring(each, name, promoted, final)) for part, each in zip(parts, combines)]
    if len(parts) == 1:
        return wrap(nodes[0])
    pieces = [(part.starts, each) for part, each in zip(parts, nodes)]
    return wrap(joined(solved.shape(solved.spec.result), pieces, final))


def solve(spec: str, /, *operands: Any, **sizes: Any) -> dict[str, Any]:
    """The size of every axis of `spec`, and the shape of every row.

    >>> import einloom as el
    >>> el.solve("..batch.. (h d) -> ..batch.. h d", el.zeros(2, 3, 12), h=4)
    {'h': 4, 'd': 3, 'batch': (2, 3)}
    """
    solved, _ = _solved(spec, operands, sizes)
    in_rows = {name for row in solved.rows.values() for name in row}
    rows = {name: tuple(solved.sizes[axis] for axis in row) for name, row in solved.rows.items() if name in spec}
    return {name: size for name, size in solved.sizes.items() if name not in in_rows} | rows


def tropical(spec: str, /, *operands: Any, **sizes: Any) -> Tensor:
    """The max-plus product: adds the operands' values, and takes the maximum."""
    return einsum(spec, *operands, combine="add", reduce="max", **sizes)


def outer_sum(spec: str, /, *operands: Any, **sizes: Any) -> Tensor:
    """Adds the operands' values, and sums."""
    return einsum(spec, *operands, combine="add", **sizes)


def einmax(spec: str, /, *operands: Any, **sizes: Any) -> Tensor:
    """The maximum over the axes that the result lacks."""
    return einsum(spec, *operands, reduce="max", **sizes)


def concat_sum(spec: str, /, *operands: Any, negated: bool = False, **sizes: Any) -> Tensor:
    """`einsum` for a spec with segments, such as `a, b -> a^b`, negated on request."""
    result = einsum(spec, *operands, **sizes)
    return -result if negated else result
