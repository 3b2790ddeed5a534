"""Live audio through a model folder: samples in, the network's output out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnet.errors import ConfigError
from nnet.runtime.streaming import streams
from nnet.speech.audio.samples import LiveScaler, checked_rate
from nnet.speech.features.mel import FeatureStream
from nnet.speech.folders.front_end import FrontEnd, Normalizer
from nnet.speech.ivectors.online import IvectorStream, Speaker

STEP_SECONDS = 0.2  # of audio between one i-vector and the next, as in Vosk
_MAX_STEP = 1 << 17  # samples, when there are no i-vectors


class _NetworkInput(NamedTuple):
    feats: np.ndarray
    ivector: np.ndarray | None


class AudioStream:
    """One utterance. Made by `ModelFolder.stream`.

    A model with i-vectors advances in steps of 200 ms, each with the i-vector of all that has been heard. So the output
    does not depend on how the samples are cut into pushes.
    """

    def __init__(
        self,
        front_end: FrontEnd,
        network_stream: streams.Stream,
        sample_rate: int,
        speaker: Speaker | None,
        key: str,
        full_scale: float | None,
    ) -> None:
        sample_rate = checked_rate(sample_rate)
        front_end.check_bandwidth(sample_rate)
        self._network_stream = network_stream
        self._features = FeatureStream(front_end.features, sample_rate, key)
        self._normalizer = Normalizer(front_end.cmvn, speaker)
        self._ivectors = IvectorStream(front_end.extractor, speaker) if front_end.extractor else None
        self._step_size = round(STEP_SECONDS * sample_rate) if front_end.extractor else _MAX_STEP
        self._held = np.zeros(0, np.float32)  # samples that do not fill a step yet
        self._no_frames = np.zeros((0, front_end.features.options.dim), np.float32)
        self._scaler = LiveScaler(sample_rate, full_scale)
        self._is_finished = False

    def push(self, samples: ArrayLike | bytes) -> np.ndarray:
        """The output rows that these samples complete, perhaps none. Bytes are 16-bit little-endian PCM."""
        return push_all([self], [samples])[0]

    def finish(self) -> np.ndarray:
        """The remaining rows. This ends the stream, and updates its speaker."""
        return finish_all([self])[0]

    def _close(self) -> _NetworkInput:
        self._is_finished = True
        step = self._step(self._held, last=True)
        self._normalizer.update_speaker()
        if self._ivectors:
            self._ivectors.update_speaker()
        return step

    def _cut(self, samples: np.ndarray, last: bool) -> list[np.ndarray]:
        """The samples of each step that can now be taken."""
        samples = np.concatenate([self._held, self._scaler.push(samples, last)])
        usable = len(samples) - len(samples) % self._step_size if self._ivectors else len(samples)
        self._held = samples[usable:].copy()
        return [samples[start : start + self._step_size] for start in range(0, usable, self._step_size)]

    def _step(self, samples: np.ndarray, last: bool = False) -> _NetworkInput:
        feats = self._features.push(samples, last)
        if self._ivectors is None:
            return _NetworkInput(self._normalizer.push(feats), None)
        self._ivectors.push(feats, last)
        return _NetworkInput(self._normalizer.push(feats), self._ivectors.latest())


def push_all(audio_streams: Sequence[AudioStream], samples: Sequence[ArrayLike | bytes]) -> list[np.ndarray]:
    """What `push` gives for each stream with its samples, with the network run in batches.

    If any of the arguments is refused, no stream has changed.
    """
    _check_streams(audio_streams)
    if len(samples) != len(audio_streams):
        raise ConfigError(f"there are {len(samples)} arrays of samples for {len(audio_streams)} streams")
    arrays = [stream._scaler.checked(each) for stream, each in zip(audio_streams, samples)]
    return _advance(audio_streams, [stream._cut(array, last=False) for stream, array in zip(audio_streams, arrays)])


def _advance(audio_streams: Sequence[AudioStream], pieces: list[list[np.ndarray]]) -> list[np.ndarray]:
    """Take each stream through the steps whose samples are given."""
    outputs = []
    for step in range(max([1, *map(len, pieces)])):
        steps = [
            stream._step(its_pieces[step]) if step < len(its_pieces) else _NetworkInput(stream._no_frames, None)
            for stream, its_pieces in zip(audio_streams, pieces)
        ]
        outputs.append(_run_network(audio_streams, steps))
    return outputs[0] if len(outputs) == 1 else [np.concatenate(rows) for rows in zip(*outputs)]


def finish_all(audio_streams: Sequence[AudioStream]) -> list[np.ndarray]:
    """What `finish` gives for each stream, with the network run in batches."""
    _check_streams(audio_streams)
    held = _advance(audio_streams, [stream._cut(np.zeros(0), last=True) for stream in audio_streams])
    pushed = _run_network(audio_streams, [stream._close() for stream in audio_streams])
    rest = streams.finish_all([stream._network_stream for stream in audio_streams])
    return [np.concatenate(rows) for rows in zip(held, pushed, rest)]


def _check_streams(audio_streams: Sequence[AudioStream]) -> None:
    if not all(isinstance(stream, AudioStream) for stream in audio_streams):
        raise ConfigError("the streams must be those that `ModelFolder.stream` makes")
    if len(set(audio_streams)) < len(audio_streams):
        raise ConfigError("a stream can be given only once in a call")
    if any(stream._is_finished for stream in audio_streams):
        raise ConfigError("the stream has finished; make another for the next utterance")


def _run_network(audio_streams: Sequence[AudioStream], steps: list[_NetworkInput]) -> list[np.ndarray]:
    network_streams = [stream._network_stream for stream in audio_streams]
    return streams.push_all(network_streams, [step.feats for step in steps], [step.ivector for step in steps])
