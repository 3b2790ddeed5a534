"""Many small matrices moved between host and device in one transfer."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from nnet.devices import Device, Matrix, assign


def fetch(matrices: Sequence[Matrix]) -> list[np.ndarray]:
    """Float64 copies of matrices that are on one device, with one wait for it."""
    if not matrices:
        return []
    starts = [0, *accumulate(matrix.size for matrix in matrices)]
    bundle = matrices[0].device.empty(1, starts[-1])
    for start, matrix in zip(starts, matrices):
        assign(bundle.columns(start, matrix.size).blocks(matrix.cols), matrix)
    values = bundle.numpy()[0].astype(np.float64)
    return [values[start : start + matrix.size].reshape(matrix.shape) for start, matrix in zip(starts, matrices)]


def send(device: Device, arrays: Sequence[np.ndarray]) -> list[Matrix]:
    """The arrays as views of one new buffer on the device. None may be empty."""
    if not arrays:
        return []
    bundle = device.matrix(np.concatenate([array.ravel() for array in arrays]))
    starts = [0, *accumulate(array.size for array in arrays)]
    return [bundle.columns(start, array.size).blocks(array.shape[-1]) for start, array in zip(starts, arrays)]
