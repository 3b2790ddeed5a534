"""Running a recurrent model on recordings as Vosk does: through a stream, which carries the state from start to end."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

from nnet.runtime.streaming.streams import Stream
from nnet.speech.audio.reading import Utterance
from nnet.speech.folders import pieces
from nnet.speech.folders.front_end import FrontEnd
from nnet.speech.folders.pieces import Block, OnFailure, Spoken, reporting_failure
from nnet.speech.folders.streams import LiveFrontEnd, Step, take_steps
from nnet.speech.ivectors.online import Speaker

_BATCH_FRAMES = 24_000  # of short utterances, which run together


class RecurrentComputer:
    """Gives `blocks` as a `PieceComputer` does. Short utterances run in batches, and a long one runs alone."""

    def __init__(self, front_end: FrontEnd, new_stream: Callable[[], Stream]) -> None:
        self._front_end, self._new_stream = front_end, new_stream
        new_stream()  # this refuses a network that cannot stream

    def blocks(self, utterances: Iterable[Spoken], on_failure: OnFailure | None) -> Iterator[Block]:
        batch: list[tuple[str, list[Step]]] = []
        num_frames = 0  # in the batch
        for utterance, speaker in utterances:
            with reporting_failure(on_failure):
                stream = None  # the utterance's own, if it is long
                for steps, is_last in self._pieces(utterance, speaker):
                    is_first = stream is None
                    is_short = is_first and is_last
                    if is_short:
                        batch.append((utterance.key, steps))
                        num_frames += _num_frames(steps)
                    if not is_short or num_frames >= _BATCH_FRAMES:
                        yield from self._run_together(batch)
                        batch, num_frames = [], 0
                    if not is_short:
                        stream = stream or self._new_stream()
                        yield Block(utterance.key, take_steps([stream], [steps], is_last)[0], is_first, is_last)
        yield from self._run_together(batch)

    def _run_together(self, batch: list[tuple[str, list[Step]]]) -> Iterator[Block]:
        outputs = take_steps([self._new_stream() for _ in batch], [steps for _, steps in batch], last=True)
        return (Block(key, rows, is_first=True, is_last=True) for (key, _), rows in zip(batch, outputs))

    def _pieces(self, utterance: Utterance, speaker: Speaker | None) -> Iterator[tuple[list[Step], bool]]:
        """The utterance's steps, about a minute at a time, and whether they are its last."""
        steps: list[Step] = []
        is_empty = True
        with utterance.open() as sound:
            # Pitch that waited for the end would leave the whole utterance with one i-vector.
            has_ivectors = self._front_end.extractor is not None
            live = LiveFrontEnd(self._front_end, sound.rate, utterance.key, speaker, live=has_ivectors)
            for samples, is_last in sound.marked_blocks():
                steps += live.push(samples, is_last)
                if not is_last and _num_frames(steps) >= pieces.PIECE_FRAMES:
                    yield steps, False
                    steps, is_empty = [], False
            if is_empty and not _num_frames(steps):
                raise self._front_end.too_short()
        yield steps, True


def _num_frames(steps: list[Step]) -> int:
    return sum(len(step.feats) for step in steps)
