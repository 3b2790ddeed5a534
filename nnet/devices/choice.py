"""From a device's name to the device."""

from __future__ import annotations

import importlib
import re
import threading

from nnet.devices.device import Device
from nnet.errors import DeviceError, suggest

_CLASSES = {"cpu": "CpuDevice", "cuda": "CudaDevice", "opencl": "OpenClDevice", "reference": "ReferenceDevice"}
_opened: dict[str, Device] = {}
_lock = threading.Lock()


def get_device(device: str | Device = "cpu") -> Device:
    """`cpu`, `cuda[:N]`, `opencl[:N]` or `reference` (float64, for tests). One name always gives the same object."""
    if isinstance(device, Device):
        return device
    match = re.fullmatch(r"(cpu|reference)|(cuda|opencl)(?::([0-9]{1,6}))?", str(device))
    if not match:
        raise DeviceError(f"unknown device '{device}': use cpu, cuda[:N] or opencl[:N]{suggest(str(device), _CLASSES)}")
    kind = match[1] or match[2]
    name = match[1] or f"{kind}:{int(match[3] or 0)}"
    with _lock:
        if name not in _opened:
            _opened[name] = getattr(importlib.import_module(f"nnet.devices.{kind}"), _CLASSES[kind])(name)
        return _opened[name]
