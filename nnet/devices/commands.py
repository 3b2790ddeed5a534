"""A device's commands as values, which can be kept in a list, rewritten and issued later. `Product` is one too."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from nnet.devices.device import Command, Device, Matrix
from nnet.devices.kernels.trace import Trace
from nnet.devices.selection import Selection


class Launch(NamedTuple):
    """A kernel over rows x cols elements."""

    trace: Trace
    operands: list[Matrix | float]
    rows: int
    cols: int

    def reads(self) -> list[Matrix]:
        return self._matrices(self.trace.operands_read)

    def writes(self) -> list[Matrix]:
        return self._matrices([result.operand for result in self.trace.results])

    def _matrices(self, numbers: Sequence[int]) -> list[Matrix]:
        return [operand for number in numbers if isinstance(operand := self.operands[number], Matrix)]

    def mapped(self, replace: Callable[[Matrix], Matrix]) -> Launch:
        operands = [replace(operand) if isinstance(operand, Matrix) else operand for operand in self.operands]
        return Launch(self.trace, operands, self.rows, self.cols)

    def issue(self, device: Device) -> None:
        device.launch(*self)


class Gather(NamedTuple):
    out: Matrix
    source: Matrix
    selection: Selection
    axis: int
    scale: float
    add: bool

    def reads(self) -> list[Matrix]:
        return [self.source, self.out] if self.add else [self.source]

    def writes(self) -> list[Matrix]:
        return [self.out]

    def mapped(self, replace: Callable[[Matrix], Matrix]) -> Gather:
        return self._replace(out=replace(self.out), source=replace(self.source))

    def issue(self, device: Device) -> None:
        device.gather(*self)


class Loop(NamedTuple):
    """The `first` commands, `iterations` times over. In each, a matrix moves as far as it has in the `second`.

    The two lists differ only in the offsets of their matrices.
    """

    iterations: int
    first: list[Command]
    second: list[Command]

    def iteration(self, number: int) -> Iterator[Command]:
        for first, second in zip(self.first, self.second, strict=True):
            yield _extrapolated(first, second, number)

    def reads(self) -> list[Matrix]:
        pairs = zip(self.iteration(0), self.iteration(self.iterations - 1))
        return [_spanning(*ends) for first, last in pairs for ends in zip(first.reads(), last.reads())]

    def writes(self) -> list[Matrix]:
        pairs = zip(self.iteration(0), self.iteration(self.iterations - 1))
        return [_spanning(*ends) for first, last in pairs for ends in zip(first.writes(), last.writes())]

    def mapped(self, replace: Callable[[Matrix], Matrix]) -> Loop:
        first, second = ([command.mapped(replace) for command in each] for each in (self.first, self.second))
        return Loop(self.iterations, first, second)

    def issue(self, device: Device) -> None:
        for number in range(self.iterations):
            for command in self.iteration(number):
                command.issue(device)


def matrices_of(command: Command) -> list[Matrix]:
    """The command's matrices, in the order in which `mapped` meets them."""
    found: list[Matrix] = []

    def note(matrix: Matrix) -> Matrix:
        found.append(matrix)
        return matrix

    command.mapped(note)
    return found


def _extrapolated(first: Command, second: Command, iteration: int) -> Command:
    ahead = iter(matrices_of(second))
    return first.mapped(lambda matrix: matrix.moved(iteration * (next(ahead).offset - matrix.offset)))


def _spanning(first: Matrix, last: Matrix) -> Matrix:
    """One long row, from the start of the earlier to the end of the later."""
    start, end = min(first.offset, last.offset), max(first.end, last.end)
    return Matrix(first.buffer, start, 1, end - start, end - start)
