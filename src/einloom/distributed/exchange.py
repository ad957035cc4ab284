"""A collective as a node of the graph, so that it can be part of a compiled program and have a gradient."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from einloom.core.convert import from_data
from einloom.core.formula import node, wrap
from einloom.core.tensor import Tensor, TraceError
from einloom.core.trace import Trace, current
from einloom.distributed.group import current_group
from einloom.ir.dtype import bool_, uint8
from einloom.ir.graph import Host
from einloom.ops.join import cat
from einloom.runtime.buffers import Array

BUCKET_BYTES = 25 << 20

# It passes through every collective, which keeps the compiler from reordering them or dropping one.
_turn = from_data(0.0)
_numbers: weakref.WeakKeyDictionary[Trace, Iterator[int]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Exchange:
    """Combines a vector across ranks with an MPI operation, or copies that of rank `source`, a bucket at a time."""

    label: str
    operation: str | None
    source: int
    bucket_bytes: int
    number: int  # its place among the collectives of its trace

    def __call__(self, given: Array, out: Array) -> None:
        group, requests = current_group(), []
        what = f"{self.label} of {given.size - 1} {given.dtype.name}"
        group.meet(what)
        step = max(self.bucket_bytes // given.itemsize, 1)
        for part in (slice(start, start + step) for start in range(0, given.size, step)):
            if self.operation:
                requests.append(group.ranks.Iallreduce(given[part], out[part], getattr(group.mpi, self.operation)))
            else:
                np.copyto(out[part], given[part])
                requests.append(group.ranks.Ibcast(out[part], self.source))
        group.wait(requests, what)

    @property
    def order(self) -> tuple[int, str]:
        """Gradients are not on the path of `_turn`, so the compiler orders them by this."""
        return self.number, self.label

    @property
    def transpose(self) -> Any:
        """A sum over ranks is its own transpose. The other operations have no derivative."""
        if self.operation != "SUM":
            raise AttributeError("transpose")
        return replace(self, label=f"the gradient of collective {self.number}")


def exchanged(
    tensors: Sequence[Tensor], label: str, operation: str | None, source: int = 0, bucket_bytes: int = BUCKET_BYTES
) -> list[Tensor]:
    """The tensors after a collective, in their compute dtypes. Those of one dtype travel together.

    It must be called under a trace. Each rank must make the same calls in the same order, and an error says if not.
    """
    trace, results = current(), list(tensors)
    if trace.batches:
        raise TraceError("a collective cannot run under `vmap`; pass it the whole batch")
    for dtype in dict.fromkeys(each.dtype.compute for each in tensors):
        places = [place for place, each in enumerate(tensors) if each.dtype.compute is dtype]
        wire, name = dtype, operation
        if dtype is bool_:
            wire, name = uint8, {"SUM": "MAX", "PRODUCT": "MIN"}.get(operation or "", operation)
        flat = cat([each.reshape(-1).to(wire) for each in (*(tensors[place] for place in places), _turn)])
        number = next(_numbers.setdefault(trace, itertools.count()))
        function = _Exchange(label, name and name.replace("PRODUCT", "PROD"), source, bucket_bytes, number)
        sizes = [tensors[place].numel() for place in places]
        *parts, after = wrap(Host(function, node(flat), (), flat.shape, wire)).split([*sizes, 1])
        _turn.copy_(after[0])
        for place, part in zip(places, parts):
            results[place] = part.reshape(tensors[place].shape).to(dtype)
    return results
