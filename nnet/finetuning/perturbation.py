"""Random changes to an utterance that leave its words alone, so that a few minutes of audio go further."""

from __future__ import annotations

import numpy as np

from nnet.formats.io.stream import Array
from nnet.speech.audio.reading import Audio
from nnet.speech.resample import resample

_QUIET_SECONDS = 0.03  # the length of the quietest stretch, which gives the recording's background
_QUIET_DECIBELS = -40.0, -6.0  # an added pause's level; it is below that background, which may be faint speech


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
    decibels = rng.uniform(*_QUIET_DECIBELS)
    return np.asarray(noise * background.std() * 10 ** (decibels / 20), np.float32)
