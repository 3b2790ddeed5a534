"""Following a transcript through a recording of any length, in flat memory and linear time.

Half a minute of audio is searched against the next minute or so of text. The path is kept up to its last word that is
in a convincing run, and the next window starts there. If nothing in a window is convincing, the place in the text is
lost, and the window's last seconds are looked for in the whole text. Since that may find a passage that is merely
quoted early, or said twice, the words that are finally kept are the most that are in the text's order.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from nnet.words.alignment.background import Frames
from nnet.words.alignment.graphs import NO_WORD, Phonetics, Sentence
from nnet.words.alignment.search import GAP, UNKNOWN, BestPath, GappedSearch

WINDOW = 1000  # frames that are searched at once
_UNSETTLED = 150  # frames at a window's end, where later audio may yet change the path
_PROBE = 350  # frames that are looked for in the whole text
_TEXT_PHONES = 700  # the text for a window; nobody speaks a phone in each frame for long
_SLICE_PHONES = 4000  # the text that is probed at once
_FULL_PROBES = 4  # after so many doubtful windows in a row, only one in so many is looked for beyond the nearest text

# A run is a part of a path between gaps. Chance alone gives one the less gain, the less text there is to choose from.
_CONVINCING_NEARBY = 25.0
_CONVINCING_ANYWHERE = 35.0
_CLEAR_GAIN = 0.55  # for a frame
_CERTAIN = 80.0  # even in a text of few different words, such as digits


class Phone(NamedTuple):
    phone: int
    start: int  # in frames, as is all else here
    end: int


class Found(NamedTuple):
    """A word that the model knows; or a row of words that it lacks, which share their frames."""

    first: int  # the words' places in the transcript
    stop: int
    start: int
    end: int
    gain: float  # over the filler
    after_gap: bool  # whether the path has been in a gap since the word before


@dataclass
class Track:
    words: list[Found] = field(default_factory=list)
    phones: list[Phone] = field(default_factory=list)
    is_speech: list[bool] = field(default_factory=list)  # by frame
    ends_in_gap: bool = True
    margin: float = 0.0  # the sum over the frames
    spoken_frames: int = 0  # those that are speech, or are in a word

    def score(self) -> float:
        return self.margin / max(self.spoken_frames, 1)

    def is_whole(self, num_words: int) -> bool:
        """Whether it has all the words, and no gap."""
        has_gap = self.ends_in_gap or any(word.after_gap for word in self.words)
        return not has_gap and sum(word.stop - word.first for word in self.words) == num_words

    def is_clear(self) -> bool:
        """Whether the model hears the words that were found as well as it hears ordinary speech."""
        return sum(word.gain - _CLEAR_GAIN * (word.end - word.start) for word in self.words) > 0

    def extend(self, window: Frames, path: BestPath, words: list[Found], frames: int) -> None:
        """Add the first so many frames of a window, with the words that were kept in them. All else is a gap."""
        offset, is_speech = len(self.is_speech), window.is_speech[:frames]
        is_kept = np.arange(frames) < (words[-1].end if words else 0)
        self.ends_in_gap = bool((path.word[:frames][~is_kept] != NO_WORD).any())
        is_kept |= not self.ends_in_gap
        self.words += [word._replace(start=word.start + offset, end=word.end + offset) for word in words]
        ends = (np.flatnonzero(is_kept & (path.ends_phone | (path.phone == 0))[:frames]) + 1).tolist()
        phones = (Phone(int(path.phone[end - 1]), offset + start, offset + end) for start, end in pairwise([0, *ends]))
        self.phones += [phone for phone in phones if phone.phone]
        self.is_speech += is_speech.tolist()
        self.margin += float(window.filler_margin[:frames].sum() + path.gain[:frames][is_kept].sum())
        self.spoken_frames += int((is_speech | (is_kept & (path.word[:frames] >= 0))).sum())

    def keep_in_order(self) -> None:
        """Drop the fewest words, with their phones, so that the rest are in the text's order."""
        kept = _in_order(self.words)
        is_dropped = np.zeros(len(self.is_speech), bool)
        for start, end in {(word.start, word.end) for word in self.words} - {(word.start, word.end) for word in kept}:
            is_dropped[start:end] = True
        self.ends_in_gap |= bool(kept) and kept[-1].end < self.words[-1].end
        self.words, self.phones = kept, [phone for phone in self.phones if not is_dropped[phone.start]]


@dataclass(frozen=True)
class _Passage:
    """The words of the transcript from `first` to `stop`, ready to be searched."""

    first: int
    stop: int
    known: list[int]  # the places of those that the model knows, which are the words of the search's graph
    search: GappedSearch

    def words_on(self, path: BestPath) -> Iterator[Found]:
        edges = [self.first - 1, *self.known, self.stop]
        start, after_gap = 0, False
        for (word, boundary), frames in groupby(zip(path.word.tolist(), path.boundary.tolist())):
            end = start + len(list(frames))
            if word == GAP:
                after_gap = True
            elif word != NO_WORD:
                first = edges[boundary] + 1 if word == UNKNOWN else self.known[word]
                stop = edges[boundary + 1] if word == UNKNOWN else first + 1
                yield Found(first, stop, start, end, float(path.gain[start:end].sum()), after_gap)
                after_gap = False
            start = end


class Tracker:
    """`sentence` has no pronunciations for a word that the model lacks."""

    def __init__(self, phonetics: Phonetics, sentence: Sentence) -> None:
        self._phonetics, self._sentence = phonetics, sentence
        self._phones_before = np.cumsum([0, *(min(map(len, word), default=0) for word in sentence)])

    def force(self, frames: Frames) -> Track | None:
        """The track if the whole text is spoken and nothing else; None if there are too few frames for that."""
        if self._phones_before[-1] > len(frames.gains):
            return None
        passage, track = self._passage(0, self._phones_before[-1]), Track()
        path = passage.search.best_path(frames.gains, forced=True)
        if path is None:
            return None
        track.extend(frames, path, list(passage.words_on(path)), len(frames.gains))
        return track

    def follow(self, blocks: Iterable[Frames]) -> Track:
        track, next_word, is_lost, doubts = Track(), 0, False, 0
        blocks = iter(blocks)
        ahead = next(blocks, None)
        while ahead is not None and len(ahead.gains):
            while len(ahead.gains) <= WINDOW and (block := next(blocks, None)):
                ahead = ahead.followed_by(block)
            window, is_last = ahead.select(slice(WINDOW)), len(ahead.gains) <= WINDOW
            path, words = self._search(window, next_word, is_lost, is_last)
            doubts = 0 if _is_on_track(words, is_lost) else doubts + 1
            if doubts and (place := self._look_elsewhere(window, next_word, doubts)) is not None:
                other_path, other_words = self._search(window, place, True, is_last)
                if _best_gain(other_words) > _best_gain(words):
                    path, words = other_path, other_words

            if is_last:
                words, kept = words if not is_lost or _convincing(words) else [], len(window.gains)
            else:
                words = _settled(words)
                kept = words[-1].end if words else WINDOW - _PROBE
            track.extend(window, path, words, kept)
            next_word, is_lost = words[-1].stop if words else next_word, not words
            ahead = ahead.select(slice(kept, None))
        track.keep_in_order()
        return track

    def _search(self, window: Frames, first: int, is_lost: bool, is_last: bool) -> tuple[BestPath, list[Found]]:
        passage = self._passage(first, _TEXT_PHONES)
        path = passage.search.best_path(window.gains, starts_in_gap=is_lost, must_finish=is_last)
        assert path
        return path, list(passage.words_on(path))

    def _look_elsewhere(self, window: Frames, near: int, doubts: int) -> int | None:
        """A word from which the window's text can be searched, if the window's last speech is anywhere in the text."""
        if self._phones_before[-1] <= _TEXT_PHONES and near == 0:
            return None
        speech = np.flatnonzero(np.convolve(window.is_speech, np.ones(10))[: len(window.gains)])
        probe = window.gains[speech[-_PROBE:]]
        if not len(probe):
            return None
        slices = sorted(self._slices, key=lambda passage: max(passage.first - near, near - passage.stop))
        for passage in slices if doubts <= _FULL_PROBES or doubts % _FULL_PROBES == 0 else slices[:2]:
            path = passage.search.best_path(probe, starts_in_gap=True, must_finish=False)
            assert path
            if words := _convincing(list(passage.words_on(path)), _CONVINCING_ANYWHERE):
                phones = self._phones_before[words[-1].stop] - _TEXT_PHONES + _UNSETTLED
                return int(np.searchsorted(self._phones_before, phones))
        return None

    @cached_property
    def _slices(self) -> list[_Passage]:
        """The whole text, in passages that overlap by as many phones as a probe has frames."""
        phones = range(0, max(self._phones_before[-1] - _PROBE, 1), _SLICE_PHONES - _PROBE)
        return [self._passage(int(first), _SLICE_PHONES) for first in np.searchsorted(self._phones_before, phones)]

    def _passage(self, first: int, phones: int) -> _Passage:
        stop = int(np.searchsorted(self._phones_before, self._phones_before[first] + phones, "right"))
        stop = min(stop, len(self._sentence))
        known = [place for place in range(first, stop) if self._sentence[place]]
        unknown = {bisect_left(known, place) for place in range(first, stop) if not self._sentence[place]}
        graph = self._phonetics.numerator([self._sentence[place] for place in known])
        return _Passage(first, stop, known, GappedSearch(graph, unknown))


def runs(words: Sequence[Found]) -> list[list[Found]]:
    """The words, divided at the gaps."""
    found: list[list[Found]] = []
    for word in words:
        if word.after_gap or not found:
            found.append([])
        found[-1].append(word)
    return found


def _best_gain(words: list[Found]) -> float:
    return max((sum(word.gain for word in run) for run in runs(words)), default=0.0)


def _is_on_track(words: list[Found], was_lost: bool) -> bool:
    """Whether a window's words leave no reason to look elsewhere in the text."""
    goes_on = words and not was_lost and not words[0].after_gap
    return _best_gain(words) >= _CERTAIN or bool(goes_on and _convincing(runs(words)[0]))


def _convincing(words: list[Found], least: float | None = None) -> list[Found]:
    """The words up to the end of the last run that has so much gain."""
    least = least or _CONVINCING_NEARBY
    ends = [run[-1].end for run in runs(words) if sum(word.gain for word in run) >= least]
    return [word for word in words if ends and word.end <= ends[-1]]


def _settled(words: list[Found]) -> list[Found]:
    """The words of a window that later audio will not change. If it can be, the last is one before a pause."""
    settled = [word for word in _convincing(words) if word.end <= WINDOW - _UNSETTLED]
    for count in reversed(range(1, min(len(settled) + 1, len(words)))):
        if words[count - 1].end < settled[-1].end - _UNSETTLED:
            break
        if words[count - 1].end < words[count].start:
            return settled[:count]
    return settled


def _in_order(words: list[Found]) -> list[Found]:
    """The longest subsequence whose places in the text increase, by patience sorting."""
    tails: list[int] = []  # for each length, the word that ends the subsequence with the earliest end in the text
    before: list[int] = []  # for each word, the one before it in the longest subsequence that it ends
    for number, word in enumerate(words):
        length = bisect_left(tails, word.first, key=lambda tail: words[tail].stop - 1)
        before.append(tails[length - 1] if length else -1)
        tails[length : length + 1] = [number]
    kept, number = [], tails[-1] if tails else -1
    while number >= 0:
        kept.append(words[number]._replace(after_gap=words[number].after_gap or before[number] != number - 1))
        number = before[number]
    return kept[::-1]
