"""A slow, plain NumPy interpreter of the graph: the oracle for the compiler."""

import numpy as np

from einloom.ir import graph
from einloom.ir.expr import Apply, Const, Guard, Load, Position
from einloom.ir.graph import Formula, Host, Input, Result, Scan, Scatter, Variable
from einloom.ir.index import Axis, Clamp, Div, Mod
from einloom.ir.reduction import SELECTIONS, identity
from einloom.ir.scalar import OPS


class Grid:
    """Evaluates an expression at every point of some axes at once."""

    def __init__(self, axes, values):
        self.shape = tuple(axis.extent for axis in axes)
        self.axes = dict(zip(axes, np.indices(self.shape, sparse=True)))
        self.values, self.memo = values, {}

    def index(self, index):
        return sum((self.atom(atom) * scale for atom, scale in index.terms), np.int64(index.const))

    def atom(self, atom):
        if isinstance(atom, Axis):
            return self.axes[atom]
        if isinstance(atom, Div | Mod):
            return np.divmod(self.index(atom.inner), atom.divisor)[isinstance(atom, Mod)]
        if isinstance(atom, Clamp):
            return np.clip(self.index(atom.inner), 0, self.index(atom.limit))
        return self.value(atom.expr)

    def holds(self, conditions):
        return np.logical_and.reduce([self.whole(self.index(each) >= 0) for each in conditions] + [self.whole(True)])

    def whole(self, value):
        return np.broadcast_to(value, self.shape)

    def value(self, expr):
        if expr not in self.memo:
            self.memo[expr] = np.asarray(self.compute(expr)).astype(expr.dtype.numpy)
        return self.memo[expr]

    def compute(self, expr):
        if isinstance(expr, Const):
            return np.array(expr.value, expr.dtype.numpy)
        if isinstance(expr, Load):
            place = [np.clip(self.index(i), 0, size - 1) for i, size in zip(expr.index, expr.source.shape)]
            return self.values[expr.source][tuple(place)]
        if isinstance(expr, Position):
            return self.index(expr.index)
        if isinstance(expr, Guard):
            return np.where(self.holds(expr.conditions), self.value(expr.body), expr.dtype.numpy.type(0))
        assert isinstance(expr, Apply)
        operands = map(self.value, expr.operands)
        return next(operands) if expr.op == "cast" else OPS[expr.op].reference(*operands)


def _formula(node, values):
    expr = node.expr
    if not hasattr(expr, "over"):
        grid = Grid(node.axes, values)
        return grid.whole(grid.value(expr))
    grid = Grid(node.axes + expr.over, values)
    present, *term = (
        grid.whole(x).reshape(*node.shape, -1) for x in (grid.holds(expr.conditions), *map(grid.value, expr.term))
    )
    if expr.op in SELECTIONS:
        ranks = np.unique(term[0], return_inverse=True)[1].reshape(term[0].shape)
        order = np.argsort(-ranks if expr.op == "largest" else ranks, -1, kind="stable")
        return np.take_along_axis(order, term[1][..., :1], -1)[..., 0]
    neutral = identity(expr.op, [part.dtype for part in expr.term])
    terms = np.where(present, term[0], term[0].dtype.type(neutral[0]))
    if expr.op == "sum" and terms.dtype.kind == "f":
        return terms.sum(-1, np.float64)
    best = getattr(terms, expr.op.removeprefix("arg"))(-1)
    if expr.field == 0:
        return best
    wins = present & ((terms == best[..., None]) | (terms != terms))
    return np.where(wins, term[1], neutral[1]).min(-1)


def _scatter(node, values):
    grid, result = Grid(node.axes, values), values[node.base].copy()
    present = grid.holds(node.conditions)
    place = tuple(grid.whole(grid.index(index))[present] for index in node.index)
    for number, value in enumerate(grid.whole(grid.value(node.value))[present]):
        at = tuple(each[number] for each in place)
        result[at] = result[at] + value if node.accumulate else value
    return result


def _scan(node, values):
    given, rows = [values[operand] for operand in node.operands], {}
    for step in range(node.length)[:: -1 if node.reverse else 1]:
        arguments = [each[step] if place in node.rows else each for place, each in enumerate(given)]
        outputs = interpret(node.outputs, dict(zip(node.parameters, arguments)))
        given[: node.carries], rows[step] = outputs[: node.carries], outputs[node.carries :]
    return given[: node.carries] + [np.stack(each) for each in zip(*(rows[step] for step in range(node.length)))]


def interpret(outputs, inputs):
    values = dict(inputs)
    with np.errstate(all="ignore"):
        for node in graph.topological(outputs):
            if isinstance(node, Scan):
                values[node] = _scan(node, values)
            elif isinstance(node, Host):
                values[node] = np.empty(node.shape, node.dtype.numpy)
                node.function(values[node.operand], values[node], *node.options)
            elif isinstance(node, Result):
                values[node] = values[node.scan][node.place]
            elif isinstance(node, Variable):
                values[node] = values[node.value]
            elif not isinstance(node, Input):
                found = {Formula: _formula, Scatter: _scatter}[type(node)](node, values)
                values[node] = np.array(found).astype(node.dtype.numpy)
    return [values[output] for output in outputs]
