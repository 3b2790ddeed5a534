"""Kaldi's three compressed matrices, with Kaldi's roundings.

Each starts with (minimum, range, rows, columns). CM2 and CM3 then store the values row by row, as 16-bit and 8-bit
fractions of that range. CM stores four 16-bit quantiles for each column (0%, 25%, 75% and 100%), and then the values
column by column, each as a byte that interpolates between two of its column's quantiles.
"""

from __future__ import annotations

import struct

import numpy as np
from numpy.typing import NDArray

TOKENS = ("CM", "CM2", "CM3")

# The CM bytes 0-64, 64-192 and 192-255 are three linear pieces, each from one quantile to the next.
_FIRSTS, _WIDTHS = np.array([0, 64, 192]), np.array([64, 128, 63])
_PIECE = np.searchsorted(_FIRSTS[1:], np.arange(256))  # for each byte: its piece, its steps into it, and their size
_STEPS = (np.arange(256) - _FIRSTS[_PIECE]).astype(np.float32)
_STEP_SIZE = 1 / _WIDTHS[_PIECE]
_MIN_ROWS_FOR_TABLE = 64  # with this many rows, it is quicker to decode each column's 256 bytes once, as a table


def data_size(token: str, rows: int, cols: int) -> int:
    return {"CM": (8 + rows) * cols, "CM2": 2 * rows * cols, "CM3": rows * cols}[token]


@np.errstate(all="ignore")  # a damaged header gives NaN, which the caller reports
def decompress(
    token: str, minimum: float, span: float, rows: int, cols: int, data: NDArray[np.uint8]
) -> NDArray[np.float32]:
    if token == "CM":
        quantiles = _quantiles(minimum, span, data[: 8 * cols].view("<u2").reshape(cols, 4))
        return _by_quantiles(quantiles, data[8 * cols :].reshape(cols, rows).T)
    codes, top = (data.view("<u2"), 65535) if token == "CM2" else (data, 255)
    values = codes.reshape(rows, cols) * np.float32(span * (1 / top))
    values += np.float32(minimum)
    return values


def _quantiles(minimum: float, span: float, marks: NDArray[np.uint16]) -> NDArray[np.float32]:
    return np.float32(minimum) + np.float32(span) * np.float32(1 / 65535) * marks.astype(np.float32)


def _by_quantiles(quantiles: NDArray[np.float32], codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    rows, cols = codes.shape
    if rows >= _MIN_ROWS_FOR_TABLE:
        return _value_of_each_byte(quantiles).take(np.add(codes, 256 * np.arange(cols), order="C"))
    places = np.ascontiguousarray(codes, np.intp)
    lower = _PIECE.take(places) + 4 * np.arange(cols)
    low, high = quantiles.take(lower), quantiles.take(lower + 1)
    return (low + (high - low) * _STEPS.take(places) * _STEP_SIZE.take(places)).astype(np.float32)


def _value_of_each_byte(quantiles: NDArray[np.float32]) -> NDArray[np.float32]:
    """A table of [columns, 256], with Kaldi's bits. Only the last piece needs doubles: its width is no power of 2."""
    low, rise = quantiles[:, :3, None], np.diff(quantiles)[:, :, None]
    table = np.empty((len(quantiles), 256), np.float32)
    table[:, :65] = low[:, 0] + rise[:, 0] * (_STEPS[:65] / 64)
    table[:, 65:193] = low[:, 1] + rise[:, 1] * (_STEPS[65:193] / 128)
    table[:, 193:] = low[:, 2] + rise[:, 2] * _STEPS[193:] * _STEP_SIZE[193:]
    return table


def compress(matrix: NDArray[np.float32]) -> tuple[str, bytes]:
    """The token and the bytes that Kaldi's automatic method gives a finite, non-empty matrix."""
    rows, cols = matrix.shape
    minimum, maximum = matrix.min(), matrix.max()
    if maximum == minimum:
        maximum = np.float32(float(minimum) + (1 + abs(float(minimum))))
    span = maximum - minimum
    header = struct.pack("<ffii", minimum, span, rows, cols)

    def steps(values: NDArray[np.float32]) -> NDArray[np.int64]:
        return (((values - minimum) / span * np.float32(65535)).astype(float) + 0.499).astype(np.int64)

    if rows <= 8:
        return "CM2", header + steps(matrix).astype("<u2").tobytes()
    marks = steps(np.sort(matrix, axis=0)[[0, rows // 4, 3 * (rows // 4), -1]])
    # Kaldi makes the quantiles rise strictly, which is to say that marks[i] - i never falls.
    place = np.arange(4)[:, None]
    marks = np.minimum(np.maximum.accumulate(marks - place), 65532) + place
    quantiles = _quantiles(minimum, span, marks.astype(np.uint16))
    piece = (matrix >= quantiles[1]).astype(np.intp) + (matrix >= quantiles[2])
    low, high = np.take_along_axis(quantiles, piece, 0), np.take_along_axis(quantiles, piece + 1, 0)
    with np.errstate(all="ignore"):  # neighbouring quantiles can be equal as floats
        within = np.nan_to_num((matrix - low) / (high - low)).clip(0, 1) * _WIDTHS.astype(np.float32)[piece]
    codes = _FIRSTS[piece] + (within.astype(float) + 0.5).astype(np.intp)
    return "CM", header + marks.T.astype("<u2").tobytes() + codes.T.astype(np.uint8).tobytes()
