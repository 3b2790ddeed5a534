"""Products, gathers and the few kernels that everything uses. The destination comes first."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from nnet.devices.device import Matrix, Product, Repeat, Transposed, mixed_devices
from nnet.devices.kernels.expression import Expr, total
from nnet.devices.kernels.kernel import added, kernel
from nnet.devices.precision import precision_in_force
from nnet.devices.selection import Selection

_ONCE = Repeat()


@kernel
def _scaled(x: Expr, scale: Expr) -> Expr:
    return x * scale


@kernel
def _same(x: Expr) -> Expr:
    return x


@kernel
def _dot(a: Expr, b: Expr) -> Expr:
    return total(a * b)


def fill(out: Matrix, value: float) -> None:
    """Set every element to the value."""
    _same(value, out=out)


def assign(out: Matrix, source: Matrix | float, scale: Matrix | float = 1.0, add: bool = False) -> None:
    """out = scale * source, plus out if `add`. Source and scale are broadcast."""
    if add or scale != 1.0 or not (isinstance(source, Matrix) and source.same_view(out)):
        _scaled(source, scale, out=added(out, add))


def copy(source: Matrix) -> Matrix:
    """A new, contiguous matrix of float32 with the same numbers."""
    out = source.device.empty(source.rows, source.cols)
    assign(out, source)
    return out


def contiguous(source: Matrix) -> Matrix:
    """The matrix itself if its rows have no gaps, else a copy."""
    return source if source.is_contiguous else copy(source)


@lru_cache(maxsize=64)
def _transposition(rows: int, cols: int) -> Selection:
    return Selection.of(np.arange(rows * cols).reshape(rows, cols).T.ravel(), rows * cols)


def transposed(source: Matrix) -> Matrix:
    """A copy with rows for columns. A product needs none: it takes `source.T`."""
    out = source.device.empty(source.cols, source.rows)
    size = source.size  # as one long row, a transposition is a gather of columns
    gather_columns(out.blocks(size), contiguous(source).blocks(size), _transposition(*source.shape))
    return out


def dot(out: Matrix, a: Matrix, b: Matrix, add: bool = False) -> None:
    """The 1 x 1 matrix `out` = the sum of a * b, plus out if `add`. It does not wait for the device."""
    _dot(a, b, out=added(out, add))


def matmul(
    c: Matrix,
    a: Matrix | Transposed,
    b: Matrix | Transposed,
    alpha: float = 1.0,
    plus: Matrix | None = None,
    beta: float = 1.0,
    repeat: Repeat = _ONCE,
) -> None:
    """c = alpha * a b + beta * plus, where `plus` is c itself, one row (a bias) or None.

    `c` must not overlap `a` or `b`. With `repeat`, the matrices given are the first of their series.
    """
    left, transpose_a = (a.matrix, True) if isinstance(a, Transposed) else (a, False)
    right, transpose_b = (b.matrix, True) if isinstance(b, Transposed) else (b, False)
    rows, depth = (left.cols, left.rows) if transpose_a else (left.rows, left.cols)
    inner, cols = (right.cols, right.rows) if transpose_b else (right.rows, right.cols)
    if plus is not None and plus is not c:
        if plus.same_view(c):
            plus = c
        elif plus.shape != (1, cols):
            raise ValueError(f"{plus} is neither the product's destination nor a row of it")
    if depth != inner or c.rows != rows or c.cols != cols:
        raise ValueError(f"({rows} x {depth}) times ({inner} x {cols}) does not give {c}")
    device = c.buffer.device
    for other in (left, right, plus or c):
        if other.buffer.device is not device:
            raise mixed_devices(device, other.device)
    precision = precision_in_force.get()
    product = Product(c, left, right, transpose_a, transpose_b, alpha, plus if beta else None, beta, repeat, precision)
    if depth == 0:  # a sum of no terms, which leaves only the addend
        for part in product.unrolled():
            assign(part.c, part.addend or 0.0, part.beta)
    elif rows and cols and repeat.times:
        device.flops += 2 * rows * cols * depth * repeat.times
        device.issue_product(product)


def gather_rows(out: Matrix, source: Matrix, selection: Selection, scale: float = 1.0, add: bool = False) -> None:
    """Row i of out = scale * the sum of the source rows that the selection lists for i, plus out if `add`."""
    _gather(out, source, selection, 0, scale, add)


def gather_columns(out: Matrix, source: Matrix, selection: Selection, scale: float = 1.0, add: bool = False) -> None:
    """As `gather_rows`, for columns."""
    _gather(out, source, selection, 1, scale, add)


def _gather(out: Matrix, source: Matrix, selection: Selection, axis: int, scale: float, add: bool) -> None:
    if out.buffer.device is not source.buffer.device:
        raise mixed_devices(out.device, source.device)
    is_same_across = out.shape[1 - axis] == source.shape[1 - axis]
    if out.shape[axis] != selection.targets or source.shape[axis] != selection.sources or not is_same_across:
        raise ValueError(f"a selection of {selection.targets} from {selection.sources} does not fit {out}, {source}")
    if out.size and len(selection.indices):
        out.buffer.device.commands.gather(out, source, selection, axis, scale, add)
    elif not add:
        fill(out, 0.0)
