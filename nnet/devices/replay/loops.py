"""Hand a recurrence's loop to the device: Python runs its first iterations, and one `Loop` command does the rest."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from nnet.devices.commands import Loop, matrices_of
from nnet.devices.device import Buffer, Command, Device, Matrix, Product
from nnet.devices.replay.observing import Observer
from nnet.devices.selection import Selection

Iteration: TypeAlias = list[Command]

_IN_PYTHON = 3  # iteration 0 may prepare things for later ones, and the next two show how far each matrix moves


def repeat(device: Device, iterations: int, run_iteration: Callable[[int], object]) -> None:
    """As `for number in range(iterations): run_iteration(number)`, but most of the calls may be left out.

    The caller promises that the function only issues commands, and that their matrices move evenly. The planner's
    `Schedule.loop` ensures that. If a component's commands differ in any other way, every call is made.
    """
    done = 0
    if iterations > _IN_PYTHON:
        run_iteration(0)
        first, second = _commands_of(device, run_iteration, 1), _commands_of(device, run_iteration, 2)
        done = _IN_PYTHON
        if loop := _continuation(first, second, iterations - done):
            device.flops += loop.iterations * sum(map(_flops, loop.first))
            device.commands.run(loop)
            return
    for number in range(done, iterations):
        run_iteration(number)


def _flops(command: Command) -> int:
    return 2 * command.c.size * command.depth * command.repeat.times if isinstance(command, Product) else 0


class _IterationObserver(Observer):
    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.commands: Iteration = []
        self.can_repeat = True

    def on_command(self, command: Command) -> None:
        self.commands.append(command)
        if isinstance(command, Loop):  # a loop holds no other
            self.can_repeat = False

    def on_other(self) -> None:
        self.can_repeat = False


def _commands_of(device: Device, run_iteration: Callable[[int], object], number: int) -> Iteration | None:
    """Run an iteration, and return its commands. None if it did what a `Loop` cannot."""
    observer = _IterationObserver(device)
    with observer.observing():
        run_iteration(number)
    return observer.commands if observer.can_repeat else None


def _continuation(first: Iteration | None, second: Iteration | None, iterations: int) -> Loop | None:
    """The iterations that follow these two, if the two differ only in the offsets of their matrices."""
    if first is None or second is None:
        return None
    first, second = _with_shared_scratch([first, second])
    if not _are_alike(first, second):
        return None
    whole = Loop(2 + iterations, first, second)
    return Loop(iterations, list(whole.iteration(2)), list(whole.iteration(3)))


def _with_shared_scratch(iterations: list[Iteration]) -> list[Iteration]:
    """A buffer that only one iteration uses is scratch. The last iteration's replace the others', in order of use."""
    buffers = [dict.fromkeys(matrix.buffer for matrix in _matrices(iteration)) for iteration in iterations]
    scratch = [[buffer for buffer in used if sum(buffer in each for each in buffers) == 1] for used in buffers]
    replacements: dict[Buffer, Buffer] = {old: new for each in scratch for old, new in zip(each, scratch[-1])}

    def replace(matrix: Matrix) -> Matrix:
        buffer = replacements.get(matrix.buffer, matrix.buffer)
        return Matrix(buffer, matrix.offset, matrix.rows, matrix.cols, matrix.stride)

    return [[command.mapped(replace) for command in iteration] for iteration in iterations]


def _matrices(iteration: Iteration) -> list[Matrix]:
    return [matrix for command in iteration for matrix in matrices_of(command)]


def _are_alike(first: object, second: object) -> bool:
    """Whether two iterations, commands or arguments are the same, but for the offsets of their matrices."""
    if isinstance(first, Matrix) and isinstance(second, Matrix):
        return first.buffer is second.buffer and (first.shape, first.stride) == (second.shape, second.stride)
    if isinstance(first, Selection) and isinstance(second, Selection):
        return np.array_equal(first.starts, second.starts) and np.array_equal(first.indices, second.indices)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return type(first) is type(second) and len(first) == len(second) and all(map(_are_alike, first, second))
    return first == second
