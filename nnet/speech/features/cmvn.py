"""Mean and variance normalisation as apply-cmvn, apply-cmvn-online and apply-cmvn-sliding do it.

Statistics are Kaldi's [2, dim + 1] matrix: the sums of the frames and then their count, above the sums of squares.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np

from nnet.errors import ConfigError, FormatError, located
from nnet.formats.io.files import read_matrix
from nnet.formats.tables.values import read_finite
from nnet.formats.text.config import to_ints
from nnet.formats.text.settings import keywords_of, read_settings
from nnet.options import Options, option
from nnet.speech.confs import first_existing, relocated
from nnet.speech.rows import append_rows

_VARIANCE_FLOOR = 1e-20
_LARGEST_MOMENT = 1e30  # of a mean or a mean square; with more, normalised features could overflow a float32
_BLOCK = 1 << 13  # frames


class CmvnOptions(Options):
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


def read_cmvn_options(conf: Path | None) -> CmvnOptions:
    """An online_cmvn.conf, or a cmvn_opts, in which recipes write `--config=conf/online_cmvn.conf`."""
    if conf is None:
        return CmvnOptions()
    included, own = [], []
    for setting in read_settings(conf):
        if setting.name == "config" and setting.value:
            places = [relocated(Path(setting.value), folder) for folder in (conf.parent, conf.absolute().parent.parent)]
            with located(setting.place):
                included += read_settings(first_existing(*places) or places[0])
        else:
            own.append(setting)
    keywords = keywords_of([*included, *own], CmvnOptions)
    with located(str(conf)):
        return CmvnOptions(**keywords)


def statistics_of(feats: np.ndarray) -> np.ndarray:
    stats = np.zeros((2, feats.shape[1] + 1))
    stats[0, :-1], stats[0, -1] = feats.sum(axis=0, dtype=np.float64), len(feats)
    stats[1, :-1] = np.einsum("ij,ij->j", feats, feats, dtype=np.float64)
    return stats


class Cmvn:
    """The options of a normalisation, which streams share. This class itself is apply-cmvn, by whole utterances."""

    def __init__(self, conf: Path | None, dim: int) -> None:
        self.options, self.dim = read_cmvn_options(conf), dim
        try:
            self._skipped = np.arange(dim)[to_ints(self.options.skip_dims)]
        except (ValueError, IndexError):
            raise ConfigError(f"{conf}: --skip-dims={self.options.skip_dims}: expected columns below {dim}") from None

    def normalized(self, feats: np.ndarray, mean: np.ndarray, mean_square: np.ndarray | None) -> np.ndarray:
        """The variance is left alone unless there is a `mean_square`."""
        result = feats - mean
        if mean_square is not None:
            result /= np.sqrt(np.maximum(mean_square - np.square(mean), _VARIANCE_FLOOR))
        result[:, self._skipped] = feats[:, self._skipped]
        return result.astype(np.float32)


class OnlineCmvn(Cmvn):
    """By a window of the latest frames, which starts from global statistics."""

    def __init__(self, conf: Path | None, stats_file: Path) -> None:
        self.stats = read_finite(read_matrix, stats_file).astype(np.float64)
        if len(self.stats) != 2 or not abs(self.stats).max() < _LARGEST_MOMENT * self.stats[0, -1]:
            raise FormatError(f"{stats_file}: expected CMVN statistics: two finite rows, the first ending in a count")
        super().__init__(conf, self.stats.shape[1] - 1)


class UtteranceCmvnStream:
    """Holds an utterance's frames until its last. `speaker` is the statistics of the speaker's earlier utterances.

    If they are `complete`, they already count this utterance and those to come, as Kaldi's cmvn.scp does.
    """

    def __init__(self, cmvn: Cmvn, speaker: np.ndarray | None, complete: bool) -> None:
        self._cmvn, self._is_complete = cmvn, complete
        self._held = np.zeros((0, cmvn.dim), np.float32)
        self.speaker_stats = statistics_of(self._held) if speaker is None else speaker

    def push(self, feats: np.ndarray, last: bool) -> np.ndarray:
        if not self._is_complete:
            self.speaker_stats = self.speaker_stats + statistics_of(feats)
            append_rows(self._held, feats)
            feats = self._held if last else feats[:0]
        mean, mean_square = self.speaker_stats[:, :-1] / max(self.speaker_stats[0, -1], 1)
        for start in range(0, len(feats), _BLOCK):
            block = feats[start : start + _BLOCK]
            block[:] = self._cmvn.normalized(block, mean, mean_square if self._cmvn.options.norm_vars else None)
        return feats


class CmvnStream:
    """Online CMVN of one utterance, in pieces of any length. `speaker` is the statistics of earlier utterances."""

    def __init__(self, cmvn: OnlineCmvn, speaker: np.ndarray | None = None) -> None:
        self._cmvn, self._options = cmvn, cmvn.options
        self._speaker = np.zeros_like(cmvn.stats) if speaker is None else speaker
        self._window = np.zeros((0, cmvn.dim))  # the latest frames
        self.speaker_stats = self._speaker.copy()  # with this utterance's frames added

    def push(self, feats: np.ndarray, last: bool = False) -> np.ndarray:
        options = self._options
        if not len(feats) or not options.norm_means:
            return feats
        frames = np.concatenate([self._window, feats], dtype=np.float64)
        self._window = frames[-options.cmn_window :]
        new = frames[-len(feats) :]
        self.speaker_stats += statistics_of(new)
        mean_square = self._moment(np.square(frames), len(feats), 1) if options.norm_vars else None
        return self._cmvn.normalized(new, self._moment(frames, len(feats), 0), mean_square)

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
