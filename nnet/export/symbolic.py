"""A device that writes ONNX instead of computing, so that a component's own propagate exports it."""

from __future__ import annotations

from typing import Any

import numpy as np

from nnet.devices import Matrix, Selection
from nnet.devices.device import Buffer, Product
from nnet.devices.kernels.trace import Instruction, Trace
from nnet.devices.reference import ReferenceDevice
from nnet.errors import ConfigError
from nnet.export.builder import FLOAT, Builder, Tensor

ROWS = 1_000_000_007  # a prime that stands for the number of rows, which is known only when the graph runs
_OPS = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg", "abs": "Abs"}
_OPS |= {"sqrt": "Sqrt", "floor": "Floor", "exp": "Exp", "log": "Log", "tanh": "Tanh"}
_COMPARISONS = {"less": "Less", "less_equal": "LessOrEqual", "equal": "Equal"}


class _Pieces(Buffer):
    """Rows of `stride` columns, held as (start, width, tensor) pieces. A numpy piece is the same in every row."""

    def __init__(self, device: SymbolicDevice, stride: int) -> None:
        super().__init__(device, None, 0, 0)
        self.stride, self.width = stride, stride  # `width` is the stride at which there is one row per frame
        self.pieces: list[tuple[int, int, Tensor]] = [(0, stride, np.zeros((1, stride)))]

    def __del__(self) -> None:
        pass


class SymbolicDevice(ReferenceDevice):
    """Work on parameters alone is done at once, in numpy. `rows` is a tensor [1] with the present number of rows."""

    def __init__(self, graph: Builder) -> None:
        super().__init__("onnx")
        self.graph, self.rows = graph, ""

    def empty(self, rows: int, cols: int) -> Matrix:
        return super().empty(rows, cols) if rows < ROWS else Matrix(_Pieces(self, cols), 0, rows, cols, cols)

    def holding(self, tensor: Tensor, cols: int) -> Matrix:
        self.write(matrix := self.empty(ROWS, cols), tensor)
        return matrix

    def value(self, matrix: Matrix) -> str:
        """The matrix as a tensor [rows, cols]."""
        return self._full(self._reshaped_for(matrix), self.read(matrix), matrix.cols)

    def read(self, matrix: Matrix) -> Tensor:
        if not isinstance(matrix.buffer, _Pieces):
            return matrix.numpy()
        columns = self._reshaped_for(matrix)
        pieces = self._cut(columns, matrix.offset, matrix.offset + matrix.cols)
        if all(isinstance(tensor, np.ndarray) for *_, tensor in pieces):
            return np.hstack([tensor for *_, tensor in pieces])
        return self.graph.joined([self._full(columns, tensor, width) for _, width, tensor in pieces], 1)

    def write(self, matrix: Matrix, tensor: Tensor) -> None:
        if not isinstance(matrix.buffer, _Pieces):
            raise ConfigError("it combines rows of its input")
        columns, end = self._reshaped_for(matrix), matrix.offset + matrix.cols
        before, after = self._cut(columns, 0, matrix.offset), self._cut(columns, end, columns.stride)
        columns.pieces = [*before, (matrix.offset, matrix.cols, tensor), *after]

    def _reshaped_for(self, matrix: Matrix) -> _Pieces:
        """The buffer, after changing it to rows as long as this view's: for `x.blocks(4)`, [n, 12] becomes [3 n, 4]."""
        columns: Any = matrix.buffer
        if matrix.rows % ROWS or matrix.offset + matrix.cols > matrix.stride:
            raise ConfigError("it takes some rows of its input apart from the others")
        if matrix.stride != columns.stride:
            whole = self.read(Matrix(columns, 0, ROWS, columns.stride, columns.stride))
            if isinstance(whole, np.ndarray) and not whole.any():
                whole = np.zeros((1, matrix.stride))
            else:
                whole = self.graph("Reshape", self._full(columns, whole, columns.stride), [-1, matrix.stride])
            columns.stride, columns.pieces = matrix.stride, [(0, matrix.stride, whole)]
        return columns

    def _cut(self, columns: _Pieces, first: int, end: int) -> list[tuple[int, int, Tensor]]:
        pieces = []
        for start, width, tensor in columns.pieces:
            low, high = max(first - start, 0), min(end - start, width)
            if low < high:
                if high - low < width:
                    is_array = isinstance(tensor, np.ndarray)
                    tensor = tensor[:, low:high] if is_array else self.graph("Slice", tensor, [low], [high], [1])
                pieces.append((start + low, high - low, tensor))
        return pieces

    def _full(self, columns: _Pieces, tensor: Tensor, width: int) -> str:
        if isinstance(tensor, str):
            return tensor
        rows = self.graph("Div", self.graph("Mul", self.rows, columns.width), columns.stride)
        return self.graph("Expand", tensor, self.graph("Concat", rows, [width], axis=0))

    def upload(self, matrix: Matrix, array: np.ndarray) -> None:
        _require_known(matrix)
        super().upload(matrix, array)

    def download(self, matrix: Matrix, array: np.ndarray) -> None:
        _require_known(matrix)
        super().download(matrix, array)

    def launch(self, trace: Trace, operands: list[Any], rows: int, cols: int) -> None:
        if rows < ROWS:
            super().launch(trace, operands, rows, cols)
            return
        loads = {n: self.read(operands[n]) if isinstance(operands[n], Matrix) else operands[n] for n in trace.reads}
        targets = [operands[result.operand] for result in trace.results]
        if any(result.summed for result in trace.results):
            raise ConfigError("its kernel sums over rows")
        kernel = _OnnxKernel(self.graph, trace, loads, cols)
        if any(isinstance(load, str) for load in loads.values()):
            values: list[Tensor] = [kernel.result(each.value, t.cols) for each, t in zip(trace.results, targets)]
        else:
            kernel.require_exportable()
            values = self._launch_on_one_row(trace, operands, loads, cols)
        for target, value in zip(targets, values):
            self.write(target, value)

    def _launch_on_one_row(
        self, trace: Trace, operands: list[Any], loads: dict[int, Tensor], cols: int
    ) -> list[Tensor]:
        """Where a kernel reads only what is known already, one row stands for all."""
        known = list(operands)
        for number, operand in enumerate(operands):
            if isinstance(operand, Matrix):
                known[number] = self.matrix(loads[number]) if number in loads else self.empty(1, operand.cols)
        super().launch(trace, known, 1, cols)
        return [known[result.operand].numpy() for result in trace.results]

    def multiply(self, product: Product) -> None:
        if not any(isinstance(matrix.buffer, _Pieces) for matrix in product[:3]):
            super().multiply(product)
            return
        if product.transpose_a or isinstance(product.b.buffer, _Pieces):
            raise ConfigError("it multiplies rows of its input by one another")
        for part in product.unrolled():
            weights = part.alpha * (part.b.numpy().T if part.transpose_b else part.b.numpy())
            result = self.graph("MatMul", self.value(part.a), weights)
            addend = self.read(part.addend) if part.addend else np.zeros(1)
            if isinstance(addend, str) or addend.any():
                result = self.graph("Add", result, self.graph.scaled(addend, part.beta))
            self.write(part.c, result)

    def gather(self, out: Matrix, source: Matrix, selection: Selection, axis: int, scale: float, add: bool) -> None:
        if not isinstance(source.buffer, _Pieces):
            _require_known(out)
            super().gather(out, source, selection, axis, scale, add)
            return
        if axis == 0:
            raise ConfigError("it moves rows of its input")
        graph, counts = self.graph, np.diff(selection.starts)
        table = np.full((selection.targets, counts.max()), source.cols)  # the extra column is zero
        table[np.arange(counts.max()) < counts[:, None]] = selection.indices
        padded = graph("Pad", self.value(source), [0, 0, 0, 1])
        sums = graph.scaled(graph("ReduceSum", graph("Gather", padded, table, axis=1), [2], keepdims=0), scale)
        self.write(out, graph("Add", sums, self.read(out)) if add else sums)


def _require_known(matrix: Matrix) -> None:
    if isinstance(matrix.buffer, _Pieces):
        raise ConfigError("it passes its rows through numpy")


class _OnnxKernel:
    """A trace as ONNX operators."""

    def __init__(self, graph: Builder, trace: Trace, loads: dict[int, Tensor], cols: int) -> None:
        self._graph, self._code, self._loads, self._cols = graph, trace.code, loads, cols
        self._values: dict[int, Tensor] = {}
        self._like = next((load for load in loads.values() if isinstance(load, str)), "")

    def require_exportable(self) -> None:
        if any(step.op in ("row", "uniform") for step in self._code):
            raise ConfigError("its kernel uses random numbers or the number of the row")

    def result(self, number: int, width: int) -> str:
        """A tensor [rows, width], whatever the result depends on."""
        self.require_exportable()
        graph, value = self._graph, self._value(number)
        if self._has_rows(number) and (self._code[number].varies or width == 1):
            return value
        return graph("Expand", value, graph("Concat", graph("Shape", self._like, end=1), [width], axis=0))

    def _has_rows(self, number: int) -> bool:
        needed = {number}
        for earlier in range(number, -1, -1):
            needed.update(self._code[earlier].args if earlier in needed else ())
        return any(self._code[n].op == "load" and isinstance(self._loads[self._code[n].constant], str) for n in needed)

    def _value(self, number: int) -> Tensor:
        if number not in self._values:
            self._values[number] = self._written(self._code[number])
        return self._values[number]

    def _is(self, number: int, constant: float) -> bool:
        if self._code[number].op not in ("load", "constant"):
            return False
        value = self._value(number)
        return not isinstance(value, str) and np.size(value) == 1 and bool(value == constant)

    def _written(self, step: Instruction) -> Tensor:
        graph, op, args = self._graph, step.op, step.args
        if op == "constant":
            return step.constant
        if op == "load":
            return self._loads[step.constant]
        if op == "column":
            return np.arange(self._cols, dtype=float)[None]
        if op == "multiply" and self._is(args[1], 1):
            return self._value(args[0])
        if op == "divide" and (argument := self._sigmoid_of(step)) is not None:
            return graph("Sigmoid", self._value(argument))
        if op == "where":
            return self._choice(*args)
        values = list(map(self._value, args))
        if op in ("row_sum", "row_max"):
            row = values[0] if self._code[args[0]].varies else graph("Mul", values[0], np.ones((1, self._cols)))
            return graph("ReduceSum", row, [1]) if op == "row_sum" else graph("ReduceMax", row, axes=[1])
        if op in _COMPARISONS:
            return graph("Cast", graph(_COMPARISONS[op], *values), to=FLOAT)
        return graph(_OPS[op], *values)

    def _choice(self, condition: int, if_true: int, if_false: int) -> str:
        """where(a < b, b, a) is a maximum, for which runtimes have faster operators."""
        graph, test = self._graph, self._code[condition]
        if test.op != "less" or test.args != (if_false, if_true):
            is_true = graph("Not", graph("Equal", self._value(condition), 0.0))
            return graph("Where", is_true, self._value(if_true), self._value(if_false))
        if self._is(if_true, 0):
            return graph("Relu", self._value(if_false))
        return graph("Max", self._value(if_true), self._value(if_false))

    def _sigmoid_of(self, step: Instruction) -> int | None:
        """x, if this is 1 / (1 + exp(-x))."""
        for op in ("divide", "add"):
            if step.op != op or not self._is(step.args[0], 1):
                return None
            step = self._code[step.args[1]]
        inner = self._code[step.args[0]] if step.op == "exp" else step
        return inner.args[0] if step.op == "exp" and inner.op == "negative" else None
