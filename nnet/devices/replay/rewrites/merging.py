"""Kernels of one shape that share a matrix become one kernel.

A ReLU, the column sums of its statistics and those of the batch-norm after it then read their input once. A kernel may
move past other commands to meet its partner, if it has no conflict with them: neither writes what the other touches.
"""

from __future__ import annotations

from bisect import insort
from collections import defaultdict
from operator import attrgetter
from typing import NamedTuple

from nnet.devices.commands import Launch
from nnet.devices.device import Buffer, Command, Matrix
from nnet.devices.replay.recording import Handover, Temporary
from nnet.devices.replay.rewrites.composition import merged
from nnet.devices.replay.rewrites.overlap import overlap

_MAX_OPERANDS = 32  # a GPU limits the bytes of a kernel's arguments, and a CPU runs out of registers
_MAX_INSTRUCTIONS = 200
_MAX_REPEATED_INSTRUCTIONS = 24  # a sum along the row works out again whatever leads to it
_NEAR = 16  # commands; a longer move would keep a large matrix alive for longer
_MOST_LOOKS = 32  # earlier uses of a buffer that are looked at; a recurrence has very many


class _Use(NamedTuple):
    position: int
    matrix: Matrix
    is_written: bool


def merge_kernels(commands: list[Command]) -> list[Command]:
    """First each kernel tries to join an earlier one, and then those that are left try to join a later one."""
    commands = _Merger(is_backwards=False).run(commands)
    return _Merger(is_backwards=True).run(commands[::-1])[::-1]


class _Merger:
    """A conflict is the same seen from either side, so this can also work through a list from its end."""

    def __init__(self, is_backwards: bool) -> None:
        self._is_backwards = is_backwards
        self._done: list[Command] = []
        self._uses: dict[Buffer, list[_Use]] = defaultdict(list)
        self._last_handover = 0

    def run(self, commands: list[Command]) -> list[Command]:
        for command in commands:
            accesses = _accesses(command)
            position = self._merge(command, accesses) if isinstance(command, Launch) else None
            if position is None:
                position = len(self._done)
                self._done.append(command)
            if isinstance(command, Handover):
                self._last_handover = position
            for matrix, is_written in accesses:
                insort(self._uses[matrix.buffer], _Use(position, matrix, is_written), key=attrgetter("position"))
        return self._done

    def _merge(self, launch: Launch, accesses: list[tuple[Matrix, bool]]) -> int | None:
        """Merge the launch into a kernel that is done already, if one will do, and return that kernel's position."""
        may_go_far = not self._is_backwards and all(result.summed for result in launch.trace.results)
        for position in self._partners(accesses):
            partner = self._done[position]
            if isinstance(partner, Launch) and (may_go_far or len(self._done) - position <= _NEAR):
                first, second = (launch, partner) if self._is_backwards else (partner, launch)
                if _can_merge(first, second):
                    self._done[position] = merged(first, second)
                    return position
        return None

    def _partners(self, accesses: list[tuple[Matrix, bool]]) -> list[int]:
        """The positions of the commands that share a view with a launch, and that it can reach, furthest first."""
        furthest, sharing = 0, set()
        for matrix, is_written in accesses:
            if not isinstance(matrix.buffer, Temporary):  # at a handover, the host may change it
                furthest = max(furthest, self._last_handover)
            for looks, use in enumerate(reversed(self._uses[matrix.buffer])):
                if use.position < furthest:
                    break
                if use.matrix.same_view(matrix):
                    sharing.add(use.position)
                if looks == _MOST_LOOKS or ((is_written or use.is_written) and overlap(use.matrix, matrix)):
                    furthest = use.position
                    break
        return sorted(position for position in sharing if position >= furthest)


def _accesses(command: Command) -> list[tuple[Matrix, bool]]:
    return [(matrix, False) for matrix in command.reads()] + [(matrix, True) for matrix in command.writes()]


def _can_merge(first: Launch, second: Launch) -> bool:
    if (first.rows, first.cols) != (second.rows, second.cols):
        return False
    if len(first.operands) + len(second.operands) > _MAX_OPERANDS:
        return False
    if len(first.trace.code) + len(second.trace.code) > _MAX_INSTRUCTIONS:
        return False
    if len(first.trace.code) > _MAX_REPEATED_INSTRUCTIONS and second.trace.stages():
        return False
    return _meets_element_by_element(first, second) and _meets_element_by_element(second, first)


def _meets_element_by_element(writer: Launch, other: Launch) -> bool:
    """Whether each element that `writer` writes is touched by `other` only in the same place.

    A column sum never is: it is complete only when the whole kernel has run.
    """
    touched = other.reads() + other.writes()
    for result, out in zip(writer.trace.results, writer.writes()):
        if any(overlap(out, matrix) and (result.summed or not out.same_view(matrix)) for matrix in touched):
            return False
    return True
