"""A rewrite that brings together independent commands of one program, so that they can share a launch.

The command with the longest chain of others waiting for it goes first, and takes along whichever of its kind are
ready. So each layer's side work, such as its statistics and its natural gradient, waits for that of the other layers.
"""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nnet.devices.device import Buffer, Command, Device, Matrix
from nnet.devices.replay.lifetimes import Lifetime, find_lifetimes
from nnet.devices.replay.rewrites.overlap import overlap

_MAX_ACCESSES = 256  # reads and writes that are told apart in one buffer; it keeps the time linear
_GROWTH = 1.1  # the factor by which batching may raise the temporaries' peak
_SLACK = 1 << 20  # floats by which the peak may always grow
_SMALL = 1 << 16  # floats of temporaries with which a command may run early even at the peak


class Batch(NamedTuple):
    """Commands of which none touches what another writes. They may run in any order, or at once."""

    commands: list[Command]

    def reads(self) -> list[Matrix]:
        return [matrix for command in self.commands for matrix in command.reads()]

    def writes(self) -> list[Matrix]:
        return [matrix for command in self.commands for matrix in command.writes()]

    def mapped(self, replace: Callable[[Matrix], Matrix]) -> Batch:
        return Batch([command.mapped(replace) for command in self.commands])

    def issue(self, device: Device) -> None:
        for command in self.commands:
            command.issue(device)


def prerequisites(commands: list[Command]) -> list[set[int]]:
    """For each command, the earlier ones that it must follow."""
    read: dict[Buffer, list[tuple[int, Matrix]]] = defaultdict(list)
    written: dict[Buffer, list[tuple[int, Matrix]]] = defaultdict(list)
    found = []
    for number, command in enumerate(commands):
        earlier: set[int] = set()
        for matrix in command.reads():
            earlier.update(other for other, view in written[matrix.buffer] if overlap(matrix, view))
            read[matrix.buffer].append((number, matrix))
        for matrix in command.writes():
            buffer = matrix.buffer
            accesses = read[buffer] + written[buffer]
            if len(accesses) > _MAX_ACCESSES:  # it counts as a write to the whole buffer, which supersedes them all
                matrix = Matrix(buffer, 0, 1, sys.maxsize, sys.maxsize)
                del read[buffer], written[buffer]
            earlier.update(other for other, view in accesses if overlap(matrix, view))
            written[buffer].append((number, matrix))
        found.append(earlier - {number})
    return found


def _add_barriers(before: list[set[int]], barriers: list[int]) -> None:
    """Make each barrier follow every command since the last barrier, and precede every command up to the next."""
    for last, barrier in pairwise([0, *barriers]):
        before[barrier].update(range(last, barrier))
    for barrier, following in pairwise([*barriers, len(before)]):
        for number in range(barrier + 1, following):
            before[number].add(barrier)


class _Memory:
    """The memory that the temporaries take as the commands are put in a new order, and the most that they may."""

    def __init__(self, commands: list[Command]) -> None:
        self._temporaries: list[list[Lifetime]] = [[] for _ in commands]  # those that each command names
        self._uses_left: dict[Lifetime, int] = {}
        self._profile = np.zeros(len(commands), np.int64)  # the memory at each command, in the given order
        for lifetime in find_lifetimes(commands).values():
            self._uses_left[lifetime] = len(lifetime.uses)
            self._profile[lifetime.first : lifetime.last + 1] += lifetime.size
            for position in lifetime.uses:
                self._temporaries[position].append(lifetime)
        self._peak = int(self._profile.max(initial=0))
        self._budget = int(_GROWTH * self._peak) + _SLACK
        self._begun: set[Lifetime] = set()
        self._live = 0

    def _need(self, number: int) -> int:
        return sum(each.size for each in self._temporaries[number] if each not in self._begun)

    def has_room(self, number: int) -> bool:
        need = self._need(number)
        return not need or self._live + need <= self._budget

    def reserve_early(self, number: int, now: int) -> bool:
        """Whether a command may run at place `now`, ahead of its own. Only small ones may add to the peak."""
        need = self._need(number)
        if need and number > now:
            limit = self._budget if need <= _SMALL else self._peak
            if self._profile[now:number].max() + need > limit:
                return False
            self._profile[now:number] += need
        return True

    def begin(self, number: int) -> None:
        self._live += self._need(number)
        self._begun.update(self._temporaries[number])

    def end(self, number: int) -> None:
        for lifetime in self._temporaries[number]:
            self._uses_left[lifetime] -= 1
            if not self._uses_left[lifetime]:
                self._live -= lifetime.size


def batched(commands: list[Command], kinds: list[Hashable | None], barriers: list[int]) -> list[Command]:
    """The commands in a new order, in batches of one kind. A kind of None stays alone, and nothing passes a barrier."""
    before = prerequisites(commands)
    _add_barriers(before, barriers)
    after: list[list[int]] = [[] for _ in commands]
    chain = [0] * len(commands)  # for each command, the length of the longest chain that waits for it
    for number in reversed(range(len(commands))):
        for earlier in before[number]:
            after[earlier].append(number)
            chain[earlier] = max(chain[earlier], chain[number] + 1)

    memory = _Memory(commands)
    ready = {number for number, earlier in enumerate(before) if not earlier}
    reached = 0  # the furthest place in the given order from which a command has led
    arranged: list[Command] = []
    while ready:
        overdue = [number for number in ready if kinds[number] is None and number < reached]  # waiting gains nothing
        leader = min(overdue) if overdue else max(ready, key=lambda number: (chain[number], -number))
        if not memory.has_room(leader):
            leader = min(ready)  # the given order frees what has been kept waiting
        reached = max(reached, leader)
        members = [leader]
        memory.begin(leader)
        for number in sorted(ready - {leader}):
            is_alike = kinds[leader] is not None and kinds[number] == kinds[leader]
            if is_alike and memory.has_room(number) and memory.reserve_early(number, reached):
                members.append(number)
                memory.begin(number)
        for number in members:
            ready.remove(number)
            memory.end(number)
            for later in after[number]:
                before[later].remove(number)
                if not before[later]:
                    ready.add(later)
        arranged.append(Batch([commands[number] for number in members]) if len(members) > 1 else commands[leader])
    return arranged
