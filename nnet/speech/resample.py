"""Kaldi's resampler: a sinc filter under a Hann window, which cuts off at 99% of the lower Nyquist frequency.

Output j, at time t = j / new_rate, is the sum over i of x[i] * h(i / rate - t) / rate. The weights repeat every
1 / gcd(rate, new_rate) seconds. So the signal is cut into rows that are a whole number of such periods long, and all
rows are multiplied by the same banded matrix, of which only tiles along the band are kept.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nnet.integers import ceil_div
from nnet.speech.audio import checked_rate

_ZEROS = 6  # of the sinc, on each side
_TILE = 64  # outputs


class _Tile(NamedTuple):
    inputs: slice  # of a row, with its margins
    outputs: slice
    weights: np.ndarray


class _Filter(NamedTuple):
    row_in: int  # samples in a row
    row_out: int
    margin: int  # inputs that the filter reaches on either side
    tiles: list[_Tile]


def _response(delay: np.ndarray, cutoff: float) -> np.ndarray:
    """h at these delays in seconds. It is rounded where Kaldi's is, which shows in what leaks past the cutoff."""
    phase = 2 * cutoff * delay.astype(np.float32).astype(np.float64)  # the sinc is 0 at whole numbers
    window = np.where(abs(phase) < _ZEROS, 0.5 + 0.5 * np.cos(np.pi * phase / _ZEROS), 0)
    return window.astype(np.float32) * (2 * cutoff * np.sinc(phase)).astype(np.float32)


@lru_cache(maxsize=8)
def _design(rate: int, new_rate: int) -> _Filter:
    cutoff = float(np.float32(0.99 * 0.5 * min(rate, new_rate)))
    margin = math.ceil(_ZEROS / (2 * cutoff) * rate)
    period_in, period_out = rate // math.gcd(rate, new_rate), new_rate // math.gcd(rate, new_rate)
    periods = max(_TILE // period_out, 1)
    row_in, row_out = periods * period_in, periods * period_out
    tiles = []
    for first in range(0, row_out, _TILE):
        outputs = np.arange(first, min(first + _TILE, row_out))
        inputs = np.arange(first * rate // new_rate - margin, outputs[-1] * rate // new_rate + margin + 1)
        weights = _response(inputs[:, None] / rate - outputs / new_rate, cutoff) / rate
        reads = slice(inputs[0] + margin, inputs[-1] + margin + 1)
        tiles.append(_Tile(reads, slice(first, first + len(outputs)), weights))
    return _Filter(row_in, row_out, margin, tiles)


class Resampler:
    """Takes a signal in pieces of any length. There is silence before and after it."""

    def __init__(self, rate: int, new_rate: int) -> None:
        self._filter = _design(checked_rate(rate), checked_rate(new_rate))
        self._samples = np.zeros(self._filter.margin, np.float32)  # from the margin before the unfinished row
        self._given = 0  # outputs of that row that were already returned

    def push(self, samples: np.ndarray, last: bool = False) -> np.ndarray:
        """The outputs that these samples complete; all the rest, if they are the `last`."""
        row_in, row_out, margin, tiles = self._filter
        samples = np.concatenate([self._samples, samples], dtype=np.float32)
        usable = len(samples) - margin if last else len(samples) - 2 * margin
        count = ceil_div(usable * row_out, row_in)
        if count <= self._given:
            self._samples = samples
            return samples[:0]
        num_rows = ceil_div(count, row_out)
        padded = np.zeros(max(num_rows * row_in + 2 * margin, len(samples)), np.float32)
        padded[: len(samples)] = samples
        rows = sliding_window_view(padded, row_in + 2 * margin)[::row_in][:num_rows]
        result = np.empty((num_rows, row_out), np.float32)
        for tile in tiles:
            result[:, tile.outputs] = np.ascontiguousarray(rows[:, tile.inputs]) @ tile.weights
        new = result.ravel()[self._given : count]
        finished_rows, self._given = divmod(count, row_out)
        self._samples = samples[finished_rows * row_in :].copy()
        return new


def resample(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    if rate == new_rate:
        return np.asarray(samples, np.float32)
    return Resampler(rate, new_rate).push(samples, last=True)
