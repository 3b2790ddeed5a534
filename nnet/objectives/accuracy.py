"""How often an output's largest value is at the class of the target."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnet.devices import Expr, Matrix, column, equal, kernel, row_max, where
from nnet.formats.sparse import SparseMatrix
from nnet.objectives.base import Score
from nnet.objectives.targets import TargetRows, live_rows


@dataclass(frozen=True)
class Accuracy:
    """For each class: the weight of its frames that were predicted, and that of all its frames."""

    correct: np.ndarray
    weights: np.ndarray

    @property
    def score(self) -> Score:
        return Score(float(self.correct.sum()), float(self.weights.sum()))

    def __add__(self, other: Accuracy) -> Accuracy:
        return Accuracy(self.correct + other.correct, self.weights + other.weights)


@kernel
def _first_largest(y: Expr, cols: Expr) -> Expr:
    return -row_max(-where(equal(y, row_max(y)), column(), cols))


def predictions(y: Matrix) -> Matrix:
    """A column with the place of each row's largest value."""
    best = y.device.empty(y.rows, 1)
    _first_largest(y, y.cols, out=best)
    return best


def names_classes(targets: TargetRows, classes: int) -> bool:
    """Whether the targets are over an output's columns. Those of a user's function need not be."""
    if isinstance(targets, SparseMatrix):
        return bool(((targets.columns >= 0) & (targets.columns < classes)).all())
    return bool(targets.shape[1] == classes)


def accuracy(predicted: np.ndarray, targets: TargetRows, classes: int) -> Accuracy:
    """A frame's class is its largest target, and its weight is the sum of its targets."""
    if isinstance(targets, np.ndarray):
        wanted, weights = targets.argmax(axis=1), targets.sum(axis=1, dtype=np.float64)
    else:
        rows, live = targets.row_numbers, live_rows(targets)
        largest_first = np.lexsort((targets.columns, -targets.values, rows))
        wanted = np.zeros(len(targets), np.intp)
        wanted[live] = targets.columns[largest_first[targets.starts[:-1][live]]]
        weights = np.bincount(rows, targets.values, len(targets))
    correct = weights * (wanted == predicted.ravel())
    return Accuracy(np.bincount(wanted, correct, classes), np.bincount(wanted, weights, classes))
