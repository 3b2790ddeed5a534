"""Commands that read a copy read its original, so that the copy often goes unread. Adding to zeros becomes writing."""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass

from nnet.devices.commands import Gather, Launch
from nnet.devices.device import Buffer, Command, Matrix, Product
from nnet.devices.replay.recording import Handover, Temporary
from nnet.devices.replay.rewrites.overlap import covers, overlap, position_in

_MOST_COPIES = 32  # copies to or from one buffer that are remembered


@dataclass(eq=False)
class _Copy:
    """`target` holds the same as `source`, or zeros if that is None, until either is written to."""

    target: Matrix
    source: Matrix | None
    holds: bool = True


def forward_copies(commands: list[Command]) -> list[Command]:
    known, rewritten = _KnownCopies(), []
    for command in commands:
        command = known.reading_originals(command)
        for matrix in command.writes():
            known.forget_overlapping(matrix)
        if isinstance(command, Handover):
            known.forget_all_but_temporaries()
        elif isinstance(command, Launch) and (copy := _as_copy(command)):
            known.add(copy)
        rewritten.append(command)
    return rewritten


def _as_copy(launch: Launch) -> _Copy | None:
    """The copy that a launch makes, if it only fills a temporary with zeros, or a matrix of that shape and type."""
    target = launch.writes()[0]
    if not isinstance(target.buffer, Temporary):
        return None
    match _factors(launch):
        case [0] | [0, 0 | 1]:
            return _Copy(target, None)
        case [Matrix() as source] | [Matrix() as source, 1] if source.shape == target.shape:
            is_exact = source.storage_type is target.storage_type
            return _Copy(target, source) if is_exact and not overlap(source, target) else None
    return None


def _factors(launch: Launch) -> list[Matrix | float]:
    """The factors of a launch's only result, if that is an operand, a constant or a product of two such. Else []."""
    code, (result, *others) = launch.trace.code, launch.trace.results
    last = code[result.value]
    steps = [code[number] for number in last.args] if last.op == "multiply" else [last]
    if others or result.summed or any(step.op not in ("load", "constant") for step in steps):
        return []
    return [launch.operands[step.constant] if step.op == "load" else step.constant for step in steps]


class _KnownCopies:
    def __init__(self) -> None:
        self._by_buffer: dict[Buffer, deque[_Copy]] = defaultdict(deque)  # under both its target and its source

    def add(self, copy: _Copy) -> None:
        for matrix in filter(None, (copy.target, copy.source)):
            copies = self._by_buffer[matrix.buffer]
            copies.appendleft(copy)
            if len(copies) > _MOST_COPIES:
                copies.pop().holds = False

    def _of(self, matrix: Matrix) -> list[_Copy]:
        return [copy for copy in self._by_buffer.get(matrix.buffer, ()) if copy.holds]

    def forget_overlapping(self, written: Matrix) -> None:
        for copy in self._of(written):
            if overlap(copy.target, written) or (copy.source and overlap(copy.source, written)):
                copy.holds = False

    def forget_all_but_temporaries(self) -> None:
        for buffer, copies in self._by_buffer.items():
            if not isinstance(buffer, Temporary):
                for copy in copies:
                    copy.holds = False

    def reading_originals(self, command: Command) -> Command:
        if isinstance(command, Launch):
            count = len(command.operands) - len(command.trace.results)
            inputs = [self._original(x, command) if isinstance(x, Matrix) else x for x in command.operands[:count]]
            return command._replace(operands=inputs + command.operands[count:])
        if isinstance(command, Gather):
            return command._replace(source=self._original(command.source, command))
        if isinstance(command, Product):
            if command.repeat.times == 1 and not command.a.device.has_blas:
                command = command._replace(a=self._original(command.a, command))
            if command.addend is command.c and command.has_one_result and self._is_zero(command.c):
                command = command._replace(addend=None)
        return command

    def _original(self, matrix: Matrix, reader: Command) -> Matrix:
        for copy in self._of(matrix):
            if copy.source and (position := position_in(copy.target, matrix)):
                row, column = position
                original = copy.source.row_range(row, matrix.rows).columns(column, matrix.cols)
                if not any(overlap(original, out) for out in reader.writes()):
                    return original
        return matrix

    def _is_zero(self, matrix: Matrix) -> bool:
        return any(copy.source is None and covers(copy.target, matrix) for copy in self._of(matrix))
