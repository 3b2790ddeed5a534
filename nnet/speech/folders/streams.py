"""Live audio through a model folder: samples in, the network's output out."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress, zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnet.errors import ConfigError
from nnet.runtime.streaming import streams
from nnet.speech.audio.decoder import BLOCK
from nnet.speech.audio.samples import LiveScaler
from nnet.speech.folders.front_end import FrontEnd, FrontEndStream
from nnet.speech.ivectors.online import Speaker
from nnet.speech.rows import append_rows

STEP_SECONDS = 0.2  # of audio between one i-vector and the next, as in Vosk


class Step(NamedTuple):
    """What a network's stream is given at once."""

    feats: np.ndarray
    ivector: np.ndarray | None


_NO_STEP = Step(np.zeros((0, 0), np.float32), None)


class LiveFrontEnd:
    """Turns one utterance into steps. With i-vectors, each is 200 ms, and has the i-vector of all the audio so far."""

    def __init__(
        self, front_end: FrontEnd, sample_rate: int, key: str, speaker: Speaker | None, live: bool = True
    ) -> None:
        self._stream = FrontEndStream(front_end, sample_rate, key, speaker, live)
        self._is_timed = front_end.extractor is not None
        self._step_size = round(STEP_SECONDS * sample_rate) if self._is_timed else BLOCK
        self._held = np.zeros(0, np.float32)  # samples that do not fill a step yet

    def push(self, samples: np.ndarray, last: bool) -> list[Step]:
        samples = np.concatenate([self._held, samples])
        usable = len(samples) - len(samples) % self._step_size if self._is_timed else len(samples)
        self._held = samples[usable:].copy()
        steps = [self._step(samples[start : start + self._step_size]) for start in range(0, usable, self._step_size)]
        if last:
            steps.append(self._step(self._held, last=True))
            self._stream.update_speaker()
        return steps

    def _step(self, samples: np.ndarray, last: bool = False) -> Step:
        feats, ivectors = self._stream.push(samples, last), self._stream.ivectors
        return Step(feats, ivectors.latest() if ivectors else None)


def take_steps(
    network_streams: Sequence[streams.Stream], steps: Sequence[list[Step]], are_last: Sequence[bool]
) -> list[np.ndarray]:
    """The output rows of each stream for its steps. The streams advance together, so that the network gets batches."""
    first, *later = list(zip_longest(*steps, fillvalue=_NO_STEP)) or [[_NO_STEP] * len(steps)]
    outputs = streams.push_all(network_streams, [step.feats for step in first], [step.ivector for step in first])
    for together in later:
        taking = [number for number, step in enumerate(together) if step is not _NO_STEP]
        feats, ivectors = zip(*(together[number] for number in taking))
        for number, rows in zip(taking, streams.push_all([network_streams[each] for each in taking], feats, ivectors)):
            append_rows(outputs[number], rows)
    if ending := list(compress(network_streams, are_last)):
        for output, rows in zip(compress(outputs, are_last), streams.finish_all(ending)):
            append_rows(output, rows)
    return outputs


class AudioStream:
    """One utterance. Made by `ModelFolder.stream`.

    A model with i-vectors advances in steps of 200 ms, each with the i-vector of all the audio so far. So the output
    does not depend on how the samples are cut into pushes.
    """

    def __init__(self, scaler: LiveScaler, front_end: LiveFrontEnd, network_stream: streams.Stream) -> None:
        self._scaler, self._front_end, self._network_stream = scaler, front_end, network_stream
        self._is_finished = False

    def push(self, samples: ArrayLike | bytes) -> np.ndarray:
        """The output rows that these samples complete, perhaps none. Bytes are 16-bit little-endian PCM."""
        return push_all([self], [samples])[0]

    def finish(self) -> np.ndarray:
        """The remaining rows. This ends the stream, and updates its speaker."""
        return finish_all([self])[0]

    def _steps(self, samples: np.ndarray, last: bool) -> list[Step]:
        self._is_finished = last
        return self._front_end.push(self._scaler.push(samples, last), last)


def push_all(audio_streams: Sequence[AudioStream], samples: Sequence[ArrayLike | bytes]) -> list[np.ndarray]:
    """What `push` gives for each stream with its samples, with the network run in batches.

    If any of the arguments is refused, no stream has changed.
    """
    return _advance(audio_streams, samples, last=False)


def finish_all(audio_streams: Sequence[AudioStream]) -> list[np.ndarray]:
    """What `finish` gives for each stream, with the network run in batches."""
    return _advance(audio_streams, [b""] * len(audio_streams), last=True)


def _advance(
    audio_streams: Sequence[AudioStream], samples: Sequence[ArrayLike | bytes], last: bool
) -> list[np.ndarray]:
    if not all(isinstance(stream, AudioStream) for stream in audio_streams):
        raise ConfigError("the streams must be those that `ModelFolder.stream` makes")
    if len(set(audio_streams)) < len(audio_streams):
        raise ConfigError("a stream can be given only once in a call")
    if any(stream._is_finished for stream in audio_streams):
        raise ConfigError("the stream has finished; make another for the next utterance")
    if len(samples) != len(audio_streams):
        raise ConfigError(f"there are {len(samples)} arrays of samples for {len(audio_streams)} streams")
    arrays = [stream._scaler.checked(each) for stream, each in zip(audio_streams, samples)]
    steps = [stream._steps(array, last) for stream, array in zip(audio_streams, arrays)]
    return take_steps([stream._network_stream for stream in audio_streams], steps, [last] * len(steps))
