"""The words of an utterance with their times. Times are in seconds from the utterance's start."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from nnet.speech.audio.reading import Recording


class TimedWord(NamedTuple):
    """A word of a transcript that was not found in the audio has None for its times, and a confidence of 0."""

    text: str  # as it was written, with the punctuation that touches it
    start: float | None
    end: float | None
    confidence: float  # from 0 to 1
    before: str = ""  # spaces, tags and loose punctuation
    after: str = " "


class Span(NamedTuple):
    label: str
    start: float
    end: float


@dataclass(frozen=True)
class TimedText:
    recording: Recording
    seconds: float
    words: list[TimedWord]

    @property
    def key(self) -> str:
        return self.recording.key

    @property
    def text(self) -> str:
        return joined(self.words)

    def tiers(self) -> dict[str, list[Span]]:
        """What a TextGrid shows, by the tier's name."""
        return {"words": [span for span, _ in self.found_words()]}

    def found_words(self) -> list[tuple[Span, float]]:
        """Those that have times, each with its confidence."""
        return [
            (Span(word.text, word.start, word.end), word.confidence)
            for word in self.words
            if word.start is not None and word.end is not None
        ]

    def as_json(self) -> dict[str, object]:
        words = [
            {"word": word.text, "start": word.start, "end": word.end, "confidence": word.confidence}
            for word in self.words
        ]
        return {"utterance": self.key, "seconds": round(self.seconds, 3), "text": self.text, "words": words}


def joined(words: Iterable[TimedWord]) -> str:
    """The words as running text, on one line."""
    return " ".join("".join(word.before + word.text + word.after for word in words).split())
