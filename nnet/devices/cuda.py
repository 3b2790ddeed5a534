"""The `cuda` devices, through cupy, with cuBLAS for products."""

from __future__ import annotations

import os
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np

from nnet.devices.device import Matrix, Product
from nnet.devices.errors import BusyError
from nnet.devices.gpu.cuda_drivers import FAILURES, cuda_hardware, cupy, installation_advice, is_busy, is_out_of_memory
from nnet.devices.gpu.device import FLOAT_BYTES, GpuDevice, Launcher
from nnet.devices.gpu.geometry import gpu_geometry
from nnet.devices.gpu.program import CUDA, FLOAT, INDEX, POINTER, Program
from nnet.devices.operations import assign, matmul
from nnet.errors import DeviceError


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


def _blas_layout(matrix: Matrix) -> tuple[int, int]:
    """The address and the leading dimension, which must cover a row even where there is only one."""
    address = matrix.buffer.storage.address + FLOAT_BYTES * matrix.offset
    return address, matrix.stride if matrix.rows > 1 else matrix.cols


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
        self._staged: deque[tuple[Any, Any]] = deque()  # (event, host memory) of the uploads still under way
        try:
            with self._selected():
                self._stream = cuda.Stream(non_blocking=True)
                self._blas = cuda.cublas.create()
                cuda.cublas.setMathMode(self._blas, cuda.cublas.CUBLAS_DEFAULT_MATH)  # float32, not TF32
            self._try_out()
        except Exception as error:  # a broken installation can raise anything
            reason = " ".join(str(error).removeprefix(f"{name}: ").split())
            if is_busy(error):
                raise BusyError(f"{name} is in use: {reason}") from error
            raise DeviceError(f"{name} does not work: {reason}; {installation_advice()}") from error

    def _try_out(self) -> None:
        """cupy loads NVRTC and cuBLAS only when it needs them, so a broken installation would show mid-job."""
        x = self.matrix([[1, 2], [3, 4]])
        square = self.empty(2, 2)
        matmul(square, x, x)
        assign(square, x, 10.0, add=True)
        if square.numpy().tolist() != [[17, 30], [45, 62]]:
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
        weakref.finalize(allocation, self._free, allocation.address, os.getpid()).atexit = False
        return allocation

    def _free(self, address: int, process: int) -> None:
        """CUDA first waits for the commands that are queued. A forked process may not call it."""
        if os.getpid() == process:
            with suppress(*FAILURES), self._selected():  # a device that has failed refuses every call
                self._cupy.cuda.runtime.free(address)

    def _write(self, storage: _Allocation, start: int, array: np.ndarray) -> None:
        """Through page-locked memory: a copy from any other may wait for the queue."""
        cuda, runtime = self._cupy.cuda, self._cupy.cuda.runtime
        with self._selected():
            while self._staged and self._staged[0][0].done:
                self._staged.popleft()
            pinned = cuda.alloc_pinned_memory(array.nbytes)
            np.frombuffer(pinned, np.float32, array.size)[:] = array.ravel()
            kind = runtime.memcpyHostToDevice
            runtime.memcpyAsync(storage.address + start, pinned.ptr, array.nbytes, kind, self._stream.ptr)
            copied = self._stream.record(cuda.Event(disable_timing=True))
            self._staged.append((copied, pinned))

    def _read(self, storage: _Allocation, start: int, array: np.ndarray) -> None:
        runtime = self._cupy.cuda.runtime
        with self._selected():
            kind = runtime.memcpyDeviceToHost
            runtime.memcpyAsync(array.ctypes.data, storage.address + start, array.nbytes, kind, self._stream.ptr)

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
        function = self._cupy.RawKernel(program.source(CUDA), program.name)  # compiled at its first call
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

    def _multiply(self, product: Product) -> None:
        if product.addend is not None and product.addend is not product.c:
            # cuBLAS can only add to c. So a product of no terms first puts beta * addend there.
            self._multiply_tiled(product._replace(alpha=0.0), depth=0)
            product = product._replace(addend=product.c, beta=1.0)
        repeat = product.repeat
        if repeat.c > 0 and repeat.a >= 0 and repeat.b >= 0:
            self._sgemm(product)
        else:  # a batch of cuBLAS neither sums its products nor steps backwards
            for part in product.unrolled():
                self._sgemm(part)

    def _sgemm(self, product: Product) -> None:
        """To cuBLAS, which is column-major, each matrix is its transpose, so it is asked for c^T = b^T a^T."""
        blas, c, repeat = self._cupy.cuda.cublas, product.c, product.repeat
        form_a = blas.CUBLAS_OP_T if product.transpose_a else blas.CUBLAS_OP_N
        form_b = blas.CUBLAS_OP_T if product.transpose_b else blas.CUBLAS_OP_N
        shape = form_b, form_a, c.cols, c.rows, product.depth
        with np.errstate(over="ignore"):
            scales = np.array([product.alpha, product.beta if product.addend else 0], np.float32)
        alpha = scales.ctypes.data  # cuBLAS reads both by address, during the call
        beta = alpha + FLOAT_BYTES
        left, right, out = _blas_layout(product.b), _blas_layout(product.a), _blas_layout(c)
        with self._selected(), self._stream:  # cupy gives the handle the current stream
            if repeat.turns == 1:
                blas.sgemm(self._blas, *shape, alpha, *left, *right, beta, *out)
            else:
                factors = *left, repeat.b, *right, repeat.a
                blas.sgemmStridedBatched(self._blas, *shape, alpha, *factors, beta, *out, repeat.c, repeat.turns)
