"""A network's output has a row for each frame of each sequence. A CPU wants the sequences side by side.

These selections work on whole frames: rows that hold `width` numbers for each sequence in turn. They take some
columns of each sequence, `columns[sequence, i]`, where -1 gives a 0. Their transposes put the numbers back.
"""

from __future__ import annotations

import numpy as np

from nnet.devices import Selection


def _places(columns: np.ndarray, width: int) -> np.ndarray:
    return np.where(columns < 0, -1, columns + width * np.arange(len(columns))[:, None])


def one_after_another(columns: np.ndarray, width: int) -> Selection:
    """All of the first sequence's numbers, then all of the second's."""
    return Selection.of(_places(columns, width).ravel(), len(columns) * width)


def side_by_side(columns: np.ndarray, width: int) -> Selection:
    """The first number of every sequence, then the second of every sequence."""
    return Selection.of(_places(columns, width).T.ravel(), len(columns) * width)
