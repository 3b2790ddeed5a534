"""One utterance's pitch: feeding the tracker its chunks, and what process-kaldi-pitch-feats makes of a track."""

from __future__ import annotations

import numpy as np

from nnet.speech.pitch.correlation import Lags
from nnet.speech.pitch.options import PitchOptions, RawPitchOptions
from nnet.speech.pitch.tracker import Tracker
from nnet.speech.resample import Resampler

_DECODER_CHUNK_SECONDS = 0.2  # of audio that Vosk gives the tracker at once


class PitchStream:
    """Takes samples at the options' rate, in pieces of any length, which do not change the result.

    As Kaldi's programs do, it gives all the frames at the end, unless `simulate_first_pass_online` is set. If it is
    `live`, it gives them as a decoder first reads them, whatever the options say.
    """

    def __init__(self, options: RawPitchOptions, lags: Lags, noise: np.random.Generator, live: bool) -> None:
        self._options, self._noise, self._tracker = options, noise, Tracker(options, lags)
        self._is_live = live or options.simulate_first_pass_online
        seconds = _DECODER_CHUNK_SECONDS if live else options.frames_per_chunk * options.frame_shift / 1000
        self._chunk_size = round(seconds * options.rate)  # 0 is the whole utterance
        rate = int(options.resample_frequency)
        bandwidth = 2 * options.lowpass_cutoff / min(options.rate, rate)
        self._resampler = Resampler(options.rate, rate, bandwidth, options.lowpass_filter_width)
        self._held = np.zeros(0, np.float32)  # samples that do not fill a chunk yet
        self._resampled: list[np.ndarray] = []  # all of them, if the utterance is one chunk
        self._given = 0  # frames

    def push(self, samples: np.ndarray, last: bool) -> np.ndarray:
        rows = [np.zeros((0, self._options.dim), np.float32)]
        if size := self._chunk_size:
            self._held = np.concatenate([self._held, samples])
            while len(self._held) > (size if last else size - 1):  # the last chunk is read only with the end
                self._tracker.accept(self._resampler.push(self._held[:size]))
                self._held = self._held[size:]
                if self._is_live:
                    rows.append(self._new_rows(last=False))
        else:
            self._resampled.append(self._resampler.push(samples))
        if last:
            self._tracker.accept(np.concatenate([*self._resampled, self._resampler.push(self._held)]))
            self._resampled.clear()
            self._tracker.accept(self._resampler.push(self._held[:0], last=True), last=True)
            rows.append(self._new_rows(last=True))
        return np.concatenate(rows)

    def _new_rows(self, last: bool) -> np.ndarray:
        options, tracker = self._options, self._tracker
        track = tracker.track[: tracker.num_ready - tracker.first]
        if isinstance(options, PitchOptions):
            ready = tracker.num_ready + options.delay - (0 if last else options.normalization_right_context)
            frames = np.maximum(np.arange(self._given, ready if tracker.num_ready else 0) - options.delay, 0)
            rows = processed(track, np.minimum(frames - tracker.first, len(track) - 1), options, self._noise)
            reach = options.delay + max(options.normalization_left_context, options.delta_window)
        else:
            rows, reach = track[self._given - tracker.first :].copy(), 0
        self._given += len(rows)
        tracker.forget(max(self._given - reach - 1, tracker.first))
        return rows


def processed(track: np.ndarray, frames: np.ndarray, options: PitchOptions, noise: np.random.Generator) -> np.ndarray:
    """The features of these frames of a track of (NCCF, pitch)."""
    nccf, log_pitch = track[:, 0].astype(np.float64).clip(-1, 1), np.log(track[:, 1], dtype=np.float64)
    columns = []
    if options.add_pov_feature:  # this warping makes the NCCF roughly Gaussian
        columns.append(options.pov_scale * ((1.0001 - nccf[frames]) ** 0.15 - 1) + options.pov_offset)
    if options.add_normalized_log_pitch:
        weights = _voicing_probability(nccf)
        sums_before = np.zeros((2, len(track) + 1))
        np.cumsum([weights, weights * log_pitch], axis=1, out=sums_before[:, 1:])
        starts = np.maximum(frames - options.normalization_left_context, 0)
        stops = np.minimum(frames + options.normalization_right_context + 1, len(track))
        total_weight, total = sums_before[:, stops] - sums_before[:, starts]
        columns.append(options.pitch_scale * (log_pitch[frames] - total / total_weight))
    if options.add_delta_pitch:
        offsets = np.arange(-options.delta_window, options.delta_window + 1)
        slope = (log_pitch.take(frames[:, None] + offsets, mode="clip") * offsets).sum(axis=1) / (offsets**2).sum()
        jitter = options.delta_pitch_noise_stddev * noise.standard_normal(len(frames))
        columns.append(options.delta_pitch_scale * (slope + jitter))
    if options.add_raw_log_pitch:
        columns.append(log_pitch[frames])
    return np.column_stack(columns).astype(np.float32)


def _voicing_probability(nccf: np.ndarray) -> np.ndarray:
    """Kaldi's curve, which was fitted to speech whose voicing is marked."""
    size = abs(nccf)
    rise = 5.4 * np.exp(7.5 * (size - 1)) + 4.2 * np.exp(20 * (size - 1))
    log_odds = -5.2 + 4.8 * size + rise - 2 * np.exp(-10 * size)
    return 1 / (1 + np.exp(-log_odds))
