"""Kaldi's three compressed matrices, decoded with Kaldi's roundings.

All start with (minimum, range, rows, columns). CM2 and CM3 hold 16-bit and 8-bit steps across that range, by rows.
CM holds four 16-bit quantiles for each column, and then a byte for each value, by columns.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

TOKENS = ("CM", "CM2", "CM3")

# A CM byte lies in one of three pieces: 0-64, 64-192 and 192-255 span neighbouring quantiles.
_PIECE = np.searchsorted([64, 192], np.arange(256))
_STEPS = (np.arange(256) - np.array([0, 64, 192])[_PIECE]).astype(np.float32)
_STEP_SIZE = 1 / np.array([64, 128, 63])[_PIECE]


def data_size(token: str, rows: int, cols: int) -> int:
    return {"CM": (8 + rows) * cols, "CM2": 2 * rows * cols, "CM3": rows * cols}[token]


@np.errstate(all="ignore")  # a damaged header gives NaN, which the caller reports
def decompress(
    token: str, minimum: float, span: float, rows: int, cols: int, data: NDArray[np.uint8]
) -> NDArray[np.float32]:
    if token == "CM":
        step = np.float32(span) * np.float32(1 / 65535)
        quantiles = np.float32(minimum) + step * data[: 8 * cols].view("<u2").reshape(cols, 4)
        return _by_quantiles(quantiles, data[8 * cols :].reshape(cols, rows).T)
    codes, top = (data.view("<u2"), 65535) if token == "CM2" else (data, 255)
    values = codes.reshape(rows, cols) * np.float32(span * (1 / top))
    values += np.float32(minimum)
    return values


def _by_quantiles(quantiles: NDArray[np.float32], codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    rows, cols = codes.shape
    if rows > 256:  # cheaper to decode each byte once per column, and look the values up
        table = _by_quantiles(quantiles, np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None], (256, cols)))
        return table.T.take(np.add(codes, 256 * np.arange(cols), order="C"))
    places = np.ascontiguousarray(codes, np.intp)
    lower = _PIECE.take(places) + 4 * np.arange(cols)
    low, high = quantiles.take(lower), quantiles.take(lower + 1)
    return (low + (high - low) * _STEPS.take(places) * _STEP_SIZE.take(places)).astype(np.float32)
