"""The part of cupy that the cuda device uses, on host memory, so that its code runs without a GPU.

OpenCL runs each kernel's body, and products follow cuBLAS's column-major definition. Contexts
and streams follow cupy's source and CUDA 12, where selecting a GPU, or any call that needs one, makes a context.

During a capture, kernels and products are kept for the graph, and do not run. A call that allocates, frees, waits,
copies or loads code spoils the capture, in whichever thread. That is at least as strict as CUDA.

A stream's work runs as late as it may: when the host waits for it. If one stream waits for another, that other first
does all its work, even what came later. So a missing wait, or memory that is reused too soon, gives wrong numbers.

As on a GPU, a freed address serves the next allocation of its size, and until then any use of it is an error.
"""

import ctypes
import gc
import re
import sys
import threading
import weakref
from bisect import bisect_right
from collections import deque
from functools import partial
from types import SimpleNamespace as Namespace

import numpy as np
import pytest
from conftest import HAS_EVERYTHING

from nnet.devices.gpu.codegen.program import CUDA
from nnet.devices.gpu.cuda.cublas import CONSTANTS, PROTOTYPES, WORKSPACE_BYTES
from nnet.devices.gpu.opencl.device import OpenClDevice
from nnet.devices.gpu.opencl.drivers import opencl_hardware, pyopencl
from nnet.devices.precision import rounded_to_bf16
from nnet.errors import DeviceError

SHARED_BYTES, USUAL_SHARED_BYTES = 227 << 10, 48 << 10  # of a work-group: if it asks, as on an H100, and if not
ALIGNMENT = 256  # of an allocation


class Machine:
    """The GPUs, for a test to arrange and to look at."""

    def __init__(self, free):
        self.free = [size + WORKSPACE_BYTES for size in free]  # bytes, for each GPU
        self.taken = set()  # by other processes, in exclusive mode
        self.contexts = set()  # the GPUs on which this process has one
        self.driver_version = 12040
        self.blocks = {}  # by address: the GPU, and the bytes
        self.freed = []  # the blocks that wait to serve again
        self.pinned = weakref.WeakValueDictionary()  # page-locked memory, by address
        self.generation = 8
        self.capturing = None  # the stream
        self.violations = []  # the calls that have spoilt a capture
        self.launches = 0  # of kernels, products and graphs
        self.stream_waits = 0
        self.products = []  # the compute type and the shape of each that cuBLAS was given
        self.has_epilogues = True  # whether cuBLASLt finds a kernel for a product with a bias
        self.epilogues = 0  # the products that it was given
        self.handles = []  # cuBLAS's handles and descriptors, which are numbers in this list
        self.streams = []  # likewise


class Thread(threading.local):
    gpu = 0
    has_context = False
    stream = None

    def __init__(self):
        self.earlier_gpus = []


machine, thread, host = Machine([]), Thread(), None
earlier_machines = []


def opencl_cpu():
    """The name of an OpenCL device whose kernels can follow the host's addresses. Without one, the test is skipped."""
    try:
        kinds = [hardware.type for hardware in opencl_hardware()]
        return f"opencl:{kinds.index(pyopencl().device_type.CPU)}"
    except (DeviceError, ValueError) as error:
        assert not HAS_EVERYTHING, error
        pytest.skip(f"there is no OpenCL CPU device: {error}")


def install(monkeypatch, free=(2**30,)):
    """Stand in for cupy, in a process that has opened no device, on a machine whose GPUs have this much to spare."""
    global machine, thread, host
    earlier_machines.append(machine)  # their blocks stay, as their owners may still free them
    host = host or OpenClDevice(opencl_cpu())
    machine, thread = Machine(free), Thread()
    monkeypatch.setitem(sys.modules, "cupy", sys.modules[__name__])
    monkeypatch.setattr(
        "nnet.devices.gpu.cuda.cublas.library", lambda name: {"cublas": blas, "cublasLt": blas_lt}[name]
    )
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


def not_during_capture(call):
    if machine.capturing:
        machine.capturing.is_spoilt = True
        machine.violations.append(call)
        raise RuntimeError(f"cudaErrorStreamCaptureUnsupported: {call} is not permitted when stream is capturing")


class Graph:
    def __init__(self, work):
        self.work = work

    def launch(self, stream=None):
        not_during_capture("cudaGraphLaunch")
        stream.submit(*self.work)

    def __del__(self):
        if machine.capturing:
            machine.capturing.is_spoilt = True
            machine.violations.append("cudaGraphExecDestroy")


class Event:
    has_happened = False

    def __init__(self, disable_timing):
        self.gpu = current_gpu()

    @property
    def done(self):
        not_during_capture("cudaEventQuery")
        return self.has_happened

    def happen(self):
        self.has_happened = True

    def synchronize(self):
        current_gpu()
        self.stream.run(until=self)


class Stream:
    running = threading.RLock()

    def __init__(self, non_blocking):
        self.gpu = current_gpu()
        self.ptr = len(machine.streams)
        self.queued = deque()
        machine.streams.append(self)

    def submit(self, *work):
        assert self.gpu == current_gpu()
        if machine.capturing is not self:
            machine.launches += 1
            self.queued += work
        elif self.is_spoilt:
            raise RuntimeError("cudaErrorStreamCaptureInvalidated")
        else:
            self.captured += work

    def run(self, until=None):
        """Work that fails stays in the queue, so each later wait fails too, as on a GPU."""
        with self.running:
            collects = gc.isenabled()
            gc.disable()  # a finaliser could free memory, which waits for this stream
            try:
                while self.queued and not (until and until.has_happened):
                    self.queued[0]()
                    self.queued.popleft()
            finally:
                if collects:
                    gc.enable()

    def begin_capture(self, mode=None):
        assert self.gpu == current_gpu() and not machine.capturing and mode == cuda.runtime.streamCaptureModeThreadLocal
        machine.capturing, self.captured, self.is_spoilt = self, [], False

    def end_capture(self):
        assert machine.capturing is self
        machine.capturing = None
        if self.is_spoilt:
            raise RuntimeError("cudaErrorStreamCaptureInvalidated")
        return Graph(self.captured)

    def __enter__(self):
        assert self.gpu == thread.gpu
        thread.stream = self

    def __exit__(self, *error):
        thread.stream = None

    def record(self, event):
        assert self.gpu == event.gpu == current_gpu()
        event.stream = self
        self.queued.append(event.happen)
        return event

    def wait_event(self, event):
        assert self.gpu == event.gpu == current_gpu()
        self.queued.append(event.stream.run)

    def synchronize(self):
        not_during_capture("cudaStreamSynchronize")
        machine.stream_waits += 1
        current_gpu()
        self.run()


def require_integers(*values):
    """cupy takes no numpy integer for an address."""
    if any(type(value) is not int for value in values):
        raise TypeError("an integer is required")


def malloc(size):
    require_integers(size)
    not_during_capture("cudaMalloc")
    gpu = current_gpu()
    if size > machine.free[gpu]:
        raise RuntimeError("cudaErrorMemoryAllocation: out of memory")
    machine.free[gpu] -= size
    sizes = [block.size for block in machine.freed]
    if size in sizes:
        block = machine.freed.pop(sizes.index(size))
    else:
        memory = np.empty(size + ALIGNMENT, np.uint8)
        block = memory[-memory.ctypes.data % ALIGNMENT :][:size]
    if size != WORKSPACE_BYTES:  # whose pages are never touched, and so cost nothing
        block.fill(255)  # NaN, as float32 and as bf16
    machine.blocks[block.ctypes.data] = gpu, block
    return block.ctypes.data


def free(ptr):
    require_integers(ptr)
    if any(ptr in earlier.blocks for earlier in earlier_machines):
        return
    if ptr not in machine.blocks:
        machine.violations.append("cudaFree of a freed address")  # as a finaliser cannot raise
        raise RuntimeError("cudaErrorInvalidValue: invalid argument")
    not_during_capture("cudaFree")
    for stream in machine.streams:
        if stream.gpu == current_gpu():
            stream.run()
    gpu, block = machine.blocks.pop(ptr)
    machine.free[gpu] += block.size
    block.fill(255)
    machine.freed = [block, *machine.freed[:15]]


def device_bytes(address, size):
    """They must lie within one block of the current GPU that has not been freed."""
    start = address
    if address not in machine.blocks:
        starts = sorted(machine.blocks)
        start = starts[bisect_right(starts, address) - 1]
    gpu, block = machine.blocks[start]
    if gpu != current_gpu() or not start <= address <= start + block.size - size:
        raise RuntimeError("cudaErrorInvalidValue: invalid argument")
    return block[address - start :][:size]


def copy(dst, src, size, kind, stream):
    require_integers(dst, src, size, kind, stream)
    not_during_capture("cudaMemcpyAsync")
    stream = machine.streams[stream]
    assert stream.gpu == current_gpu()
    on_gpu, on_host = (dst, src) if kind == cuda.runtime.memcpyHostToDevice else (src, dst)
    pinned = [weakref.ref(each) for each in machine.pinned.values() if 0 <= on_host - each.ptr <= len(each) - size]

    def move():
        assert all(each() is not None for each in pinned), "page-locked memory was dropped before its copy ran"
        device_bytes(on_gpu, size)
        ctypes.memmove(dst, src, size)

    stream.queued.append(move)
    if not pinned:  # a copy with any other memory waits
        stream.run()


class Pinned(bytearray):
    def __init__(self, size):
        require_integers(size)
        super().__init__(size)
        not_during_capture("cudaHostAlloc")
        current_gpu()
        self.ptr = np.frombuffer(self, np.uint8).ctypes.data
        machine.pinned[self.ptr] = self


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        require_integers(ptr, size, device_id)
        gpu, block = machine.blocks[ptr]
        assert (gpu, block.nbytes) == (device_id, size)
        self.owner = owner
        self.__array_interface__ = block.__array_interface__


def ndarray(shape, dtype, memptr, strides):
    return np.ndarray(shape, dtype, np.asarray(memptr.mem), memptr.offset, strides)


def with_host_addresses(source):
    """The kernel in OpenCL, with numbers for its pointers. On a CPU, OpenCL's kernels can follow the host's."""
    head, body = source.removeprefix(CUDA).split("{", 1)
    pointer = r"GLOBAL float\* (\w+)"
    casts = "".join(f"GLOBAL float* {name} = (GLOBAL float*){name}_address;" for name in re.findall(pointer, head))
    return host._dialect + re.sub(pointer, r"ulong \1_address", head) + "{" + casts + body


class RawKernel:
    built = {}  # by source
    compiling = threading.Lock()
    max_dynamic_shared_size_bytes = USUAL_SHARED_BYTES

    def __init__(self, code, name, options):
        assert "--fmad=false" in options  # which OpenCL's dialect has as a pragma
        self.code, self.name, self.function = code, name, None
        room = re.search(r"SHARED_ROOM\((\d+)\)", code)
        self.shared_bytes = 4 * int(room[1]) if room else 0

    def compile(self):
        not_during_capture("cuModuleLoadData")
        current_gpu()
        with self.compiling:
            if self.code not in self.built:
                self.built[self.code] = host._cl.Kernel(host._compile(with_host_addresses(self.code)), self.name)
        self.function = self.built[self.code]

    def __call__(self, grid, block, args, shared_mem=0):
        require_integers(*grid, *block, shared_mem)
        if not self.shared_bytes <= shared_mem <= self.max_dynamic_shared_size_bytes <= SHARED_BYTES or grid[0] < 1:
            raise RuntimeError("CUDA_ERROR_INVALID_VALUE: invalid argument")
        if not self.function:
            self.compile()
        thread.stream.submit(partial(self.run, grid, block, args))

    def run(self, grid, block, args):
        for arg in args:
            if arg.dtype == np.uint64:
                device_bytes(int(arg), 0)
        self.function(host._queue, (grid[0] * block[0],), block, *args).wait()


FLOAT32, BF16 = 0, 14  # CUDA_R_32F and CUDA_R_16BF
SIZES = {FLOAT32: 4, BF16: 2}


def column_major(address, kind, leading, rows, cols):
    """A view of the matrix, whose numbers are integers if they are bf16."""
    size = SIZES[kind]
    if leading < max(1, rows) or address % size:
        raise RuntimeError("CUBLAS_STATUS_INVALID_VALUE")
    memory = device_bytes(address, size * (leading * (cols - 1) + rows))
    return np.ndarray((rows, cols), np.uint16 if kind == BF16 else np.float32, memory, strides=(size, size * leading))


def as_floats(view):
    return view if view.dtype == np.float32 else (view.astype(np.uint32) << 16).view(np.float32)


def queue_products(stream, compute_type, transposes, m, n, k, alpha, beta, batch, bias=None):
    """`batch` has the (address, type, leading dimension) of A, B and C, for each product."""
    kinds = tuple(kind for _, kind, _ in batch[0])
    is_for_bf16 = compute_type == CONSTANTS["CUBLAS_COMPUTE_32F"] and machine.generation >= 8
    if kinds != (FLOAT32,) * 3 and not (kinds[:2] == (BF16, BF16) and is_for_bf16):
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")
    if (compute_type, m, n, k) not in machine.products:
        not_during_capture("cuBLAS's loading of a kernel")
        machine.products.append((compute_type, m, n, k))

    def run():
        """As on a GPU, no product of a batch sees the result of another."""
        results = []
        for a, b, c in batch:
            left = as_floats(column_major(*a, k, m).T if transposes[0] else column_major(*a, m, k))
            right = as_floats(column_major(*b, n, k).T if transposes[1] else column_major(*b, k, n))
            out = column_major(*c, m, n)
            result = alpha * (left @ right) + (beta * as_floats(out) if beta else 0)
            results.append((out, result + as_floats(column_major(bias, kinds[2], m, m, 1)) if bias else result))
        for out, result in results:
            out[...] = rounded_to_bf16(result).view(np.uint32) >> 16 if kinds[2] == BF16 else result

    stream.submit(run)


class Library:
    """A library as ctypes shows it. Each argument must suit its prototype."""

    def __getattr__(self, name):
        function = getattr(self, name.removeprefix(self.prefix))

        def call(*arguments):
            for kind, argument in zip(PROTOTYPES[self.prefix][name], arguments, strict=True):
                kind.from_param(argument)
            return function(*arguments) or 0

        return call


def create(pointer, **state):
    machine.handles.append(Namespace(**state))
    pointer._obj.value = len(machine.handles)


def state_of(handle):
    return machine.handles[handle.value - 1]


class Blas(Library):
    prefix = "cublas"

    def Create_v2(self, handle):
        create(handle, gpu=current_gpu(), stream=None, workspace=None, mode=0)

    def SetStream_v2(self, handle, stream):
        state_of(handle).stream, state_of(handle).workspace = machine.streams[stream], None

    def SetWorkspace_v2(self, handle, workspace, size):
        state_of(handle).workspace = device_bytes(workspace, size)

    def SetMathMode(self, handle, mode):
        state_of(handle).mode = mode

    def GemmEx(self, handle, transa, transb, m, n, k, alpha, A, Atype, lda, B, Btype, ldb, beta, C, Ctype, ldc, *how):
        factors = A, Atype, lda, 0, B, Btype, ldb, 0
        self.GemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, *factors, beta, C, Ctype, ldc, 0, 1, *how)

    def GemmStridedBatchedEx(self, handle, transa, transb, m, n, k, alpha, *rest):
        A, B, beta, C, (count, compute_type, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
        state = state_of(handle)
        assert state.gpu == current_gpu() and min(A[3], B[3], C[3]) >= 0
        assert state.mode == CONSTANTS["CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION"]
        if state.workspace is None:
            not_during_capture("cuBLAS's allocation of a workspace")
        batch = [
            [(address + SIZES[kind] * number * stride, kind, leading) for address, kind, leading, stride in (A, B, C)]
            for number in range(count)
        ]
        queue_products(state.stream, compute_type, (transa, transb), m, n, k, alpha._obj.value, beta._obj.value, batch)


class BlasLt(Library):
    prefix = "cublasLt"

    def Create(self, handle):
        create(handle, gpu=current_gpu())

    def MatrixLayoutCreate(self, layout, kind, rows, cols, leading):
        create(layout, kind=kind, shape=(rows, cols), leading=leading)

    def MatmulDescCreate(self, description, compute_type, scale_type):
        assert scale_type == FLOAT32
        create(description, compute_type=compute_type)

    def MatmulPreferenceCreate(self, preference):
        create(preference)

    def set_attribute(self, prefix, handle, attribute, value, size):
        (name,) = [name for name, number in CONSTANTS.items() if name.startswith(prefix) and number == attribute]
        assert size == (8 if name.endswith(("POINTER", "WORKSPACE_BYTES")) else 4)
        setattr(state_of(handle), name.removeprefix(prefix), value._obj.value)

    def MatmulDescSetAttribute(self, *arguments):
        self.set_attribute("CUBLASLT_MATMUL_DESC_", *arguments)

    def MatmulPreferenceSetAttribute(self, *arguments):
        self.set_attribute("CUBLASLT_MATMUL_PREF_", *arguments)

    def MatmulAlgoGetHeuristic(self, handle, description, A, B, C, D, preference, wanted, results, found):
        if not machine.has_epilogues:
            return CONSTANTS["CUBLAS_STATUS_NOT_SUPPORTED"]
        found._obj.value = 1
        results._obj.algo[:2] = description.value, preference.value

    def Matmul(self, handle, description, alpha, A, a, B, b, beta, C, c, D, d, algorithm, workspace, size, stream):
        how, limits = state_of(description), machine.handles[algorithm._obj.algo[1] - 1]
        assert state_of(handle).gpu == current_gpu() and algorithm._obj.algo[0] == description.value
        assert CONSTANTS["CUBLASLT_EPILOGUE_BIAS"] == how.EPILOGUE and (C, c) == (D, d)
        device_bytes(workspace, size)
        a, b, d = map(state_of, (a, b, d))
        (m, k), (depth, n) = a.shape[:: -1 if how.TRANSA else 1], b.shape[:: -1 if how.TRANSB else 1]
        matrices = [(A, a.kind, a.leading), (B, b.kind, b.leading), (D, d.kind, d.leading)]
        for name, (address, kind, leading) in zip("ABD", matrices):
            alignment = getattr(limits, f"MIN_ALIGNMENT_{name}_BYTES", 256)
            assert address % alignment == SIZES[kind] * leading % alignment == how.BIAS_POINTER % 16 == 0
        assert (m, n, k) == (*d.shape, depth) and size >= limits.MAX_WORKSPACE_BYTES
        machine.epilogues += 1
        product = (how.TRANSA, how.TRANSB), m, n, k, alpha._obj.value, beta._obj.value, [matrices], how.BIAS_POINTER
        queue_products(machine.streams[stream], how.compute_type, *product)


blas, blas_lt = Blas(), BlasLt()


def properties(device):
    limits = {"maxThreadsPerBlock": 1024, "sharedMemPerBlockOptin": SHARED_BYTES}
    return {"name": b"stand-in", "totalGlobalMem": 2**30, "major": machine.generation} | limits


cuda = Namespace(
    Device=Device,
    Event=Event,
    MemoryPointer=lambda mem, offset: require_integers(offset) or Namespace(mem=mem, offset=offset),
    Stream=Stream,
    UnownedMemory=UnownedMemory,
    alloc_pinned_memory=Pinned,
    compiler=Namespace(CompileException=RuntimeError),
    driver=Namespace(
        ctxCreate=create_context,
        ctxDestroy=destroy_context,
        ctxGetCurrent=lambda: int(thread.has_context),
    ),
    runtime=Namespace(
        CUDA_R_32F=FLOAT32,
        driverGetVersion=lambda: machine.driver_version,
        free=free,
        getDeviceCount=lambda: len(machine.free),
        getDeviceProperties=properties,
        malloc=malloc,
        memGetInfo=lambda: (machine.free[current_gpu()], 2**30),
        memcpyAsync=copy,
        memcpyDeviceToHost=2,
        memcpyHostToDevice=1,
        streamCaptureModeThreadLocal=1,
    ),
)
