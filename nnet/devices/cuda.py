"""The `cuda` devices, through cupy, with cuBLAS for products."""

from __future__ import annotations

import os
from collections import deque
from types import ModuleType
from typing import Any

import numpy as np

from nnet.devices.cache import CodeCache
from nnet.devices.device import Matrix, Product
from nnet.devices.gpu.device import GpuDevice, Launcher
from nnet.devices.gpu.geometry import gpu_geometry
from nnet.devices.gpu.process import environment, scratch_folder
from nnet.devices.gpu.program import CUDA, FLOAT, INDEX, POINTER, Program
from nnet.errors import DeviceError, import_extra

_CONVERSIONS = {POINTER: lambda memory: np.uint64(memory.ptr), INDEX: np.int64, FLOAT: np.float32}
# cupy's errors from the runtime, the driver, NVRTC and cuBLAS are RuntimeErrors; the others mean a missing library.
_FAILURES = (RuntimeError, ImportError, OSError)


def _cupy() -> ModuleType:
    """As it loads, cupy settles on a folder for its checksummed kernels, and it fails if it cannot write there."""
    cache = CodeCache()
    folder = str(cache.folder) if cache.usable and os.access(cache.folder, os.W_OK) else scratch_folder()
    with environment({"CUPY_CACHE_DIR": folder}):
        return import_extra("cupy", "cuda", DeviceError)


def _hardware() -> list[dict[str, Any]]:
    try:
        runtime = _cupy().cuda.runtime
        found = [runtime.getDeviceProperties(number) for number in range(runtime.getDeviceCount())]
    except _FAILURES as error:
        raise DeviceError(f"there is no CUDA device: {error}") from None
    if not found:
        raise DeviceError("there is no CUDA device")
    return found


def describe() -> list[str]:
    """A line for each device, by number. If there is none, DeviceError says why."""
    return [f"{gpu['name'].decode()}, {gpu['totalGlobalMem'] / 2**30:.1f} GiB" for gpu in _hardware()]


def _blas_layout(matrix: Matrix) -> tuple[int, int]:
    """The address and the leading dimension, which must cover a row even where there is only one."""
    return matrix.buffer.storage.ptr + 4 * matrix.offset, matrix.stride if matrix.rows > 1 else matrix.cols


class CudaDevice(GpuDevice):
    """It has its own stream and cuBLAS handle, and is cupy's current device only during a call."""

    batch_factor = 16

    def __init__(self, name: str) -> None:
        self.refuse_if_forked(name)
        hardware, self._cupy = _hardware(), _cupy()
        number, cuda = self.number(name, len(hardware)), self._cupy.cuda
        failures = (*_FAILURES, cuda.compiler.CompileException)
        super().__init__(name, gpu_geometry(hardware[number]["maxThreadsPerBlock"]), failures)
        self._staged: deque[tuple[Any, Any]] = deque()  # (event, host memory) of the uploads still under way
        self._gpu = cuda.Device(number)
        with self.guard, self._gpu:
            self._stream = cuda.Stream(non_blocking=True)
            self._blas = cuda.cublas.create()
            cuda.cublas.setMathMode(self._blas, cuda.cublas.CUBLAS_DEFAULT_MATH)  # float32, not TF32

    def _reserve(self, size: int) -> Any:
        with self._gpu:
            return self._cupy.cuda.Memory(size)

    def _write(self, storage: Any, start: int, array: np.ndarray) -> None:
        """Through page-locked memory: a copy from any other may wait for the queue."""
        cuda, runtime = self._cupy.cuda, self._cupy.cuda.runtime
        with self._gpu:
            while self._staged and self._staged[0][0].done:
                self._staged.popleft()
            pinned = cuda.alloc_pinned_memory(array.nbytes)
            np.frombuffer(pinned, np.float32, array.size)[:] = array.ravel()
            kind = runtime.memcpyHostToDevice
            runtime.memcpyAsync(storage.ptr + start, pinned.ptr, array.nbytes, kind, self._stream.ptr)
            self._staged.append((self._stream.record(cuda.Event(disable_timing=True)), pinned))

    def _read(self, storage: Any, start: int, array: np.ndarray) -> None:
        runtime = self._cupy.cuda.runtime
        with self._gpu:
            kind = runtime.memcpyDeviceToHost
            runtime.memcpyAsync(array.ctypes.data, storage.ptr + start, array.nbytes, kind, self._stream.ptr)

    def share(self, matrix: Matrix) -> Any:
        """The other library has its own stream, so its user must synchronise the two."""
        self.synchronize()
        cuda, storage = self._cupy.cuda, matrix.buffer.storage
        with self._gpu:
            memory = cuda.UnownedMemory(storage.ptr, storage.size, matrix, self._gpu.id)
            pointer = cuda.MemoryPointer(memory, 4 * matrix.offset)
            return self._cupy.ndarray(matrix.shape, np.float32, pointer, (4 * matrix.stride, 4))

    def _build(self, program: Program) -> Launcher:
        function = self._cupy.RawKernel(program.source(CUDA), program.name)  # compiled at its first call
        conversions: list[Any] = [_CONVERSIONS[kind] for kind, _ in program.parameters]

        def launch(groups: int, arguments: list[Any]) -> None:
            values = tuple(convert(value) for convert, value in zip(conversions, arguments, strict=True))
            with self._gpu, self._stream:
                function((groups,), (program.lanes,), values)

        return launch

    def _finish(self) -> None:
        with self._gpu:
            self._stream.synchronize()
        self._staged.clear()

    def _multiply(self, product: Product) -> None:
        if product.addend is not None and product.addend is not product.c:  # cuBLAS can only add to c
            self._multiply_tiled(product._replace(alpha=0.0), depth=0)
            product = product._replace(addend=product.c, beta=1.0)
        batched = product.repeat.c > 0 and min(product.repeat) >= 0
        for part in [product] if batched else product.unrolled():
            self._sgemm(part)

    def _sgemm(self, product: Product) -> None:
        """To cuBLAS, which is column-major, each matrix is its transpose, so it is asked for c^T = b^T a^T."""
        c, a, b, transpose_a, transpose_b, alpha, addend, beta, repeat = product
        blas = self._cupy.cuda.cublas
        forms = [blas.CUBLAS_OP_T if transposed else blas.CUBLAS_OP_N for transposed in (transpose_b, transpose_a)]
        with np.errstate(over="ignore"):
            scales = np.array([alpha, beta if addend else 0], np.float32)  # read by address, during the call
        head = self._blas, *forms, c.cols, c.rows, product.depth, scales.ctypes.data
        tail = scales.ctypes.data + 4, *_blas_layout(c)
        with self._gpu, self._stream:
            if repeat.turns == 1:
                blas.sgemm(*head, *_blas_layout(b), *_blas_layout(a), *tail)
            else:
                factors = *_blas_layout(b), repeat.b, *_blas_layout(a), repeat.a
                blas.sgemmStridedBatched(*head, *factors, *tail, repeat.c, repeat.turns)
