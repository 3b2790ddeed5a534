"""Loading OpenCL's drivers so that they keep no caches of their own.

Those of pyopencl and PoCL fail in a read-only home, and a damaged file in PoCL's aborts the process. Programs go
through nnet's cache instead, from which they also load about ten times faster.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import cache
from types import ModuleType
from typing import Any

from nnet.errors import DeviceError, import_extra


def at_exit(action: Callable[[], object]) -> None:
    """At the end of this process, and not of a forked one."""
    process = os.getpid()
    atexit.register(lambda: os.getpid() == process and action())


@contextlib.contextmanager
def _environment(defaults: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def _pocl_folder() -> dict[str, str]:
    """PoCL unpacks each program into a shared library, so it needs a folder from which code may run."""
    with contextlib.suppress(OSError):
        if not os.statvfs(tempfile.gettempdir()).f_flag & getattr(os, "ST_NOEXEC", 0):
            folder = tempfile.mkdtemp(prefix="nnet-opencl-")
            at_exit(lambda: shutil.rmtree(folder, ignore_errors=True))
            return {"POCL_CACHE_DIR": folder}
    return {}


@cache
def pyopencl() -> ModuleType:
    with _environment({"PYOPENCL_NO_CACHE": "1"}):
        return import_extra("pyopencl", "opencl", DeviceError)


@cache
def opencl_hardware() -> list[Any]:
    """The devices of all platforms, GPUs first and CPUs last."""
    cl, found, reason = pyopencl(), [], "no platform has one"
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")  # else it compiles a program again at its launch
    with _environment(_pocl_folder()):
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
