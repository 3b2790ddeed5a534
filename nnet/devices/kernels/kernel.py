"""Kernels: Python functions of one element, traced once and run on whole matrices on any device."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, TypeAlias

import numpy as np

from nnet.devices.device import Matrix, mixed_devices
from nnet.devices.kernels.expression import Expr, Value, as_expr
from nnet.devices.kernels.trace import COLUMN, MATRIX, SCALAR, Trace


class Added:
    """An output that is added to. See `added`."""

    __slots__ = ("matrix",)

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix


Output: TypeAlias = "Matrix | Added | tuple[Output, ...] | None"
Operand: TypeAlias = Matrix | float


def added(matrix: Matrix | None, add: bool = True) -> Matrix | Added | None:
    """Marks an output of a kernel as added to, not overwritten."""
    return Added(matrix) if add and matrix is not None else matrix


def is_fixed(argument: object) -> bool:
    """Whether a kernel gets this argument as it is, and so is traced again for each of its values."""
    return argument is None or isinstance(argument, (bool, str, np.bool_)) or callable(argument)


class Kernel:
    """Made by `@kernel`. Call it with matrices and numbers, and `out=` one output or a tuple of them.

    Matrices of one row or one column are broadcast. An output may be one of the inputs, or None, in which case
    it is not computed. Arguments and outputs may be grouped in tuples, named or not. An argument that is a bool,
    a string, None or a function is fixed at tracing, so the kernel may branch on it. Called without `out` from
    inside another kernel, it becomes part of that one.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.__doc__ = function, function.__doc__
        self.name = "".join(c if c.isascii() and c.isalnum() else "_" for c in function.__name__).strip("_")
        self._traces: dict[tuple[object, ...], Trace] = {}

    def __call__(self, *args: object, out: Any = ...) -> Any:
        if out is ...:
            return self.function(*args)
        outs = out if isinstance(out, tuple) else (out,)
        operands: list[Operand] = []
        targets: list[Matrix] = []
        form: list[object] = []  # whatever a trace depends on, short of the widths of the matrices
        _flatten(outs, targets, form)
        if not targets:
            return None
        _flatten(args, operands, form)
        operands += targets
        matrices: list[Any] = [operand for operand in operands if type(operand) is not float]
        rows, cols = self._extent(matrices)
        key = (*form, *[matrix.cols == cols for matrix in matrices])
        trace = self._traces.get(key)
        if trace is None:
            trace = self._traces[key] = self._trace(args, outs, [_kind(operand, cols) for operand in operands])
        for result, target in zip(trace.results, targets):
            if target.rows != (1 if result.summed else rows):
                raise ValueError(f"kernel {self.name}: {target} has the wrong number of rows for its result")
        if rows and cols:
            targets[0].buffer.device.commands.launch(trace, operands, rows, cols)
        else:
            _clear_empty_sums(trace, targets)
        return None

    def _extent(self, matrices: list[Matrix]) -> tuple[int, int]:
        """The shape to which they all broadcast."""
        device, rows, cols = matrices[0].buffer.device, 1, 1
        for matrix in matrices:
            if matrix.buffer.device is not device:
                raise mixed_devices(device, matrix.device)
            if rows == 1:
                rows = matrix.rows
            if cols == 1:
                cols = matrix.cols
            if (matrix.rows != rows and matrix.rows != 1) or (matrix.cols != cols and matrix.cols != 1):
                raise ValueError(f"kernel {self.name}: shapes disagree: {[m.shape for m in matrices]}")
        return rows, cols

    def _trace(self, args: tuple[object, ...], outs: tuple[Output, ...], kinds: list[str]) -> Trace:
        numbers = count()  # of the operands: the inputs, then the outputs
        returned = self.function(*(_symbol(argument, numbers) for argument in args))
        values = returned if isinstance(returned, tuple) else (returned,)
        outputs = [(next(numbers), as_expr(value), isinstance(out, Added)) for value, out in _wanted(values, outs)]
        return Trace(self.name, kinds, outputs)


def kernel(function: Callable[..., Any]) -> Kernel:
    """Turn a function of elements into a `Kernel`."""
    return Kernel(function)


def _flatten(items: tuple[Any, ...], operands: list[Any], form: list[object]) -> None:
    """Add the matrices and floats among nested arguments or outputs to `operands`, and all else to `form`.

    A recurrence runs this several times a frame, so the common cases come first.
    """
    form.append(tuple(map(type, items)))
    for item in items:
        if type(item) is Matrix or type(item) is float:
            operands.append(item)
        elif item is None:
            continue
        elif type(item) is Added:
            operands.append(item.matrix)
        elif type(item) is int:
            operands.append(float(item))
        elif type(item) is bool:
            form.append(item)
        elif isinstance(item, tuple):
            _flatten(item, operands, form)
        elif isinstance(item, Matrix):
            operands.append(item)
        elif is_fixed(item):
            form.append(item)
        else:
            operands.append(float(item))


def _kind(operand: Operand, cols: int) -> str:
    if not isinstance(operand, Matrix):
        return SCALAR
    return MATRIX if operand.cols == cols else COLUMN


def _symbol(argument: object, numbers: Iterator[int]) -> object:
    """What the function gets in place of an argument while it is traced."""
    if isinstance(argument, tuple):
        symbols: list[Any] = [_symbol(item, numbers) for item in argument]
        return tuple(symbols) if type(argument) is tuple else type(argument)(*symbols)
    return argument if is_fixed(argument) else Expr("load", constant=next(numbers))


def _wanted(values: tuple[Any, ...], outs: tuple[Output, ...]) -> Iterator[tuple[Value, Matrix | Added]]:
    """Each returned value with its output, unless that is None."""
    for value, out in zip(values, outs, strict=True):
        if isinstance(out, tuple):
            yield from _wanted(value, out)
        elif out is not None:
            yield value, out


def _clear_empty_sums(trace: Trace, targets: list[Matrix]) -> None:
    for result, target in zip(trace.results, targets):
        if target.size and not result.added:
            target.set([0.0] * target.cols)
