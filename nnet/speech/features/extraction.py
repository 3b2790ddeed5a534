"""Features of a whole recording or of a stream: resampled to their rate, and perhaps with pitch appended."""

from __future__ import annotations

import zlib
from typing import TYPE_CHECKING

import numpy as np

from nnet.errors import ConfigError
from nnet.speech.audio.reading import AudioLike, Sound, as_utterance
from nnet.speech.features.mel import MelStream, MelTransform
from nnet.speech.features.options import FeatureOptions, FrameOptions
from nnet.speech.pitch.correlation import Lags
from nnet.speech.pitch.options import PitchOptions, RawPitchOptions
from nnet.speech.resample import OFFLINE_BANDWIDTH, Resampler
from nnet.speech.rows import append_rows

if TYPE_CHECKING:
    from nnet.speech.pitch.stream import PitchStream


class Features:
    """Turns sound into rows of features. It holds no state, so streams and threads can share it.

    Args:
        options: `MfccOptions`, `FbankOptions`, `PlpOptions` or `PitchOptions`.
        pitch: pitch features to append to those of the first three.
        bandwidth: where the resampler cuts off, as a share of the lower Nyquist frequency. Vosk's is 1.
    """

    def __init__(
        self, options: FrameOptions, pitch: PitchOptions | None = None, bandwidth: float = OFFLINE_BANDWIDTH
    ) -> None:
        self.options, self.bandwidth = options, bandwidth
        self.pitch = options if isinstance(options, RawPitchOptions) else pitch
        self._mel = MelTransform(options) if isinstance(options, FeatureOptions) else None
        self._lags = Lags(self.pitch) if self.pitch else None
        self.dim = (options.dim if self._mel else 0) + (self.pitch.dim if self.pitch else 0)
        if pitch and (pitch.rate, pitch.frame_shift) != (options.rate, options.frame_shift):
            theirs = f"{options.rate} Hz and {options.frame_shift:g} ms"
            raise ConfigError(f"the pitch's --sample-frequency and --frame-shift must be the features', {theirs}")

    def compute(self, audio: AudioLike, sample_rate: int | None = None) -> np.ndarray:
        """[frames, dim] for a file, a `Recording`, an `Audio`, or samples: floats from -1 to 1, or 16-bit."""
        utterance = as_utterance(audio, sample_rate, self.options.rate)
        with utterance.open() as sound:
            return self.of_sound(sound, utterance.key)

    def of_sound(self, sound: Sound, key: str) -> np.ndarray:
        stream, rows = FeatureStream(self, sound.rate, key), np.zeros((0, self.dim), np.float32)
        for samples, is_last in sound.marked_blocks():
            append_rows(rows, stream.push(samples, is_last))
        return rows


class FeatureStream:
    """The features of one utterance, whose samples come in pieces of any length. The key seeds the dither.

    If it is `live`, pitch does not wait for the end of the utterance.
    """

    def __init__(self, features: Features, sample_rate: int, key: str = "", live: bool = False) -> None:
        self._resampler = _resampler(sample_rate, features)
        seed = zlib.crc32(key.encode(errors="surrogateescape"))
        self._parts: list[MelStream | PitchStream] = [MelStream(features._mel, seed)] if features._mel else []
        if features.pitch and features._lags:
            from nnet.speech.pitch import stream  # it loads the compiler

            self._parts.append(
                stream.PitchStream(features.pitch, features._lags, np.random.default_rng([seed, 1]), live)
            )
        self._waiting: list[np.ndarray] = []  # of each part, the rows that the other has not reached

    def push(self, samples: np.ndarray, last: bool = False) -> np.ndarray:
        """The rows that these samples complete; all the rest, if they are the `last`."""
        if self._resampler:
            samples = self._resampler.push(samples, last)
        parts = [part.push(samples, last) for part in self._parts]
        if len(parts) == 1:
            return parts[0]
        self._waiting = self._waiting or [rows[:0].copy() for rows in parts]
        for waiting, rows in zip(self._waiting, parts):
            append_rows(waiting, rows)
        count = min(map(len, self._waiting))  # as in Kaldi's decoders, a last frame that only one part has is dropped
        joined = np.hstack([rows[:count] for rows in self._waiting])
        if count:
            self._waiting = [rows[count:].copy() for rows in self._waiting]
        return joined


def _resampler(rate: int, features: Features) -> Resampler | None:
    options = features.options
    if rate == options.rate:
        return None
    if not (options.allow_upsample if rate < options.rate else options.allow_downsample):
        flag = "--allow-upsample" if rate < options.rate else "--allow-downsample"
        cause = f"the sample rate is {rate} Hz, but --sample-frequency is {options.rate}"
        raise ConfigError(f"{cause}; {flag} resamples it")
    return Resampler(rate, options.rate, features.bandwidth)
