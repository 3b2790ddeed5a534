"""The commands of a GPU, in terms of five calls to its driver."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from nnet.devices.device import ArcSums, Device, Matrix, Product, Repeat
from nnet.devices.gpu.arc_code import arc_program
from nnet.devices.gpu.geometry import Geometry, Patches
from nnet.devices.gpu.kernel_code import gather_program, kernel_program, needs_whole_rows, sum_program
from nnet.devices.gpu.product_code import product_program
from nnet.devices.gpu.program import Program
from nnet.devices.guard import Guard
from nnet.devices.kernels.expression import Expr
from nnet.devices.kernels.kernel import kernel
from nnet.devices.kernels.trace import SCALAR, Trace
from nnet.devices.selection import Selection
from nnet.errors import DeviceError
from nnet.integers import ceil_div

Launcher = Callable[[int, list[Any]], None]  # queues a built program, given the number of work-groups and arguments

_FORKED = "a driver does not survive a fork; start the process with multiprocessing's 'spawn' method"


@kernel
def _copy(x: Expr) -> Expr:
    return x


@dataclass
class Traffic:
    """Counts of copies each way, and of the host's waits for the device: one for each download or `synchronize`."""

    uploads: int = 0
    downloads: int = 0
    synchronizations: int = 0


def _layout(matrix: Matrix) -> tuple[Any, int, int]:
    return matrix.buffer.storage, matrix.offset, matrix.stride if matrix.rows > 1 else 0


def _cut(rows: int, cols: int, patches: Patches) -> list[Any]:
    return [rows, cols, patches.height, patches.width, patches.across]


def _single(value: float) -> float:
    """Rounded to float32; too large a number becomes infinite."""
    return ctypes.c_float(value).value


def _without_overlap(product: Product) -> Iterator[Product]:
    """The same work as products in which no two turns write to the same place, unless all do."""
    count, *steps = product.repeat
    if count == 1 or not 0 < abs(product.repeat.c) < product.c.cols:
        yield product
    elif product.addend is product.c and product.beta == 1:  # turns only add, so their order is free
        phases = ceil_div(product.c.cols, abs(product.repeat.c))
        for phase, first in zip(range(phases), product.unrolled()):
            yield first._replace(repeat=Repeat(ceil_div(count - phase, phases), *(step * phases for step in steps)))
    else:
        yield from product.unrolled()


class GpuDevice(Device):
    """All commands join one queue, in order, so a buffer may be reused as soon as its last command is queued."""

    _forked: set[type] = set()  # the kinds that were open in a parent process; using one would hang

    def __init__(self, name: str, geometry: Geometry, failures: tuple[type[Exception], ...]) -> None:
        """`failures` are the exceptions that the driver raises."""
        super().__init__(name)
        self.geometry, self.traffic = geometry, Traffic()
        self._failures: tuple[type[Exception], ...] = (MemoryError, *failures)
        self.guard = Guard(name, failures)
        self._launchers: dict[Any, Launcher] = {}  # by how the program is written, and by its text
        self._whole_rows: dict[Trace, bool] = {}
        os.register_at_fork(after_in_child=self._after_fork)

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
        """Storage of `size` bytes."""
        raise NotImplementedError

    def _write(self, storage: Any, start: int, array: np.ndarray) -> None:
        """Queue a copy to byte `start` on. The array is contiguous float32, and the device may keep it."""
        raise NotImplementedError

    def _read(self, storage: Any, start: int, array: np.ndarray) -> None:
        """Queue a copy from byte `start` on. `_finish` follows."""
        raise NotImplementedError

    def _build(self, program: Program) -> Launcher:
        raise NotImplementedError

    def _finish(self) -> None:
        """Wait for the queue, and raise if any of its commands failed."""
        raise NotImplementedError

    def allocate(self, size: int) -> Any:
        try:
            return self._reserve(4 * size)
        except self._failures as error:
            raise DeviceError(f"{self.name}: cannot allocate {4 * size / 2**20:.0f} MiB more: {error}") from None

    def upload(self, matrix: Matrix, array: np.ndarray) -> None:
        values = np.array(array, np.float32, order="C")
        with self.guard:
            landing = matrix if matrix.is_contiguous else self.empty(*matrix.shape)
            self.traffic.uploads += 1
            self._write(landing.buffer.storage, 4 * landing.offset, values)
            if landing is not matrix:
                _copy(landing, out=matrix)

    def download(self, matrix: Matrix, array: np.ndarray) -> None:
        values = np.empty(matrix.shape, np.float32)  # the caller's array is touched only if all went well
        with self.guard:
            source = matrix if matrix.is_contiguous else self.empty(*matrix.shape)
            if source is not matrix:
                _copy(matrix, out=source)
            self.traffic.downloads += 1
            self._read(source.buffer.storage, 4 * source.offset, values)
            self.synchronize()
        array[...] = values

    def synchronize(self) -> None:
        with self.guard:
            self.traffic.synchronizations += 1
            self._finish()

    def _launcher(self, write_program: Callable[..., Program], *settings: Any) -> Launcher:
        key = (write_program, *settings)
        if key not in self._launchers:
            program = write_program(*settings)
            text = program.source("")
            if text not in self._launchers:
                self._launchers[text] = self._build(program)
            self._launchers[key] = self._launchers[text]
        return self._launchers[key]

    def launch(self, trace: Trace, operands: list[Any], rows: int, cols: int) -> None:
        if trace not in self._whole_rows:
            self._whole_rows[trace] = needs_whole_rows(trace)
        lanes, sums = self.geometry.lanes, [result for result in trace.results if result.summed]
        patches = self.geometry.patches(rows, cols, self._whole_rows[trace], bool(sums))
        with self.guard:
            parts = {result.operand: self.empty(patches.down, operands[result.operand].cols) for result in sums}
            arguments = _cut(rows, cols, patches)
            for number, (kind, operand) in enumerate(zip(trace.kinds, operands)):
                arguments += [_single(operand)] if kind == SCALAR else _layout(parts.get(number, operand))
            self._launcher(kernel_program, trace, lanes)(patches.down * patches.across, arguments)
            for result in sums:
                out, part = operands[result.operand], parts[result.operand]
                arguments = [*part.shape, int(result.added), *_layout(out), *_layout(part)]
                self._launcher(sum_program, lanes)(ceil_div(out.cols, lanes), arguments)

    def gather(self, out: Matrix, source: Matrix, selection: Selection, axis: int, scale: float, add: bool) -> None:
        patches = self.geometry.patches(*out.shape)
        with self.guard:
            if self not in selection.uploaded:
                table = np.concatenate([selection.starts, selection.indices])
                selection.uploaded[self] = self.matrix(table.view(np.float32))  # a copy keeps the bits
            settings = selection.uploaded[self].buffer.storage, len(selection.starts), int(add), _single(scale)
            arguments = [*_cut(*out.shape, patches), *_layout(out), *_layout(source), *settings]
            self._launcher(gather_program, axis, self.geometry.lanes)(patches.down * patches.across, arguments)

    def sum_arcs(self, sums: ArcSums) -> None:
        out, left, right, arcs, totals = sums
        places = accumulate((table.size for table in arcs.tables[:-1]), initial=0)
        with self.guard:
            if self not in arcs.uploaded:  # a copy keeps the bits of the integers
                arcs.uploaded[self] = self.matrix(np.concatenate([t.ravel().view(np.float32) for t in arcs.tables]))
            arguments = [out.rows, sums.sequences, arcs.targets, arcs.graphs, arcs.uploaded[self].buffer.storage]
            arguments += places
            for matrix in (out, left, right, totals or out):
                arguments += _layout(matrix)
            recursion = totals is not None
            launch = self._launcher(arc_program, arcs.semiring, recursion, self.geometry.largest_group)
            launch(sums.sequences if recursion else sums.sequences * out.rows, arguments)

    def multiply(self, product: Product) -> None:
        with self.guard:
            for part in _without_overlap(product):
                self._multiply(part)

    def _multiply(self, product: Product) -> None:
        """The turns of this product write to separate places, or are all summed."""
        self._multiply_tiled(product, product.depth)

    def _multiply_tiled(self, product: Product, depth: int) -> None:
        """Of each sum, only the first `depth` terms are taken."""
        c, a, b, transpose_a, transpose_b, alpha, addend, beta, repeat = product
        tile = self.geometry.tile
        down, across = ceil_div(c.rows, tile.height), ceil_div(c.cols, tile.width)
        results, turns = (repeat.turns, 1) if repeat.c else (1, repeat.turns)
        arguments: list[Any] = [c.rows, c.cols, depth, down, across, turns, int(not transpose_a), int(transpose_b)]
        for matrix, step in zip((a, b, c, addend or c), (*repeat[1:], repeat.c if addend is c else 0)):
            arguments += *_layout(matrix), step
        arguments += _single(alpha), _single(beta if addend else 0)
        self._launcher(product_program, tile)(results * down * across, arguments)
