"""The `opencl` devices, through pyopencl."""

from __future__ import annotations

from collections import deque
from types import ModuleType
from typing import Any

import numpy as np

from nnet.devices.gpu.device import GpuDevice, Launcher
from nnet.devices.gpu.geometry import CPU_GEOMETRY, Geometry, gpu_geometry
from nnet.devices.gpu.program import FLOAT, INDEX, OPENCL, POINTER, Program
from nnet.errors import DeviceError, import_extra

_DTYPES = {POINTER: None, INDEX: np.int64, FLOAT: np.float32}
_CHECK_EVERY = 64  # commands


def _pyopencl() -> ModuleType:
    return import_extra("pyopencl", "opencl", DeviceError)


def _hardware() -> list[Any]:
    """The devices of all platforms, GPUs first and CPUs last."""
    cl = _pyopencl()
    found, reason = [], "no platform has one"
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        platforms, reason = [], f"no driver is installed ({error})"
    for platform in platforms:
        try:
            found += [device for device in platform.get_devices() if device.available and device.compiler_available]
        except cl.Error as error:  # one broken driver must not hide the others
            reason = f"{platform.name}: {error}"
    if not found:
        raise DeviceError(f"there is no OpenCL device: {reason}")
    return sorted(found, key=lambda device: (not device.type & cl.device_type.GPU, device.type & cl.device_type.CPU))


def describe() -> list[str]:
    """A line for each device, by number. If there is none, DeviceError says why."""
    return [
        f"{device.name.strip()}, {device.global_mem_size / 2**30:.1f} GiB ({device.platform.name.strip()})"
        for device in _hardware()
    ]


class OpenClDevice(GpuDevice):
    """`geometry` replaces the one that suits the hardware, so that a CPU can run the code that a GPU would."""

    def __init__(self, name: str, geometry: Geometry | None = None) -> None:
        cl = self._cl = _pyopencl()
        hardware = self.numbered(name, _hardware())
        suited = gpu_geometry(min(hardware.max_work_group_size, hardware.max_work_item_sizes[0]))
        super().__init__(
            name, geometry or (CPU_GEOMETRY if hardware.type & cl.device_type.CPU else suited), (cl.Error,)
        )
        self._events: deque[Any] = deque()  # of the commands not yet known to have succeeded
        self._options = ["-w", "-cl-denorms-are-zero"]
        if hardware.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        with self.guard:
            self._context = cl.Context([hardware])
            self._queue = cl.CommandQueue(self._context)

    def _reserve(self, size: int) -> Any:
        return self._cl.Buffer(self._context, self._cl.mem_flags.READ_WRITE, size)

    def _write(self, storage: Any, start: int, array: np.ndarray) -> None:
        self._track(self._cl.enqueue_copy(self._queue, storage, array, dst_offset=start, is_blocking=False))

    def _read(self, storage: Any, start: int, array: np.ndarray) -> None:
        self._track(self._cl.enqueue_copy(self._queue, array, storage, src_offset=start, is_blocking=False))

    def _build(self, program: Program) -> Launcher:
        built = self._cl.Program(self._context, program.source(OPENCL)).build(self._options)
        function = self._cl.Kernel(built, program.name)
        function.set_scalar_arg_dtypes([_DTYPES[kind] for kind, _ in program.parameters])

        def launch(groups: int, arguments: list[Any]) -> None:
            self._track(function(self._queue, (groups * program.lanes,), (program.lanes,), *arguments))

        return launch

    def _finish(self) -> None:
        self._queue.finish()
        self._check()

    def _track(self, event: Any) -> None:
        """A copy's event also keeps its array alive, and would wait for the copy if it were dropped."""
        self._events.append(event)
        if not len(self._events) % _CHECK_EVERY:
            self._queue.flush()
            self._check()

    def _check(self) -> None:
        """A command that fails after it was queued tells only its own event: 0 is success, and above 0 not yet."""
        while self._events and (status := self._events[0].command_execution_status) <= 0:
            if status:
                raise DeviceError(f"a queued command failed: {self._cl.status_code.to_string(status, 'status %d')}")
            self._events.popleft()
