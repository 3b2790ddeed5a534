"""Kaldi's two objectives, which training maximises, and accuracy.

linear: sum(targets * y), weighted by sum(targets). After a log-softmax, that is the log-likelihood.
quadratic: -0.5 * sum((targets - y)^2), weighted by the number of rows.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnet.devices import Device, Expr, Matrix, column, equal, kernel, row_max, total, where
from nnet.formats.sparse import SparseMatrix

_MOST_PAIRS = 8


@dataclass(frozen=True)
class Score:
    """A sum over frames, and their weight."""

    total: float = 0.0
    weight: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.weight if self.weight else float("nan")

    def __add__(self, other: Score) -> Score:
        return Score(self.total + other.total, self.weight + other.weight)


@kernel
def _terms(y: Expr, quadratic: bool, *targets: Expr) -> tuple[Expr, Expr]:
    """The objective and its derivative in one pass. The targets are a matrix, or columns of labels and weights."""
    spread = [where(equal(column(), label), weight, 0) for label, weight in zip(targets[::2], targets[1::2])]
    wanted = sum(spread[1:], spread[0]) if spread else targets[0]
    if quadratic:
        return total(-0.5 * (wanted - y) * (wanted - y)), wanted - y
    return total(wanted * y), wanted


@kernel
def _first_largest(y: Expr, cols: Expr) -> Expr:
    return -row_max(-where(equal(y, row_max(y)), column(), cols))


def _on_device(targets: np.ndarray | SparseMatrix, device: Device) -> list[Matrix]:
    """Targets with a few labels in a row travel as (label, weight) pairs."""
    if isinstance(targets, np.ndarray):
        return [device.matrix(targets)]
    rows, longest = targets.row_numbers, max(1, int(np.diff(targets.starts).max()))
    if longest > _MOST_PAIRS:
        return [device.matrix(targets.to_dense())]
    places = np.arange(len(rows)) - targets.starts[rows]
    pairs = np.zeros((len(targets), longest, 2), np.float32)
    pairs[rows, places, 0], pairs[rows, places, 1] = targets.columns, targets.values
    return device.matrix(pairs.reshape(len(targets), -1)).split(2 * longest)


def objective(kind: str, y: Matrix, targets: np.ndarray | SparseMatrix, value: Matrix, dy: Matrix | None) -> float:
    """Fill the 1 x 1 `value` and its derivative `dy`, and return the weight. It does not wait for the device."""
    _terms(y, kind == "quadratic", *_on_device(targets, y.device), out=(value, dy))
    if kind == "quadratic":
        return float(y.rows)
    return float((targets if isinstance(targets, np.ndarray) else targets.values).sum(dtype=np.float64))


def predictions(y: Matrix) -> Matrix:
    """A column with the place of each row's largest value."""
    best = y.device.empty(y.rows, 1)
    _first_largest(y, y.cols, out=best)
    return best


def class_weights(predicted: np.ndarray, targets: np.ndarray | SparseMatrix) -> np.ndarray:
    """Two rows: for each class, the weight of its frames that were predicted, and of all its frames.

    A frame's class is its largest target, and its weight is the sum of its targets.
    """
    if isinstance(targets, np.ndarray):
        classes, weights = targets.argmax(axis=1), targets.sum(axis=1, dtype=np.float64)
    else:
        rows, filled = targets.row_numbers, np.diff(targets.starts) > 0
        largest_first = np.lexsort((targets.columns, -targets.values, rows))
        classes = np.zeros(len(targets), np.intp)
        classes[filled] = targets.columns[largest_first[targets.starts[:-1][filled]]]
        weights = np.bincount(rows, targets.values, len(targets))
    right = weights * (classes == predicted.ravel())
    return np.array([np.bincount(classes, each, targets.shape[1]) for each in (right, weights)])
