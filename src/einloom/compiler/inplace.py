"""Lets a new value of an array take the memory of the old one, and puts the kernels in their final order.

Guarantees that every reader of the old value runs first, and that each index check runs before every write to
an input that the check does not depend on. Writes to part of an input leave the rest of its memory untouched, since
that may belong to another array or another thread.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from einloom.compiler.dag import Dag
from einloom.compiler.group import Unit
from einloom.compiler.schedule import choose_schedule
from einloom.compiler.stage import Program, Stage, address, copy_stage, store
from einloom.compiler.target import Target
from einloom.compiler.tiling import Group, alone
from einloom.ir.expr import Load
from einloom.ir.graph import Input, Node


class _Memory:
    """`home` maps a buffer to the one whose memory it shares, and `latest` maps that to its last value."""

    def __init__(self, program: Program, units: Sequence[Unit]) -> None:
        self.program = program
        self.visible = program.visible
        self.dag: Dag[Unit] = Dag(units)
        self.readers: dict[Node, list[Unit]] = defaultdict(list)
        for unit in units:
            for node in unit.reads:
                self.readers[node].append(unit)
        self.home: dict[Node, Node] = {}
        self.latest: dict[Node, Node] = {}

    def share(self, new: Node, old: Node) -> None:
        self.home[new] = home = self.home.get(old, old)
        self.latest[home] = new

    def vacate(self, old: Node, writer: Unit) -> bool:
        """Orders all other uses of `old` before `writer`, if that is possible."""
        home = self.home.get(old, old)
        users = [*self.readers[old], *([self.dag.writer[old]] if old in self.dag.writer else [])]
        if self.latest.get(home, home) is not old or old in self.visible:
            return False
        if not all(user is writer or self.dag.require(user, writer) for user in users):
            return False
        if isinstance(home, Input):
            for check in self.program.checks:
                self.dag.require(self.dag.writer[check], writer)
        return True

    def copied(self, new: Node) -> Node | None:
        """The buffer that `new` is an exact copy of, in the same layout."""
        unit = self.dag.writer[new]
        if isinstance(unit, Group) and len(unit.stages) == 1 and unit.stages[0].is_copy:
            (only,) = unit.stages[0].stores
            old = only.value
            assert isinstance(old, Load)
            same = address(old, self.program.strides) is address(only.place, self.program.strides)
            if same and old.source.size == new.size and old.source.dtype is new.dtype:
                return old.source
        return None

    def overwrites_safely(self, new: Node, old: Node) -> bool:
        """Whether the kernel that writes `new` reads each element of `old` only where it then replaces it."""
        unit = self.dag.writer[new]
        if not isinstance(unit, Group):
            return False
        writer, store = next((stage, each) for stage in unit.stages for each in stage.stores if each.target is new)
        place = address(store.place, self.program.strides)
        return old not in unit.writes and all(
            stage is writer and address(load, self.program.strides) is place
            for stage in unit.stages
            for load in stage.loads
            if load.source is old
        )

    def scatters(self, new: Node) -> dict[Node, Stage]:
        """The run of scatters that ends in `new`, last first, each by the value that it starts from."""
        found: dict[Node, Stage] = {}
        while isinstance(unit := self.dag.writer.get(new), Group) and (before := unit.stages[0].updates):
            if (old := self.copied(before)) is None:
                break
            found[old], new = unit.stages[0], old
        return found

    def write_back(self, new: Node, old: Node, replaced: set[Node]) -> list[Stage]:
        """Copies into an input what scatters have changed in a copy of it, or else all of its new value."""
        stages = []
        for start, scatter in self.scatters(new).items():
            (only,) = scatter.stores
            copy = Stage(scatter.axes, (store(old, only.index, Load(new, only.index), only.conditions),))
            homes = {node: self.home.get(node, node) for node in copy.reads if node is not new}
            if any(home in replaced or self.latest.get(home, home) is not node for node, home in homes.items()):
                break  # its indices are gone by the end
            stages.append(replace(copy, ordered=scatter.ordered))
            if start is self.latest.get(old, old):
                return stages
        return [copy_stage(new, old)]


def reuse_memory(
    program: Program, units: Sequence[Unit], updates: Mapping[Node, Node], target: Target
) -> tuple[list[Unit], dict[Node, Node]]:
    """The kernels in order, and the buffers that live in other buffers. `updates` maps an output to the input
    that it replaces."""
    memory = _Memory(program, units)
    # An input's memory holds nothing but the values that it takes on its way to the new one.
    owners = {
        scatter: old
        for new, old in updates.items()
        for scatter in memory.scatters(new).values()
        if scatter.writes[0] is new or scatter.writes[0] not in memory.visible
    }
    replaced = set(updates.values())
    dropped = set()
    for unit in units:
        if isinstance(unit, Group) and (before := unit.stages[0].updates):
            old = memory.copied(before)
            home = old and memory.home.get(old, old)
            writable = not isinstance(home, Input) or owners.get(unit.stages[0]) is home
            once = not unit.stages[0].ordered  # no cell is reached twice
            safe = old and (old not in unit.reads or (once and memory.overwrites_safely(unit.writes[0], old)))
            if old and writable and safe and memory.vacate(old, unit):
                dropped.add(memory.dag.writer[before])
                memory.share(before, old)
            memory.share(unit.writes[0], before)

    copies: list[Unit] = []
    for new, old in updates.items():
        if memory.home.get(new) is old or not new.size:
            continue
        latest = memory.latest.get(old, old)
        direct = new not in memory.home and memory.overwrites_safely(new, latest)
        if direct and memory.vacate(latest, memory.dag.writer[new]):
            memory.share(new, latest)
        else:
            for copy in memory.write_back(new, old, replaced):
                copies.append(alone(copy, choose_schedule(copy, program.strides, target)))
    return [unit for unit in memory.dag.items() if unit not in dropped] + copies, memory.home
