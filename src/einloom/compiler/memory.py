"""Packs buffers into one block of memory, reusing the space of those that are no longer needed."""

from __future__ import annotations

from bisect import insort
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T", bound=Hashable)
ALIGNMENT = 64


def pack(uses: Sequence[Iterable[T]], sizes: Mapping[T, int]) -> tuple[dict[T, int], int]:
    """An offset for each buffer in `sizes`, and the total size. `uses` lists what each step touches, in order."""
    last = {buffer: time for time, used in enumerate(uses) for buffer in used}
    ending: dict[int, list[tuple[int, int]]] = defaultdict(list)
    live: list[tuple[int, int]] = []
    offsets: dict[T, int] = {}
    total = 0
    for time, used in enumerate(uses):
        for buffer in used:
            if buffer in offsets or buffer not in sizes:
                continue
            size, start = -(-sizes[buffer] // ALIGNMENT) * ALIGNMENT, 0
            for begin, end in live:
                if begin - start >= size:
                    break
                start = max(start, end)
            offsets[buffer], total = start, max(total, start + size)
            insort(live, (start, start + size))
            ending[last[buffer]].append((start, start + size))
        for interval in ending.pop(time, []):
            live.remove(interval)
    return offsets, total
