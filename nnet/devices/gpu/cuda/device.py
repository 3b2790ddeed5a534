"""The `cuda` devices, through cupy, with cuBLAS for products."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from nnet.devices.device import Matrix
from nnet.devices.errors import BusyError
from nnet.devices.gpu.calls import FLOAT_BYTES, DeviceCall, Gemm, Launcher, Replay, first_byte
from nnet.devices.gpu.codegen.program import Program
from nnet.devices.gpu.cuda.context import Allocation, Context
from nnet.devices.gpu.cuda.cublas import WORKSPACE_BYTES, Cublas
from nnet.devices.gpu.cuda.drivers import FAILURES, cuda_hardware, cupy, installation_advice, is_busy, is_out_of_memory
from nnet.devices.gpu.cuda.graphs import GraphCapturer, GraphReplay
from nnet.devices.gpu.cuda.queue import Queue
from nnet.devices.gpu.cuda.trial import try_out
from nnet.devices.gpu.device import GpuDevice
from nnet.devices.gpu.geometry import gpu_geometry
from nnet.devices.kernels.storage import FLOAT32
from nnet.errors import DeviceError

_AMPERE = 8  # the first generation whose tensor cores take bf16 and tf32
_MAX_HOST_ARRAYS = 1 << 30  # bytes of page-locked memory that callers may hold


def describe() -> list[str]:
    """A line for each device, by number. If there is none, DeviceError says why."""
    return [f"{gpu.name}, {gpu.memory / 2**30:.1f} GiB" for gpu in cuda_hardware()]


class CudaDevice(GpuDevice):
    """It has its own stream and cuBLAS handle, and makes a context on no GPU but its own."""

    def __init__(self, name: str) -> None:
        self.refuse_if_forked(name)
        hardware = cuda_hardware()
        self._context = Context(self.number(name, len(hardware)))
        gpu = hardware[self._context.number]
        self._cuda = self._context.cuda
        failures = (*FAILURES, self._cuda.compiler.CompileException)
        super().__init__(name, gpu_geometry(gpu.max_threads, gpu.shared_memory), failures, is_out_of_memory)
        self._uploads: deque[tuple[Any, Any]] = deque()  # (event, page-locked memory) of those still under way
        self._downloads: deque[tuple[Any, object]] = deque()  # (event, matrices and arrays), on the second stream
        self._host_bytes = 0  # in the page-locked arrays that callers hold
        self._dropped_host_bytes: deque[int] = deque()  # finalisers append here, without the guard
        self.blas = self._multiply
        self.address_of = attrgetter("address")
        if gpu.generation >= _AMPERE:
            self.precisions = ("float32", "tf32", "bf16")
        else:
            self.storage_types = (FLOAT32,)
        try:
            self._queue = Queue(self._context)
            self._workspace = self._reserve(WORKSPACE_BYTES)
            with self._context.selected():
                self._download_stream = self._cuda.Stream(non_blocking=True)
                self._cublas = Cublas(self._queue.stream.ptr, self._workspace.address)
            self._capturer = GraphCapturer(name, self._queue)
            try_out(self)
        except Exception as error:  # a broken installation can raise anything
            reason = " ".join(str(error).removeprefix(f"{name}: ").split())
            if is_busy(error):
                raise BusyError(f"{name} is in use: {reason}") from error
            raise DeviceError(f"{name} does not work: {reason}; {installation_advice()}") from error

    def _reserve(self, size: int) -> Allocation:
        return self._context.allocate(size)

    def _pinned(self, size: int) -> tuple[Any, np.ndarray]:
        """Page-locked memory from cupy's pool, and its floats. A copy with any other memory may wait for the queue."""
        while self._uploads and self._uploads[0][0].done:
            self._uploads.popleft()
        pinned = self._cuda.alloc_pinned_memory(FLOAT_BYTES * size)
        return pinned, np.frombuffer(pinned, np.float32, size)

    def _event_on(self, stream: Any) -> Any:
        """An event that happens when the stream's work so far is done."""
        return stream.record(self._cuda.Event(disable_timing=True))

    def _write(self, storage: Allocation, start: int, array: np.ndarray) -> None:
        def copy() -> None:
            runtime, stream = self._cuda.runtime, self._queue.stream
            pinned, values = self._pinned(array.size)
            values[:] = array.ravel()
            kind = runtime.memcpyHostToDevice
            runtime.memcpyAsync(storage.address + start, pinned.ptr, array.nbytes, kind, stream.ptr)
            self._uploads.append((self._event_on(stream), pinned))

        self._queue.submit(copy)

    def _read(self, storage: Allocation, start: int, array: np.ndarray) -> None:
        runtime, stream = self._cuda.runtime, self._queue.stream
        self._queue.flush()
        with self._context.selected():
            kind = runtime.memcpyDeviceToHost
            runtime.memcpyAsync(array.ctypes.data, storage.address + start, array.nbytes, kind, stream.ptr)

    def host_array(self, rows: int, cols: int) -> np.ndarray:
        """Page-locked, unless callers hold too much such memory already, or the driver has no more."""
        size = int(rows * cols)
        with self.guard:
            while self._dropped_host_bytes:
                self._host_bytes -= self._dropped_host_bytes.pop()
            if size and self._host_bytes + FLOAT_BYTES * size <= _MAX_HOST_ARRAYS:
                with suppress(*FAILURES), self._context.selected():
                    _, values = self._pinned(size)
                    self._host_bytes += values.nbytes
                    weakref.finalize(values, self._dropped_host_bytes.append, values.nbytes)
                    return values.reshape(rows, cols)
        return super().host_array(rows, cols)

    def _start_reads(self, copies: list[tuple[Matrix, np.ndarray]]) -> Callable[[], None]:
        """On a second stream, so that the copy engine works while the next commands run."""
        runtime, stream = self._cuda.runtime, self._download_stream
        self._queue.flush()
        self._check()
        with self._context.selected():
            stream.wait_event(self._event_on(self._queue.stream))
            for matrix, array in copies:
                source = matrix.buffer.storage.address + first_byte(matrix)
                runtime.memcpyAsync(array.ctypes.data, source, array.nbytes, runtime.memcpyDeviceToHost, stream.ptr)
            copied = self._event_on(stream)
        self._downloads.append((copied, copies))
        return partial(self._wait_for, copied)

    def _wait_for(self, event: Any) -> None:
        with self._context.selected():
            event.synchronize()

    def _check(self) -> None:
        """Let go of the matrices and arrays of the downloads that are done."""
        with self._context.selected():
            while self._downloads and self._downloads[0][0].done:
                self._downloads.popleft()

    def share(self, matrix: Matrix) -> Any:
        """The other library has its own stream, so its user must synchronise the two."""
        if matrix.storage_type is not FLOAT32:
            raise BufferError(f"a matrix of {matrix.storage_type.name} cannot be shared; np.asarray gives a copy")
        self.synchronize()
        storage, gpu = matrix.buffer.storage, self._context.number
        with self._context.selected():
            memory = self._cuda.UnownedMemory(storage.address, storage.size, owner=matrix, device_id=gpu)
            pointer = self._cuda.MemoryPointer(memory, first_byte(matrix))
            strides = FLOAT_BYTES * int(matrix.stride), FLOAT_BYTES
            return cupy().ndarray(matrix.shape, np.float32, memptr=pointer, strides=strides)

    def _build(self, program: Program) -> Launcher:
        return self._queue.build(program)

    def _finish(self) -> None:
        self._queue.flush()
        with self._context.selected():
            self._queue.stream.synchronize()
            self._download_stream.synchronize()
            self._uploads.clear()
            self._downloads.clear()

    def _multiply(self, count: int, arguments: list[Any]) -> None:
        self._queue.submit(partial(self._cublas.multiply, int(count), Gemm.of(arguments)))

    def blas_adds_bias(self, gemm: Gemm) -> bool:
        with self.guard, self._context.selected():
            return self._cublas.adds_bias(gemm)

    def bind(self, calls: list[DeviceCall]) -> Replay:
        return GraphReplay(self._capturer, calls)
