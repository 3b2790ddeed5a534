"""A small product with a known result, on which new code is tried before it is trusted."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nnet.devices.cpu.scheduling.tasks import Machine, Scratch, TaskQueue
from nnet.devices.device import Matrix, Product, Repeat
from nnet.devices.reference import host_view

_ROWS, _DEPTH, _COLS = 13, 71, 67  # more than a whole tile and a whole group of vectors, and a remainder of each
_TOLERANCE = 0.05  # of the largest result; rounding gives a fifth of that


def gives_right_result(
    machine: Machine, issue: Callable[[TaskQueue, Product], None], transpose_a: bool, transpose_b: bool
) -> bool:
    """The trial has a queue of its own, so it may run while commands wait or are recorded."""
    a, b, c = _scattered(_ROWS, _DEPTH), _scattered(_DEPTH, _COLS), _scattered(_ROWS, _COLS)
    result = _matrix(machine, c)
    factors = _matrix(machine, a.T if transpose_a else a), _matrix(machine, b.T if transpose_b else b)
    queue = TaskQueue(machine, Scratch(machine))
    issue(queue, Product(result, *factors, transpose_a, transpose_b, 0.5, result, 1.0, Repeat()))
    queue.flush()
    expected = 0.5 * np.einsum("ik,kj", a, b) + c  # which, unlike `@`, starts no threads of BLAS
    return bool(np.abs(_view(result) - expected).max() < _TOLERANCE * np.abs(expected).max())


def _scattered(rows: int, cols: int) -> np.ndarray:
    """Numbers from -1 to 1 in no order, without the time that it takes to import numpy.random."""
    return np.sin(np.arange(rows * cols) ** 2).reshape(rows, cols)


def _view(matrix: Matrix) -> np.ndarray:
    return host_view(matrix.buffer.storage.array, matrix)


def _matrix(machine: Machine, values: np.ndarray) -> Matrix:
    matrix = machine.empty(*values.shape)
    _view(matrix)[...] = values
    return matrix
