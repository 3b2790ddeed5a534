"""The `opencl` devices, through pyopencl."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from nnet.devices.device import Matrix
from nnet.devices.errors import OutOfMemoryError
from nnet.devices.gpu.calls import FLOAT_BYTES, DeviceCall, GroupTooLargeError, Launcher, Replay
from nnet.devices.gpu.codegen.program import FLOAT, INDEX, POINTER, Program
from nnet.devices.gpu.device import GpuDevice
from nnet.devices.gpu.geometry import CPU_GEOMETRY, Geometry, gpu_geometry
from nnet.devices.gpu.opencl.drivers import OUT_OF_MEMORY, build_settings, is_out_of_memory, opencl_hardware, pyopencl
from nnet.devices.gpu.process import at_exit
from nnet.devices.resources.cache import CodeCache
from nnet.errors import DeviceError

_DTYPES: dict[str, Any] = {POINTER: None, INDEX: np.int64, FLOAT: np.float32}
_CHECK_EVERY = 64  # commands
_MAX_QUEUED = 4096  # commands; without a limit, a host that never waits would fill its memory with uploads


def describe() -> list[str]:
    """A line for each device, by number. If there is none, DeviceError says why."""
    return [
        f"{device.name.strip()}, {device.global_mem_size / 2**30:.1f} GiB ({device.platform.name.strip()})"
        for device in opencl_hardware()
    ]


def count_gpus() -> int:
    return sum(1 for device in opencl_hardware() if device.type & pyopencl().device_type.GPU)


def _geometry_for(hardware: Any) -> Geometry:
    """Oclgrind claims to be every kind of device, and gets the form of a GPU."""
    kinds = pyopencl().device_type
    if hardware.type & kinds.CPU and not hardware.type & kinds.GPU:
        return CPU_GEOMETRY
    return gpu_geometry(min(hardware.max_work_group_size, hardware.max_work_item_sizes[0]), hardware.local_mem_size)


class OpenClDevice(GpuDevice):
    """`geometry` replaces the one that suits the hardware, so that a CPU can run the code that a GPU would."""

    def __init__(self, name: str, geometry: Geometry | None = None) -> None:
        self.refuse_if_forked(name)
        cl = self._cl = pyopencl()
        hardware = opencl_hardware()[self.number(name, len(opencl_hardware()))]
        super().__init__(name, geometry or _geometry_for(hardware), (cl.Error,), is_out_of_memory)
        self._hardware = hardware
        self.uses_host_cores = bool(hardware.type & cl.device_type.CPU)
        if self.geometry.is_gpu:
            self.precisions = ("float32", "bf16")  # which halves the bytes that kernels move
        else:
            self.batch_factor = 1
        self._cache = CodeCache()
        self._compiler = hardware.platform.version, hardware.name, hardware.version, hardware.driver_version
        self._events: deque[Any] = deque()  # the events of the commands not yet known to have succeeded
        self._binaries: dict[Launcher, Any] = {}  # the cl.Program that each launcher runs
        self._options, self._dialect = build_settings(hardware)
        with self.guard:
            self._context = cl.Context([hardware])
            self._queue = cl.CommandQueue(self._context)
            self._allocation_queue = cl.CommandQueue(self._context)
        at_exit(self._drain)

    def _drain(self) -> None:
        """Commands may still be running when the process ends, and the driver's files are about to go."""
        if self.guard.failure is None:
            self._queue.finish()

    def _reserve(self, size: int) -> Any:
        """Most drivers find room for a buffer only when it is first used, so it is used at once.

        That has a queue of its own, so as not to wait for the commands, nor to spoil them if it fails.
        """
        cl = self._cl
        if size > self._hardware.max_mem_alloc_size:
            limit = f"{self._hardware.max_mem_alloc_size // 2**20} MiB"
            raise OutOfMemoryError(
                f"{self.name}: a matrix of {size // 2**20} MiB is past the driver's limit of {limit}"
            )
        first_use = None
        try:
            buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size)
            first_use = cl.enqueue_fill_buffer(self._allocation_queue, buffer, np.float32(0), 0, FLOAT_BYTES)
            first_use.wait()
        except cl.Error as error:
            status = error.code if first_use is None else first_use.command_execution_status
            if status in OUT_OF_MEMORY or status == cl.status_code.OUT_OF_RESOURCES:
                raise MemoryError from None
            raise
        return buffer

    def _write(self, storage: Any, start: int, array: np.ndarray) -> None:
        self._track(self._cl.enqueue_copy(self._queue, storage, array, dst_offset=start, is_blocking=False))

    def _read(self, storage: Any, start: int, array: np.ndarray) -> None:
        self._track(self._cl.enqueue_copy(self._queue, array, storage, src_offset=start, is_blocking=False))

    def _start_reads(self, copies: list[tuple[Matrix, np.ndarray]]) -> Callable[[], None]:
        super()._start_reads(copies)
        copied = self._cl.enqueue_marker(self._queue)
        self._queue.flush()
        wait: Callable[[], None] = copied.wait
        return wait

    def _compile(self, source: str) -> Any:
        cl, context = self._cl, self._context
        key = CodeCache.key(self._compiler, self._options, os.environ.get("PYOPENCL_BUILD_OPTIONS"), source)
        if binary := self._cache.get(key):
            with contextlib.suppress(cl.Error):  # a driver may refuse what it once made
                return cl.Program(context, context.devices, [binary]).build(self._options)
        built = cl.Program(context, source).build(self._options)
        self._cache.put(key, built.binaries[0])
        return built

    def _largest_group(self, function: Any) -> int:
        """A kernel that needs many registers may be allowed fewer threads than the device's maximum."""
        return int(function.get_work_group_info(self._cl.kernel_work_group_info.WORK_GROUP_SIZE, self._hardware))

    def _build(self, program: Program) -> Launcher:
        binary = self._compile(program.source(self._dialect))
        function = self._cl.Kernel(binary, program.name)
        limit = self._largest_group(function)
        if program.lanes > limit:
            raise GroupTooLargeError(program, limit)
        function.set_scalar_arg_dtypes([_DTYPES[kind] for kind, _ in program.parameters])

        def launch(groups: int, arguments: list[Any]) -> None:
            self._track(function(self._queue, (groups * program.lanes,), (program.lanes,), *arguments))

        self._binaries[launch] = binary
        return launch

    def bind(self, calls: list[DeviceCall]) -> Replay:
        """Each call gets a kernel object of its own, whose arguments are set once."""
        launches = [self._with_arguments(call) for call in calls]
        enqueue, queue = self._cl.enqueue_nd_range_kernel, self._queue

        def replay() -> None:
            self._events.extend([enqueue(queue, function, threads, lanes) for function, threads, lanes in launches])
            self._catch_up()

        return replay

    def _with_arguments(self, call: DeviceCall) -> tuple[Any, tuple[int], tuple[int]]:
        program = call.program
        assert program is not None
        function = self._cl.Kernel(self._binaries[call.launch], program.name)
        for place, ((kind, _), value) in enumerate(zip(program.parameters, call.arguments, strict=True)):
            function.set_arg(place, value if kind == POINTER else _DTYPES[kind](value))
        return function, (call.groups * program.lanes,), (program.lanes,)

    def _finish(self) -> None:
        self._queue.finish()
        self._check()

    def _track(self, event: Any) -> None:
        """Keep a command's event until it is done. A copy's event holds its array, and dropping it would wait."""
        self._events.append(event)
        if len(self._events) % _CHECK_EVERY == 0:
            self._catch_up()

    def _catch_up(self) -> None:
        """Start what is queued, and forget what has succeeded."""
        self._queue.flush()
        if len(self._events) >= _MAX_QUEUED:
            self._events[-_MAX_QUEUED // 2].wait()
        self._check()

    def _check(self) -> None:
        """A command that fails after it was queued tells only its own event, by a status below 0."""
        while self._events:
            status = self._events[0].command_execution_status
            if status > 0:  # it has not finished
                return
            if status < 0:
                kind = OutOfMemoryError if status in OUT_OF_MEMORY else DeviceError
                raise kind(f"a queued command failed: {self._cl.status_code.to_string(status, 'status %d')}")
            self._events.popleft()
