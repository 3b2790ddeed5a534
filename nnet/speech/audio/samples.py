"""A caller's samples: checking them, and putting them on Kaldi's 16-bit scale.

Most audio libraries give floats from -1 to 1, and Kaldi takes numbers up to 32768. Floats are of the first kind if
they are small and not all whole numbers: on the 16-bit scale, such a recording would be inaudible.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from nnet.errors import ConfigError

FULL_SCALE = 32768
MIN_RATE, MAX_RATE = 100, 768_000
_UNIT_PEAK = 2  # floats "from -1 to 1" overshoot after lossy coding, resampling or mixing
_LOUDEST_FLOAT = 1e12  # beyond this, a frame's energy could overflow a float32
_LOUDEST_INTEGER = 16 * FULL_SCALE
_SURELY_16_BIT = 32  # a peak that no overshoot explains


def checked_rate(rate: float) -> int:
    if not isinstance(rate, int | float | np.number) or not MIN_RATE <= rate <= MAX_RATE or rate != int(rate):
        raise ConfigError(f"a sample rate must be a whole number of Hz from {MIN_RATE} to {MAX_RATE}, not {rate!r}")
    return int(rate)


def checked_samples(samples: ArrayLike | bytes) -> np.ndarray:
    """One channel of numbers. Bytes are 16-bit little-endian PCM."""
    if isinstance(samples, bytes | bytearray):
        if len(samples) % 2:
            raise ConfigError(f"{len(samples)} bytes are not a whole number of 16-bit samples")
        return np.frombuffer(samples, "<i2")
    array = np.asarray(samples)
    if array.ndim != 1 or array.dtype.kind not in "fi":
        found = f"{array.dtype} of shape {list(array.shape)}"
        raise ConfigError(f"samples must be signed numbers of one channel, of shape [samples], not {found}")
    if array.dtype.kind == "f" and not peak_of(array) < _LOUDEST_FLOAT:
        raise ConfigError("the samples hold NaN, infinity, or numbers far beyond the 16-bit scale")
    return array


def peak_of(samples: np.ndarray) -> float:
    return max(float(samples.max(initial=0)), -float(samples.min(initial=0)))


def _are_whole(numbers: np.ndarray) -> bool:
    return bool((np.rint(numbers) == numbers).all())


def full_scale_of(samples: np.ndarray) -> float:
    """1 for floats from -1 to 1, and 32768 for samples on the 16-bit scale."""
    if samples.dtype.kind == "f":
        return 1 if peak_of(samples) <= _UNIT_PEAK and not _are_whole(samples) else FULL_SCALE
    if samples.itemsize > 2 and peak_of(samples) > _LOUDEST_INTEGER:
        raise ConfigError("these integers are far beyond the 16-bit scale; divide 32-bit samples by 2**31")
    return FULL_SCALE


def rescaled(samples: np.ndarray, full_scale: float) -> np.ndarray:
    """A float32 copy on the 16-bit scale."""
    if not (isinstance(full_scale, int | float | np.number) and full_scale > 0):
        raise ConfigError(f"full_scale must be positive, such as 1 or {FULL_SCALE}, not {full_scale!r}")
    return np.multiply(samples, np.float32(FULL_SCALE / float(full_scale)), dtype=np.float32)


class LiveScaler:
    """Puts samples that come in blocks on the 16-bit scale. The floats of one stream all have one scale.

    A quiet start does not show which. So small floats are held back until a loud one comes, or they are seen to be
    16-bit samples divided by 32768, or they last a second.
    """

    def __init__(self, rate: int, full_scale: float | None) -> None:
        self._rate, self._stated = rate, full_scale
        self._of_floats = full_scale  # the full scale, once it is known
        self._held = rescaled(np.zeros(0), FULL_SCALE if full_scale is None else full_scale)

    def checked(self, samples: ArrayLike | bytes) -> np.ndarray:
        """What `push` takes. This changes nothing."""
        array = checked_samples(samples)
        if self._stated is None and array.dtype.kind == "i":
            full_scale_of(array)  # it refuses 32-bit samples
        elif self._stated is None and self._of_floats == 1 and (peak := peak_of(array)) > _SURELY_16_BIT:
            cause = f"the stream began as floats from -1 to 1, but these reach {peak:g}"
            raise ConfigError(f"{cause}; if all are on the 16-bit scale, make it with full_scale={FULL_SCALE}")
        return array

    def push(self, samples: np.ndarray, last: bool = False) -> np.ndarray:
        if samples.dtype.kind == "i" and not len(self._held):
            return rescaled(samples, self._stated or FULL_SCALE)
        if self._of_floats is None:
            samples = np.concatenate([self._held, samples], dtype=np.float32)
            if not samples.any():  # silence is the same on either scale
                return samples
            if not (last or len(samples) >= self._rate or _shows_scale(samples)):
                self._held = samples
                return samples[:0]
            self._of_floats, self._held = full_scale_of(samples), samples[:0].copy()
        return rescaled(samples, self._of_floats)


def _shows_scale(samples: np.ndarray) -> bool:
    """A number or two may be multiples of 1/32768 by chance, or as halves and quarters of a 16-bit step."""
    if peak_of(samples) > _UNIT_PEAK:
        return True
    steps = samples * FULL_SCALE
    return _are_whole(steps) and int(np.count_nonzero(steps % 256)) >= 8
