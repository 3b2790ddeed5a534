"""Mean and variance normalisation over a moving window: apply-cmvn-online and apply-cmvn-sliding.

Statistics are Kaldi's [2, dim + 1] matrix: the sums of the frames and then their count, above the sums of squares.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np

from nnet.errors import ConfigError, FormatError
from nnet.formats.io.files import read_matrix
from nnet.formats.tables.values import read_finite
from nnet.formats.text.config import to_ints
from nnet.options import Options, option
from nnet.speech.confs import read_options

_VARIANCE_FLOOR = 1e-20
_LARGEST_MOMENT = 1e30  # of a mean or a mean square; with more, normalised features could overflow a float32
_BLOCK = 1 << 13  # frames


class OnlineCmvnOptions(Options):
    cmn_window: int = option(600, "normalise by this many of the latest frames", at_least=1)
    speaker_frames: int = option(
        600, "until there are so many, add up to this many of the speaker's earlier ones", at_least=0
    )
    global_frames: int = option(200, "and then up to this many of the global statistics", at_least=0)
    norm_means: bool = option(True, "subtract the mean")
    norm_vars: bool = option(False, "divide by the standard deviation")
    skip_dims: str = option("", "columns to leave alone, such as 0:1")

    def check(self) -> None:
        if self.norm_vars and not self.norm_means:
            raise ConfigError("--norm-vars cannot go with --norm-means=false")


class OnlineCmvn:
    """The options and the global statistics, which streams share."""

    def __init__(self, conf: Path | None, stats_file: Path) -> None:
        self.options = read_options(OnlineCmvnOptions, conf)
        self.stats = read_finite(read_matrix, stats_file).astype(np.float64)
        if len(self.stats) != 2 or not abs(self.stats).max() < _LARGEST_MOMENT * self.stats[0, -1]:
            raise FormatError(f"{stats_file}: expected CMVN statistics: two finite rows, the first ending in a count")
        self.dim = self.stats.shape[1] - 1
        try:
            self.skipped = np.arange(self.dim)[to_ints(self.options.skip_dims)]
        except (ValueError, IndexError):
            cause = f"expected columns below {self.dim}"
            raise ConfigError(f"{conf}: --skip-dims={self.options.skip_dims}: {cause}") from None


class CmvnStream:
    """Normalises one utterance, in pieces of any length. `speaker` is the statistics of earlier utterances."""

    def __init__(self, cmvn: OnlineCmvn, speaker: np.ndarray | None = None) -> None:
        self._cmvn, self._options = cmvn, cmvn.options
        self._speaker = np.zeros_like(cmvn.stats) if speaker is None else speaker
        self._window = np.zeros((0, cmvn.dim))  # the latest frames
        self.speaker_stats = self._speaker.copy()  # with this utterance's frames added

    def push(self, feats: np.ndarray) -> np.ndarray:
        options = self._options
        if not len(feats) or not options.norm_means:
            return feats
        frames = np.concatenate([self._window, feats], dtype=np.float64)
        self._window = frames[-options.cmn_window :]
        new = frames[-len(feats) :]
        self.speaker_stats[0, :-1] += new.sum(axis=0)
        self.speaker_stats[0, -1] += len(new)
        self.speaker_stats[1, :-1] += np.square(new).sum(axis=0)

        mean = self._moment(frames, len(feats), 0)
        normalized = new - mean
        if options.norm_vars:
            variance = self._moment(np.square(frames), len(feats), 1) - np.square(mean)
            normalized /= np.sqrt(np.maximum(variance, _VARIANCE_FLOOR))
        normalized[:, self._cmvn.skipped] = new[:, self._cmvn.skipped]
        return normalized.astype(np.float32)

    def _moment(self, values: np.ndarray, num_new: int, row: int) -> np.ndarray:
        """The mean of `values` over the window that ends at each new frame. `row` is their row in statistics."""
        size, num_old = self._options.cmn_window, len(values) - num_new
        # Each new frame enters the sum, and once the window is full, the frame `size` before it leaves.
        changes = values[num_old:].copy()
        changes[0] += values[:num_old].sum(axis=0)
        if len(values) > size:
            changes[size - num_old :] -= values[: len(values) - size]
        sums = np.cumsum(changes, axis=0, out=changes)
        if num_old >= size:
            return sums / size
        counts = np.minimum(np.arange(num_old, len(values)) + 1.0, size)[:, None]
        speaker_frames = min(self._options.speaker_frames, self._speaker[0, -1])
        for stats, most in ((self._speaker, speaker_frames), (self._cmvn.stats, self._options.global_frames)):
            if most:
                borrowed = np.minimum(size - counts, most)
                sums += borrowed * (stats[row, :-1] / stats[0, -1])
                counts += borrowed
        return sums / counts


def subtract_sliding_mean(feats: np.ndarray, window: int) -> None:
    """In place, subtract the mean of the `window` frames around each, shifted to fit: `apply-cmvn-sliding --center`."""
    window = min(window, len(feats))
    size = max(_BLOCK, window)
    means = _sliding_means(feats, window, 0, size)
    for first in range(0, len(feats), size):
        next_means = _sliding_means(feats, window, first + size, size)  # while the frames that they read are unchanged
        feats[first : first + size] -= means
        means = next_means


def _sliding_means(feats: np.ndarray, window: int, first: int, count: int) -> np.ndarray:
    """For `count` frames from `first`, or as many as there are."""
    frames = np.arange(first, min(first + count, len(feats)))
    if not len(frames):
        return feats[:0]
    starts = np.clip(frames - window // 2, 0, len(feats) - window)
    totals = np.zeros((starts[-1] - starts[0] + window + 1, feats.shape[1]))
    np.cumsum(feats[starts[0] : starts[-1] + window], axis=0, dtype=np.float64, out=totals[1:])
    starts -= starts[0]
    return (totals[starts + window] - totals[starts]) / window
