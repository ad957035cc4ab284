"""Rebuilding expressions with other axes or other loads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from einloom.ir import expr as ex
from einloom.ir.expr import Apply, Const, Expr, Guard, Load, Position, Reduce
from einloom.ir.index import Atom, Axis, Clamp, Div, Index, Lookup, Mod, clamp, fixed, weighted


class Rewriter:
    """Substitutes indices for axes, all at once, and passes each load through `on_load`.

    `known` gives replacements for whole subexpressions. A reduced axis may be mapped onto any set of new axes,
    and the reduction then runs over those.
    """

    def __init__(
        self,
        axes: Mapping[Axis, Index] | None = None,
        on_load: Callable[[Load], Expr] | None = None,
        known: Mapping[Expr, Expr] | None = None,
    ) -> None:
        self.axes = axes or {}
        self.on_load = on_load
        self.memo: dict[Expr, Expr] = dict(known or {})

    def __call__(self, expr: Expr) -> Expr:
        found = self.memo.get(expr)
        if found is None:
            found = self.memo[expr] = self.rebuild(expr)
        return found

    def rebuild(self, expr: Expr) -> Expr:
        match expr:
            case Apply():
                operands = tuple([self(operand) for operand in expr.operands])
                if operands == expr.operands:
                    return expr
                if expr.op in ("cast", "bitcast"):
                    return operands[0].cast(expr.dtype) if expr.op == "cast" else operands[0].bitcast(expr.dtype)
                return ex.apply(expr.op, *operands)
            case Load():
                moved = Load(expr.source, self.indices(expr.index))
                return self.on_load(moved) if self.on_load else moved
            case Position():
                return ex.position(self.index(expr.index), expr.dtype)
            case Guard():
                return ex.guard(self.indices(expr.conditions), self(expr.body))
            case Reduce():
                term = [self(part) for part in expr.term]
                return ex.reduce(expr.op, self.loops(expr.over), term, self.indices(expr.conditions), expr.field)
        return expr

    def loops(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        """The axes that replace these as loops."""
        found: dict[Axis, None] = {}
        for axis in axes:
            new = self.axes[axis].axes if axis in self.axes else axis.axes
            found.update(dict.fromkeys(sorted(new, key=lambda each: each.id)))
        return tuple(found)

    def indices(self, indices: Iterable[Index]) -> tuple[Index, ...]:
        return tuple([self.index(index) for index in indices])

    def index(self, index: Index) -> Index:
        if not index.lookups and index.axes.isdisjoint(self.axes):
            return index
        if index.atom is not None:
            return self.atom(index.atom)
        parts = [self.atom(atom) for atom, _ in index.terms]
        return weighted(parts, [scale for _, scale in index.terms], index.const)

    def atom(self, atom: Atom) -> Index:
        match atom:
            case Axis() if atom in self.axes:
                return self.axes[atom]
            case Div():
                return self.index(atom.inner) // atom.divisor
            case Mod():
                return self.index(atom.inner) % atom.divisor
            case Clamp():
                return clamp(self.index(atom.inner), self.index(atom.limit))
            case Lookup():
                value = self(atom.expr)
                return fixed(int(value.value)) if isinstance(value, Const) else Lookup(value).index
        return atom.index


def moved(axes: Iterable[Axis], index: Iterable[Index]) -> dict[Axis, Index]:
    """The substitution of `index` for `axes`, without the entries that change nothing."""
    return {axis: to for axis, to in zip(axes, index) if axis.extent > 1 and to.atom is not axis}


def substitute(expr: Expr, axes: Iterable[Axis], index: Iterable[Index]) -> Expr:
    mapping = moved(axes, index)
    return Rewriter(mapping)(expr) if mapping else expr


def all_indices(roots: Iterable[Expr]) -> list[Index]:
    found: list[Index] = []
    for expr in ex.walk(roots):
        if isinstance(expr, Load):
            found += expr.index
        elif isinstance(expr, Position):
            found.append(expr.index)
        elif isinstance(expr, Guard | Reduce):
            found += expr.conditions
    return found


def split(axis: Axis, factor: int, first_id: int) -> Rewriter:
    """Rewrites `axis` as an outer axis and an inner one of extent `factor`."""
    outer, inner = Axis(first_id, axis.extent // factor), Axis(first_id + 1, factor)
    return Rewriter({axis: outer.index * factor + inner.index})
