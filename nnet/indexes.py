"""Which frame each row of a matrix holds.

Kaldi labels a row with (n, t, x): sequence, time and an extra index that is nearly always 0. Here every sequence
of a batch has the same (t, x) labels, so plans are made for one sequence, on *keys* that pack (t, x) into an
int64. Keys sort by t and then x, and `key + pack(dt, dx)` is an offset. In a matrix of N sequences, the key at
position p owns rows p*N to p*N + N - 1. So with two sequences, the keys `frames(0, 4, 3)` label four rows, whose
(n, t) are (0, 0), (1, 0), (0, 3) and (1, 3).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Keys = NDArray[np.int64]
Positions = NDArray[np.int64]  # places in an array of keys; -1 for none
Mask = NDArray[np.bool_]

X_BITS = 16
BLANK = -(1 << 62)  # the key of a padding row

_HALF_X_RANGE = 1 << (X_BITS - 1)
_TALL = 64  # rows for each column of a table; with more, it pays to search for each column as a run


def pack(t: ArrayLike, x: ArrayLike = 0) -> Keys:
    return (np.asarray(t, np.int64) << X_BITS) + np.asarray(x, np.int64)


def frames(start: int, stop: int, step: int = 1) -> Keys:
    """The keys of `range(start, stop, step)` at x = 0."""
    return pack(np.arange(start, stop, step))


def time_of(keys: Keys) -> Keys:
    """x may be negative, so a key is rounded to the nearest time, not down."""
    return (keys + _HALF_X_RANGE) >> X_BITS


def x_of(keys: Keys) -> Keys:
    return keys - (time_of(keys) << X_BITS)


def distinct(keys: Keys) -> Keys:
    """The keys, sorted and without repeats. A stable sort is quick on sorted runs, as in a table of `needs`."""
    ordered = keys.flatten("F")
    ordered.sort(kind="stable")
    keep = np.empty(len(ordered), bool)
    keep[:1] = True
    keep[1:] = ordered[1:] != ordered[:-1]
    return ordered[keep]


def all_true(mask: Mask) -> bool:
    """As `mask.all()`, which takes several times as long on the few keys of an utterance."""
    return bool(np.count_nonzero(mask) == mask.size)


def is_increasing(keys: Keys) -> bool:
    return all_true(keys[1:] > keys[:-1])


def run_start(rows: Keys, keys: Keys) -> int | None:
    """Where `keys` start in `rows`, if they are a slice of it, as they nearly always are.

    That takes one search, and not one for each key. It may miss the slice if `rows` are not sorted.
    """
    if keys is rows or not len(keys):
        return 0
    start = int(rows.searchsorted(keys[0]))
    return start if rows[start : start + len(keys)].tobytes() == keys.tobytes() else None


def find(ordered: Keys, keys: Keys) -> Positions:
    """Where each of `keys` is in the sorted array `ordered`, or -1. The result has the shape of `keys`."""
    if not len(ordered):
        return np.full(keys.shape, -1)
    if keys.ndim == 2 and 0 < keys.shape[1] < len(keys) // _TALL:  # such as a TDNN's inputs, with a column an offset
        return np.stack([find(ordered, column) for column in keys.T]).T
    if keys.ndim == 1 and (start := run_start(ordered, keys)) is not None:
        return np.arange(start, start + len(keys))
    places = np.minimum(ordered.searchsorted(keys), len(ordered) - 1)
    return np.where(ordered[places] == keys, places, -1)


def locate(rows: Keys, keys: Keys) -> Positions:
    """Like `find`, for `rows` in any order. A blank is never found."""
    order = np.argsort(rows, kind="stable")
    places = np.append(order, -1)[find(rows[order], keys)]  # the extra entry takes -1 to -1
    return np.where(keys == BLANK, -1, places)


def widen(positions: Positions, sequences: int) -> Positions:
    """The matrix rows of these positions in a batch: for two sequences, [3, -1] gives [6, 7, -1, -1]."""
    rows = positions[:, None] * sequences + np.arange(sequences)
    return np.where(positions[:, None] < 0, -1, rows).ravel()


class Indexes(NamedTuple):
    """The labels of a matrix's rows: `keys` in row order, each repeated for every sequence."""

    keys: Keys
    sequences: int = 1

    @property
    def rows(self) -> int:
        return len(self.keys) * self.sequences

    @property
    def t(self) -> Keys:
        """The time of every row."""
        return np.repeat(time_of(self.keys), self.sequences)

    @property
    def n(self) -> Keys:
        """The sequence of every row."""
        return np.tile(np.arange(self.sequences), len(self.keys))
