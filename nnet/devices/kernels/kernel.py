"""Kernels: Python functions of one element, traced once and run on whole matrices on any device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from nnet.devices.kernels.expression import Expr, as_expr
from nnet.devices.kernels.trace import COLUMN, MATRIX, SCALAR, Trace
from nnet.devices.matrix import Matrix, mixed_devices


class Added(NamedTuple):
    matrix: Matrix


def added(matrix: Matrix | None, add: bool = True) -> Output:
    """Marks an output of a kernel as added to, not overwritten."""
    return Added(matrix) if add and matrix is not None else matrix


Output: TypeAlias = Matrix | Added | None


class Kernel:
    """Made by `@kernel`. Call it with matrices and numbers, and `out=` one output or a tuple of them.

    Matrices of one row or one column are broadcast. An output may be one of the inputs, or None, in which case
    it is not computed. An argument that is a bool, a string, None or a function is fixed at tracing, so the
    kernel may branch on it. Called without `out` from inside another kernel, it becomes part of that one.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.__doc__ = function, function.__doc__
        self.name = "".join(c if c.isascii() and c.isalnum() else "_" for c in function.__name__).strip("_")
        self._traces: dict[tuple[Any, ...], Trace] = {}

    def __call__(self, *args: Any, out: Any = ...) -> Any:
        if out is ...:
            return self.function(*args)
        outs = out if type(out) is tuple else (out,)
        targets = [target.matrix if type(target) is Added else target for target in outs if target is not None]
        if not targets:
            return None
        rows, cols = self._extent([arg for arg in args if isinstance(arg, Matrix)] + targets)
        signature: list[Any] = []
        operands: list[Any] = []
        for arg in args:
            if isinstance(arg, Matrix):
                signature.append(MATRIX if arg.cols == cols else COLUMN)
                operands.append(arg)
            elif arg is None or isinstance(arg, bool | str) or callable(arg):
                signature.append((arg,))
            else:
                signature.append(SCALAR)
                operands.append(float(arg))
        key = (*signature, *map(type, outs), *[target.cols == cols for target in targets])
        trace = self._traces.get(key)
        if trace is None:
            kinds = [MATRIX if target.cols == cols else COLUMN for target in targets]
            trace = self._traces[key] = self._trace(signature, outs, kinds)
        for result, target in zip(trace.results, targets):
            if target.rows != (1 if result.summed else rows):
                raise ValueError(f"kernel {self.name}: {target} has the wrong number of rows for its result")
        if rows and cols:
            targets[0].buffer.device.launch(trace, operands + targets, rows, cols)
        else:
            for result, target in zip(trace.results, targets):
                if target.size and not result.added:
                    target.set([0.0] * target.cols)
        return None

    def _extent(self, matrices: list[Matrix]) -> tuple[int, int]:
        device, rows, cols = matrices[0].buffer.device, 1, 1
        for matrix in matrices:
            if matrix.buffer.device is not device:
                raise mixed_devices(device, matrix.device)
            rows, cols = (matrix.rows if rows == 1 else rows), (matrix.cols if cols == 1 else cols)
            if (matrix.rows != rows and matrix.rows != 1) or (matrix.cols != cols and matrix.cols != 1):
                raise ValueError(f"kernel {self.name}: shapes disagree: {[m.shape for m in matrices]}")
        return rows, cols

    def _trace(self, signature: list[Any], outs: tuple[Output, ...], target_kinds: list[str]) -> Trace:
        kinds: list[str] = []
        symbols = []
        for entry in signature:
            symbols.append(entry[0] if isinstance(entry, tuple) else Expr("load", constant=len(kinds)))
            kinds += [] if isinstance(entry, tuple) else [entry]
        returned = self.function(*symbols)
        values = returned if isinstance(returned, tuple) else (returned,)
        kept = [(value, out) for value, out in zip(values, outs, strict=True) if out is not None]
        outputs = [(len(kinds) + k, as_expr(value), type(out) is Added) for k, (value, out) in enumerate(kept)]
        return Trace(self.name, kinds + target_kinds, outputs)


def kernel(function: Callable[..., Any]) -> Kernel:
    """Turn a function of elements into a `Kernel`."""
    return Kernel(function)
