"""The `reference` device: numpy in float64. Every other device is judged by it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nnet.devices.arcs.semirings import LOG_PROBABILITIES
from nnet.devices.device import ArcSums, Device, Matrix, Product, narrowest_type
from nnet.devices.kernels.storage import BF16, FLOAT32, StorageType
from nnet.devices.kernels.trace import Instruction, Trace
from nnet.devices.precision import PRECISIONS, is_worth_rounding, rounded_factors, rounded_to_bf16
from nnet.devices.selection import Selection

# MurmurHash3's finaliser. Each round is h = (h ^ (h >> shift)) * factor.
HASH_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))

_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "negative": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "less": np.less,
    "less_equal": np.less_equal,
    "equal": np.equal,
    "where": np.where,
    "round_to_bf16": rounded_to_bf16,
}


def host_view(storage: np.ndarray, matrix: Matrix) -> np.ndarray:
    """A matrix of a device whose memory is a numpy array."""
    size = storage.itemsize
    return np.ndarray(matrix.shape, storage.dtype, storage, matrix.offset * size, (matrix.stride * size, size))


class _SharedBase:
    """The base of a shared array. While it lives, the memory does not go back to the pool."""

    def __init__(self, view: np.ndarray, matrix: Matrix) -> None:
        self.__array_interface__ = view.__array_interface__
        self._matrix = matrix


def shared_view(storage: np.ndarray, matrix: Matrix) -> np.ndarray:
    """A `host_view` that may outlive the matrix."""
    matrix.buffer.shared = True
    return np.asarray(_SharedBase(host_view(storage, matrix), matrix))


def _view(matrix: Matrix) -> np.ndarray:
    return host_view(matrix.buffer.storage, matrix)


def _store(matrix: Matrix, values: ArrayLike) -> None:
    _view(matrix)[...] = rounded_to_bf16(np.asarray(values, float)) if matrix.storage_type is BF16 else values


def _mix(h: np.ndarray) -> np.ndarray:
    for shift, factor in HASH_ROUNDS:
        h = (h ^ (h >> shift)) * np.uint32(factor)
    return h


def _uniform(seed: np.ndarray, rows: int, cols: int) -> np.ndarray:
    """A hash of the seed, the row and the column, so that every device draws the same numbers. 24 bits fit a float."""
    h = _mix(seed.astype(np.uint32))
    h = _mix(h + np.arange(rows, dtype=np.uint32)[:, None])
    h = _mix(h + np.arange(cols, dtype=np.uint32))
    return (h >> 8) / (1 << 24)


def _evaluate(step: Instruction, args: list[np.ndarray], operands: list[Any], rows: int, cols: int) -> ArrayLike:
    match step.op:
        case "constant":
            return step.constant
        case "load":
            operand = operands[step.constant]
            return _view(operand).copy() if isinstance(operand, Matrix) else operand
        case "row":
            return np.arange(rows)[:, None]
        case "column":
            return np.arange(cols)
        case "uniform":
            return _uniform(args[0], rows, cols)
        case "row_sum":
            return np.broadcast_to(args[0], (rows, cols)).sum(axis=1, keepdims=True)
        case "row_max":
            return args[0].max(axis=1, keepdims=True)
    return _FUNCTIONS[step.op](*args)


class ReferenceDevice(Device):
    dtype = np.float64
    precisions = (*PRECISIONS, "int16")
    storage_types = FLOAT32, BF16

    def allocate(self, size: int) -> np.ndarray:
        return np.empty(size)

    def empty(self, rows: int, cols: int) -> Matrix:
        matrix = super().empty(rows, cols)
        _view(matrix).fill(np.nan)  # so that reading before writing shows
        return matrix

    def floats_for(self, storage_type: StorageType, size: int) -> int:
        """Every number takes a float64 here. Its type says only how it is rounded."""
        return size

    def rounded(self, op: str, value: np.ndarray) -> np.ndarray:
        """The result of an operation, as it is kept. A subclass may model a coarser arithmetic."""
        return value

    def upload(self, matrix: Matrix, array: np.ndarray) -> None:
        _store(matrix, array)

    def share(self, matrix: Matrix) -> np.ndarray:
        return shared_view(matrix.buffer.storage, matrix)

    def download(self, matrix: Matrix, array: np.ndarray) -> None:
        array[...] = _view(matrix)

    @np.errstate(all="ignore")
    def launch(self, trace: Trace, operands: list[Any], rows: int, cols: int) -> None:
        values: list[np.ndarray] = []
        for step in trace.code:
            value = _evaluate(step, [values[arg] for arg in step.args], operands, rows, cols)
            values.append(self.rounded(step.op, np.atleast_2d(np.asarray(value, np.float64))))
        for result in trace.results:
            out, value = _view(operands[result.operand]), values[result.value]
            if result.summed:
                value = np.broadcast_to(value, (rows, out.shape[1])).sum(axis=0)
            _store(operands[result.operand], out + value if result.added else value)

    @np.errstate(all="ignore")
    def multiply(self, product: Product) -> None:
        for part in product.unrolled():
            a = self.rounded("multiply", _view(part.a))
            b = self.rounded("multiply", _view(part.b))
            left = a.T if part.transpose_a else a
            right = b.T if part.transpose_b else b
            if narrowest_type(product.a, product.b, product.c) is BF16:
                left, right = rounded_factors(left, right, "bf16")
            elif is_worth_rounding(product):
                left, right = rounded_factors(left, right, product.precision)
            value = part.alpha * (left @ right)
            _store(part.c, value if part.addend is None else value + part.beta * _view(part.addend))

    def gather(self, out: Matrix, source: Matrix, selection: Selection, axis: int, scale: float, add: bool) -> None:
        target, values = _view(out).swapaxes(0, axis), _view(source).swapaxes(0, axis)
        sums = np.zeros(target.shape)
        np.add.at(sums, selection.owners, values[selection.indices])
        _store(out, (target + scale * sums if add else scale * sums).swapaxes(0, axis))

    @np.errstate(all="ignore")
    def sum_arcs(self, sums: ArcSums) -> None:
        tables, semiring = sums.arcs.tables, sums.arcs.semiring
        sequences = np.arange(sums.sequences)
        in_logs = semiring is LOG_PROBABILITIES
        plus, times = (np.logaddexp, np.add) if in_logs else (np.add, np.multiply)
        targets = np.repeat(np.arange(sums.arcs.targets), np.diff(tables.starts))
        for frame in range(sums.out.rows):
            left, right = (_view(matrix)[frame].reshape(-1, len(sequences)) for matrix in (sums.left, sums.right))
            values = np.full((sums.arcs.targets, len(sequences)), semiring.zero)
            terms = times(tables.weights, times(left[tables.left, sequences], right[tables.right, sequences]))
            plus.at(values, targets, terms)
            if sums.totals is not None:
                rescale = _rescaled_logs if in_logs else _rescaled
                values, _view(sums.totals)[frame] = rescale(values, tables.shares[:, None], tables.leaks[:, None])
            _view(sums.out)[frame] = values.ravel()


def _rescaled(values: np.ndarray, shares: np.ndarray, leaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    totals = (values * shares).sum(axis=0)
    return np.where(totals == 0, 0, values / totals) + leaks, totals


def _rescaled_logs(values: np.ndarray, shares: np.ndarray, leaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    totals = (values + shares).max(axis=0)
    return np.maximum(np.where(totals == -np.inf, totals, values - totals), leaks), totals
