"""Loading OpenCL's drivers so that they keep no caches of their own.

Those of pyopencl and PoCL fail in a read-only home, and a damaged file in PoCL's aborts the process. Programs go
through nnet's cache instead, from which they also load about ten times faster.
"""

from __future__ import annotations

import os
import re
from functools import cache
from types import ModuleType
from typing import Any

from nnet.devices.gpu.codegen.program import OPENCL
from nnet.devices.gpu.process import environment, scratch_folder
from nnet.devices.resources.guard import is_memory_error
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

# CL_MEM_OBJECT_ALLOCATION_FAILURE and CL_OUT_OF_HOST_MEMORY. CL_OUT_OF_RESOURCES is also what a faulty kernel gives.
OUT_OF_MEMORY = (-4, -6)


@cache
def pyopencl() -> ModuleType:
    with environment({"PYOPENCL_NO_CACHE": "1"}):
        return import_extra("pyopencl", "opencl", DeviceError)


@cache
def opencl_hardware() -> list[Any]:
    """The usable devices of all platforms, GPUs first and CPUs last."""
    cl = pyopencl()
    found = []
    reason = "no platform has one"
    os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")  # else it compiles a program again at its launch
    with environment({"POCL_CACHE_DIR": scratch_folder()}):
        try:
            platforms = cl.get_platforms()
        except cl.Error as error:
            platforms, reason = [], f"no driver is installed ({error})"
        for platform in platforms:
            try:
                devices = [
                    device for device in platform.get_devices() if device.available and device.compiler_available
                ]
            except cl.Error as error:  # one broken driver must not hide the others
                devices, reason = [], f"{platform.name}: {error}"
            for device in devices:
                if refusal := _refusal(device):
                    reason = refusal
                else:
                    found.append(device)
    if not found:
        raise DeviceError(f"there is no OpenCL device: {reason}")
    return sorted(found, key=_rank)


def _rank(hardware: Any) -> int:
    kinds = pyopencl().device_type
    if hardware.type & kinds.GPU:
        return 0
    return 2 if hardware.type & kinds.CPU else 1


def _refusal(hardware: Any) -> str | None:
    """An old PoCL calls a processor newer than its LLVM, such as Zen 5, "generic", which its own compiler refuses.

    It has no setting for this (pocl/pocl#1049).
    """
    if not re.search(r"PoCL.*x86_64.*-generic$", hardware.version, re.IGNORECASE):
        return None
    version = re.search(r"PoCL \S+", hardware.platform.version, re.IGNORECASE)
    return (
        f"{version[0] if version else 'PoCL'} cannot compile for this processor, which is newer than it is; "
        "install a later one, such as Debian's pocl-opencl-icd or conda-forge's pocl-cpu"
    )


def is_out_of_memory(error: BaseException) -> bool:
    """pyopencl has a class for CL_MEM_OBJECT_ALLOCATION_FAILURE."""
    return is_memory_error(error) or isinstance(error, pyopencl().MemoryError)


def build_settings(hardware: Any) -> tuple[list[str], str]:
    """The compiler's options for a device, and the text that goes before each program."""
    options = ["-w", "-cl-denorms-are-zero"]
    if hardware.single_fp_config & pyopencl().device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    if re.search(r"PoCL 3\.0\b", hardware.platform.version):
        return [*options, _NO_HEADER], _DECLARATIONS + OPENCL
    return options, OPENCL
