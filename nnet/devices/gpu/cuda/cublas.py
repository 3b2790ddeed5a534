"""cuBLAS, called directly.

cupy's wrappers refuse to run while a graph is captured. They also set the handle's stream at each call, which takes
away its workspace.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_longlong, c_size_t, c_void_p
from functools import cache
from importlib import import_module
from typing import Any

from nnet.devices.gpu.calls import FLOAT_BYTES, BlasFactor

WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper, and more than earlier GPUs need

_OP_N, _OP_T = 0, 1
_FLOAT32 = 0  # CUDA_R_32F
_DEFAULT_ALGORITHM = -1
# CUBLAS_COMPUTE_32F, and its FAST_16BF and FAST_TF32, which round float32 factors on their way to the tensor cores.
COMPUTE_TYPES = {"float32": 68, "bf16": 75, "tf32": 77}

_SHAPE = [c_void_p, c_int, c_int, c_int, c_int, c_int]  # the handle, the two operations, m, n and k
_MATRIX = [c_void_p, c_int, c_int]  # its address, type and leading dimension
_SERIES = [*_MATRIX, c_longlong]
_SCALE = POINTER(c_float)
PROTOTYPES: dict[str, list[Any]] = {
    "cublasCreate_v2": [POINTER(c_void_p)],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGetStatusName": [c_int],
    "cublasGemmEx": [*_SHAPE, _SCALE, *_MATRIX, *_MATRIX, _SCALE, *_MATRIX, c_int, c_int],
    "cublasGemmStridedBatchedEx": [*_SHAPE, _SCALE, *_SERIES, *_SERIES, _SCALE, *_SERIES, c_int, c_int, c_int],
}


@cache
def library() -> Any:
    """The one that cupy would load: the finder comes with cupy."""
    found = import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas")
    loaded = ctypes.CDLL(found.abs_path)
    for name, parameters in PROTOTYPES.items():
        getattr(loaded, name).argtypes = parameters
    loaded.cublasGetStatusName.restype = c_char_p
    return loaded


class Cublas:
    """A handle for the current GPU. With a workspace of its own, it puts no allocation into a graph."""

    def __init__(self, stream: int, workspace: int) -> None:
        self._library = library()
        self._handle = c_void_p()
        self._check(self._library.cublasCreate_v2(byref(self._handle)))
        self._check(self._library.cublasSetStream_v2(self._handle, stream))
        self._check(self._library.cublasSetWorkspace_v2(self._handle, workspace, WORKSPACE_BYTES))

    def _check(self, status: int) -> None:
        if status:
            raise RuntimeError(self._library.cublasGetStatusName(status).decode())

    def multiply(self, count: int, arguments: list[Any]) -> None:
        """To cuBLAS, which is column-major, each matrix is its transpose, so it is asked for c^T = b^T a^T.

        It reads alpha and beta during the call, and a graph keeps their values.
        """
        precision, transpose_a, transpose_b, rows, cols, depth, alpha, beta, *rest = arguments
        size = len(BlasFactor._fields)
        a, b, c = (_described(BlasFactor(*rest[at : at + size]), count) for at in range(0, len(rest), size))
        shape = _OP_T if transpose_b else _OP_N, _OP_T if transpose_a else _OP_N, int(cols), int(rows), int(depth)
        product = self._handle, *shape, byref(c_float(alpha)), *b, *a, byref(c_float(beta)), *c
        method = COMPUTE_TYPES.get(precision, COMPUTE_TYPES["float32"]), _DEFAULT_ALGORITHM
        if count == 1:
            self._check(self._library.cublasGemmEx(*product, *method))
        else:
            self._check(self._library.cublasGemmStridedBatchedEx(*product, int(count), *method))


def _described(factor: BlasFactor, count: int) -> list[int]:
    matrix = [factor.storage.address + FLOAT_BYTES * int(factor.offset), _FLOAT32, int(factor.leading)]
    return matrix if count == 1 else [*matrix, int(factor.step)]
