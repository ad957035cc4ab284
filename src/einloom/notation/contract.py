"""Splits a product of three or more operands into products of two, where the reduction distributes over it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from einloom.core.formula import reduced
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.expr import Expr
from einloom.ir.graph import Variable
from einloom.ir.index import Axis, indices

DISTRIBUTES = {("mul", "sum"), ("add", "max"), ("add", "min"), ("add", "logsumexp")}


def _path(factors: Sequence[Expr], kept: frozenset[Axis]) -> list[tuple[int, ...]]:
    import opt_einsum  # slow to import, and few programs need it

    every = sorted(frozenset().union(*(factor.axes for factor in factors)), key=lambda axis: axis.id)
    terms = [[axis for axis in every if axis in group] for group in (*(factor.axes for factor in factors), kept)]
    *operands, result = ("".join(opt_einsum.get_symbol(every.index(axis)) for axis in term) for term in terms)
    shapes = [tuple(axis.extent for axis in term) for term in terms[:-1]]
    return opt_einsum.contract_path(f"{','.join(operands)}->{result}", *shapes, shapes=True)[0]


def _shared_by_paths(
    name: str, axes: Sequence[Axis], over: Sequence[Axis], term: Expr, paths: Expr
) -> tuple[Expr, Expr]:
    """A maximum or minimum whose tied terms each stand for several `paths`, and how many paths reach it.

    Weighing the ties by those counts shares the gradient among all the tied paths equally, as one reduction would.
    """
    best = reduced(name, axes, over, term, term.dtype)
    weight = term.eq(best[indices(axes)]).where(paths, 0)
    count = graph.formula(axes, ex.reduce("sum", over, [weight]))[indices(axes)]
    carrier = graph.formula(axes, ex.reduce("sum", over, [term * (weight / count.maximum(1))]))
    return Variable(best, carrier, graph.CUSTOM)[indices(axes)], count


def contract(combine: str, name: str, factors: Sequence[Expr], kept: frozenset[Axis]) -> Expr:
    """The reduction of the combined factors over each of their axes that is not `kept`, in a cheap order."""
    join: Callable[[Expr, Expr], Expr] = getattr(operator, combine)
    one: Expr = ex.const(1, factors[0].dtype)
    pending = [(factor, one) for factor in factors]
    for chosen in _path(factors, kept):
        picked = [pending.pop(place) for place in sorted(chosen, reverse=True)][::-1]
        term = reduce(join, [factor for factor, _ in picked])
        paths = reduce(operator.mul, [count for _, count in picked])
        needed = kept.union(*(factor.axes for factor, _ in pending))
        every = sorted(term.axes, key=lambda axis: axis.id)
        axes, over = [axis for axis in every if axis in needed], [axis for axis in every if axis not in needed]
        if name in ("max", "min") and term.dtype.is_floating_point:
            pending.append(_shared_by_paths(name, axes, over, term, paths))
        else:
            pending.append((reduced(name, axes, over, term, term.dtype)[indices(axes)], one))
    return pending[0][0]
