"""How well each frame matches the signal one lag later: the normalised cross-correlation function (NCCF).

With v a frame and v_l the same span l samples later, it is v . v_l / sqrt(|v|^2 |v_l|^2 + ballast). The ballast draws
quiet frames towards 0. The NCCF is measured at whole lags, and interpolated to those of the search.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nnet.errors import ConfigError
from nnet.speech.pitch.options import RawPitchOptions
from nnet.speech.resample import windowed_sinc

_MOST_LAGS = 4096


class Correlations(NamedTuple):
    """Both are [frames, whole lags]."""

    products: np.ndarray  # v . v_l
    energies: np.ndarray  # |v|^2 |v_l|^2

    def nccf(self, ballast: np.ndarray | float) -> np.ndarray:
        root = np.sqrt(self.energies + ballast)
        return np.divide(self.products, root, out=np.zeros(root.shape, np.float32), where=root > 0)


class Lags:
    """The periods that the search chooses among, each `delta_pitch` longer than the one before."""

    def __init__(self, options: RawPitchOptions) -> None:
        self._options = options
        rate, lag, lags = options.resample_frequency, np.float32(1 / options.max_f0), []
        while lag <= np.float32(1 / options.min_f0):  # in float32, as Kaldi's rounding decides how many there are
            lags.append(lag)
            lag = np.float32(float(lag) * (1 + float(np.float32(options.delta_pitch))))
            if len(lags) > _MOST_LAGS:
                raise ConfigError(f"--min-f0, --max-f0 and --delta-pitch give more than {_MOST_LAGS} pitches")
        self.seconds = np.array(lags)
        reach = options.upsample_filter_width / (2 * rate)
        self._first = math.ceil(rate * (1 / options.max_f0 - reach))
        self._last = math.floor(rate * (1 / options.min_f0 + reach))
        if self._first < 0:
            raise ConfigError(f"--max-f0={options.max_f0:g} is too high for --resample-frequency={rate:g}")
        self.span = options.window_size + self._last  # samples that a frame reads
        delays = self.seconds[:, None].astype(np.float64) - np.arange(self._first, self._last + 1) / rate
        self.interpolation = windowed_sinc(delays, rate / 2, options.upsample_filter_width) / rate  # [lags, whole lags]

    def correlations(self, spans: np.ndarray) -> Correlations:
        """Of [frames, span] samples."""
        size, spans = self._options.window_size, spans.copy()
        if coefficient := self._options.preemphasis_coefficient:
            spans[:, 1:] -= coefficient * spans[:, :-1]
            spans[:, 0] *= 1 - coefficient
        spans -= spans[:, :size].mean(axis=1, keepdims=True)
        products = np.einsum("fls,fs->fl", sliding_window_view(spans, size, axis=1)[:, self._first :], spans[:, :size])
        squares_before = np.zeros((len(spans), self.span + 1))
        np.cumsum(np.square(spans), axis=1, dtype=np.float64, out=squares_before[:, 1:])
        squares = squares_before[:, size:] - squares_before[:, :-size]
        return Correlations(products, squares[:, :1] * squares[:, self._first :])
