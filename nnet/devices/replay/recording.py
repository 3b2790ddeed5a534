"""Recording the commands that some Python issues to a device, while they take effect as usual.

The list holds no memory for the matrices that the Python makes and drops. In their place it has `Temporary` buffers,
so that rewrites can remove them, and a workspace can give those that remain as little memory as their lifetimes allow.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from nnet.devices.commands import Launch
from nnet.devices.device import Buffer, Command, Device, Matrix, buffer_numbers
from nnet.devices.kernels.expression import Expr
from nnet.devices.kernels.storage import FLOAT32, StorageType
from nnet.devices.kernels.trace import MATRIX, Trace
from nnet.devices.replay.observing import Observer

Number: TypeAlias = float | Matrix  # from `on_host`; it is only to be given to kernels
HostFunction: TypeAlias = Callable[[], Sequence[float]]

_COPY = Trace("copy", [MATRIX, MATRIX], [(1, Expr("load", constant=0), False)])
_this_thread = threading.local()  # its `recorder`, while it has one


class Temporary(Buffer):
    """A buffer that has no memory yet."""

    __slots__ = ()

    def __init__(self, device: Device, size: int = 0, storage_type: StorageType = FLOAT32) -> None:
        super().__init__(device, None, 0, size)
        self.storage_type = storage_type

    def __del__(self) -> None:
        pass


class Handover(NamedTuple):
    """Between two sections of a list, the host takes some matrices and gives others."""

    taken: dict[str, Matrix]
    given: dict[str, Matrix]

    def reads(self) -> list[Matrix]:
        return list(self.taken.values())

    def writes(self) -> list[Matrix]:
        return list(self.given.values())

    def mapped(self, replace: Callable[[Matrix], Matrix]) -> Handover:
        taken, given = ({name: replace(matrix) for name, matrix in each.items()} for each in self)
        return Handover(taken, given)

    def issue(self, device: Device) -> None:
        raise AssertionError("a handover is the host's work")


VARIABLES = "(variables)"  # among what the host gives: the results of a section's host functions, end to end


class CommandList:
    """Sections of commands, each between two handovers.

    `can_replay` is false if the Python did what a replay cannot, such as reading a matrix.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.commands: list[Command] = [Handover({}, {})]
        self.host_functions: list[list[HostFunction]] = []  # for each section, those given to `on_host`
        self.flops = 0
        self.can_replay = True
        self.claimed: set[object] = set()  # see `claim`
        self._first_new_buffer = next(buffer_numbers)
        self._places: dict[int, tuple[Temporary, int]] = {}  # by a new buffer's number: its stand-in, and an offset
        self._must_die: dict[int, weakref.ref[Buffer]] = {}  # new buffers that the Python may not keep
        self._variables = Temporary(device)

    def section(
        self, function: Callable[[dict[str, Matrix]], dict[str, Matrix]], inputs: dict[str, Matrix]
    ) -> dict[str, Matrix]:
        """Run and record one more section. The inputs must have been made since the recording began."""
        given = cast("Handover", self.commands[-1]).given
        given |= self._handed_over(inputs)
        self.host_functions.append([])
        self._variables = Temporary(self.device)
        flops_before = self.device.flops
        with _recording_into(self):
            outputs = function(inputs)
        self.flops += self.device.flops - flops_before
        if size := self._variables.size:
            given[VARIABLES] = Matrix(self._variables, 0, 1, size, size)
        self.commands.append(Handover(self._handed_over(outputs), {}))
        return outputs

    def finish(self) -> None:
        """Refuse a replay if the Python has kept a new matrix: that is state, which a replay would not renew."""
        self.device.synchronize()  # a command that waits keeps its matrices alive
        if any(buffer() is not None for buffer in self._must_die.values()):
            self.can_replay = False

    def add(self, command: Command) -> None:
        self.commands.append(command.mapped(self._stand_in))

    def add_host_function(self, function: HostFunction, result: Matrix | None) -> None:
        self.host_functions[-1].append(function)
        if result is not None:
            self._places[result.buffer.number] = self._variables, self._variables.size
            self._variables.size += result.size

    def _handed_over(self, matrices: Mapping[str, Matrix]) -> dict[str, Matrix]:
        stand_ins = {name: self._stand_in(matrix) for name, matrix in matrices.items()}
        for matrix in matrices.values():
            self._must_die.pop(matrix.buffer.number, None)
        return stand_ins

    def _stand_in(self, matrix: Matrix) -> Matrix:
        buffer = matrix.buffer
        if buffer.number < self._first_new_buffer:
            return matrix
        if buffer.number not in self._places:
            self._places[buffer.number] = Temporary(self.device, buffer.size, buffer.storage_type), 0
            self._must_die[buffer.number] = weakref.ref(buffer)
        temporary, start = self._places[buffer.number]
        return Matrix(temporary, start + matrix.offset, matrix.rows, matrix.cols, matrix.stride)


class _Recorder(Observer):
    def __init__(self, recording: CommandList) -> None:
        super().__init__(recording.device)
        self.recording = recording

    def on_command(self, command: Command) -> None:
        self.recording.add(command)

    def on_upload(self, matrix: Matrix, array: np.ndarray) -> None:
        """Uploaded numbers are taken to be the same in every run, so they stay on the device as a constant."""
        constant = self.device.matrix(array)
        constant.buffer.number = -1  # as if it had always been there
        self.recording.add(Launch(_COPY, [constant, matrix], *matrix.shape))

    def on_other(self) -> None:
        self.recording.can_replay = False

    def call_on_host(self, function: HostFunction) -> Matrix | None:
        with self.paused():
            values = function()
            result = self.device.matrix(values) if len(values) else None
        self.recording.add_host_function(function, result)
        return result


@contextmanager
def _recording_into(recording: CommandList) -> Iterator[None]:
    recorder = _this_thread.recorder = _Recorder(recording)
    try:
        with recorder.observing():
            yield
    finally:
        _this_thread.recorder = None


def _recorder() -> _Recorder | None:
    recorder: _Recorder | None = getattr(_this_thread, "recorder", None)
    return recorder if recorder and recorder.observes_this_thread else None


def is_recording() -> bool:
    return _recorder() is not None


def on_host(function: HostFunction) -> Sequence[Number]:
    """The numbers that `function` returns, for kernels. Before a replay it is called again, so they may vary.

    All that a replayed pass does on the host belongs in such functions: drawing random numbers, counting rows, and
    reading rates. They run in their order, but ahead of the commands around them, so they must not touch the device.
    """
    recorder = _recorder()
    if recorder is None:
        return function()
    row = recorder.call_on_host(function)
    return row.split(row.cols) if row else ()


def from_host(device: Device, rows: int, cols: int, function: Callable[[], np.ndarray]) -> Matrix:
    """As `on_host`, for an array."""
    recorder = _recorder()
    row = recorder.call_on_host(lambda: function().ravel().tolist()) if recorder else None
    return row.blocks(cols) if row else device.matrix(function().reshape(rows, cols))


def claim(owner: object) -> None:
    """For a routine that can be replayed only if it runs at most once in a recording."""
    if recorder := _recorder():
        if owner in recorder.recording.claimed:
            recorder.recording.can_replay = False
        recorder.recording.claimed.add(owner)
