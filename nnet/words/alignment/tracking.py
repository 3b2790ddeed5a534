"""Following a transcript through a recording of any length, in flat memory and linear time.

Half a minute of audio is searched against the next minute or so of text. A *run* is a part of the best path between two
gaps. The path is kept up to the end of its best run, and the next window starts there. Unless that run leaves no doubt,
the window's last seconds are also looked for in the whole text. Since that may find a passage that is only quoted
early, or that matches by chance, the words that are finally kept are the best that are in the text's order.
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
_SHORT_PAUSE = 10  # frames that a probe keeps of each pause
_TEXT_PHONES = 700  # the text for a window; nobody speaks a phone in each frame for long
_SLICE_PHONES = 4000  # the text that is probed at once
_FULL_PROBES = 4  # after so many doubtful windows in a row, only one in so many is looked for beyond the nearest text

# Gains of a run. Chance alone gives a run more, the more text there is to choose from.
_CONVINCING_NEARBY = 25.0
_CONVINCING_ANYWHERE = 35.0
_CONVINCING_ALONE = 50.0  # if neither the word before it in the text nor the word after it is found
_CLEAR_GAIN = 0.55  # for each frame of words that the model hears well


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

    def keep_only(self, kept: list[Found]) -> None:
        """Drop the other words, with their phones."""
        is_dropped = np.zeros(len(self.is_speech), bool)
        for start, end in {(word.start, word.end) for word in self.words} - {(word.start, word.end) for word in kept}:
            is_dropped[start:end] = True
        self.ends_in_gap |= bool(self.words) and (not kept or kept[-1].end < self.words[-1].end)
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
            doubts = 0 if _is_on_track(words, window, is_lost) else doubts + 1
            if doubts and (place := self._look_elsewhere(window, next_word, doubts)) is not None:
                other_path, other_words = self._search(window, place, True, is_last)
                if _gain(_best_run(other_words)) > _gain(_best_run(words)):
                    path, words = other_path, other_words

            if is_last:
                kept = len(window.gains)
                if is_lost and words and words[0].first != next_word and not _is_convincing(words, window):
                    words = []
            else:
                last_frame = WINDOW - (_PROBE if doubts else _UNSETTLED)
                words = _settled(words, last_frame) if _is_convincing(words, window) else []
                kept = words[-1].end if words else WINDOW - _PROBE
            track.extend(window, path, words, kept)
            next_word, is_lost = words[-1].stop if words else next_word, track.ends_in_gap
            ahead = ahead.select(slice(kept, None))
        if len(track.is_speech) > WINDOW:
            track.keep_only(_without_islands(_in_order(track.words), len(self._sentence)))
        return track

    def _search(self, window: Frames, first: int, is_lost: bool, is_last: bool) -> tuple[BestPath, list[Found]]:
        passage = self._passage(first, _TEXT_PHONES)
        path = passage.search.best_path(window.gains, starts_in_gap=is_lost, must_finish=is_last)
        assert path
        return path, list(passage.words_on(path))

    def _look_elsewhere(self, window: Frames, near: int, doubts: int) -> int | None:
        """A word from which the window's text can be searched, if the window's last speech is anywhere in the text."""
        if self._phones_before[-1] <= _TEXT_PHONES and near == 0:  # the window has had the whole text
            return None
        speech = np.flatnonzero(np.convolve(window.is_speech, np.ones(_SHORT_PAUSE))[: len(window.gains)])
        probe = window.gains[speech[-_PROBE:]]
        if not len(probe):
            return None
        slices = sorted(self._slices, key=lambda passage: max(passage.first - near, near - passage.stop))
        best: list[Found] = []
        for passage in slices if doubts <= _FULL_PROBES or doubts % _FULL_PROBES == 0 else slices[:2]:
            path = passage.search.best_path(probe, starts_in_gap=True, must_finish=False)
            assert path
            best = max(best, _best_run(list(passage.words_on(path))), key=_gain)
            if _gain(best) >= _CONVINCING_ANYWHERE and best[-1].end - best[0].start > 0.8 * len(
                probe
            ):  # past all doubt
                break
        if _gain(best) < _CONVINCING_ANYWHERE:
            return None
        return int(np.searchsorted(self._phones_before, self._phones_before[best[-1].stop] - _TEXT_PHONES + _UNSETTLED))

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


def _gain(run: list[Found]) -> float:
    return sum(word.gain for word in run)


def _best_run(words: list[Found]) -> list[Found]:
    return max(runs(words), key=_gain, default=[])


def _has_most_speech(run: list[Found], window: Frames) -> bool:
    return bool(run and 2 * window.is_speech[run[0].start : run[-1].end].sum() > window.is_speech.sum())


def _is_convincing(words: list[Found], window: Frames) -> bool:
    """Whether the best run gains more than chance gives, or gains and has most of the little speech that there is."""
    best = _best_run(words)
    return _gain(best) >= _CONVINCING_NEARBY or (_gain(best) > 0 and _has_most_speech(best, window))


def _is_on_track(words: list[Found], window: Frames, was_lost: bool) -> bool:
    """Whether the best run is convincing, and goes on from the last window or has most of this one's speech."""
    if not _is_convincing(words, window):
        return False
    best = _best_run(words)
    goes_on = not was_lost and best[0] == words[0] and not best[0].after_gap
    return goes_on or _has_most_speech(best, window)


def _settled(words: list[Found], last_frame: int) -> list[Found]:
    """The words that later audio will not change. If it can be, the last is one before a pause."""
    last_frame = min(last_frame, _best_run(words)[-1].end)
    settled = [word for word in words if word.end <= last_frame]
    for count in reversed(range(1, min(len(settled) + 1, len(words)))):
        if words[count - 1].end < settled[-1].end - _UNSETTLED:
            break
        if words[count - 1].end < words[count].start:
            return settled[:count]
    return settled


def _without_islands(words: list[Found], num_words: int) -> list[Found]:
    """Where the text is not what is spoken, a few words here and there still match by chance."""
    firsts, stops = {num_words, *(word.first for word in words)}, {0, *(word.stop for word in words)}
    return [
        word
        for run in runs(words)
        if run[0].first in stops or run[-1].stop in firsts or _gain(run) >= _CONVINCING_ALONE
        for word in run
    ]


def _in_order(words: list[Found]) -> list[Found]:
    """The heaviest subsequence whose places in the text increase. A word weighs as much as its run gains."""
    if all(before.stop <= after.first for before, after in pairwise(words)):
        return words
    weights = [weight for run in runs(words) for weight in [max(_gain(run), 1.0)] * len(run)]
    # For each place in the text: the weight of the heaviest subsequence that stops there, and its last word.
    heaviest = np.zeros(max(word.stop for word in words) + 1)
    last_word = np.full(len(heaviest), -1)
    before = []  # for each word, the one before it in the heaviest subsequence that it ends
    for number, word in enumerate(words):
        place = heaviest[: word.first + 1].argmax()
        before.append(int(last_word[place]))
        if heaviest[place] + weights[number] > heaviest[word.stop]:
            heaviest[word.stop], last_word[word.stop] = heaviest[place] + weights[number], number
    kept, number = [], int(last_word[heaviest.argmax()])
    while number >= 0:
        kept.append(words[number]._replace(after_gap=words[number].after_gap or before[number] != number - 1))
        number = before[number]
    return kept[::-1]
