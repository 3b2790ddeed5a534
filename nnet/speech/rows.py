"""Matrices that are viewed, grown or filtered in place, so that a long recording's rows are never held twice."""

from __future__ import annotations

import numpy as np

_BLOCK = 1 << 13  # rows


def overlapping_rows(signal: np.ndarray, width: int, step: int) -> np.ndarray:
    """A view of a contiguous vector, with a row of `width` numbers from every `step`-th, while they fit.

    It is what numpy's sliding_window_view gives, for a fraction of the overhead, which a stream pays at every push.
    """
    count = max((len(signal) - width) // step + 1, 0)
    return np.ndarray((count, width), signal.dtype, signal, strides=(step * signal.itemsize, signal.itemsize))


def append_rows(matrix: np.ndarray, rows: np.ndarray) -> None:
    """Grow a matrix in place, so that it is never in memory twice. There must be no view of it."""
    start = len(matrix)
    matrix.resize((start + len(rows), matrix.shape[1]), refcheck=False)
    matrix[start:] = rows


def keep_rows(matrix: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """`matrix[kept]` for a boolean mask, made by moving those rows to the front of the matrix."""
    count = 0
    for start in range(0, len(matrix), _BLOCK):
        rows = matrix[start : start + _BLOCK][kept[start : start + _BLOCK]]
        matrix[count : count + len(rows)] = rows
        count += len(rows)
    return matrix[:count]
