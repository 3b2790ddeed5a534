"""What a GPU's driver is asked to do: built programs, and calls to them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from nnet.devices.device import Matrix
from nnet.devices.gpu.codegen.program import Program
from nnet.devices.gpu.geometry import Geometry
from nnet.errors import DeviceError

FLOAT_BYTES = 4

Launcher = Callable[[int, list[Any]], None]  # queues a routine, given the number of work-groups and the arguments
Replay = Callable[[], None]


class GroupTooLargeError(DeviceError):
    """The driver has built a program, and can run it only in work-groups of up to `limit` threads."""

    def __init__(self, program: Program, limit: int) -> None:
        super().__init__(f"{program.name} needs work-groups of {program.lanes} threads, and may have {limit}")
        self.limit = limit


class Routine:
    """A program that the driver has built."""

    def __init__(self, program: Program, launch: Launcher) -> None:
        self.program = program
        self.lanes = program.lanes
        self.launch = launch


class DeviceCall(NamedTuple):
    """One launch. Among the arguments, a buffer is whatever the device's `allocate` gives."""

    launch: Launcher
    groups: int
    arguments: list[Any]
    program: Program | None  # None for a call to a library


class BlasFactor(NamedTuple):
    """A matrix as a BLAS takes it. All three numbers count floats."""

    storage: Any
    offset: int
    leading: int  # from one row to the next
    step: int  # from one product of a batch to the next


def launch_all(calls: list[DeviceCall]) -> None:
    for launch, groups, arguments, _ in calls:
        launch(groups, arguments)


class Target(Protocol):
    """What the lowering needs of a device."""

    geometry: Geometry
    blas: Launcher | None

    def routine(self, write_program: Callable[..., Program], *settings: object, lanes: int) -> Routine: ...

    def scratch(self, size: int) -> Matrix: ...

    def upload_tables(self, tables: Iterable[np.ndarray]) -> Matrix: ...


def call_to(routine: Routine, groups: int, arguments: list[Any]) -> DeviceCall:
    return DeviceCall(routine.launch, groups, arguments, routine.program)


def first_byte(matrix: Matrix) -> int:
    """Where a matrix starts in its buffer. The offset may be a numpy integer, which cupy refuses in an address."""
    return FLOAT_BYTES * int(matrix.offset)


def layout(matrix: Matrix) -> tuple[Any, int, int]:
    """The arguments for a program's `matrix` parameters. A stride of 0 broadcasts a single row."""
    return matrix.buffer.storage, matrix.offset, matrix.stride if matrix.rows > 1 else 0
