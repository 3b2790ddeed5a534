"""Matrices to try a device's commands on."""

import numpy as np

from nnet.devices import get_device
from nnet.devices.kernels.storage import FLOAT32

REFERENCE = get_device("reference")


def strided(device, values, storage_type=FLOAT32):
    """The values as a view in the middle of a matrix of NaNs."""
    rows, cols = values.shape
    whole = device.empty_as(storage_type, rows + 2, cols + 5)
    whole.set(np.full(whole.shape, np.nan))
    view = whole[1:-1, 2:-3]
    view.set(values)
    return view


def draw(seed, *shapes):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(np.float32).astype(float) for shape in shapes]
