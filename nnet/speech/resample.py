"""Kaldi's resampler: a sinc filter under a Hann window.

Output j, at time t = j / new_rate, is the sum over i of x[i] * h(i / rate - t) / rate. The weights repeat with a period
of 1 / gcd(rate, new_rate) seconds, so each of a period's outputs has one short filter, which serves all periods.

After upsampling, the top of the band holds nothing but leakage and rounding, of which features take the logarithm.
So the rounding here follows Kaldi's (with OpenBLAS), step by step.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nnet.integers import ceil_div
from nnet.speech.audio.samples import checked_rate
from nnet.speech.forks import fork_waits
from nnet.speech.rows import overlapping_rows

# Where the filter cuts off, as a share of the lower Nyquist frequency.
OFFLINE_BANDWIDTH = 0.99  # in compute-mfcc-feats
ONLINE_BANDWIDTH = 1.0  # in Kaldi's online decoders, and so in Vosk
_BLOCK = 1 << 17  # products that are formed at once, few enough to stay in the cache


class _Filters(NamedTuple):
    period_in: int  # samples in a period
    period_out: int
    margin: int  # inputs that a filter reaches on either side
    taps: np.ndarray  # [period_out, taps]: the inputs that each output reads, counted from the margin before the period
    weights: np.ndarray  # of the same shape


def windowed_sinc(delay: np.ndarray, cutoff: float, zeros: int) -> np.ndarray:
    """h at these delays in seconds, for a cutoff in Hz. The window spans `zeros` zeros of the sinc on each side."""
    phase = 2 * cutoff * delay.astype(np.float32).astype(np.float64)  # the sinc is 0 at whole numbers
    window = np.where(abs(phase) < zeros, 0.5 + 0.5 * np.cos(np.pi * phase / zeros), 0)
    return window.astype(np.float32) * (2 * cutoff * np.sinc(phase)).astype(np.float32)


@lru_cache(maxsize=8)
def _design(rate: int, new_rate: int, cutoff: float, zeros: int) -> _Filters:
    margin = math.ceil(zeros * rate / (2 * cutoff))
    periods_per_second = math.gcd(rate, new_rate)
    outputs = np.arange(new_rate // periods_per_second)[:, None]
    inputs = outputs * rate // new_rate + np.arange(1 - margin, margin + 1)
    weights = windowed_sinc(inputs / rate - outputs / new_rate, cutoff, zeros) / rate
    return _Filters(rate // periods_per_second, len(outputs), margin, inputs + margin, weights)


class Resampler:
    """Takes a signal in pieces of any length. There is silence before and after it."""

    def __init__(self, rate: int, new_rate: int, bandwidth: float = OFFLINE_BANDWIDTH, zeros: int = 6) -> None:
        rate, new_rate = checked_rate(rate), checked_rate(new_rate)
        self._filters = _design(rate, new_rate, float(np.float32(bandwidth * min(rate, new_rate) / 2)), zeros)
        self._samples = np.zeros(self._filters.margin, np.float32)  # from the margin before the unfinished period
        self._given = 0  # outputs of that period that were already returned

    def push(self, samples: np.ndarray, last: bool = False) -> np.ndarray:
        """The outputs that these samples complete; all the rest, if they are the `last`."""
        period_in, period_out, margin = self._filters[:3]
        samples = np.concatenate([self._samples, samples], dtype=np.float32)
        usable = len(samples) - margin if last else len(samples) - 2 * margin
        count = ceil_div(usable * period_out, period_in)
        if count <= self._given:
            self._samples = samples
            return samples[:0]
        padded = np.zeros(ceil_div(count, period_out) * period_in + 2 * margin, np.float32)
        padded[: len(samples)] = samples
        new = self._filtered(overlapping_rows(padded, period_in + 2 * margin, period_in))[self._given : count]
        finished, self._given = divmod(count, period_out)
        self._samples = samples[finished * period_in :].copy()
        return new

    @fork_waits()
    def _filtered(self, periods: np.ndarray) -> np.ndarray:
        """The outputs of whole periods, each of which is a row with its margins."""
        filters = self._filters
        result = np.empty((len(periods), filters.period_out), np.float32)
        step = max(_BLOCK // filters.taps.size, 16)
        for start in range(0, len(periods), step):
            inputs = np.ascontiguousarray(periods[start : start + step].T)[filters.taps]  # [outputs, taps, periods]
            if filters.period_out > filters.period_in:
                inputs *= filters.weights[:, :, None]
                outputs = inputs.sum(axis=1, dtype=np.float64)
            else:  # the band is full, so rounding does not show, and a matrix product is faster
                outputs = (filters.weights[:, None, :] @ inputs)[:, 0]
            result[start : start + step] = outputs.T
        return result.ravel()


def resample(samples: np.ndarray, rate: int, new_rate: int, bandwidth: float = OFFLINE_BANDWIDTH) -> np.ndarray:
    if rate == new_rate:
        return np.asarray(samples, np.float32)
    return Resampler(rate, new_rate, bandwidth).push(samples, last=True)
