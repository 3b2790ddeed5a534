"""Decoding with Vosk, on all cores.

Each thread keeps its recogniser, which expands a large graph as it goes, and so is several times as fast once it is
warm. All else starts afresh with each piece of audio, and Vosk's dither, which all threads would draw from one
generator, is replaced by seeded noise. A long recording is cut into pieces of about a minute, at its quietest moments.
"""

from __future__ import annotations

import json
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnet.errors import ConfigError, FormatError, import_extra
from nnet.formats.io.files import reporting
from nnet.formats.io.stream import Array
from nnet.progress import Progress
from nnet.speech.audio.reading import Recording
from nnet.speech.features.options import FeatureOptions
from nnet.speech.folders.folder import ModelFolder
from nnet.speech.resample import Resampler
from nnet.system import usable_cores
from nnet.words.recognition.vosk_folder import write_vosk_folder
from nnet.words.timed.text import TimedText, TimedWord

_FEED_SECONDS = 0.2  # of audio in each call, as from a microphone
_SHORTEST_PIECE, _LONGEST_PIECE = 45, 75  # seconds
_PIECES_AHEAD = 4  # for each thread
_RECOGNISER_SECONDS = 600  # of audio; the expanded graph only grows, so a new recogniser then takes over
_QUIET_SECONDS = 0.4  # the length of the quietest moment, in whose middle a cut is made
_VOSK_SHIFT = 0.03  # Vosk takes this for the seconds between any model's outputs


class Grammar(NamedTuple):
    """The only phrases to listen for, in the model's words."""

    phrases: list[str]
    labels: dict[str, int]  # each word's in HCLr.fst


class _Word(NamedTuple):
    text: str
    start: float  # in Vosk's seconds, from the start of the piece
    end: float
    confidence: float


class _Piece(NamedTuple):
    recording: Recording
    start: int  # in samples at the model's rate
    samples: Array
    is_last: bool


class _Worker:
    """A thread, and the recogniser that only it uses."""

    def __init__(self, make_recogniser: Callable[[], Any], rate: int) -> None:
        self.thread, self.samples_given = ThreadPoolExecutor(1, "nnet-decoder"), 0
        self._make_recogniser, self._rate = make_recogniser, rate
        self._recogniser: Any = None
        self._samples_heard = 0  # by this recogniser, whose clock runs on from piece to piece

    def recognise(self, samples: Array) -> list[_Word]:
        if not self._recogniser or self._samples_heard > _RECOGNISER_SECONDS * self._rate:
            self._recogniser, self._samples_heard = self._make_recogniser(), 0
            self._recogniser.SetWords(True)
        results, step = [], round(_FEED_SECONDS * self._rate)
        for start in range(0, len(samples), step):
            is_at_pause = self._recogniser.AcceptWaveform(samples[start : start + step].tobytes())
            if is_at_pause and start + step < len(samples):  # straight after a Result, FinalResult would not reset
                results.append(self._recogniser.Result())
        results.append(self._recogniser.FinalResult())
        began = float(np.float32(self._samples_heard) / np.float32(self._rate))  # as Vosk rounds it
        self._samples_heard += len(samples)
        words = (word for result in results for word in json.loads(result).get("result", []))
        return [_Word(word["word"], word["start"] - began, word["end"] - began, word["conf"]) for word in words]


class Decoder:
    """Without a grammar, the folder's language model is used."""

    def __init__(self, folder: ModelFolder, grammar: Grammar | None = None, threads: int | None = None) -> None:
        self._vosk = import_extra("vosk", "vosk")
        self._vosk.SetLogLevel(-2)  # errors only
        self._folder, self._rate, self._threads = folder, folder.sample_rate, threads or usable_cores()
        self._phrases = [json.dumps(grammar.phrases, ensure_ascii=False)] if grammar else []
        features = folder.front_end.features.options
        assert isinstance(features, FeatureOptions)
        self._dither = features.dither
        with tempfile.TemporaryDirectory(prefix="nnet-vosk-") as scratch:
            with reporting(scratch, "write"):
                write_vosk_folder(folder, Path(scratch), grammar.labels if grammar else None)
            try:
                self._model = self._vosk.Model(scratch)
            except Exception:  # Vosk raises nothing more specific
                raise FormatError(f"{folder.layout.folder}: Vosk cannot load this model; its reason is above") from None

    def decode_all(self, recordings: Sequence[Recording], seconds: float | None = None) -> Iterator[TimedText]:
        """In order. `seconds` is the length of all the audio, for the progress bar."""
        words: list[TimedWord] = []
        pieces = (piece for recording in recordings for piece in self._pieces(recording))
        done = 0.0
        with Progress("decoding", "seconds", round(seconds or 0) or None) as progress:
            for piece, found in self._in_parallel(pieces):
                words += found
                length = len(piece.samples) / self._rate
                progress.advance(round(done + length) - round(done))
                done += length
                if piece.is_last:
                    yield TimedText(piece.recording, piece.start / self._rate + length, words)
                    words = []

    def _in_parallel(self, pieces: Iterable[_Piece]) -> Iterator[tuple[_Piece, list[TimedWord]]]:
        """Only a few pieces are read ahead, so that the memory does not grow with the audio."""
        waiting: deque[tuple[_Piece, Future[list[TimedWord]]]] = deque()
        make = partial(self._vosk.KaldiRecognizer, self._model, self._rate, *self._phrases)
        workers = [_Worker(make, self._rate) for _ in range(self._threads)]
        try:
            for piece in pieces:
                worker = min(workers, key=lambda each: each.samples_given)  # not the first to be free, which is chance
                worker.samples_given += len(piece.samples)
                waiting.append((piece, worker.thread.submit(self._decode, piece, worker)))
                if len(waiting) > _PIECES_AHEAD * self._threads:
                    first, future = waiting.popleft()
                    yield first, future.result()
            yield from ((piece, future.result()) for piece, future in waiting)
        finally:
            for worker in workers:
                worker.thread.shutdown(cancel_futures=True)

    def _pieces(self, recording: Recording) -> Iterator[_Piece]:
        start, samples = 0, np.zeros(0, np.float32)
        with recording.open() as sound:
            resampler = Resampler(sound.rate, self._rate, self._folder.front_end.features.bandwidth)
            for block, is_last in sound.marked_blocks():
                samples = np.append(samples, block if sound.rate == self._rate else resampler.push(block, is_last))
                while len(samples) > _LONGEST_PIECE * self._rate:
                    cut = _quietest(samples[: _LONGEST_PIECE * self._rate], self._rate)
                    yield _Piece(recording, start, samples[:cut], is_last=False)
                    start, samples = start + cut, samples[cut:]
        yield _Piece(recording, start, samples, is_last=True)

    def _decode(self, piece: _Piece, worker: _Worker) -> list[TimedWord]:
        noise = np.random.default_rng(0).normal(0, self._dither, len(piece.samples))
        samples = np.rint(piece.samples + noise).clip(-(2**15), 2**15 - 1).astype("<i2")
        try:
            words = worker.recognise(samples)
        except Exception as cause:
            raise ConfigError(f"{piece.recording.name}: Vosk failed: {cause}") from None

        scale = self._folder.frame_shift * self._folder.frame_subsampling_factor / _VOSK_SHIFT

        def seconds(vosk_time: float) -> float:
            return round(piece.start / self._rate + min(max(vosk_time, 0) * scale, len(samples) / self._rate), 3)

        return [TimedWord(text, seconds(start), seconds(end), round(sure, 3)) for text, start, end, sure in words]


def _quietest(samples: Array, rate: int) -> int:
    """The middle of the quietest moment after the shortest piece's end."""
    first, width = _SHORTEST_PIECE * rate, round(_QUIET_SECONDS * rate)
    energy = np.cumsum(np.square(samples[first:], dtype=float))
    return first + int((energy[width:] - energy[:-width]).argmin()) + width // 2
