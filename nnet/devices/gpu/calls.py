"""What a GPU's driver is asked to do: built programs, and calls to them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np

from nnet.devices.device import Matrix
from nnet.devices.gpu.codegen.program import Formats, Program
from nnet.devices.gpu.geometry import Geometry
from nnet.devices.kernels.storage import BF16, StorageType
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


class BlasMatrix(NamedTuple):
    """A matrix as a BLAS takes it. The offset and the two distances count numbers."""

    storage: Any
    storage_type: StorageType
    offset: int
    leading: int  # from one row to the next
    step: int  # from one product of a batch to the next

    @classmethod
    def of(cls, matrix: Matrix, step: int = 0) -> BlasMatrix:
        leading = max(matrix.stride, matrix.cols)  # it must cover even a lone row
        return cls(matrix.buffer.storage, matrix.storage_type, int(matrix.offset), int(leading), int(step))


class Gemm(NamedTuple):
    """c = alpha * a b + beta * c + bias, for a BLAS. a and b have one storage type, and the bias has that of c."""

    precision: str
    transpose_a: bool
    transpose_b: bool
    rows: int
    cols: int
    depth: int
    alpha: float
    beta: float
    a: BlasMatrix
    b: BlasMatrix
    c: BlasMatrix
    bias: BlasMatrix | None = None

    def arguments(self) -> list[Any]:
        """As one flat list, in which a loop can move the offsets."""
        return [*self[:_GEMM_SETTINGS], *self.a, *self.b, *self.c, *(self.bias or ())]

    @classmethod
    def of(cls, arguments: list[Any]) -> Gemm:
        size = len(BlasMatrix._fields)
        matrices = [BlasMatrix(*arguments[at : at + size]) for at in range(_GEMM_SETTINGS, len(arguments), size)]
        fields: list[Any] = [*arguments[:_GEMM_SETTINGS], *matrices]
        return cls(*fields)


_GEMM_SETTINGS = Gemm._fields.index("a")


def launch_all(calls: list[DeviceCall]) -> None:
    for launch, groups, arguments, _ in calls:
        launch(groups, arguments)


class Target(Protocol):
    """What `Lowering` needs of a device."""

    geometry: Geometry
    blas: Launcher | None

    def routine(self, write_program: Callable[..., Program], *settings: object, lanes: int) -> Routine: ...

    def blas_adds_bias(self, gemm: Gemm) -> bool: ...

    def scratch(self, size: int) -> Matrix: ...

    def upload_tables(self, tables: Iterable[np.ndarray]) -> Matrix: ...


def call_to(routine: Routine, groups: int, arguments: list[Any]) -> DeviceCall:
    return DeviceCall(routine.launch, groups, arguments, routine.program)


def first_byte(matrix: Matrix) -> int:
    """Where a matrix starts in its buffer. The offset may be a numpy integer, which cupy refuses in an address."""
    return matrix.storage_type.size * int(matrix.offset)


def formats_of(**matrices: Matrix) -> Formats:
    """Which of a program's matrices are stored as bf16. The keywords are the names of their parameters."""
    return Formats(frozenset(name for name, matrix in matrices.items() if matrix.storage_type is BF16))


def layout(matrix: Matrix) -> tuple[Any, int, int]:
    """The arguments for a program's `matrix` parameters. A stride of 0 broadcasts a single row."""
    return matrix.buffer.storage, matrix.offset, matrix.stride if matrix.rows > 1 else 0
