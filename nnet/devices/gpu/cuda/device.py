"""The `cuda` devices, through cupy, with cuBLAS for products."""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from nnet.devices.device import Matrix
from nnet.devices.errors import BusyError
from nnet.devices.gpu.calls import FLOAT_BYTES, DeviceCall, Launcher, Replay
from nnet.devices.gpu.codegen.program import CUDA, CUDA_OPTIONS, FLOAT, INDEX, POINTER, Program
from nnet.devices.gpu.cuda.cublas import WORKSPACE_BYTES, Cublas
from nnet.devices.gpu.cuda.drivers import FAILURES, cuda_hardware, cupy, installation_advice, is_busy, is_out_of_memory
from nnet.devices.gpu.cuda.graphs import GraphReplay, GraphStream, disposals
from nnet.devices.gpu.device import GpuDevice
from nnet.devices.gpu.geometry import gpu_geometry
from nnet.devices.operations import assign, matmul
from nnet.errors import DeviceError

_AMPERE = 8  # the first generation whose tensor cores take bf16 and tf32
_TRIAL_SIZE = 128  # of a product that goes to cuBLAS


def describe() -> list[str]:
    """A line for each device, by number. If there is none, DeviceError says why."""
    return [f"{gpu.name}, {gpu.memory / 2**30:.1f} GiB" for gpu in cuda_hardware()]


class _Allocation:
    def __init__(self, address: int, size: int) -> None:
        self.address = address
        self.size = size  # in bytes


# cupy passes a numpy scalar to a kernel as the C type of the same size.
_CONVERSIONS: dict[str, Callable[[Any], np.generic]] = {
    POINTER: lambda allocation: np.uint64(allocation.address),
    INDEX: np.int64,
    FLOAT: np.float32,
}


class CudaDevice(GpuDevice):
    """It has its own stream and cuBLAS handle, and makes a context on no GPU but its own."""

    batch_factor = 16

    def __init__(self, name: str) -> None:
        self.refuse_if_forked(name)
        hardware = cuda_hardware()
        number = self.number(name, len(hardware))
        self._cupy = cupy()
        cuda = self._cupy.cuda
        failures = (*FAILURES, cuda.compiler.CompileException)
        super().__init__(name, gpu_geometry(hardware[number].max_threads), failures, is_out_of_memory)
        self._gpu = cuda.Device(number)
        self._process = os.getpid()
        self._staged: deque[tuple[Any, Any]] = deque()  # (event, host memory) of the copies still under way
        self.blas = self._multiply
        self.address_of = attrgetter("address")
        self.precisions = ("float32", "tf32", "bf16") if hardware[number].generation >= _AMPERE else ("float32",)
        try:
            with self._selected():
                self._stream = cuda.Stream(non_blocking=True)
                self._workspace = self._reserve(WORKSPACE_BYTES)
                self._cublas = Cublas(self._stream.ptr, self._workspace.address)
            self._graph_stream = GraphStream(name, self._stream, self._selected)
            self._try_out()
        except Exception as error:  # a broken installation can raise anything
            reason = " ".join(str(error).removeprefix(f"{name}: ").split())
            if is_busy(error):
                raise BusyError(f"{name} is in use: {reason}") from error
            raise DeviceError(f"{name} does not work: {reason}; {installation_advice()}") from error

    def _try_out(self) -> None:
        """NVRTC and cuBLAS's kernels are loaded only when needed, so a broken installation would show mid-job."""
        values = np.arange(_TRIAL_SIZE**2).reshape(_TRIAL_SIZE, -1) % 7
        x, square = self.matrix(values), self.empty(*values.shape)
        matmul(square, x, x)
        assign(square, x, 10.0, add=True)
        if not np.array_equal(square.numpy(), values @ values + 10 * values):
            raise DeviceError("a kernel and a product gave wrong numbers")

    def _selected(self) -> AbstractContextManager[object]:
        """Makes this GPU the thread's current one, for a `with` block.

        At the end, cupy selects the GPU that was current before. In a thread that has used none, that is GPU 0, and
        since CUDA 12 selecting a GPU makes a context on it. So such a thread is left with this GPU.
        """
        if not self._cupy.cuda.driver.ctxGetCurrent():
            self._gpu.use()
        return self._gpu

    def _reserve(self, size: int) -> _Allocation:
        """Not cupy's `Memory`, which is freed with no GPU selected, in whichever thread drops it."""
        with self._selected():
            allocation = _Allocation(self._cupy.cuda.runtime.malloc(size), size)
        free = partial(self._cupy.cuda.runtime.free, allocation.address)  # which first waits for the queue
        weakref.finalize(allocation, self._dispose, free).atexit = False
        return allocation

    def _dispose(self, release: Callable[[], None]) -> None:
        """For finalisers. A forked process may not call CUDA."""

        def dispose() -> None:
            with suppress(*FAILURES), self._selected():  # a device that has failed refuses every call
                release()

        if os.getpid() == self._process:
            disposals.add(dispose)

    def _pinned(self, size: int) -> tuple[Any, np.ndarray]:
        """Page-locked memory from cupy's pool, and its floats. A copy with any other memory may wait for the queue."""
        while self._staged and self._staged[0][0].done:
            self._staged.popleft()
        pinned = self._cupy.cuda.alloc_pinned_memory(FLOAT_BYTES * size)
        return pinned, np.frombuffer(pinned, np.float32, size)

    def _hold(self, pinned: Any) -> Any:
        """Keep it out of the pool until the commands so far are done, which the event that is returned will tell."""
        copied = self._stream.record(self._cupy.cuda.Event(disable_timing=True))
        self._staged.append((copied, pinned))
        return copied

    def _write(self, storage: _Allocation, start: int, array: np.ndarray) -> None:
        runtime = self._cupy.cuda.runtime
        with self._selected():
            pinned, values = self._pinned(array.size)
            values[:] = array.ravel()
            kind = runtime.memcpyHostToDevice
            runtime.memcpyAsync(storage.address + start, pinned.ptr, array.nbytes, kind, self._stream.ptr)
            self._hold(pinned)

    def _read(self, storage: _Allocation, start: int, array: np.ndarray) -> None:
        runtime = self._cupy.cuda.runtime
        with self._selected():
            kind = runtime.memcpyDeviceToHost
            runtime.memcpyAsync(array.ctypes.data, storage.address + start, array.nbytes, kind, self._stream.ptr)

    def _start_read(self, storage: _Allocation, start: int, size: int) -> Callable[[], np.ndarray]:
        with self._selected():
            pinned, values = self._pinned(size)
            self._read(storage, start, values)
            copied = self._hold(pinned)

        def wait() -> np.ndarray:
            with self._selected():
                copied.synchronize()
            return values

        return wait

    def share(self, matrix: Matrix) -> Any:
        """The other library has its own stream, so its user must synchronise the two."""
        self.synchronize()
        cuda, storage = self._cupy.cuda, matrix.buffer.storage
        with self._selected():
            memory = cuda.UnownedMemory(storage.address, storage.size, owner=matrix, device_id=self._gpu.id)
            pointer = cuda.MemoryPointer(memory, FLOAT_BYTES * matrix.offset)
            strides = FLOAT_BYTES * matrix.stride, FLOAT_BYTES
            return self._cupy.ndarray(matrix.shape, np.float32, memptr=pointer, strides=strides)

    def _build(self, program: Program) -> Launcher:
        """The program's `__launch_bounds__` make the compiler fit its work-group, however many registers it wants."""
        function = self._cupy.RawKernel(program.source(CUDA), program.name, CUDA_OPTIONS)
        with self._selected():
            function.compile()  # and load it, which may not happen during a capture
        conversions = [_CONVERSIONS[kind] for kind, _ in program.parameters]

        def launch(groups: int, arguments: list[Any]) -> None:
            values = tuple(convert(value) for convert, value in zip(conversions, arguments, strict=True))
            with self._selected(), self._stream:
                function((groups,), (program.lanes,), values)

        return launch

    def _finish(self) -> None:
        with self._selected():
            self._stream.synchronize()
            self._staged.clear()

    def _multiply(self, count: int, arguments: list[Any]) -> None:
        with self._selected():
            self._cublas.multiply(count, arguments)

    def bind(self, calls: list[DeviceCall]) -> Replay:
        return GraphReplay(self._graph_stream, calls, self._dispose)
