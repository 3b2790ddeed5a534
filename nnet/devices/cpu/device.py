"""The commands of the `cpu` device.

A command becomes a task: the address of compiled code, and its packed arguments. Most tasks wait in a `FusedGroup`,
which the team of threads runs when the next one cannot join, or when the host needs a result.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from nnet import system
from nnet.devices.cpu import arc_code, gather_code, product_code, transposed_code
from nnet.devices.cpu.fusion import MIN_UNITS, Access, FusedGroup, PendingSum
from nnet.devices.cpu.kernel_code import kernel_source, sum_source
from nnet.devices.cpu.memory import HostPool
from nnet.devices.cpu.team import Team, default_threads, task
from nnet.devices.device import ArcSums, Buffer, Device, Matrix, Product
from nnet.devices.guard import Guard
from nnet.devices.kernels.trace import SCALAR, Trace
from nnet.devices.operations import assign, transposed
from nnet.devices.reference import host_view, shared_view
from nnet.devices.selection import Selection
from nnet.integers import ceil_div

if TYPE_CHECKING:
    from nnet.devices.cpu.compiler import Compiler

_MIN_BLOCK = 24  # rows; a block is a multiple of this, as this is of every tile's rows
_MAX_BLOCK = 96
_CACHE_LINE = 16  # floats in a cache line
_SHARED_WORK = 30_000  # elements of a kernel, below which more threads only get in the way
_PRODUCTS_PER_ELEMENT = 16  # multiply-adds that take as long as one element of a kernel


class _Packed(NamedTuple):
    panels: Matrix  # one row each
    tile: product_code.Tile


class _Launcher(NamedTuple):
    """What is the same in every launch of one kernel."""

    function: int
    arguments: struct.Struct
    inputs: list[tuple[bool, bool]]  # whether each is a scalar, and whether it is read


def _address(matrix: Matrix) -> int:
    return matrix.buffer.storage.address + 4 * matrix.offset


def _view(matrix: Matrix) -> np.ndarray:
    return host_view(matrix.buffer.storage.array, matrix)


def _all_repeats(matrix: Matrix, count: int, step: int) -> Matrix:
    """All the columns that a repeated product moves a matrix over."""
    if count == 1:
        return matrix
    return Matrix(matrix.buffer, matrix.offset, matrix.rows, matrix.cols + (count - 1) * step, matrix.stride)


def describe() -> list[str]:
    from nnet.devices.cpu.compiler import this_host

    host, threads = this_host(), default_threads()
    noun = "threads" if threads > 1 else "thread"
    return [f"{host.cpu}, {32 * host.lanes}-bit vectors, {threads} {noun}"]


class CpuDevice(Device):
    """`threads` may be changed at any time."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.pool = HostPool()
        self.threads = default_threads()
        self.guard = Guard(name, (RuntimeError,))  # from LLVM, or a thread that cannot start
        self._group = FusedGroup()
        for lock in (self.pool.lock, self.guard.lock):  # a fork waits for other threads, which the child will not have
            system.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
        self._functions: dict[tuple[object, ...], int] = {}
        self._launchers: dict[Trace, _Launcher] = {}
        self._has_shared = False  # whether any memory has been shared with another library
        self._sole_writers = 0
        self._packed_shared: list[Buffer] = []  # their packed weights last only as long as `sole_writer`

    @cached_property
    def compiler(self) -> Compiler:
        from nnet.devices.cpu.compiler import Compiler  # LLVM loads only when something is computed

        return Compiler()

    @cached_property
    def _team(self) -> Team:
        return Team(self.compiler)

    def _function(self, write_source: Callable[..., str], *settings: object) -> int:
        """The address of the code that `write_source(*settings, host)` gives, which is compiled once."""
        key = (write_source, *settings)
        if key not in self._functions:
            self._functions[key] = self.compiler.build(write_source(*settings, self.compiler.host))
        return self._functions[key]

    def upload(self, matrix: Matrix, array: np.ndarray) -> None:
        with self.guard:
            self._wait_for(matrix)
            matrix.buffer.derived = None
            _view(matrix)[...] = array

    def download(self, matrix: Matrix, array: np.ndarray) -> None:
        with self.guard:
            self._wait_for(matrix)
            array[...] = _view(matrix)

    def share(self, matrix: Matrix) -> np.ndarray:
        with self.guard:
            self._wait_for(matrix)
            self._has_shared = True
            matrix.buffer.derived = None
            return shared_view(matrix.buffer.storage.array, matrix)

    @contextmanager
    def sole_writer(self) -> Iterator[None]:
        with self.guard:
            self._sole_writers += 1
        try:
            yield
        finally:
            with self.guard.lock:
                self._sole_writers -= 1
                while self._packed_shared:
                    self._packed_shared.pop().derived = None
        if self._has_shared:
            self.synchronize()

    def _launcher(self, trace: Trace) -> _Launcher:
        layout = "".join("d" if kind is SCALAR else "qq" for kind in trace.kinds)
        input_kinds = trace.kinds[: len(trace.kinds) - len(trace.results)]
        inputs = [(kind is SCALAR, number in trace.reads) for number, kind in enumerate(input_kinds)]
        launcher = _Launcher(self._function(kernel_source, trace), struct.Struct(f"q{layout}"), inputs)
        self._launchers[trace] = launcher
        return launcher

    def launch(self, trace: Trace, operands: list[Any], rows: int, cols: int) -> None:
        with self.guard:
            function, arguments, inputs = self._launchers.get(trace) or self._launcher(trace)
            values: list[float] = [cols]
            accesses: list[Access] = []
            pending_sums: list[PendingSum] = []
            for operand, (is_scalar, is_read) in zip(operands, inputs):
                if is_scalar:
                    values.append(operand)
                    continue
                values += _address(operand), operand.stride if operand.rows > 1 else 0
                if is_read:
                    accesses.append((operand, False, operand.rows > 1))
            for result in trace.results:
                out = operands[result.operand]
                accesses.append((out, True, out.rows > 1))
                if result.summed:
                    pending = self._column_sum(out, rows, result.added)
                    pending_sums.append(pending)
                    values += _address(pending.parts), pending.parts.stride
                else:
                    values += _address(out), out.stride if out.rows > 1 else 0
            call = task(function, rows, arguments.pack(*values))
            self._submit(call, rows, accesses, work=rows * cols, pending_sums=pending_sums)

    def _column_sum(self, out: Matrix, rows: int, add: bool) -> PendingSum:
        parts = self.empty(rows // _MIN_BLOCK + 1, out.cols + _CACHE_LINE)  # so that threads share no cache line
        return PendingSum(struct.pack("5q", out.cols, add, _address(out), _address(parts), parts.stride), parts)

    def _finish_sums(self, pending_sums: list[PendingSum], blocks: int) -> None:
        function = self._function(sum_source)
        calls = [task(function, blocks, pending.arguments) for pending in pending_sums]
        self._team.run(calls, units=1, block=1, threads=1)

    def gather(self, out: Matrix, source: Matrix, selection: Selection, axis: int, scale: float, add: bool) -> None:
        tables = selection.starts.ctypes.data, selection.indices.ctypes.data, selection.owners.ctypes.data
        matrices = _address(out), out.stride, _address(source), source.stride
        arguments = struct.pack(gather_code.ARGUMENTS, out.cols, add, *tables, *matrices, scale)
        accesses = [(out, True, True), (source, False, axis == 1)]
        with self.guard:
            call = task(self._function(gather_code.gather_source, axis), out.rows, arguments)
            work = len(selection.indices) * out.shape[1 - axis]
            if work >= _SHARED_WORK * out.rows:  # rows so long that each is worth a thread
                self._run_alone(call, out.rows, out, block=1)
            else:
                self._submit(call, out.rows, accesses, work, kept_alive=selection)

    def sum_arcs(self, sums: ArcSums) -> None:
        """Threads take whole frames; in a recursion, bands of sequences, so that none waits for another."""
        out, left, right, arcs, totals = sums
        sequences, recursion = sums.sequences, totals is not None
        threads = self.threads if out.rows * len(arcs.tables.weights) * sequences >= _SHARED_WORK else 1
        with self.guard:
            lanes = self.compiler.host.lanes
            vectors = arc_code.band_vectors(sequences, lanes, threads if recursion else 1) if arcs.is_shared else 1
            width = vectors * lanes
            variant = arc_code.Variant(arcs.semiring, arcs.is_shared, recursion, vectors, sequences % width > 0)
            arguments = [out.rows, sequences, arcs.targets, *(table.ctypes.data for table in arcs.tables)]
            for matrix in (out, left, right, totals or out):
                arguments += _address(matrix), matrix.stride
            units = ceil_div(sequences, width) if recursion else out.rows
            function = self._function(arc_code.arc_source, variant)
            call = task(function, units, struct.pack(arc_code.ARGUMENTS, *arguments))
            self._run_alone(call, units, out, 1 if threads > 1 else units)

    def multiply(self, product: Product) -> None:
        repeat = product.repeat
        if product.transpose_a:  # the code can repeat as in a convolution's weight gradient, which sums its products
            code_can_repeat = not product.transpose_b and repeat.c == 0
        else:  # or as in its output, where one matrix of weights slides along the rows
            code_can_repeat = repeat.b == 0 and repeat.c != 0
        with self.guard:
            if repeat.turns > 1 and not code_can_repeat:
                for part in product.unrolled():
                    self.multiply(part)
            elif product.transpose_a:
                self._multiply_transposed(product)
            else:
                self._multiply_packed(product)

    def _packed(self, b: Matrix, transpose: bool) -> _Packed:
        """Kept with the buffer until it is written to. Another library may write unseen, except in `sole_writer`."""
        key = b.offset, b.rows, b.cols, b.stride, transpose
        derived = b.buffer.derived or {}
        if key not in derived:
            derived[key] = self._pack(b, transpose)
            if not b.buffer.shared:
                b.buffer.derived = derived
            elif self._sole_writers:
                b.buffer.derived = derived
                self._packed_shared.append(b.buffer)
        return derived[key]

    def _pack(self, b: Matrix, transpose: bool) -> _Packed:
        self._wait_for(b)
        host = self.compiler.host
        depth, cols = (b.cols, b.rows) if transpose else (b.rows, b.cols)
        tile = product_code.choose_tile(cols, host)
        width = tile.vectors * host.lanes
        panels = self.empty(ceil_div(cols, width), depth * width)
        arguments = struct.pack(product_code.PACK_ARGUMENTS, cols, depth, _address(b), b.stride, _address(panels))
        call = task(self._function(product_code.pack_source, width, transpose), panels.rows, arguments)
        threads = self.threads if b.size >= _SHARED_WORK else 1
        self._team.run([call], panels.rows, ceil_div(panels.rows, threads), threads)
        return _Packed(panels, tile)

    def _multiply_packed(self, product: Product) -> None:
        """Threads share out the rows, so that it can be fused. If those are too few, they share out b's panels."""
        c, a, addend, repeat = product.c, product.a, product.addend, product.repeat
        count = repeat.turns
        panels, tile = self._packed(product.b, product.transpose_b)
        accesses = [(_all_repeats(c, count, repeat.c), True, True), (_all_repeats(a, count, repeat.a), False, True)]
        c_layout = _address(c), c.stride, repeat.c
        if addend is c:
            addend_layout = c_layout
        elif addend is None:
            addend_layout = 0, 0, 0
        else:
            addend_layout = _address(addend), 0, 0
            accesses += [(addend, False, False)]
        work = count * c.rows * panels.size // _PRODUCTS_PER_ELEMENT
        has_few_rows = c.rows < 2 * _MIN_BLOCK * self.threads and work >= _SHARED_WORK
        results_are_apart = count == 1 or repeat.c >= c.cols
        by_panels = has_few_rows and results_are_apart and 1 < self.threads <= panels.rows
        sizes = c.rows if by_panels else 0, c.cols, a.cols, count
        layouts = _address(panels), _address(a), a.stride, repeat.a, *c_layout, *addend_layout
        arguments = struct.pack(product_code.ARGUMENTS, *sizes, *layouts, product.alpha, product.beta)
        function = self._function(product_code.product_source, tile)
        if by_panels:
            call = task(function, panels.rows, arguments)
            self._run_alone(call, panels.rows, c, block=ceil_div(panels.rows, self.threads))
        else:
            call = task(function, c.rows, arguments)
            self._submit(call, c.rows, accesses, work, weights=panels.size, kept_alive=panels)

    def _multiply_transposed(self, product: Product) -> None:
        """Threads share out blocks of c. The code only adds to c, so the addend is put there first."""
        c, a, addend, repeat = product.c, product.a, product.addend, product.repeat
        b = transposed(product.b) if product.transpose_b else product.b
        assign(c, addend or 0.0, product.beta if addend else 1.0)
        host = self.compiler.host
        is_large = repeat.turns * c.size * a.rows >= _SHARED_WORK * _PRODUCTS_PER_ELEMENT
        tile = transposed_code.choose_tile(c.rows, c.cols, host)
        height, width = transposed_code.block_shape(c.rows, c.cols, tile, host.lanes, self.threads if is_large else 1)
        sizes = c.rows, c.cols, height, width, a.rows, repeat.turns
        layouts = _address(a), a.stride, repeat.a, _address(b), b.stride, repeat.b, _address(c), c.stride
        arguments = struct.pack(transposed_code.ARGUMENTS, *sizes, *layouts, product.alpha)
        blocks = ceil_div(c.rows, height) * ceil_div(c.cols, width)
        call = task(self._function(transposed_code.transposed_source, tile), blocks, arguments)
        self._run_alone(call, blocks, c, block=1 if is_large else blocks)

    def _run_alone(self, call: bytes, units: int, written: Matrix, block: int) -> None:
        """Run a task now, unfused. A thread takes `block` units at a time."""
        self.synchronize()
        written.buffer.derived = None
        self._team.run([call], units, block, self.threads)

    def _submit(
        self,
        call: bytes,
        rows: int,
        accesses: list[Access],
        work: int,
        weights: int = 0,
        kept_alive: object = None,
        pending_sums: list[PendingSum] | None = None,
    ) -> None:
        """Add a task to the fused group, or to a new one. A small task runs at once. `fusion` has the terms."""
        for matrix, written, _ in accesses:
            if written:
                matrix.buffer.derived = None
        if rows < MIN_UNITS:
            if self._group.tasks and not self._group.is_independent_of(accesses):
                self.synchronize()
            self._team.run([call], units=rows, block=rows, threads=1)
            if pending_sums:
                self._finish_sums(pending_sums, blocks=1)
            return
        if self._group.tasks and not self._group.admits(rows, accesses, weights):
            self.synchronize()
        self._group.append(call, rows, accesses, weights, work)
        self._group.kept_alive.append(kept_alive)
        self._group.pending_sums += pending_sums or ()
        if self._has_shared and not self._sole_writers and any(matrix.buffer.shared for matrix, *_ in accesses):
            self.synchronize()  # the other library will not wait for it

    def _wait_for(self, matrix: Matrix) -> None:
        """Before the host touches a matrix, finish the commands that do."""
        if matrix.buffer in self._group.accesses:
            self.synchronize()

    def synchronize(self) -> None:
        with self.guard:
            group = self._group
            if not group.tasks:
                return
            team, self._group = self._team, FusedGroup()
            threads = self.threads if group.work >= _SHARED_WORK else 1
            block = _MAX_BLOCK
            if threads > 1:  # about four blocks for each thread, so that they finish together
                block = min(block, ceil_div(group.units, 4 * threads * _MIN_BLOCK) * _MIN_BLOCK)
            team.run(group.tasks, group.units, block, threads)
            if group.pending_sums:
                self._finish_sums(group.pending_sums, ceil_div(group.units, block))
