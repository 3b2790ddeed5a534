"""The part of cupy that the cuda device uses, on host memory, so that its code runs without a GPU.

NVRTC compiles each kernel, and OpenCL runs the same body. Products follow cuBLAS's column-major definition.
"""

import ctypes
from contextlib import nullcontext
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace as Namespace

import numpy as np
import pytest

from nnet.devices import get_device
from nnet.devices.gpu.program import CUDA


@cache
def nvrtc():
    if not find_spec("nvidia"):
        pytest.skip("NVRTC is not installed")
    folder = Path(find_spec("nvidia.cuda_nvrtc").submodule_search_locations[0], "lib")
    ctypes.CDLL(next(folder.glob("libnvrtc-builtins.so*")), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(next(folder.glob("libnvrtc.so*")))


def compile_for_a_gpu(source):
    program, log = ctypes.c_void_p(), ctypes.create_string_buffer(1 << 20)
    assert nvrtc().nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None) == 0
    status = nvrtc().nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(b"--gpu-architecture=compute_80"))
    nvrtc().nvrtcGetProgramLog(program, log)
    nvrtc().nvrtcDestroyProgram(ctypes.byref(program))
    if status:
        raise RuntimeError(log.value.decode())


def floats(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


class Memory(bytearray):
    sizes = {}

    def __init__(self, size):
        super().__init__(b"\xff" * size)  # NaNs
        self.ptr = np.frombuffer(self, np.uint8).ctypes.data
        self.sizes[self.ptr] = size


class RawKernel:
    def __init__(self, source, name):
        compile_for_a_gpu(source)
        self.host = get_device("opencl")
        self.function = self.host._cl.Kernel(self.host._compile(source.replace(CUDA, self.host._dialect)), name)

    def __call__(self, grid, block, args):
        cl, context, queue = self.host._cl, self.host._context, self.host._queue
        arrays = {arg: floats(int(arg), Memory.sizes[int(arg)] // 4) for arg in args if arg.dtype == np.uint64}
        buffers = {key: cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array) for key, array in arrays.items()}
        self.function(queue, (grid[0] * block[0],), block, *(buffers[a] if a.dtype == np.uint64 else a for a in args))
        for key, array in arrays.items():
            cl.enqueue_copy(queue, array, buffers[key])


def column_major(address, rows, cols, leading):
    if leading < max(1, rows):
        raise RuntimeError("CUBLAS_STATUS_INVALID_VALUE")
    return np.lib.stride_tricks.as_strided(floats(address, leading * (cols - 1) + rows), (rows, cols), (4, 4 * leading))


def sgemm(handle, transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
    left = column_major(a, k, m, lda).T if transa else column_major(a, m, k, lda)
    right = column_major(b, n, k, ldb).T if transb else column_major(b, k, n, ldb)
    out, alpha, beta = column_major(c, m, n, ldc), floats(alpha, 1)[0], floats(beta, 1)[0]
    out[...] = alpha * (left @ right) + (beta * out if beta else 0)


def sgemm_batched(handle, transa, transb, m, n, k, alpha, a, lda, step_a, b, ldb, step_b, beta, c, ldc, step_c, count):
    for turn in range(0, 4 * count, 4):
        left, right, out = (a + turn * step_a, lda), (b + turn * step_b, ldb), (c + turn * step_c, ldc)
        sgemm(handle, transa, transb, m, n, k, alpha, *left, *right, beta, *out)


class Stream(nullcontext):
    ptr = 1

    def __init__(self, non_blocking):
        super().__init__()

    def record(self, event):
        return event

    def synchronize(self):
        pass


cuda = Namespace(
    Device=nullcontext,
    Event=lambda disable_timing: Namespace(done=True),
    Memory=Memory,
    Stream=Stream,
    alloc_pinned_memory=Memory,
    compiler=Namespace(CompileException=RuntimeError),
    cublas=Namespace(
        CUBLAS_DEFAULT_MATH=0,
        CUBLAS_OP_N=0,
        CUBLAS_OP_T=1,
        create=lambda: 1,
        setMathMode=lambda handle, mode: None,
        sgemm=sgemm,
        sgemmStridedBatched=sgemm_batched,
    ),
    runtime=Namespace(
        getDeviceCount=lambda: 1,
        getDeviceProperties=lambda number: {"name": b"stand-in", "totalGlobalMem": 2**30, "maxThreadsPerBlock": 1024},
        memcpyAsync=lambda target, source, size, kind, stream: ctypes.memmove(target, source, size),
        memcpyDeviceToHost=2,
        memcpyHostToDevice=1,
    ),
)
