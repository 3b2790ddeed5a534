"""Run the first turns of a loop in Python, and give the device all the others as one `Loop`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from nnet.devices.commands import Loop, matrices_of
from nnet.devices.device import Buffer, Command, Device, Matrix, Product
from nnet.devices.replay.listening import Listener
from nnet.devices.selection import Selection

Turn: TypeAlias = list[Command]

_WATCHED_TURNS = 3  # two give the distance that each matrix moves, and the third confirms it


def repeat(device: Device, turns: int, run_turn: Callable[[int], object]) -> None:
    """As `for number in range(turns): run_turn(number)`, but most of the calls may be left out.

    The caller promises that `run_turn` does nothing but issue commands, and that if these go on evenly for three turns
    they do so to the end. If they do not, every call is made.
    """
    done = 0
    if turns > 1 + _WATCHED_TURNS:
        run_turn(0)  # it may prepare things that later turns find ready
        watched = [_commands_of(device, run_turn, 1 + number) for number in range(_WATCHED_TURNS)]
        done = 1 + _WATCHED_TURNS
        loop = _continuation(watched, turns - done)
        if loop is not None:
            device.flops += loop.turns * sum(map(_flops, loop.first))
            device.commands.run(loop)
            return
    for number in range(done, turns):
        run_turn(number)


def _flops(command: Command) -> int:
    return 2 * command.c.size * command.depth * command.repeat.turns if isinstance(command, Product) else 0


class _TurnListener(Listener):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.commands: Turn = []
        self.can_repeat = True

    def hear(self, command: Command) -> None:
        self.commands.append(command)
        if isinstance(command, Loop):  # a loop holds no other
            self.can_repeat = False

    def hear_other(self) -> None:
        self.can_repeat = False


def _commands_of(device: Device, run_turn: Callable[[int], object], number: int) -> Turn | None:
    """Run a turn. None if it did what a loop cannot."""
    listener = _TurnListener(device)
    with listener.listening():
        run_turn(number)
    return listener.commands if listener.can_repeat else None


def _continuation(watched: list[Turn | None], turns: int) -> Loop | None:
    """The turns that follow these three, if the three differ only by even moves of their matrices."""
    first, second, third = watched
    if first is None or second is None or third is None:
        return None
    first, second, third = _with_shared_scratch([first, second, third])
    if not _are_alike(first, second) or not _are_alike(first, third):
        return None
    loop = Loop(_WATCHED_TURNS + turns, first, second)
    if _offsets(list(loop.turn(2))) != _offsets(third):
        return None
    return Loop(turns, list(loop.turn(_WATCHED_TURNS)), list(loop.turn(_WATCHED_TURNS + 1)))


def _with_shared_scratch(turns: list[Turn]) -> list[Turn]:
    """A buffer that only one turn uses is scratch. Those of the last turn replace the others, in order of first use."""
    buffers = [dict.fromkeys(matrix.buffer for matrix in _matrices(turn)) for turn in turns]
    scratch = [[buffer for buffer in used if sum(buffer in each for each in buffers) == 1] for used in buffers]
    replacements: dict[Buffer, Buffer] = {old: new for each in scratch for old, new in zip(each, scratch[-1])}

    def replace(matrix: Matrix) -> Matrix:
        buffer = replacements.get(matrix.buffer, matrix.buffer)
        return Matrix(buffer, matrix.offset, matrix.rows, matrix.cols, matrix.stride)

    return [[command.mapped(replace) for command in turn] for turn in turns]


def _matrices(turn: Turn) -> list[Matrix]:
    return [matrix for command in turn for matrix in matrices_of(command)]


def _offsets(turn: Turn) -> list[int]:
    return [matrix.offset for matrix in _matrices(turn)]


def _are_alike(first: object, second: object) -> bool:
    """Whether two turns, commands or arguments are the same, but for the offsets of their matrices."""
    if isinstance(first, Matrix) and isinstance(second, Matrix):
        return first.buffer is second.buffer and (first.shape, first.stride) == (second.shape, second.stride)
    if isinstance(first, Selection) and isinstance(second, Selection):
        return np.array_equal(first.starts, second.starts) and np.array_equal(first.indices, second.indices)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return type(first) is type(second) and len(first) == len(second) and all(map(_are_alike, first, second))
    return first == second
