"""What aligning finds for one utterance: the times of its words, what is left over, and the stretches that fit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from nnet.words.alignment.tracking import Found, Track, runs
from nnet.words.matched_corpus import Transcribed
from nnet.words.timed.text import Span, TimedText, TimedWord

_CONFIDENCE_SCALE = 0.5  # of a word's gain; frames are not independent, so the gain overstates the evidence
_SHORTEST_SPEECH = 8  # frames of speech in a gap that are more than a breath or a click
_LONGEST_PAUSE = 33  # frames of a pause inside one span of unwritten speech
_WRONG_WORD = -8.0  # a word that loses so much to the filler ends a stretch
_SURE_WORD = 4.0  # beside a gap, a stretch begins and ends with a word that gains so much
_SURE_STRETCH = 25.0  # the gain that a stretch needs, unless it is the whole utterance


class Stretch(NamedTuple):
    """From `start` to `end` in seconds, the words from `first` up to `stop` are spoken, and nothing else is."""

    first: int
    stop: int
    start: float
    end: float


@dataclass(frozen=True)
class Alignment(TimedText):
    """`words` has one for each word of the transcript, whether it was found or not.

    `score` is the transcript's margin over the background model, for a frame of speech. It is -infinity if the
    utterance is too short for its transcript. Where it is doubtful, `decoy_score` is that of another utterance's text.
    A short utterance `fits` if its score is high enough and nothing is left over; a long one, if it is much covered.
    """

    phones: list[Span]
    unwritten: list[Span]  # speech that the transcript does not have
    stretches: list[Stretch]
    score: float
    fits: bool
    decoy_score: float | None = None

    @property
    def unspoken(self) -> list[TimedWord]:
        """The words that were not found."""
        return [word for word in self.words if word.start is None]

    @property
    def is_much_covered(self) -> bool:
        """Whether the stretches hold a third of the words, or a third of the audio."""
        words = sum(stretch.stop - stretch.first for stretch in self.stretches)
        seconds = sum(stretch.end - stretch.start for stretch in self.stretches)
        return bool(self.stretches) and (3 * words >= len(self.words) or 3 * seconds >= self.seconds)

    def tiers(self) -> dict[str, list[Span]]:
        return {**super().tiers(), "phones": self.phones, "unwritten": self.unwritten}

    def as_json(self) -> dict[str, object]:
        return super().as_json() | {
            "score": round(self.score, 3) if np.isfinite(self.score) else None,
            "fits": self.fits,
            "unwritten": [{"start": span.start, "end": span.end} for span in self.unwritten],
        }


class TrackReader:
    """Reads an alignment's parts off a track, whose frames are `shift` seconds apart."""

    def __init__(self, track: Track, utterance: Transcribed, shift: float) -> None:
        self._track, self._utterance, self._shift = track, utterance, shift
        self._is_speech = np.array(track.is_speech, bool)
        self._found = [self._without_pauses(word) if self._is_unknown(word) else word for word in track.words]

    def words(self) -> list[TimedWord]:
        words = [TimedWord(word.written, None, None, 0.0, word.before, word.after) for word in self._utterance.words]
        for found in self._found:
            # Words that the model lacks share their frames by their lengths. Their confidence is a half.
            lengths = np.cumsum([0, *(len(word.text) for word in words[found.first : found.stop])])
            edges = [self._seconds(edge) for edge in found.start + (found.end - found.start) * lengths / lengths[-1]]
            confidence = round(float(1 + np.tanh(_CONFIDENCE_SCALE * found.gain / 2)) / 2, 3)  # the logistic function
            for place, (start, end) in enumerate(pairwise(edges), found.first):
                words[place] = words[place]._replace(start=start, end=end, confidence=confidence)
        return words

    def phones(self, names: Mapping[int, str]) -> list[Span]:
        return [
            Span(names[phone], self._seconds(start), self._seconds(end)) for phone, start, end in self._track.phones
        ]

    def unwritten(self) -> list[Span]:
        """The speech in the gaps."""
        spans = []
        for start, end in self._gaps():
            speech = start + np.flatnonzero(self._is_speech[start:end])
            for frames in np.split(speech, np.flatnonzero(np.diff(speech) > _LONGEST_PAUSE) + 1):
                if len(frames) >= _SHORTEST_SPEECH:
                    spans.append(Span("speech", self._seconds(frames[0]), self._seconds(frames[-1] + 1)))
        return spans

    def stretches(self) -> list[Stretch]:
        """Words beside a gap are the likeliest to be misplaced, so there a stretch is cut back to a sure word."""
        stretches, found = [], {place for word in self._found for place in range(word.first, word.stop)}
        skipped = set(range(len(self._utterance.words))) - found
        for words, start, end in self._clean_runs():
            opens, closes = words[0].first == 0 and start == 0, self._is_last(words[-1], end)
            sure = [number for number, word in enumerate(words) if word.gain >= _SURE_WORD]
            # The first of the words that are not spoken may be like the next one that is, and take its place.
            sure = sure[1:] if words[0].first - 1 in skipped else sure
            sure = sure[:-1] if words[-1].stop in skipped else sure
            if not (opens and closes) and (not sure or sum(word.gain for word in words) < _SURE_STRETCH):
                continue
            first, last = 0 if opens else sure[0], len(words) - 1 if closes else sure[-1]
            if not opens:
                start = self._pause_before(words[first].start, words[first - 1].end if first else start)
            if not closes:
                end = self._pause_after(words[last].end, words[last + 1].start if last + 1 < len(words) else end)
            stretches.append(Stretch(words[first].first, words[last].stop, self._seconds(start), self._seconds(end)))
        return stretches

    def _clean_runs(self) -> Iterator[tuple[list[Found], int, int]]:
        """Rows of known words that fit and have nothing between them, with the frames that no other word claims."""
        found, frames = self._found, len(self._is_speech)
        breaks = np.cumsum([self._follows_a_break(number) for number in range(len(found))])
        for _, group in groupby(range(len(found)), key=lambda number: (breaks[number], self._fits(found[number]))):
            numbers = list(group)
            first, last = numbers[0], numbers[-1]
            if self._fits(found[first]):
                start = found[first - 1].end if first else 0
                end = found[last + 1].start if last + 1 < len(found) else frames
                if first == 0 and self._follows_a_break(0):
                    start = max(self._pause_before(found[0].start, 0), 1)
                yield found[first : last + 1], start, end

    def _follows_a_break(self, number: int) -> bool:
        """Whether words are skipped before a word, or there is speech in a gap. A gap may be just a noisy pause."""
        word = self._found[number]
        stop, end = (self._found[number - 1].stop, self._found[number - 1].end) if number else (0, 0)
        return word.first != stop or (word.after_gap and self._has_speech(end, word.start))

    def _is_last(self, word: Found, end: int) -> bool:
        """Whether the word ends the text, and nothing is said after it."""
        speech_follows = self._track.ends_in_gap and self._has_speech(word.end, end)
        return word.stop == len(self._utterance.words) and not speech_follows

    def _gaps(self) -> Iterator[tuple[int, int]]:
        end = 0
        for run in runs(self._found):
            if run[0].after_gap:
                yield end, run[0].start
            end = run[-1].end
        if self._track.ends_in_gap:
            yield end, len(self._is_speech)

    def _has_speech(self, start: int, end: int) -> bool:
        return bool(self._is_speech[start:end].sum() >= _SHORTEST_SPEECH)

    def _pause_before(self, frame: int, limit: int) -> int:
        """The middle of the pause that ends at `frame`. The sound of a word may reach beyond its frames."""
        speech = np.flatnonzero(self._is_speech[limit : max(frame - 2, limit)])
        return (frame + limit + (int(speech[-1]) + 1 if len(speech) else 0)) // 2

    def _pause_after(self, frame: int, limit: int) -> int:
        speech = np.flatnonzero(self._is_speech[frame + 2 : limit])
        return (frame + (frame + 2 + int(speech[0]) if len(speech) else limit)) // 2

    def _fits(self, word: Found) -> bool:
        return not self._is_unknown(word) and word.gain > _WRONG_WORD

    def _is_unknown(self, word: Found) -> bool:
        return not self._utterance.words[word.first].spelling

    def _without_pauses(self, word: Found) -> Found:
        speech = word.start + np.flatnonzero(self._is_speech[word.start : word.end])
        return word._replace(start=int(speech[0]), end=int(speech[-1]) + 1) if len(speech) else word

    def _seconds(self, frame: float) -> float:
        return round(min(float(frame) * self._shift, self._utterance.seconds), 3)
