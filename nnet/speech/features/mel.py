"""MFCC, filterbank and PLP features, as Kaldi computes them."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from nnet.speech.features import filters
from nnet.speech.features.options import CepstralOptions, FbankOptions, FeatureOptions, MfccOptions, PlpOptions
from nnet.speech.features.plp import PlpTransform
from nnet.speech.forks import fork_waits
from nnet.speech.rows import overlapping_rows

_EPSILON = float(np.finfo(np.float32).eps)  # the floor under every logarithm
_NOISE_STRETCHES = 1 << 16
_BLOCK = 1 << 16  # numbers in the frames that are transformed together, few enough to stay in the cache


class MelTransform:
    """Turns frames of samples into rows of features."""

    def __init__(self, options: FeatureOptions) -> None:
        self.options = options
        self._window = filters.window(options)
        self._uses_power = not isinstance(options, FbankOptions) or options.use_power
        self._uses_log = not isinstance(options, FbankOptions) or options.use_log_fbank
        self._transform = filters.cepstral_transform(options) if isinstance(options, MfccOptions) else None
        self._plp = PlpTransform(options) if isinstance(options, PlpOptions) else None
        self._filters = filters.mel_filters(options) * options.fft_size ** (1 + self._uses_power)  # undoes the norm
        if self._uses_power:  # a row for the real part and one for the imaginary, so that the product adds them
            self._filters = np.repeat(self._filters, 2, axis=0)

    @cached_property
    def noise(self) -> np.ndarray:
        """Rows of dither, as stretches of one signal. Fresh noise for each frame would cost more than its FFT."""
        size = self.options.window_size
        signal = np.random.default_rng(0).standard_normal(_NOISE_STRETCHES + size - 1, np.float32)
        return overlapping_rows(signal * np.float32(self.options.dither), size, 1)

    @fork_waits()
    def of_frames(self, frames: np.ndarray) -> np.ndarray:
        """The features of [frames, window size] samples, which are overwritten."""
        options = self.options
        if options.remove_dc_offset:
            frames -= frames.sum(axis=1, keepdims=True) / options.window_size
        padded = self._windowed(frames)
        spectrum = np.fft.rfft(padded, norm="forward")  # without a norm, numpy would go through float64
        if self._uses_power:
            parts = spectrum.view(np.float32)
            rows = np.square(parts, out=parts) @ self._filters
        else:
            rows = abs(spectrum) @ self._filters
        if self._plp:
            rows = self._plp.of_energies(rows)
        elif self._uses_log:
            rows = np.log(np.maximum(rows, _EPSILON))
        if self._transform is not None:
            rows = rows @ self._transform
        has_c0 = isinstance(options, CepstralOptions)
        if options.use_energy:
            measured = frames if options.raw_energy else padded
            energy = np.log(np.maximum(np.vecdot(measured, measured), max(_EPSILON, options.energy_floor)))
            rows = np.column_stack([energy, rows[:, 1:] if has_c0 else rows])
        if options.htk_compat and (options.use_energy or has_c0):
            rows = np.roll(rows, -1, axis=1)
        return rows

    def _windowed(self, frames: np.ndarray) -> np.ndarray:
        """After pre-emphasis and the window, and padded to the size of the FFT."""
        coefficient = np.float32(self.options.preemphasis_coefficient)
        # All frames are treated as one signal, which is faster. Then each one's first sample is put right.
        signal, emphasized = frames.ravel(), np.empty_like(frames)
        rest = emphasized.ravel()[1:]
        np.multiply(signal[:-1], coefficient, out=rest)
        np.subtract(signal[1:], rest, out=rest)
        emphasized[:, 0] = frames[:, 0] - coefficient * frames[:, 0]
        padded = np.zeros((len(frames), self.options.fft_size), np.float32)
        np.multiply(emphasized, self._window, out=padded[:, : frames.shape[1]])
        return padded


class MelStream:
    """The features of one utterance, whose samples come in pieces of any length."""

    def __init__(self, transform: MelTransform, seed: int) -> None:
        self._transform, self._options = transform, transform.options
        self._framer = _Framer(transform.options)
        self._noise = np.random.default_rng(seed) if transform.options.dither else None

    def push(self, samples: np.ndarray, last: bool) -> np.ndarray:
        frames = self._framer.push(samples, last)
        rows = np.empty((len(frames), self._options.dim), np.float32)
        step = max(_BLOCK // self._options.fft_size, 1)
        for start in range(0, len(frames), step):
            rows[start : start + step] = self._transform.of_frames(self._dithered(frames[start : start + step]))
        return rows

    def _dithered(self, frames: np.ndarray) -> np.ndarray:
        """Always a copy. As in Kaldi, frames that overlap get different noise."""
        if self._noise is None:
            return frames.copy()
        noisy = self._transform.noise[(self._noise.random(len(frames)) * _NOISE_STRETCHES).astype(int)]
        noisy += frames
        return noisy


class _Framer:
    """Cuts a signal into overlapping frames.

    Without `snip_edges`, frame f is centred on sample (f + 1/2) * shift, and the signal is mirrored at its ends.
    """

    def __init__(self, options: FeatureOptions) -> None:
        self._size, self._shift, self._snips = options.window_size, options.shift, options.snip_edges
        self._first_start = 0 if self._snips else self._shift // 2 - self._size // 2
        self._samples = np.zeros(0, np.float32)
        self._dropped = 0  # samples before those that are kept
        self._given = 0  # frames

    def push(self, samples: np.ndarray, last: bool) -> np.ndarray:
        """A view of the new frames: [frames, size]."""
        samples = np.concatenate([self._samples, samples], dtype=np.float32)
        count = self._num_frames(self._dropped + len(samples), last) - self._given
        if count <= 0:
            self._samples = samples
            return np.zeros((0, self._size), np.float32)
        start = self._first_start + self._given * self._shift - self._dropped
        stop = start + (count - 1) * self._shift + self._size
        signal = samples
        if start < 0 or stop > len(samples):
            signal = np.pad(samples, (max(-start, 0), max(stop - len(samples), 0)), "symmetric")
        frames = overlapping_rows(signal[max(start, 0) :], self._size, self._shift)[:count]
        # The mirror image of the end can reach back before the next frame's start, by less than a frame.
        spent = min(max(start + count * self._shift - self._size, 0), len(samples))
        self._samples = samples[spent:].copy()
        self._dropped += spent
        self._given += count
        return frames

    def _num_frames(self, num_samples: int, last: bool) -> int:
        if last and not self._snips:
            return (num_samples + self._shift // 2) // self._shift
        return (num_samples - self._first_start - self._size) // self._shift + 1
