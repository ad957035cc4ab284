"""A dependency graph that stays in topological order while its items merge and gain edges."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

from einloom.ir.graph import Node


class Item(Protocol):
    @property
    def reads(self) -> Sequence[Node]: ...

    @property
    def writes(self) -> Sequence[Node]: ...


T = TypeVar("T", bound=Item)


class Dag(Generic[T]):
    """Searches and reorders only between the two items concerned, as in Pearce and Kelly's algorithm."""

    def __init__(self, items: Iterable[T]) -> None:
        self.rank = {item: rank for rank, item in enumerate(items)}
        self.parents: dict[T, dict[T, None]] = {item: {} for item in self.rank}
        self.children: dict[T, dict[T, None]] = {item: {} for item in self.rank}
        self.writer: dict[Node, T] = {}
        for item in self.rank:
            for node in item.reads:
                if node in self.writer:
                    self._link(self.writer[node], item)
            self.writer.update(dict.fromkeys(item.writes, item))

    def items(self) -> list[T]:
        return sorted(self.rank, key=self.rank.__getitem__)

    def _link(self, first: T, then: T) -> None:
        self.children[first][then] = self.parents[then][first] = None

    def _between(self, start: T, edges: Mapping[T, dict[T, None]], early: T, late: T) -> list[T]:
        """What `start` reaches among the items ranked strictly between `early` and `late`."""
        found: set[T] = set()
        stack = [start]
        while stack:
            for item in edges[stack.pop()]:
                if item not in found and self.rank[early] < self.rank[item] < self.rank[late]:
                    found.add(item)
                    stack.append(item)
        return sorted(found, key=self.rank.__getitem__)

    def separated(self, early: T, late: T) -> bool:
        """Whether a third item must run after `early` and before `late`."""
        return any(late in self.children[item] for item in self._between(early, self.children, early, late))

    def _close_up(self, early: T, late: T, middle: list[T]) -> None:
        before = self._between(late, self.parents, early, late)
        after = self._between(early, self.children, early, late)
        ranks = sorted(self.rank[item] for item in (*before, *after, early, late))
        self.rank.update(zip([*before, *middle, *after], ranks))

    def require(self, first: T, then: T) -> bool:
        """Makes `first` run before `then`, unless it depends on it."""
        if self.rank[first] > self.rank[then]:
            if first in self.children[then] or self.separated(then, first):
                return False
            self._close_up(then, first, [first, then])
        self._link(first, then)
        return True

    def merge(self, early: T, late: T, merged: T) -> None:
        """Replaces two items that are not `separated`."""
        self._close_up(early, late, [early, late])
        self.rank[merged] = self.rank[late]
        self.parents[merged], self.children[merged] = {}, {}
        for old in (early, late):
            del self.rank[old]
            for parent in self.parents.pop(old):
                if parent not in (early, late):
                    del self.children[parent][old]
                    self._link(parent, merged)
            for child in self.children.pop(old):
                if child not in (early, late):
                    del self.parents[child][old]
                    self._link(merged, child)
        self.writer.update(dict.fromkeys([*early.writes, *late.writes], merged))
