"""Products whose left factor is transposed, as in a weight gradient: a team task that calls OpenBLAS."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import TYPE_CHECKING

from nnet.devices.cpu.emitter import Emitter

if TYPE_CHECKING:
    from nnet.devices.cpu.compiler import Host

# sgemm, whether b is transposed, whether the task is split by columns (else by rows), rows, cols, depth,
# then (address, stride, step per row or column of the split) of a, b and c, then alpha and beta
ARGUMENTS = "15q2d"
_ROW_MAJOR, _PLAIN, _TRANSPOSED = 101, 111, 112


@cache
def sgemm_address() -> int:
    import scipy_openblas32

    library = scipy_openblas32.dll
    library.scipy_openblas_set_num_threads(1)  # its threads would spin against the team's
    return ctypes.cast(library.scipy_cblas_sgemm, ctypes.c_void_p).value or 0


def blas_source(host: Host) -> str:
    e = Emitter(host)

    def int32(value: str) -> str:
        return f"i32 {e.let(f'trunc i64 {value} to i32')}"

    def matrix() -> str:
        base, stride, step = e.argument("ptr"), e.argument(), e.argument()
        return f"ptr {e.row(base, '%begin', step)}, {int32(stride)}"

    sgemm, b_form, by_columns = e.argument("ptr"), int32(e.add(e.argument(), _PLAIN)), e.less(0, e.argument())
    share = e.subtract("%end", "%begin")
    rows, cols = int32(e.select(by_columns, e.argument(), share)), int32(e.select(by_columns, share, e.argument()))
    depth, a, b, c = int32(e.argument()), matrix(), matrix(), matrix()
    alpha, beta = e.argument("double"), e.argument("double")
    forms = f"i32 {_ROW_MAJOR}, i32 {_TRANSPOSED}, {b_form}"
    e.do(f"call void {sgemm}({forms}, {rows}, {cols}, {depth}, float {alpha}, {a}, {b}, float {beta}, {c})")
    return e.source()
