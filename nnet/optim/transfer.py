"""Many small matrices moved to the host in one transfer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from nnet.devices import Matrix, assign


def bundled(matrices: Sequence[Matrix]) -> Matrix:
    """One row that has the numbers of these matrices, which are on one device, end to end."""
    bundle = matrices[0].device.empty(1, sum(matrix.size for matrix in matrices))
    for start, matrix in zip(_starts(matrices), matrices):
        assign(bundle.columns(start, matrix.size).blocks(matrix.cols), matrix)
    return bundle


def unbundled(bundle: np.ndarray, matrices: Sequence[Matrix]) -> list[np.ndarray]:
    """Views of the host's copy of a bundle, with the shapes of these matrices."""
    values = bundle.ravel()
    return [values[start : start + each.size].reshape(each.shape) for start, each in zip(_starts(matrices), matrices)]


def fetch(matrices: Sequence[Matrix]) -> list[np.ndarray]:
    """Float64 copies of matrices that are on one device, with one wait for it."""
    return unbundled(bundled(matrices).numpy().astype(np.float64), matrices) if matrices else []


def _starts(matrices: Sequence[Matrix]) -> Iterator[int]:
    return accumulate((matrix.size for matrix in matrices), initial=0)
