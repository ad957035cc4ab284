"""Records tensor operations as a graph. A write makes a new value of the whole storage that it touches."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from einloom.core.layout import Layout, address_of, make_layout
from einloom.core.script import Number, Script
from einloom.core.tensor import Tensor, TraceError, Weight, active, concrete, make
from einloom.core.writes import overwritten, written_mask
from einloom.ir import expr as ex
from einloom.ir import graph
from einloom.ir.dtype import DType, float64, int64, uint64
from einloom.ir.expr import Expr
from einloom.ir.graph import Input, Node, Variable
from einloom.ir.index import ZERO, Index, indices, make_axes, unravel, weighted
from einloom.runtime.buffers import Array, private_block
from einloom.runtime.device import CPU, Device, DeviceError

Complaint = Callable[[int], Exception]


@dataclass(eq=False)
class Region:
    """Memory from outside the trace. It starts `shift` bytes from the data of `owner`, which `source` names."""

    owner: Tensor
    source: str
    is_argument: bool
    input: Input
    shift: int

    def __post_init__(self) -> None:
        self.start = address_of(self.owner._array) + self.shift
        self.end = self.start + self.input.size * self.input.dtype.itemsize

    @property
    def is_steady(self) -> bool:
        """Whether packed copies of it are likely to last from one call to the next."""
        return private_block(self.owner._array) is not None and (isinstance(self.owner, Weight) or not self.is_argument)


@dataclass(eq=False)
class Cell:
    """The storage of traced tensors. A cell whose memory overlaps another's moves into a `parent` that spans both.

    A `detached` cell is its parent, read without a gradient.
    """

    trace: Trace
    node: Node
    depth: int
    device: Device
    region: Region | None = None
    written: bool = False
    parent: tuple[Cell, int] | None = None
    detached: bool = False


def user_line() -> str:
    package = str(Path(__file__).parent.parent)
    frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(package)]
    return f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else "an unknown line"


class Trace:
    """A recording for `jit`, which Python code cannot read values from. `EagerTrace` lifts that limit."""

    is_eager = False

    def __init__(self) -> None:
        self.script = Script()
        self.names = count()
        self.regions: list[Cell] = []
        self.proxies: dict[tuple[int, Layout], Tensor] = {}
        self.numbers: dict[Any, tuple[Input, Any]] = {}
        self.merged: dict[Node, Node] = {}
        self.checks: dict[Node, Complaint] = {}
        self.borrowed: list[Array] = []  # the NumPy arrays that the traced code made into tensors
        self.labels: dict[Node, str] = {}
        # For each enclosing `scan` or `vmap`: the value at its start of each older cell that it has touched.
        self.scopes: list[dict[Cell, Variable]] = []
        self.batches: list[tuple[Node, int]] = []  # for each enclosing `vmap`: the member's number, and the size
        self.device = CPU  # the GPU that the program uses, if any
        self.placement: Device | None = None  # where the operator that is being traced puts its results

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = active.set(self)
        try:
            yield
        finally:
            active.reset(token)

    @contextmanager
    def scope(self, *batch: tuple[Node, int]) -> Iterator[dict[Cell, Variable]]:
        """For code that is traced once and stands for many runs."""
        outer = self.scopes, self.batches
        self.scopes, self.batches = [*self.scopes, {}], [*self.batches, *batch]
        try:
            yield self.scopes[-1]
        finally:
            self.scopes, self.batches = outer

    @contextmanager
    def outside(self, depth: int) -> Iterator[None]:
        """Steps out of all but the outermost `depth` scopes."""
        inner, self.scopes = self.scopes, self.scopes[:depth]
        try:
            yield
        finally:
            self.scopes = inner

    @property
    def can_read(self) -> bool:
        return self.is_eager and not self.scopes

    def value_of(self, tensor: Tensor) -> Array:
        where = "`scan`, `vmap` or `combine`" if self.is_eager else "`jit`"
        raise TraceError(
            f"{user_line()} reads the value of a tensor under {where}, where it is not known yet. Choose between "
            "values with `einloom.where`, or return the tensor and read it outside"
        )

    def use(self, device: Device) -> Device:
        if device is not CPU:
            if self.device not in (CPU, device):
                raise DeviceError(f"one traced function can use one GPU, not both {self.device} and {device}")
            self.device = device
        return device

    def placeholder(self, shape: tuple[int, ...], dtype: DType) -> Input:
        return Input((next(self.names),), shape, dtype)

    def variable(self, node: Node) -> Variable:
        return Variable(node, node, next(self.names))

    def tensor(self, layout: Layout, cell: Cell, offset: Index | int = 0) -> Tensor:
        return make(layout.on(cell.device), None, cell, offset)

    def wrap(self, node: Node) -> Tensor:
        """A fresh tensor that holds `node`. Outside an operator, it is on the program's GPU if there is one."""
        cell = Cell(self, node, len(self.scopes), self.placement or self.device)
        return self.tensor(make_layout(node.dtype, node.shape), cell)

    def number(self, value: Any, dtype: DType) -> Expr:
        """A Python number as a scalar. One that may change from call to call is an input."""
        if type(value) is not Number and not (self.is_eager and isinstance(value, float)):
            return ex.const(value, dtype)
        key = value.name if type(value) is Number else len(self.numbers)
        if key not in self.numbers:
            self.numbers[key] = self.placeholder((), float64 if isinstance(value, float) else int64), value
        return self.numbers[key][0][()].cast(dtype)

    def check(self, failure: Node, complaint: Complaint) -> None:
        """Makes the program raise `complaint(word)` if the 0-d uint64 node `failure` is not zero."""
        if not (isinstance(failure, graph.Formula) and isinstance(failure.expr, ex.Const) and not failure.expr.value):
            self.checks.setdefault(failure, complaint)

    def adopt(self, tensor: Tensor) -> Tensor:
        """The traced tensor that stands for `tensor`. Memory that a function finds by itself is read at each call."""
        if isinstance(tensor._storage, Cell) and tensor._storage.trace is self:
            return tensor
        # Two parameters over one memory have a gradient each.
        key = (address_of(concrete(tensor)._array) if type(tensor) is Tensor else id(tensor), tensor._layout)
        if id(tensor) not in self.script.names:  # `set_` can give it other memory
            self.script.require(f"{self.script.constant(tensor)}._array is {self.script.constant(tensor._array)}")
        if key not in self.proxies:
            self.proxies[key] = self.enter(tensor, self.script.constant(tensor), is_argument=False)
        return self.proxies[key]

    def enter(self, tensor: Tensor, source: str, is_argument: bool) -> Tensor:
        layout = concrete(tensor)._layout
        shape = layout.shape if layout.is_contiguous else layout.memory_shape if layout.is_dense else (layout.span,)
        region = Region(
            tensor, source, is_argument, self.placeholder(shape, layout.dtype), layout.lowest * layout.dtype.itemsize
        )
        cell = Cell(self, region.input, 0, self.use(layout.device), region)
        self.regions.append(cell)
        self._merge_overlaps(cell)
        proxy = make(layout, None, cell, -layout.lowest)
        if hasattr(tensor, "_label"):
            self.labels[region.input] = proxy._label = tensor._label
        return proxy

    def _merge_overlaps(self, cell: Cell) -> None:
        """Memory that is reached in two ways must be one cell, once either way writes it."""
        assert cell.region is not None
        start, end, written = cell.region.start, cell.region.end, cell.written
        for other in self.regions:
            near = (written or other.written) and other is not cell and other.region
            if near and max(start, near.start) < min(end, near.end):
                self._merge_overlaps(self._union(other, cell))
                return

    def _union(self, first: Cell, second: Cell) -> Cell:
        a, b = first.region, second.region
        assert a is not None and b is not None
        dtype = a.input.dtype
        if dtype is not b.input.dtype or (a.start - b.start) % dtype.itemsize:
            raise ValueError("cannot write to memory that another operand reads with a different dtype or alignment")
        if any(cell in scope for scope in self.scopes for cell in (first, second)):
            raise TraceError("under `scan` or `vmap`, write to outside memory through the one tensor that reads it")
        start, end = min(a.start, b.start), max(a.end, b.end)
        whole = self.placeholder(((end - start) // dtype.itemsize,), dtype)
        region = Region(a.owner, a.source, a.is_argument or b.is_argument, whole, a.shift + start - a.start)
        union = Cell(self, whole, 0, first.device, region, written=True)
        distance, address = address_of(b.owner._array) - address_of(a.owner._array), self.script.constant(address_of)
        self.script.require(f"{address}({b.source}._array) - {address}({a.source}._array) == {distance}")
        for cell, part in ((first, a), (second, b)):
            shift = (part.start - start) // dtype.itemsize
            (axis,) = make_axes([part.input.size])
            self.merged[part.input] = graph.reshape(
                graph.formula([axis], whole[[axis.index + shift]], dtype), part.input.shape
            )
            if cell.node is not part.input:
                value, mask = graph.reshape(cell.node, part.input.shape), written_mask(part.input, cell.node)
                union.node = overwritten(union.node, make_layout(dtype, value.shape), shift, value, mask)
            cell.parent = union, shift
            self.regions.remove(cell)
        self.regions.append(union)
        return union

    def locate(self, tensor: Tensor) -> tuple[Cell, Any]:
        tensor = self.adopt(tensor)
        cell, offset = tensor._storage, tensor._offset
        while cell.parent:
            cell, offset = cell.parent[0], offset + cell.parent[1]
        for scope in self.scopes[cell.depth :]:
            if cell not in scope:
                cell.node = scope[cell] = self.variable(cell.node)
        return cell, offset

    def read(self, tensor: Tensor) -> Node:
        """The present value of a tensor, as a node of its shape."""
        (cell, offset), layout = self.locate(tensor), tensor._layout
        value = cell.node
        if not layout.is_contiguous or layout.shape != value.shape:
            axes = make_axes(layout.shape)
            flat = weighted(indices(axes), layout.strides) + offset
            value = graph.formula(axes, value[unravel(flat, value.shape)], layout.dtype)
        detached = isinstance(tensor._storage, Cell) and tensor._storage.detached
        return graph.pointwise(lambda x: x.apply("detach"), value) if detached else value

    def detach(self, tensor: Tensor) -> Tensor:
        cell, offset = self.locate(tensor)
        twin = Cell(self, cell.node, cell.depth, cell.device, parent=(cell, 0), detached=True)
        return self.tensor(tensor._layout, twin, offset)

    def writable(self, tensor: Tensor) -> tuple[Cell, Any]:
        """Where a tensor lies, for a write to come."""
        if not tensor._layout.writable:
            raise ValueError("cannot write to a tensor over read-only or byte-swapped memory; clone it first")
        if tensor._layout.may_repeat:
            raise ValueError("cannot write to a tensor in which several positions are one element; clone it first")
        cell, _ = self.locate(tensor)
        if not cell.written:
            cell.written = True
            if cell.region:
                self._merge_overlaps(cell)
        return self.locate(tensor)

    def write(self, tensor: Tensor, value: Node, mask: Node | None = None) -> None:
        """Replaces a tensor's elements, or those that `mask` selects, by those of a node with its shape and dtype."""
        cell, offset = self.writable(tensor)
        cell.node = overwritten(cell.node, tensor._layout, offset, value, mask)

    @contextmanager
    def reading_as(self, tensor: Tensor, value: Node) -> Iterator[None]:
        """Has a tensor read as another node with the same elements. That is not a write."""
        cell, offset = self.locate(tensor)
        before = cell.node
        cell.node = during = overwritten(before, tensor._layout, offset, value)
        yield
        if cell.node is during:
            cell.node = before

    def count(self, counter: Tensor) -> Node:
        """Takes the next number from a 0-d uint64 counter. Under `vmap`, each member of the batch gets its own."""
        total, member = 1, ex.position(ZERO, uint64)
        for position, size in self.batches:
            total, member = total * size, member * size + position[()]
        old = self.read(counter)[()]
        self.write(counter, graph.formula((), old + total))
        return graph.formula((), old + member if self.batches else old)

    def updates(self) -> dict[Node, Node]:
        """The new value of each input that was written."""
        changed = [cell for cell in self.regions if cell.region and cell.node is not cell.region.input and cell.written]
        return {cell.region.input: graph.reshape(cell.node, cell.region.input.shape) for cell in changed if cell.region}

    def release(self) -> None:
        """Lets go of outside memory. Cells and their trace form cycles, which would hold it until a collection."""
        self.regions.clear()
        self.proxies.clear()
        self.borrowed.clear()

    def resolved(self, nodes: list[Node]) -> list[Node]:
        """The nodes, reading merged memory through its one input."""
        while self.merged and not self.merged.keys().isdisjoint(graph.topological(nodes)):
            nodes = graph.replace(nodes, self.merged)
        return nodes


def current() -> Trace:
    trace = active.get()
    assert trace is not None, "a formula runs only under a trace; mark its function as an `operator`"
    return trace


@contextmanager
def suspended() -> Iterator[None]:
    """Runs code at once and only once, even under a trace. State that outlives the trace is made this way."""
    token = active.set(None)
    try:
        yield
    finally:
        active.reset(token)
