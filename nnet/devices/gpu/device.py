"""The commands of a GPU, in terms of a few calls to its driver."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from nnet import system
from nnet.devices.device import ArcSums, Command, Device, Matrix, Product
from nnet.devices.errors import OutOfMemoryError
from nnet.devices.gpu.calls import (
    FLOAT_BYTES,
    DeviceCall,
    Gemm,
    GroupTooLargeError,
    Launcher,
    Replay,
    Routine,
    first_byte,
    launch_all,
)
from nnet.devices.gpu.codegen.program import Program
from nnet.devices.gpu.geometry import Geometry, power_of_two_within
from nnet.devices.gpu.lowering import Lowering
from nnet.devices.gpu.product_forms import issue_in_best_form
from nnet.devices.gpu.replay import compiled as replay
from nnet.devices.gpu.replay.batching import BUFFER_SLOTS, batch_program
from nnet.devices.kernels.storage import BF16, FLOAT32, StorageType
from nnet.devices.kernels.trace import Trace
from nnet.devices.operations import assign, copy
from nnet.devices.resources.guard import Guard
from nnet.devices.selection import Selection
from nnet.errors import DeviceError
from nnet.integers import ceil_div

_FORKED = "a driver does not survive a fork; start the process with multiprocessing's 'spawn' method"


def _is_plain(matrix: Matrix) -> bool:
    """Whether a driver can copy the matrix to or from the host as it lies. Any other goes through a kernel."""
    return matrix.is_contiguous and matrix.storage_type is FLOAT32


def _is_one_copy(matrix: Matrix, array: np.ndarray) -> bool:
    """Whether the matrix's bytes, as they lie, are the array's."""
    is_plain_array = array.dtype == np.float32 and array.flags.c_contiguous and array.flags.writeable
    return _is_plain(matrix) and is_plain_array and array.shape == matrix.shape


@dataclass
class Traffic:
    """Counts of copies each way, and of the host's waits for the device: one for each download or `synchronize`."""

    uploads: int = 0
    downloads: int = 0
    synchronizations: int = 0
    early_waits: int = 0  # for a result of `start_download`, and not for the whole queue


class GpuDevice(Device):
    """All commands join one queue, in order, so a buffer may be reused as soon as its last command is queued."""

    _forked: set[type] = set()  # the classes of device that were open in a parent process; using one would hang
    batch_factor = 16
    storage_types: tuple[StorageType, ...] = (FLOAT32, BF16)
    bf16_activations = True
    uses_host_cores = False
    sequences_side_by_side = False
    blas: Launcher | None = None  # a library's product, if there is one
    address_of: Callable[[Any], int] | None = None  # of a storage, if a kernel can read addresses from memory

    def __init__(
        self,
        name: str,
        geometry: Geometry,
        failures: tuple[type[Exception], ...],
        is_out_of_memory: Callable[[BaseException], bool],
    ) -> None:
        """`failures` are the exceptions that the driver raises."""
        super().__init__(name)
        self.geometry = geometry
        self.prefers_large_products = geometry.is_gpu
        self.traffic = Traffic()
        self.guard = Guard(name, failures, is_out_of_memory)
        self._failures: tuple[type[Exception], ...] = (MemoryError, *failures)
        self._is_out_of_memory = is_out_of_memory
        self._by_settings: dict[tuple[object, ...], Routine] = {}
        self._by_text: dict[str, Routine] = {}  # two traces may well give one program
        self._batch_routines: dict[str, Routine | None] = {}
        self._scratch: list[Matrix] = []  # rows of growing size; compiled lists may still use the earlier ones
        system.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._forked.add(type(self))
        self.guard = Guard(self.name)
        self.guard.failure = _FORKED

    def refuse_if_forked(self, name: str) -> None:
        if type(self) in self._forked:
            raise DeviceError(f"{name}: {_FORKED}")

    @staticmethod
    def number(name: str, count: int) -> int:
        """Which of `count` devices a name such as `cuda:1` asks for."""
        kind, _, digits = name.partition(":")
        if int(digits or 0) >= count:
            raise DeviceError(f"there is no {name}: the last one is {kind}:{count - 1}")
        return int(digits or 0)

    def _reserve(self, size: int) -> Any:
        """Storage of `size` bytes. If there is no room, it raises now, and not when the storage is first used."""
        raise NotImplementedError

    def _write(self, storage: Any, start: int, array: np.ndarray) -> None:
        """Queue a copy to byte `start` on. The array is contiguous float32, and the device may keep it."""
        raise NotImplementedError

    def _read(self, storage: Any, start: int, array: np.ndarray) -> None:
        """Queue a copy from byte `start` on. `_finish` follows."""
        raise NotImplementedError

    def _build(self, program: Program) -> Launcher:
        """Compile a program. GroupTooLargeError means that the driver cannot run it with so many threads."""
        raise NotImplementedError

    def _finish(self) -> None:
        """Wait for the queue, and raise if any of its commands failed."""
        raise NotImplementedError

    def _start_reads(self, copies: list[tuple[Matrix, np.ndarray]]) -> Callable[[], None]:
        """Queue copies straight into the arrays. The function waits for them, and a driver should wait for no more."""
        for matrix, array in copies:
            self._read(matrix.buffer.storage, first_byte(matrix), array)
        return self._finish

    def bind(self, calls: list[DeviceCall]) -> Replay:
        """A function that launches the calls, as cheaply as the driver allows. Both run inside the guard."""
        return partial(launch_all, calls)

    def allocate(self, size: int) -> Any:
        try:
            return self._reserve(FLOAT_BYTES * size)
        except self._failures as error:
            wanted = f"{ceil_div(FLOAT_BYTES * size, 2**20)} MiB more"
            if self._is_out_of_memory(error):
                raise OutOfMemoryError(f"{self.name}: out of memory: cannot allocate {wanted}") from None
            raise DeviceError(f"{self.name}: cannot allocate {wanted}: {error}") from None

    def empty(self, rows: int, cols: int) -> Matrix:
        """If memory runs out, all that lies idle goes back to the driver, and it is asked once more.

        Commands allocate before they enter the guard, so that running out loses nothing.
        """
        try:
            return super().empty(rows, cols)
        except OutOfMemoryError:
            gc.collect()  # for the matrices that only a cycle of references holds
            self.synchronize()  # a driver keeps a block until the commands that use it are done
            self.pool.release_idle()
        return super().empty(rows, cols)

    def upload(self, matrix: Matrix, array: np.ndarray) -> None:
        is_constant = array.flags.owndata and not array.flags.writeable  # so the driver may read it later
        values = np.ascontiguousarray(array, np.float32) if is_constant else np.array(array, np.float32, order="C")
        target = matrix if _is_plain(matrix) else self.empty(*matrix.shape)
        with self.guard:
            self.traffic.uploads += 1
            self._write(target.buffer.storage, first_byte(target), values)
            if target is not matrix:
                assign(matrix, target)

    def download(self, matrix: Matrix, array: np.ndarray) -> None:
        values = np.empty(matrix.shape, np.float32)  # the caller's array is touched only if all went well
        source = matrix if _is_plain(matrix) else self.empty(*matrix.shape)
        with self.guard:
            if source is not matrix:
                assign(source, matrix)
            self.traffic.downloads += 1
            self._read(source.buffer.storage, first_byte(source), values)
            self.synchronize()
        array[...] = values

    def start_download(self, matrix: Matrix, out: np.ndarray | None = None) -> Callable[[], np.ndarray]:
        staged = self.host_array(*matrix.shape)
        wait = self.start_downloads([(copy(matrix), staged)])  # of a copy, as later commands may write to the matrix
        array = np.empty(matrix.shape, np.float32) if out is None else out

        def result() -> np.ndarray:
            wait()
            array[...] = staged  # which may be page-locked, and so is scarce
            return array

        return result

    def start_downloads(self, copies: Sequence[tuple[Matrix, np.ndarray]]) -> Callable[[], None]:
        if not all(_is_one_copy(matrix, array) for matrix, array in copies):
            return super().start_downloads(copies)
        with self.guard:
            self.traffic.downloads += len(copies)
            wait = self._start_reads([(matrix, array) for matrix, array in copies if matrix.size])
        return partial(self._await, wait)

    def _await(self, wait: Callable[[], None]) -> None:
        """The driver's wait runs outside the guard, so that other threads may queue commands meanwhile."""
        try:
            wait()
        except self._failures:
            with self.guard:
                raise
        with self.guard:
            self.traffic.early_waits += 1
            self._check()

    def _check(self) -> None:
        """Look over the commands that have finished: let go of what they used, and raise if one of them failed."""

    def synchronize(self) -> None:
        with self.guard:
            self.traffic.synchronizations += 1
            self._finish()

    def routine(self, write_program: Callable[..., Program], *settings: object, lanes: int) -> Routine:
        """`write_program(*settings, lanes)`, built once. It has fewer lanes if the driver cannot run so many."""
        key = (write_program, lanes, *settings)
        if key not in self._by_settings:
            program = write_program(*settings, lanes)
            text = program.source(dialect="")
            with self.guard:
                if text not in self._by_text:
                    try:
                        self._by_text[text] = Routine(program, self._build(program))
                    except GroupTooLargeError as error:
                        if error.limit < 1:
                            raise
                        fewer = power_of_two_within(error.limit)
                        self._by_text[text] = self.routine(write_program, *settings, lanes=fewer)
            self._by_settings[key] = self._by_text[text]
        return self._by_settings[key]

    def batch_routine(self, program: Program) -> Routine | None:
        """The program's form for many calls at once, or None if the driver cannot give that as many lanes."""
        text = program.source(dialect="")
        with self.guard:
            if text not in self._batch_routines:
                batch = batch_program(program, slots=0 if self.address_of else BUFFER_SLOTS)
                try:
                    self._batch_routines[text] = Routine(batch, self._build(batch))
                except GroupTooLargeError:
                    self._batch_routines[text] = None
            return self._batch_routines[text]

    def scratch(self, size: int) -> Matrix:
        """A row of at least this size, for a command's own use while it runs. All commands share it."""
        row = self._scratch[-1] if self._scratch else None
        if row is None or row.cols < size:
            row = self.empty(1, max(size, 2 * row.cols if row else 0))
            self._scratch.append(row)
        return row

    def upload_tables(self, tables: Iterable[np.ndarray]) -> Matrix:
        """Arrays of integers or floats, end to end. They travel as floats, and a copy keeps their bits.

        A recording does not see the upload.
        """
        values = np.concatenate([table.ravel().view(np.float32) for table in tables])
        matrix = self.empty(1, values.size)
        if values.size:
            self.upload(matrix, values[None])
        return matrix

    def _issue(self, lower: Callable[..., None], *arguments: object) -> None:
        lowering = Lowering(self)
        lower(lowering, *arguments)
        with self.guard:
            launch_all(lowering.calls)

    def launch(self, trace: Trace, operands: list[Any], rows: int, cols: int) -> None:
        self._issue(Lowering.launch, trace, operands, rows, cols)

    def gather(self, out: Matrix, source: Matrix, selection: Selection, axis: int, scale: float, add: bool) -> None:
        self._issue(Lowering.gather, out, source, selection, axis, scale, add)

    def sum_arcs(self, sums: ArcSums) -> None:
        self._issue(Lowering.sum_arcs, sums)

    def pick(self, narrow: Matrix, wide: Matrix, columns: Matrix, scale: float, put_back: bool) -> None:
        self._issue(Lowering.pick, narrow, wide, columns, scale, put_back)

    @property
    def has_blas(self) -> bool:  # type: ignore[override]
        return self.blas is not None

    def blas_adds_bias(self, gemm: Gemm) -> bool:
        """Whether `blas` can take this product with its bias."""
        return True

    def issue_product(self, product: Product) -> None:
        issue_in_best_form(product, self.geometry)

    def multiply(self, product: Product) -> None:
        self._issue(Lowering.multiply, product)

    def arrange(self, commands: list[Command]) -> list[Command]:
        return replay.arrange(commands, self.has_blas)

    def compile(self, commands: Sequence[Command]) -> Replay:
        return replay.CompiledList(self, commands)
