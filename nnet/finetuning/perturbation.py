"""Random changes to an utterance that leave its words alone, so that a few minutes of audio go further."""

from __future__ import annotations

import numpy as np

from nnet.formats.io.stream import Array
from nnet.speech.audio.reading import Audio
from nnet.speech.features.filters import cepstral_transform
from nnet.speech.features.options import FeatureOptions, MfccOptions
from nnet.speech.resample import resample

_QUIET_SECONDS = 0.03  # the length of the quietest stretch, which gives the recording's background
_QUIET_RANGE = 40.0  # an added pause is up to so many decibels below that background
_LONGEST_MASK = 20  # frames


def at_speed(audio: Audio, speed: float) -> Array:
    """The samples, at their own rate, as if they were played `speed` times as fast."""
    return resample(audio.samples, round(audio.rate * speed), audio.rate)


def with_pauses(samples: Array, rate: int, seconds: float, rng: np.random.Generator) -> Array:
    """The samples with so many seconds of quiet in all, shared at random between their start and their end."""
    quiet = _quiet(samples, rate, round(seconds * rate), rng)
    split = rng.integers(len(quiet) + 1)
    return np.concatenate([quiet[:split], samples, quiet[split:]])


def _quiet(samples: Array, rate: int, count: int, rng: np.random.Generator) -> Array:
    """Digital silence, white noise, or noise with the spectrum of the recording's background."""
    size, kind = round(_QUIET_SECONDS * rate), rng.integers(3)
    if kind == 0 or count == 0 or len(samples) < size:
        return np.zeros(count, np.float32)
    windows = samples[: len(samples) // size * size].reshape(-1, size)
    background = windows[windows.var(axis=1).argmin()]
    noise = rng.standard_normal(count + size - 1)
    colour = (background - background.mean()) * np.hanning(size) if kind == 2 else np.eye(1, size)[0]
    noise = np.convolve(noise, colour / (np.linalg.norm(colour) or 1), "valid")
    decibels = -_QUIET_RANGE * rng.random() ** 2
    return np.asarray(noise * background.std() * 10 ** (decibels / 20), np.float32)


class Masking:
    """SpecAugment (Park et al., 2019): some runs of frames, and two bands of mel bins, take the utterance's mean."""

    def __init__(self, features: FeatureOptions, share: float) -> None:
        self._share = share
        self._from_mels = np.eye(features.num_mel_bins, dtype=np.float32)
        if isinstance(features, MfccOptions):
            self._from_mels = cepstral_transform(features)
        self._to_mels = np.linalg.pinv(self._from_mels)
        self._masks_bands = not features.use_energy and not features.htk_compat  # either one moves the columns

    def applied(self, feats: Array, rng: np.random.Generator) -> Array:
        if not self._share:
            return feats
        mean = feats.mean(axis=0)
        centred = feats - mean
        bins, columns = self._from_mels.shape
        if self._masks_bands:
            hidden = _runs(bins, 2, self._share * bins, rng)
            centred[:, :columns] -= centred[:, :columns] @ self._to_mels[:, hidden] @ self._from_mels[hidden]
        count = rng.poisson(2 * self._share * len(feats) / _LONGEST_MASK)
        centred[_runs(len(feats), count, _LONGEST_MASK, rng)] = 0
        return np.asarray(centred + mean)


def _runs(size: int, count: int, longest: float, rng: np.random.Generator) -> Array:
    """`size` flags, which are true in `count` runs of random place and length."""
    flags = np.zeros(size, bool)
    for start, length in zip(rng.integers(size, size=count), rng.uniform(0, longest, count)):
        flags[start : start + round(length)] = True
    return flags
