"""Running the front end on the coming utterances in other threads, while the caller runs the network.

An utterance becomes one or more *pieces*. Threads make the first piece of each utterance in a window, and of the oldest
also its next piece. The caller gets the same pieces and errors, in the same order, as without threads.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import replace
from typing import Generic, Protocol, TypeVar

import numpy as np

from nnet.devices import Device
from nnet.devices.cpu.scheduling.team import default_threads
from nnet.errors import ConfigError, NnetError
from nnet.integers import ceil_div
from nnet.speech.audio.reading import Audio, Utterance
from nnet.speech.ivectors.online import Speaker

_WINDOW = 32  # utterances; short ones fill a few batches of the network
_MOST_THREADS = 4  # with more, they would wait for the GIL
_MOST_COPIED = 1 << 19  # samples

OnFailure = Callable[[ConfigError], None]
Spoken = tuple[Utterance, Speaker | None]


class _Piece(Protocol):
    @property
    def is_last(self) -> bool: ...


Piece = TypeVar("Piece", bound=_Piece)
PiecesOf = Callable[[Utterance, Speaker | None], Iterator[Piece]]


def all_pieces(
    utterances: Iterable[Spoken], pieces_of: PiecesOf[Piece], on_failure: OnFailure | None, device: Device
) -> Iterator[Piece]:
    """The pieces of each utterance in turn. `utterances` and `on_failure` are used only in the caller's thread."""
    cores = getattr(device, "threads", None) or default_threads()
    if cores == 1:
        for utterance, speaker in utterances:
            with _reporting_failure(on_failure):
                yield from pieces_of(utterance, speaker)
        return
    threads = ThreadPoolExecutor(min(ceil_div(cores, 2), _MOST_THREADS), "nnet-front-end")
    try:
        for job in _started_jobs(utterances, pieces_of, threads):
            with _reporting_failure(on_failure):
                yield from job.pieces()
    finally:
        threads.shutdown(cancel_futures=True)


@contextmanager
def _reporting_failure(on_failure: OnFailure | None) -> Iterator[None]:
    """An utterance that does not suit the job is an error, unless there is a function to tell."""
    try:
        yield
    except ConfigError as error:
        if on_failure is None:
            raise
        on_failure(error)


class _Job(Generic[Piece]):
    """The making of one utterance's pieces."""

    def __init__(self, pieces: Iterator[Piece], speaker: Speaker | None, threads: ThreadPoolExecutor) -> None:
        self._pieces, self.speaker, self._threads = pieces, speaker, threads
        self._coming: Future[Piece | None] | None = None
        self._is_complete = False  # whether the last piece has been made, and so the speaker updated

    def start(self, earlier: _Job[Piece] | None = None) -> None:
        """Have a thread make the next piece, unless the speaker's `earlier` utterance has several."""
        awaited = [earlier._coming] if earlier and earlier._coming else []

        def make() -> Piece | None:
            wait(awaited)
            return self._make() if earlier is None or earlier._is_complete else None

        self._coming = self._threads.submit(copy_context().run, make)

    def _make(self) -> Piece:
        piece = next(self._pieces)
        self._is_complete = piece.is_last
        return piece

    def pieces(self) -> Iterator[Piece]:
        while not (piece := self._take()).is_last:
            self.start()
            yield piece
        yield piece

    def _take(self) -> Piece:
        return (self._coming and self._coming.result()) or self._make()


def _started_jobs(
    utterances: Iterable[Spoken], pieces_of: PiecesOf[Piece], threads: ThreadPoolExecutor
) -> Iterator[_Job[Piece]]:
    window: deque[_Job[Piece]] = deque()
    try:
        for utterance, speaker in utterances:
            snapshot = _snapshot(utterance)
            job = _Job(pieces_of(snapshot or utterance, speaker), speaker, threads)
            if snapshot:
                job.start(next((each for each in reversed(window) if speaker and each.speaker is speaker), None))
            window.append(job)
            while len(window) > (_WINDOW if snapshot else 0):
                yield window.popleft()
    except NnetError:  # the utterances before a bad line of a list still get their outputs
        yield from window
        raise
    yield from window


def _snapshot(utterance: Utterance) -> Utterance | None:
    """The same utterance in a form that a thread may read at any time, if there is a cheap one.

    The caller may refill its array for the next utterance. Commands must run in order, and one may never end.
    """
    if isinstance(utterance, Audio):
        is_short = isinstance(utterance.samples, np.ndarray) and utterance.samples.size <= _MOST_COPIED
        return replace(utterance, samples=utterance.samples.copy()) if is_short else None
    return None if utterance.is_spooled else utterance
