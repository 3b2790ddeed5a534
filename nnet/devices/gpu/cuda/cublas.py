"""cuBLAS, called directly.

cupy's wrappers refuse to run while a graph is captured. They also set the handle's stream at each call, which takes
away its workspace.

To cuBLAS, which is column-major, each matrix is its transpose. So it is asked for c^T = b^T a^T. It reads alpha, beta
and its descriptors during a call, and a graph keeps their values.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from nnet.devices.gpu.calls import BlasMatrix, Gemm
from nnet.devices.gpu.products import ALIGNMENT
from nnet.devices.kernels.storage import BF16, FLOAT32

WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper, and more than earlier GPUs need

# By their names in cublas_api.h and cublasLt.h
CONSTANTS = {
    "CUBLAS_OP_N": 0,
    "CUBLAS_OP_T": 1,
    "CUBLAS_COMPUTE_32F": 68,
    "CUBLAS_COMPUTE_32F_FAST_16BF": 75,
    "CUBLAS_COMPUTE_32F_FAST_TF32": 77,
    "CUBLAS_GEMM_DEFAULT": -1,
    "CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION": 16,
    "CUBLAS_STATUS_NOT_SUPPORTED": 15,
    "CUBLASLT_EPILOGUE_BIAS": 4,
    "CUBLASLT_MATMUL_DESC_TRANSA": 3,
    "CUBLASLT_MATMUL_DESC_TRANSB": 4,
    "CUBLASLT_MATMUL_DESC_EPILOGUE": 7,
    "CUBLASLT_MATMUL_DESC_BIAS_POINTER": 8,
    "CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES": 1,
    "CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK": 3,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES": 5,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES": 6,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES": 7,
    "CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES": 8,
    "CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE": 2,
}
DATA_TYPES = {FLOAT32: 0, BF16: 14}  # CUDA_R_32F and CUDA_R_16BF
_ROUNDING_MODES = {"bf16": "_FAST_16BF", "tf32": "_FAST_TF32"}  # of float32 factors, on their way to the tensor cores


class HeuristicResult(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t. The algorithm comes first, so a pointer to this is one to the algorithm."""

    _fields_ = (
        ("algo", c_uint64 * 8),
        ("workspaceSize", c_size_t),
        ("state", c_int),
        ("wavesCount", c_float),
        ("reserved", c_int * 4),
    )


_SHAPE = [c_void_p, c_int, c_int, c_int, c_int, c_int]  # the handle, the two operations, m, n and k
_MATRIX = [c_void_p, c_int, c_int]  # its address, type and leading dimension
_SERIES = [*_MATRIX, c_int64]
_SCALE, _NEW_OBJECT = POINTER(c_float), POINTER(c_void_p)
_SET_ATTRIBUTE = [c_void_p, c_int, c_void_p, c_size_t]
PROTOTYPES: dict[str, dict[str, list[Any]]] = {
    "cublas": {
        "cublasCreate_v2": [_NEW_OBJECT],
        "cublasSetStream_v2": [c_void_p, c_void_p],
        "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
        "cublasSetMathMode": [c_void_p, c_int],
        "cublasGetStatusName": [c_int],
        "cublasGemmEx": [*_SHAPE, _SCALE, *_MATRIX, *_MATRIX, _SCALE, *_MATRIX, c_int, c_int],
        "cublasGemmStridedBatchedEx": [*_SHAPE, _SCALE, *_SERIES, *_SERIES, _SCALE, *_SERIES, c_int, c_int, c_int],
    },
    "cublasLt": {
        "cublasLtCreate": [_NEW_OBJECT],
        "cublasLtMatrixLayoutCreate": [_NEW_OBJECT, c_int, c_uint64, c_uint64, c_int64],
        "cublasLtMatmulDescCreate": [_NEW_OBJECT, c_int, c_int],
        "cublasLtMatmulDescSetAttribute": _SET_ATTRIBUTE,
        "cublasLtMatmulPreferenceCreate": [_NEW_OBJECT],
        "cublasLtMatmulPreferenceSetAttribute": _SET_ATTRIBUTE,
        "cublasLtMatmulAlgoGetHeuristic": [*[c_void_p] * 7, c_int, POINTER(HeuristicResult), POINTER(c_int)],
        "cublasLtMatmul": [c_void_p, c_void_p, _SCALE, *[c_void_p] * 4, _SCALE, *[c_void_p] * 6, c_size_t, c_void_p],
    },
}


@cache
def library(name: str) -> Any:
    """`cublas` or `cublasLt`, from where cupy would load it: the finder comes with cupy."""
    found = import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name)
    loaded = ctypes.CDLL(found.abs_path)
    for function, parameters in PROTOTYPES[name].items():
        getattr(loaded, function).argtypes = parameters
    if name == "cublas":
        loaded.cublasGetStatusName.restype = c_char_p
    return loaded


def _check(status: int) -> None:
    if status:
        raise RuntimeError(library("cublas").cublasGetStatusName(status).decode())


def _created(create: Any, *arguments: int) -> c_void_p:
    """A handle or a descriptor. It lasts as long as the process."""
    made = c_void_p()
    _check(create(byref(made), *arguments))
    return made


def _set(set_attribute: Any, descriptor: c_void_p, attribute: str, value: Any) -> None:
    _check(set_attribute(descriptor, CONSTANTS[f"CUBLASLT_MATMUL_{attribute}"], byref(value), ctypes.sizeof(value)))


def _address(matrix: BlasMatrix) -> int:
    address: int = matrix.storage.address + matrix.storage_type.size * matrix.offset
    return address


def _operation(is_transposed: bool) -> int:
    return CONSTANTS["CUBLAS_OP_T" if is_transposed else "CUBLAS_OP_N"]


def _compute_type(gemm: Gemm) -> int:
    """Sums are float32. Factors that are stored as bf16 reach the tensor cores without a mode of rounding."""
    mode = _ROUNDING_MODES.get(gemm.precision, "") if gemm.a.storage_type is FLOAT32 else ""
    return CONSTANTS[f"CUBLAS_COMPUTE_32F{mode}"]


class Cublas:
    """A handle for one stream of the current GPU. With a workspace of its own, it puts no allocation into a graph."""

    def __init__(self, stream: int, workspace: int) -> None:
        self._library = blas = library("cublas")
        self._handle = _created(blas.cublasCreate_v2)
        _check(blas.cublasSetStream_v2(self._handle, stream))
        _check(blas.cublasSetWorkspace_v2(self._handle, workspace, WORKSPACE_BYTES))
        _check(blas.cublasSetMathMode(self._handle, CONSTANTS["CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION"]))
        self._with_bias = _BiasEpilogue(stream, workspace)

    def adds_bias(self, gemm: Gemm) -> bool:
        """Whether cuBLASLt has a kernel for this product with its bias. The matrices must be aligned."""
        return self._with_bias.plan(gemm) is not None

    def multiply(self, count: int, gemm: Gemm) -> None:
        """A strided batch of `count` products. Only a single product may have a bias, and only if it `adds_bias`."""
        if gemm.bias:
            self._with_bias.multiply(gemm)
            return
        a, b, c = (
            [_address(matrix), DATA_TYPES[matrix.storage_type], matrix.leading, *([matrix.step] if count > 1 else [])]
            for matrix in (gemm.a, gemm.b, gemm.c)
        )
        shape = _operation(gemm.transpose_b), _operation(gemm.transpose_a), gemm.cols, gemm.rows, gemm.depth
        product = self._handle, *shape, byref(c_float(gemm.alpha)), *b, *a, byref(c_float(gemm.beta)), *c
        method = _compute_type(gemm), CONSTANTS["CUBLAS_GEMM_DEFAULT"]
        if count == 1:
            _check(self._library.cublasGemmEx(*product, *method))
        else:
            _check(self._library.cublasGemmStridedBatchedEx(*product, count, *method))


class _Plan(NamedTuple):
    """cuBLASLt's descriptors for one shape of product, and the algorithm that it chose."""

    operation: c_void_p
    a: c_void_p
    b: c_void_p
    c: c_void_p
    choice: HeuristicResult


class _BiasEpilogue:
    """Products through cuBLASLt, which adds a bias to each result as it stores it."""

    def __init__(self, stream: int, workspace: int) -> None:
        self._library = lt = library("cublasLt")
        self._stream, self._workspace = stream, workspace
        self._handle = _created(lt.cublasLtCreate)
        self._plans: dict[tuple[object, ...], _Plan | None] = {}
        self._preference = _created(lt.cublasLtMatmulPreferenceCreate)
        limits = {
            "MAX_WORKSPACE_BYTES": c_uint64(WORKSPACE_BYTES),
            "REDUCTION_SCHEME_MASK": c_uint32(CONSTANTS["CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE"]),  # not in bf16
            **{f"MIN_ALIGNMENT_{matrix}_BYTES": c_uint32(ALIGNMENT) for matrix in "ABCD"},
        }
        for name, value in limits.items():
            _set(lt.cublasLtMatmulPreferenceSetAttribute, self._preference, f"PREF_{name}", value)

    def plan(self, gemm: Gemm) -> _Plan | None:
        layouts = [(matrix.storage_type, matrix.leading) for matrix in (gemm.a, gemm.b, gemm.c)]
        key = _compute_type(gemm), gemm.transpose_a, gemm.transpose_b, gemm.rows, gemm.cols, gemm.depth, *layouts
        if key not in self._plans:
            self._plans[key] = self._new_plan(gemm)
        return self._plans[key]

    def _new_plan(self, gemm: Gemm) -> _Plan | None:
        lt = self._library
        operation = _created(lt.cublasLtMatmulDescCreate, _compute_type(gemm), DATA_TYPES[FLOAT32])
        self._describe(operation, "TRANSA", c_int(_operation(gemm.transpose_b)))
        self._describe(operation, "TRANSB", c_int(_operation(gemm.transpose_a)))
        self._describe(operation, "EPILOGUE", c_uint32(CONSTANTS["CUBLASLT_EPILOGUE_BIAS"]))
        # The search reads only this pointer's alignment, so it gets the least that a bias may have.
        self._describe(operation, "BIAS_POINTER", c_void_p(self._workspace + ALIGNMENT))
        a = self._layout(gemm.a, gemm.rows, gemm.depth, gemm.transpose_a)
        b = self._layout(gemm.b, gemm.depth, gemm.cols, gemm.transpose_b)
        c = self._layout(gemm.c, gemm.rows, gemm.cols, False)
        choice, found = HeuristicResult(), c_int()
        search = self._handle, operation, b, a, c, c, self._preference
        status = lt.cublasLtMatmulAlgoGetHeuristic(*search, 1, byref(choice), byref(found))
        if status != CONSTANTS["CUBLAS_STATUS_NOT_SUPPORTED"]:
            _check(status)
        return None if status or not found.value or choice.state else _Plan(operation, a, b, c, choice)

    def _describe(self, operation: c_void_p, attribute: str, value: Any) -> None:
        _set(self._library.cublasLtMatmulDescSetAttribute, operation, f"DESC_{attribute}", value)

    def _layout(self, matrix: BlasMatrix, rows: int, cols: int, is_transposed: bool) -> c_void_p:
        """Of a matrix that enters the product as rows x cols. A layout has the shape in memory, read by columns."""
        shape = (rows, cols) if is_transposed else (cols, rows)
        return _created(
            self._library.cublasLtMatrixLayoutCreate, DATA_TYPES[matrix.storage_type], *shape, matrix.leading
        )

    def multiply(self, gemm: Gemm) -> None:
        plan = self.plan(gemm)
        assert plan and gemm.bias
        self._describe(plan.operation, "BIAS_POINTER", c_void_p(_address(gemm.bias)))
        a, b, c = (_address(gemm.a), plan.a), (_address(gemm.b), plan.b), (_address(gemm.c), plan.c)
        product = byref(c_float(gemm.alpha)), *b, *a, byref(c_float(gemm.beta)), *c, *c
        method = byref(plan.choice), self._workspace, WORKSPACE_BYTES, self._stream
        _check(self._library.cublasLtMatmul(self._handle, plan.operation, *product, *method))
