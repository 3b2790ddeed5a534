"""Loading OpenCL's drivers so that they keep no caches of their own.

Those of pyopencl and PoCL fail in a read-only home, and a damaged file in PoCL's aborts the process. Programs go
through nnet's cache instead, from which they also load about ten times faster.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import struct
from functools import cache
from types import ModuleType
from typing import Any

from nnet.devices.gpu.process import environment, scratch_folder
from nnet.devices.gpu.program import OPENCL
from nnet.errors import DeviceError, import_extra

# PoCL 3.0, which the `dev` extra brings, spends half of each build on a header of thousands of built-in functions.
_NO_HEADER = "-D_OPENCL_H_"
_DECLARATIONS = "".join(
    f"__attribute__((overloadable)) {declaration};\n"
    for declaration in (
        "size_t get_group_id(uint)",
        "size_t get_local_id(uint)",
        "void barrier(cl_mem_fence_flags)",
        *(f"float {name}(float)" for name in ("floor", "fabs", "sqrt")),
    )
)
_RECORD_BYTES = 1024  # of PoCL's device, within which its processor is named


@cache
def pyopencl() -> ModuleType:
    with environment({"PYOPENCL_NO_CACHE": "1"}):
        return import_extra("pyopencl", "opencl", DeviceError)


@cache
def opencl_hardware() -> list[Any]:
    """The devices of all platforms, GPUs first and CPUs last."""
    cl, found, reason = pyopencl(), [], "no platform has one"
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")  # else it compiles a program again at its launch
    with environment({"POCL_CACHE_DIR": scratch_folder()}):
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


def build_settings(hardware: Any) -> tuple[list[str], str]:
    """The compiler's options for a device, and the text that goes before each program."""
    options = ["-w", "-cl-denorms-are-zero"]
    if hardware.single_fp_config & pyopencl().device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    if re.search(r"PoCL 3\.0\b", hardware.platform.version):
        if re.search("x86_64.*-generic$", hardware.version):
            _name_processor(hardware)
        return [*options, _NO_HEADER], _DECLARATIONS + OPENCL
    return options, OPENCL


def _name_processor(hardware: Any) -> None:
    """PoCL 3.0 calls a processor newer than its LLVM, such as Zen 5, "generic", which its own compiler then refuses.

    It has no setting for this (pocl/pocl#1049), so the name in its record of the device becomes "x86-64". The record
    is read through /proc, where following a word that is no pointer is an error and not a crash.
    """
    with contextlib.suppress(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:
        for (address,) in struct.iter_unpack("P", os.pread(memory.fileno(), _RECORD_BYTES, hardware.int_ptr)):
            with contextlib.suppress(OSError, OverflowError):
                if os.pread(memory.fileno(), 8, address) == b"generic\0":
                    ctypes.memmove(address, b"x86-64\0", 7)
                    return
