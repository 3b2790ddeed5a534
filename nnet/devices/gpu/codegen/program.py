"""Kernels in the part of C that CUDA and OpenCL share. A dialect is the few macros that differ."""

from __future__ import annotations

from typing import NamedTuple

# Only MULTIPLY_ADD may fuse a product with a sum. Otherwise a kernel would round differently when merged with the next.
# TO_BF16 rounds to the nearest, and a tie to even. A CUDA GPU that lacks the instruction is never given bf16.
CUDA_OPTIONS = ("--fmad=false",)
CUDA = """\
#define KERNEL(size) extern "C" __global__ __launch_bounds__(size) void
#define GLOBAL
#define SHARED __shared__
#define SHARED_ROOM(size) extern __shared__ float shared_room[]
#define GROUP blockIdx.x
#define LANE threadIdx.x
#define BARRIER __syncthreads()
#define MULTIPLY_ADD fmaf
#define FLOOR floorf
#define ABS fabsf
#define SQRT sqrtf
#define AS_FLOAT __uint_as_float
#define AS_BITS __float_as_uint
typedef long long Index;
__device__ __forceinline__ unsigned short TO_BF16(float value) {
    unsigned short half = 0;
    #if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half) : "f"(value));
    #endif
    return half;
}
"""

OPENCL = """\
#define KERNEL(size) __kernel __attribute__((reqd_work_group_size(size, 1, 1))) void
#define GLOBAL __global
#define SHARED __local
#define SHARED_ROOM(size) __local float shared_room[size]
#define GROUP get_group_id(0)
#define LANE get_local_id(0)
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define FLOOR floor
#define ABS fabs
#define SQRT sqrt
#define AS_FLOAT as_float
#define AS_BITS as_uint
typedef long Index;
#pragma OPENCL FP_CONTRACT OFF
__attribute__((always_inline)) float MULTIPLY_ADD(float a, float b, float c) {
    #pragma OPENCL FP_CONTRACT ON
    return a * b + c;
}
__attribute__((always_inline)) unsigned short TO_BF16(float value) {
    const unsigned bits = AS_BITS(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
"""

POINTER, INDEX, FLOAT = "GLOBAL float*", "Index", "float"
Parameter = tuple[str, str]  # type and name


def indexes(names: str) -> list[Parameter]:
    return [(INDEX, name) for name in names.split()]


def matrix(name: str) -> list[Parameter]:
    """OpenCL cannot pass a pointer into the middle of a buffer, so the offset goes beside it."""
    return [(POINTER, name), *indexes(f"{name}_offset {name}_stride")]


class Formats(NamedTuple):
    """What a program knows of its matrices, by the names of their parameters, when it is compiled."""

    halves: frozenset[str] = frozenset()  # stored as bf16; their pointers are still passed as pointers to floats
    single_rows: frozenset[str] = frozenset()  # broadcast down the rows

    def load(self, name: str, index: str) -> str:
        """An expression for one of the matrix's numbers, as a float."""
        if name in self.halves:
            return f"AS_FLOAT((unsigned)((GLOBAL const unsigned short*){name})[{index}] << 16)"
        return f"{name}[{index}]"

    def store(self, name: str, index: str, value: str) -> str:
        """A statement that sets one of the matrix's numbers."""
        if name in self.halves:
            return f"((GLOBAL unsigned short*){name})[{index}] = TO_BF16({value});"
        return f"{name}[{index}] = {value};"


class Program(NamedTuple):
    """One kernel, which runs as a line of work-groups of `lanes` threads. Shapes are always arguments."""

    name: str
    lanes: int
    parameters: list[Parameter]
    body: str  # in which `group` is the number of the work-group
    shared_floats: int = 0  # the size of the array `shared_room`, which may be past CUDA's usual 48 KiB
    formats: Formats = Formats()

    def source(self, dialect: str) -> str:
        parameters = ", ".join(f"{kind} {name}" for kind, name in self.parameters)
        head = f"{dialect}\nKERNEL({self.lanes}) {self.name}({parameters})"
        room = f"SHARED_ROOM({self.shared_floats});\n" if self.shared_floats else ""
        return f"{head} {{\n{room}Index group = GROUP;\n{self.body}\n}}\n"
