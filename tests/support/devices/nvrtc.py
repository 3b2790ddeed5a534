"""NVIDIA's run-time compiler, which needs no GPU."""

import ctypes
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from nnet.devices.gpu.codegen.program import CUDA_OPTIONS

# As cupy compiles for an A100: down to machine code, so that the assembler checks registers and shared memory too.
OPTIONS = [b"--gpu-architecture=sm_80", b"--std=c++17", b"-ftz=true", *map(str.encode, CUDA_OPTIONS)]


@cache
def library():
    if not find_spec("nvidia") or not find_spec("nvidia.cuda_nvrtc"):
        pytest.skip("NVRTC is not installed")
    folder = Path(find_spec("nvidia.cuda_nvrtc").submodule_search_locations[0], "lib")
    ctypes.CDLL(next(folder.glob("libnvrtc-builtins.so*")), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(next(folder.glob("libnvrtc.so*")))


@cache
def compile_for_a_gpu(source):
    nvrtc, program, log_size = library(), ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None) == 0
    status = nvrtc.nvrtcCompileProgram(program, len(OPTIONS), (ctypes.c_char_p * len(OPTIONS))(*OPTIONS))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(log_size))
    log = ctypes.create_string_buffer(log_size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if status:
        raise RuntimeError(log.value.decode())
