"""From a device's name to the device."""

from __future__ import annotations

import copyreg
import importlib
import re
import threading
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from nnet.devices.device import Device
from nnet.devices.errors import BusyError
from nnet.errors import DeviceError, suggest

_CLASSES = {"cpu": "CpuDevice", "cuda": "CudaDevice", "opencl": "OpenClDevice", "reference": "ReferenceDevice"}
_MODULES = {
    "cpu": "nnet.devices.cpu",
    "cuda": "nnet.devices.gpu.cuda.device",
    "opencl": "nnet.devices.gpu.opencl.device",
    "reference": "nnet.devices.reference",
}
_opened: dict[str, Device] = {}
_lock = threading.Lock()


def get_device(device: str | Device = "cpu") -> Device:
    """`cpu`, `cuda[:N]`, `opencl[:N]` or `reference` (float64, for tests).

    One name gives the same object until a command on it fails, and then a fresh one.
    """
    if isinstance(device, Device):
        return device
    kind, name = _parse(str(device))
    with _lock:
        if name not in _opened or _opened[name].guard.failure:
            device_class = getattr(_module(kind), _CLASSES[kind])
            _opened[name] = device_class(name)
            copyreg.pickle(device_class, _pickled_by_name)
        return _opened[name]


def _parse(name: str) -> tuple[str, str]:
    """The kind of device, and its name in full: `cuda` is `cuda:0`."""
    if name in ("cpu", "reference"):
        return name, name
    match = re.fullmatch(r"(cuda|opencl)(?::([0-9]{1,6}))?", name)
    if not match:
        raise DeviceError(f"unknown device '{name}': use cpu, cuda[:N] or opencl[:N]{suggest(name, _CLASSES)}")
    kind, number = match[1], int(match[2] or 0)
    return kind, f"{kind}:{number}"


def _module(kind: str) -> ModuleType:
    """The back end is imported only now, so that a job on the CPU imports nothing of the others."""
    return importlib.import_module(_MODULES[kind])


def _pickled_by_name(device: Device) -> tuple[Callable[[str], Device], tuple[str]]:
    return get_device, (device.name,)


def count_devices(kind: str) -> int:
    """How many devices of this kind a job's ranks share out. OpenCL's CPUs count only if it has no GPU."""
    module = _module(kind)
    gpus: int = module.count_gpus() if kind == "opencl" else 0
    return gpus or len(module.describe())


def freest_gpu() -> Device:
    """Of the CUDA devices that open, the one with most free memory. BusyError means that one may open later."""
    from nnet.devices.gpu.cuda.drivers import free_memory

    numbers = list(range(count_devices("cuda")))
    if len(numbers) > 1:
        numbers.sort(key=free_memory, reverse=True)
    errors = []
    for number in numbers:
        try:
            return get_device(f"cuda:{number}")
        except DeviceError as error:
            errors.append(error)
    # A GPU that does not work may have a fault of its own, so the others are still worth waiting for.
    busy = [error for error in errors if isinstance(error, BusyError)]
    if busy:
        raise BusyError(f"no GPU is free: {busy[0]}")
    raise errors[0]


class Survey(NamedTuple):
    usable: dict[str, str]  # a description of each device, by the name that `get_device` takes
    unusable: dict[str, str]  # why not, by kind, or by name for a device that is present and does not open


def survey_devices() -> Survey:
    """Every device of this machine. It loads the GPU drivers, and opens each device to see that it can."""
    survey = Survey({}, {})
    for kind in ("cpu", "cuda", "opencl"):
        try:
            descriptions = _module(kind).describe()
        except DeviceError as error:
            survey.unusable[kind] = _on_one_line(error)
            continue
        for number, description in enumerate(descriptions):
            name = kind if kind == "cpu" else f"{kind}:{number}"
            try:
                get_device(name)
                survey.usable[name] = description
            except DeviceError as error:
                survey.unusable[name] = _on_one_line(error)
    return survey


def _on_one_line(error: DeviceError) -> str:
    return " ".join(str(error).split())
