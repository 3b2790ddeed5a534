"""Rows of different lengths, kept end to end in one array."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray


def offsets(counts: ArrayLike) -> NDArray[np.int64]:
    """Where rows of these lengths start, and then where the last one ends."""
    lengths = np.asarray(counts)
    starts = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(dtype=np.int64, out=starts[1:])
    return starts


def ranges(firsts: NDArray[np.int64], counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """`range(first, first + count)` for each pair, end to end."""
    starts = offsets(counts)
    return (firsts - starts[:-1]).repeat(counts) + np.arange(starts[-1])
