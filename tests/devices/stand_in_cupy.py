"""The part of cupy that the cuda device uses, on host memory, so that its code runs without a GPU.

OpenCL runs each kernel's body, and products follow cuBLAS's column-major definition. Contexts
and streams follow cupy's source and CUDA 12, where selecting a GPU, or any call that needs one, makes a context.
"""

import ctypes
import sys
import threading
from types import SimpleNamespace as Namespace

import numpy as np

from nnet.devices.gpu.program import CUDA
from nnet.devices.opencl import OpenClDevice


class Machine:
    """The GPUs, for a test to arrange and to look at."""

    def __init__(self, free):
        self.free = list(free)  # bytes, for each GPU
        self.taken = set()  # by other processes, in exclusive mode
        self.contexts = set()  # the GPUs on which this process has one
        self.driver_version = 12040
        self.blocks = {}  # by address: the GPU, and the floats


class Thread(threading.local):
    gpu = 0
    has_context = False
    stream = None

    def __init__(self):
        self.earlier_gpus = []


machine, thread, host = Machine([]), Thread(), None
earlier_machines = []


def install(monkeypatch, free=(2**30,)):
    """Stand in for cupy, in a process that has opened no device, on a machine whose GPUs have this much free."""
    global machine, thread, host
    earlier_machines.append(machine)  # their blocks stay, so that no address serves twice
    host = host or OpenClDevice("opencl:0")
    machine, thread = Machine(free), Thread()
    monkeypatch.setitem(sys.modules, "cupy", sys.modules[__name__])
    monkeypatch.setattr("nnet.devices.choice._opened", {})
    return machine


def select(gpu):
    if gpu in machine.taken:
        raise RuntimeError("cudaErrorDevicesUnavailable: CUDA-capable device(s) is/are busy or unavailable")
    machine.contexts.add(gpu)
    thread.gpu, thread.has_context = gpu, True


def current_gpu():
    if not thread.has_context:
        select(thread.gpu)
    return thread.gpu


class Device:
    def __init__(self, device):
        self.id = device

    def use(self):
        select(self.id)

    def __enter__(self):
        thread.earlier_gpus.append(thread.gpu)
        if thread.gpu != self.id:
            select(self.id)

    def __exit__(self, *error):
        select(thread.earlier_gpus.pop())


def create_context(dev):
    earlier = thread.gpu, thread.has_context, set(machine.contexts)
    select(dev)
    return earlier


def destroy_context(ctx):
    thread.gpu, thread.has_context, machine.contexts = ctx


class Stream:
    def __init__(self, non_blocking):
        self.gpu = current_gpu()
        self.ptr = self

    def __enter__(self):
        assert self.gpu == thread.gpu
        thread.stream = self

    def __exit__(self, *error):
        thread.stream = None

    def record(self, event):
        assert self.gpu == event.gpu == current_gpu()
        return event

    def synchronize(self):
        current_gpu()


def malloc(size):
    gpu = current_gpu()
    if size > machine.free[gpu]:
        raise RuntimeError("cudaErrorMemoryAllocation: out of memory")
    machine.free[gpu] -= size
    block = np.full(size // 4, np.nan, np.float32)
    machine.blocks[block.ctypes.data] = gpu, block
    return block.ctypes.data


def free(ptr):
    if ptr in machine.blocks:  # or else it is an earlier test's
        current_gpu()
        gpu, block = machine.blocks.pop(ptr)
        machine.free[gpu] += block.nbytes


def floats(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


def copy(dst, src, size, kind, stream):
    assert stream.gpu == current_gpu()
    ctypes.memmove(dst, src, size)


class Pinned(bytearray):
    def __init__(self, size):
        super().__init__(size)
        current_gpu()
        self.ptr = np.frombuffer(self, np.uint8).ctypes.data


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        gpu, block = machine.blocks[ptr]
        assert (gpu, block.nbytes) == (device_id, size)
        self.owner = owner
        self.__array_interface__ = block.__array_interface__


def ndarray(shape, dtype, memptr, strides):
    return np.ndarray(shape, dtype, np.asarray(memptr.mem), memptr.offset, strides)


class RawKernel:
    def __init__(self, code, name):
        self.function = host._cl.Kernel(host._compile(code.replace(CUDA, host._dialect)), name)

    def __call__(self, grid, block, args):
        assert thread.stream.gpu == current_gpu()
        cl, context, queue = host._cl, host._context, host._queue
        arrays = {arg: machine.blocks[int(arg)][1] for arg in args if arg.dtype == np.uint64}
        buffers = {key: cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=array) for key, array in arrays.items()}
        self.function(queue, (grid[0] * block[0],), block, *(buffers[a] if a.dtype == np.uint64 else a for a in args))
        for key, array in arrays.items():
            cl.enqueue_copy(queue, array, buffers[key])


def column_major(address, rows, cols, leading):
    if leading < max(1, rows):
        raise RuntimeError("CUBLAS_STATUS_INVALID_VALUE")
    return np.lib.stride_tricks.as_strided(floats(address, leading * (cols - 1) + rows), (rows, cols), (4, 4 * leading))


def sgemm(handle, transa, transb, m, n, k, alpha, A, lda, B, ldb, beta, C, ldc):
    assert handle.gpu == thread.stream.gpu == current_gpu()
    left = column_major(A, k, m, lda).T if transa else column_major(A, m, k, lda)
    right = column_major(B, n, k, ldb).T if transb else column_major(B, k, n, ldb)
    out, alpha, beta = column_major(C, m, n, ldc), floats(alpha, 1)[0], floats(beta, 1)[0]
    out[...] = alpha * (left @ right) + (beta * out if beta else 0)


def sgemm_batched(
    handle, transa, transb, m, n, k, alpha, A, lda, strideA, B, ldb, strideB, beta, C, ldc, strideC, batchCount
):
    for number in range(batchCount):
        a, b, c = A + 4 * number * strideA, B + 4 * number * strideB, C + 4 * number * strideC
        sgemm(handle, transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)


def properties(device):
    return {"name": b"stand-in", "totalGlobalMem": 2**30, "maxThreadsPerBlock": 1024}


cuda = Namespace(
    Device=Device,
    Event=lambda disable_timing: Namespace(done=True, gpu=current_gpu()),
    MemoryPointer=lambda mem, offset: Namespace(mem=mem, offset=offset),
    Stream=Stream,
    UnownedMemory=UnownedMemory,
    alloc_pinned_memory=Pinned,
    compiler=Namespace(CompileException=RuntimeError),
    cublas=Namespace(
        CUBLAS_DEFAULT_MATH=0,
        CUBLAS_OP_N=0,
        CUBLAS_OP_T=1,
        create=lambda: Namespace(gpu=current_gpu()),
        setMathMode=lambda handle, mode: None,
        sgemm=sgemm,
        sgemmStridedBatched=sgemm_batched,
    ),
    driver=Namespace(
        ctxCreate=create_context,
        ctxDestroy=destroy_context,
        ctxGetCurrent=lambda: int(thread.has_context),
    ),
    runtime=Namespace(
        driverGetVersion=lambda: machine.driver_version,
        free=free,
        getDeviceCount=lambda: len(machine.free),
        getDeviceProperties=properties,
        malloc=malloc,
        memGetInfo=lambda: (machine.free[current_gpu()], 2**30),
        memcpyAsync=copy,
        memcpyDeviceToHost=2,
        memcpyHostToDevice=1,
    ),
)
