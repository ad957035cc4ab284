"""Divides a data set among the ranks."""

from __future__ import annotations

from collections.abc import Iterator, Sized

from einloom.distributed.group import get_rank, get_world_size
from einloom.ops.random import Generator
from einloom.ops.samplers import randperm

__all__ = ["DistributedSampler"]


class DistributedSampler:
    """The indices of one rank's share of a data set. Call `set_epoch` before each epoch, for another order.

    As in PyTorch, all shares have one length: a few samples appear twice, or with `drop_last` a few are left out.
    With `pad=False` instead, each appears exactly once, and the lengths may differ by one.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        pad: bool = True,
    ) -> None:
        self.num_replicas = get_world_size() if num_replicas is None else num_replicas
        self.rank = get_rank() if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"there is no rank {self.rank} among {self.num_replicas}")
        self.dataset, self.shuffle, self.seed, self.drop_last, self.pad = dataset, shuffle, seed, drop_last, pad
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def _places(self) -> range:
        size, ranks = len(self.dataset), self.num_replicas
        if self.drop_last:
            size -= size % ranks
        elif self.pad:
            size += -size % ranks
        return range(self.rank, size, ranks)

    def __len__(self) -> int:
        return len(self._places())

    def __iter__(self) -> Iterator[int]:
        size = len(self.dataset)
        order = randperm(size, generator=Generator(self.seed + self.epoch)).tolist() if self.shuffle else range(size)
        return (order[place % size] for place in self._places())
