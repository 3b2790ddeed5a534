"""Kaldi's pitch tracker (Ghahremani and others, 2014), as compute-kaldi-pitch-feats runs it.

The signal is low-passed and resampled. Each frame's NCCF makes some lags cheap, and a Viterbi search finds the cheapest
path of lags, at a cost for each jump. Every frame gets a pitch, voiced or not, and the NCCF at that pitch.

The result depends on how the signal is cut into chunks, in two ways. The NCCF's ballast comes from the energy of all
the chunks so far; the first `recompute_frame` frames are searched again when that is better known. And the best path
through a frame can change as later ones arrive.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from nnet.speech.forks import fork_waits
from nnet.speech.pitch.correlation import Lags
from nnet.speech.pitch.options import RawPitchOptions
from nnet.speech.pitch.viterbi import Viterbi
from nnet.speech.rows import append_rows, overlapping_rows

_BLOCK = 512  # frames that are correlated at once
_MOST_UNSETTLED = 2000  # frames whose pitch may still change; in digital silence, the paths never meet
_ENERGY_TOLERANCE = 0.01  # a change of the signal's variance that is not worth a second search


class _EarlyFrames(NamedTuple):
    """What it takes to search frames again with another ballast."""

    nccf: np.ndarray  # [frames, lags]
    energies: np.ndarray  # the mean over lags of what the ballast was added to
    variances: np.ndarray  # of the signal, from which the ballast came


class Tracker:
    """One utterance. `track` has the NCCF and the pitch in Hz of each frame from number `first`."""

    def __init__(self, options: RawPitchOptions, lags: Lags) -> None:
        self._options, self._lags = options, lags
        self._signal = np.zeros(0, np.float32)  # the samples that later frames read
        self._num_samples = 0
        self._sums = np.zeros(2)  # of all the samples, and of their squares
        self._early: list[_EarlyFrames] | None = None if options.nccf_ballast_online else []
        self._viterbi = self._new_search()
        self.first = self.num_frames = 0
        self.track = np.zeros((0, 2), np.float32)
        # For each of the latest frames, whose pitch may still change: the best lag before each lag, and the NCCF at
        # whole lags without a ballast.
        self._previous = np.zeros((0, len(lags.seconds)), np.int16)
        self._plain_nccf = np.zeros((0, lags.interpolation.shape[1]), np.float32)
        self._num_unsettled = 0  # of those frames, the ones on which the paths to the latest frame still differ

    def _new_search(self) -> Viterbi:
        penalty = np.float32(math.log(1 + self._options.delta_pitch) ** 2) * np.float32(self._options.penalty_factor)
        return Viterbi(len(self._lags.seconds), float(penalty))

    @property
    def num_ready(self) -> int:
        """The frames that a decoder may read now."""
        return self.num_frames - min(self._num_unsettled, self._options.max_frames_latency)

    @fork_waits()
    def accept(self, chunk: np.ndarray, last: bool = False) -> None:
        """Take samples at the rate of `resample_frequency`."""
        self._signal = np.concatenate([self._signal, chunk]) if len(self._signal) else chunk
        self._num_samples += len(chunk)
        self._sums += chunk.sum(dtype=np.float64), np.einsum("i,i", chunk, chunk, dtype=np.float64)
        stop = self._frames_available(last)
        while self.num_frames < stop:
            limit = self._options.recompute_frame if self._early is not None else stop
            self._search(min(self.num_frames + _BLOCK, limit, stop))
            if self.num_frames == limit:
                self._search_again()
            self._trace_back()
        if last:
            self._search_again()
            self._trace_back()
            self._num_unsettled = 0
        kept = self._num_samples - self._start_of(self.num_frames)
        self._signal = self._signal[max(len(self._signal) - kept, 0) :].copy()

    def forget(self, before: int) -> None:
        """The frames before this one will not be read again."""
        self.track, self.first = self.track[before - self.first :].copy(), before
        if self._early is None and len(self._previous) > len(self.track):
            self._keep_latest(len(self.track))

    def _frames_available(self, last: bool) -> int:
        """The last frames have zeros for the samples that their lags would read."""
        options, samples = self._options, self._num_samples
        size = options.window_size if last else self._lags.span
        if samples < size:
            return 0
        if options.snip_edges:
            return (samples - size) // options.shift + 1
        return int((samples - (0 if last else size // 2)) / options.shift + 0.5)

    def _start_of(self, frame: int) -> int:
        shift = self._options.shift
        return frame * shift + (0 if self._options.snip_edges else shift // 2 - self._lags.span // 2)

    def _search(self, stop: int) -> None:
        """Extend the search to frame `stop`."""
        lags, count = self._lags, stop - self.num_frames
        offset = self._start_of(self.num_frames) - (self._num_samples - len(self._signal))
        samples = np.zeros((count - 1) * self._options.shift + lags.span, np.float32)
        present = self._signal[max(offset, 0) : offset + len(samples)]
        samples[max(-offset, 0) :][: len(present)] = present
        correlations = lags.correlations(overlapping_rows(samples, lags.span, self._options.shift))
        variances = self._variances(offset + lags.span + self._options.shift * np.arange(count))
        nccf = correlations.nccf(self._ballast(variances)[:, None]) @ lags.interpolation.T
        if self._early is not None:
            self._early.append(_EarlyFrames(nccf, correlations.energies.mean(axis=1), variances))
        append_rows(self._previous, self._advance(nccf))
        append_rows(self._plain_nccf, correlations.nccf(0.0))
        append_rows(self.track, np.zeros((count, 2), np.float32))
        self.num_frames = stop

    def _variances(self, ends: np.ndarray) -> np.ndarray:
        """The signal's variance, for frames that end at these places in `_signal`."""
        if not self._options.nccf_ballast_online:
            return np.full(len(ends), self._variance())
        later = self._signal[min(ends[0], len(self._signal)) :].astype(np.float64)
        places = np.minimum(ends - ends[0], len(later))
        unseen = [np.append(np.cumsum(values[::-1])[::-1], 0)[places] for values in (later, np.square(later))]
        mean, mean_square = (self._sums[:, None] - unseen) / (self._num_samples - len(later) + places)
        return mean_square - np.square(mean)

    def _variance(self) -> float:
        mean, mean_square = self._sums / self._num_samples
        return mean_square - mean**2

    def _ballast(self, variances: np.ndarray) -> np.ndarray:
        return np.square(variances * self._options.window_size) * self._options.nccf_ballast

    def _advance(self, nccf: np.ndarray) -> np.ndarray:
        """`soft_min_f0` makes long lags a little dearer, since a period's multiples match as well as it does."""
        return self._viterbi.advance((1 - nccf) + (np.float32(self._options.soft_min_f0) * self._lags.seconds) * nccf)

    def _search_again(self) -> None:
        """Once, with the early frames' NCCF scaled for the ballast that the signal's variance gives now."""
        early, self._early = self._early, None
        if not early:
            return
        nccf, energies, old = (np.concatenate(arrays) for arrays in zip(*early))
        new = np.full(len(old), self._variance())
        if (abs(old - new) > _ENERGY_TOLERANCE * (abs(old) + abs(new))).any():
            scales = np.sqrt((self._ballast(old) + energies) / np.maximum(self._ballast(new) + energies, 1e-300))
            self._viterbi = self._new_search()
            self._previous = self._advance(nccf * scales.astype(np.float32)[:, None])

    def _trace_back(self) -> None:
        """Write the best path into `track`. Paths never cross, so all have met once the two outermost have."""
        count, before = min(len(self._previous), len(self.track)), self._previous.item
        state, low, high = self._viterbi.best_state(), 0, len(self._lags.seconds) - 1
        path, self._num_unsettled = [], 0
        for frame in range(-1, -count - 1, -1):
            path.append(state)
            state = before(frame, state)
            if low != high:
                low, high = before(frame, low), before(frame, high)
                self._num_unsettled += low != high
        if count:
            states = np.array(path[::-1])
            self.track[-count:, 0] = np.vecdot(self._plain_nccf[-count:], self._lags.interpolation[states])
            self.track[-count:, 1] = 1 / self._lags.seconds[states]
        if self._early is None:
            self._keep_latest(min(self._num_unsettled + 1, _MOST_UNSETTLED))

    def _keep_latest(self, count: int) -> None:
        if (dropped := len(self._previous) - count) > 0:
            self._previous, self._plain_nccf = self._previous[dropped:].copy(), self._plain_nccf[dropped:].copy()
