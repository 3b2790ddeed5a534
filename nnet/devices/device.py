"""What a device must do. Callers use the checked functions of `operations` and `kernel`, not these commands."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnet import limits
from nnet.devices.kernels.trace import Trace
from nnet.devices.matrix import Buffer, Matrix
from nnet.devices.pool import Pool
from nnet.devices.selection import Selection
from nnet.errors import ConfigError, DeviceError


class Repeat(NamedTuple):
    """Do a product `turns` times, moving each matrix this many columns to the right each time.

    Where `c` does not move, the products are summed. An addend other than `c` itself does not move.
    """

    turns: int = 1
    a: int = 0
    b: int = 0
    c: int = 0


class Product(NamedTuple):
    """c = alpha * a b + beta * addend, where a or b may be transposed, and the addend is c, one row or None."""

    c: Matrix
    a: Matrix
    b: Matrix
    transpose_a: bool
    transpose_b: bool
    alpha: float
    addend: Matrix | None
    beta: float
    repeat: Repeat

    @property
    def depth(self) -> int:
        """The length of the sums."""
        return self.a.rows if self.transpose_a else self.a.cols

    def unrolled(self) -> Iterator[Product]:
        """The same work as products that do not repeat."""
        for turn in range(self.repeat.turns):
            a, b, c = (
                Matrix(m.buffer, m.offset + turn * step, m.rows, m.cols, m.stride)
                for m, step in zip((self.a, self.b, self.c), self.repeat[1:])
            )
            addend, beta = (c if self.addend is self.c else self.addend), self.beta
            if turn and not self.repeat.c:
                addend, beta = c, 1.0
            yield self._replace(a=a, b=b, c=c, addend=addend, beta=beta, repeat=Repeat())


class Device:
    """Commands take effect in order, perhaps later; `download` and `synchronize` wait for them.

    A command that fails raises DeviceError. No command is given an empty matrix.
    """

    name: str
    dtype: type[np.floating[Any]] = np.float32
    batch_factor = 1  # how many times larger than a CPU's its batches should be

    def __init__(self, name: str) -> None:
        self.name, self.pool = name, Pool(self.allocate)
        self.flops = 0  # in all the products so far

    def empty(self, rows: int, cols: int) -> Matrix:
        if rows * cols > limits.MAX_ELEMENTS:
            raise DeviceError(f"a {rows} x {cols} matrix is past the limit of {limits.MAX_ELEMENTS} numbers")
        capacity, storage = self.pool.take(int(rows * cols))
        return Matrix(Buffer(self, storage, capacity), 0, int(rows), int(cols), int(cols))

    def zeros(self, rows: int, cols: int) -> Matrix:
        from nnet.devices.operations import fill

        matrix = self.empty(rows, cols)
        fill(matrix, 0.0)
        return matrix

    def matrix(self, values: ArrayLike) -> Matrix:
        """A copy of a host array. A vector becomes one row."""
        array = np.atleast_2d(np.asarray(values))
        if array.ndim != 2:
            raise ConfigError(f"a matrix or vector is needed, not an array of shape {array.shape}")
        matrix = self.empty(*array.shape)
        matrix.set(array)
        return matrix

    def allocate(self, size: int) -> Any:
        """Storage for `size` numbers."""
        raise NotImplementedError

    def upload(self, matrix: Matrix, array: np.ndarray) -> None:
        """The array has the matrix's shape, but any type and strides, and the caller may change it afterwards."""
        raise NotImplementedError

    def download(self, matrix: Matrix, array: np.ndarray) -> None:
        raise NotImplementedError

    def launch(self, trace: Trace, operands: list[Any], rows: int, cols: int) -> None:
        """Run a kernel over rows x cols elements. An operand is a Matrix or a float, as `trace.kinds` says."""
        raise NotImplementedError

    def multiply(self, product: Product) -> None:
        raise NotImplementedError

    def gather(self, out: Matrix, source: Matrix, selection: Selection, axis: int, scale: float, add: bool) -> None:
        """out = scale * the selected sums of rows (axis 0) or columns (axis 1), plus out if `add`."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """Wait until every command so far is done."""

    def __repr__(self) -> str:
        return f"<device {self.name}>"
