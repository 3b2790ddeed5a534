"""Loading cupy, and asking it about the machine's GPUs without leaving anything on them."""

from __future__ import annotations

import os
from types import ModuleType
from typing import NamedTuple

from nnet.devices.gpu.process import environment, scratch_folder
from nnet.devices.resources.cache import CodeCache
from nnet.devices.resources.guard import is_memory_error
from nnet.errors import DeviceError, import_extra

# cupy's errors from the runtime, the driver, NVRTC and cuBLAS are RuntimeErrors; the others mean a missing library.
FAILURES = (RuntimeError, ImportError, OSError)

# cupy begins a message with the name of the status. The runtime, the driver and cuBLAS each have their own names.
_OUT_OF_MEMORY = ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "CUBLAS_STATUS_ALLOC_FAILED")
_TAKEN = ("cudaErrorDevicesUnavailable", "CUDA_ERROR_DEVICE_UNAVAILABLE", "CUDA_ERROR_INVALID_DEVICE")


class Gpu(NamedTuple):
    name: str
    memory: int  # bytes
    max_threads: int  # in a work-group
    shared_memory: int  # the most bytes that a work-group may ask for
    generation: int  # the major number of its compute capability


def cupy() -> ModuleType:
    """As it loads, cupy settles on a folder for its checksummed kernels, and it fails if it cannot write there."""
    cache = CodeCache()
    folder = str(cache.folder) if cache.usable and os.access(cache.folder, os.W_OK) else scratch_folder()
    with environment({"CUPY_CACHE_DIR": folder}):
        return import_extra("cupy", "cuda", DeviceError)


def cuda_hardware() -> list[Gpu]:
    """The GPUs, by number. If there is none, DeviceError says why."""
    try:
        runtime = cupy().cuda.runtime
        found = [runtime.getDeviceProperties(number) for number in range(runtime.getDeviceCount())]
    except FAILURES as error:
        advice = f"; {installation_advice()}" if str(error).startswith("cudaErrorInsufficientDriver") else ""
        raise DeviceError(f"there is no CUDA device: {error}{advice}") from None
    if not found:
        raise DeviceError("there is no CUDA device")
    numbers = "totalGlobalMem", "maxThreadsPerBlock", "sharedMemPerBlockOptin", "major"
    return [Gpu(gpu["name"].decode(), *(gpu[key] for key in numbers)) for gpu in found]


def installation_advice() -> str:
    version = cupy().cuda.runtime.driverGetVersion()  # 12040 for CUDA 12.4, and 0 without a driver
    major = version // 1000
    if not version:
        return "NVIDIA's driver is not installed, or this container was not given a GPU"
    if major < 12:
        return f"the driver is for CUDA {major}, and one for CUDA 12 or later is needed"
    extra = "cuda" if major == 12 else "cuda13"
    command = f'pip install ".[{extra}]"'
    return f"the driver is for CUDA {major}: uninstall every cupy package and, in nnet's folder, run: {command}"


def is_out_of_memory(error: BaseException) -> bool:
    return is_memory_error(error) or str(error).startswith(_OUT_OF_MEMORY)


def is_busy(error: BaseException) -> bool:
    """Whether a GPU would not open because it is full, or in exclusive mode and taken."""
    return is_out_of_memory(error) or str(error).startswith(_TAKEN)


def free_memory(number: int) -> int:
    """The bytes free on a GPU, or 0 if it cannot be asked.

    Asking needs a context. The runtime's own would hold hundreds of MiB there until the process ends, and in
    exclusive mode the whole GPU. So this makes one for the purpose, and destroys it.
    """
    cuda = cupy().cuda
    try:
        context = cuda.driver.ctxCreate(number)
        try:
            free, _ = cuda.runtime.memGetInfo()
        finally:
            cuda.driver.ctxDestroy(context)
    except FAILURES:
        return 0
    return int(free)
