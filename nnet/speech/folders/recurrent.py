"""Running a recurrent model on recordings as Vosk does: through a stream, which carries the state from start to end."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from operator import length_hint
from typing import NamedTuple

from nnet.devices import Device
from nnet.runtime.streaming.streams import Stream
from nnet.speech.audio.reading import Utterance
from nnet.speech.folders import pieces
from nnet.speech.folders.ahead import OnFailure, Spoken, all_pieces
from nnet.speech.folders.front_end import FrontEnd
from nnet.speech.folders.pieces import Block
from nnet.speech.folders.streams import LiveFrontEnd, Step, take_steps
from nnet.speech.ivectors.online import Speaker

_BATCH_FRAMES = 24_000  # that run together, and whose outputs are thus held at once


class _Piece(NamedTuple):
    key: str
    steps: list[Step]
    is_first: bool
    is_last: bool


class RecurrentComputer:
    """Gives `blocks` as a `PieceComputer` does. The utterances of a batch run side by side, each in its own stream."""

    def __init__(self, front_end: FrontEnd, new_stream: Callable[[], Stream], device: Device) -> None:
        self._front_end, self._new_stream, self._device = front_end, new_stream, device
        self._open_stream = new_stream()  # of the latest utterance; this also refuses a network that cannot stream

    def blocks(self, utterances: Iterable[Spoken], on_failure: OnFailure | None) -> Iterator[Block]:
        batch: list[_Piece] = []  # at most one for each utterance
        num_frames, most_frames = 0, 0 if length_hint(utterances) == 1 else _BATCH_FRAMES
        for piece in all_pieces(utterances, self._pieces, on_failure, self._device):
            num_frames += _num_frames(piece.steps)
            if batch and not piece.is_first:
                piece = piece._replace(steps=batch[-1].steps + piece.steps, is_first=batch.pop().is_first)
            batch.append(piece)
            # The rest of an utterance that did not fit its batch runs alone, a piece at a time.
            if num_frames >= most_frames or not (piece.is_first or piece.is_last):
                yield from self._run(batch)
                batch, num_frames = [], 0
        if batch:
            yield from self._run(batch)

    def _run(self, batch: list[_Piece]) -> Iterator[Block]:
        streams = [self._new_stream() if piece.is_first else self._open_stream for piece in batch]
        self._open_stream = streams[-1]
        outputs = take_steps(streams, [piece.steps for piece in batch], [piece.is_last for piece in batch])
        for piece in batch:
            yield Block(piece.key, outputs.pop(0), piece.is_first, piece.is_last)

    def _pieces(self, utterance: Utterance, speaker: Speaker | None) -> Iterator[_Piece]:
        """The utterance's steps, about a minute at a time."""
        steps: list[Step] = []
        is_first = True
        with utterance.open() as sound:
            # Pitch that waited for the end would leave the whole utterance with one i-vector.
            has_ivectors = self._front_end.extractor is not None
            live = LiveFrontEnd(self._front_end, sound.rate, utterance.key, speaker, live=has_ivectors)
            for samples, is_last in sound.marked_blocks():
                steps += live.push(samples, is_last)
                if not is_last and _num_frames(steps) >= pieces.PIECE_FRAMES:
                    yield _Piece(utterance.key, steps, is_first, is_last=False)
                    steps, is_first = [], False
            if is_first and not _num_frames(steps):
                raise self._front_end.too_short()
        yield _Piece(utterance.key, steps, is_first, is_last=True)


def _num_frames(steps: list[Step]) -> int:
    return sum(len(step.feats) for step in steps)
