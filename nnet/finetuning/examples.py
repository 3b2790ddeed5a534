"""Choosing what to train on: cutting long recordings, dropping what cannot be used, and holding some back."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nnet.corpora.source import GivenUtterance
from nnet.errors import ConfigError
from nnet.integers import ceil_div
from nnet.words.alignment.aligner import Aligner
from nnet.words.alignment.alignment import Alignment
from nnet.words.alignment.fit import mismatch
from nnet.words.lexicon.vocabulary import Word
from nnet.words.matched_corpus import MatchedCorpus, Transcribed

log = logging.getLogger("nnet")

LONGEST = 20.0  # seconds; the memory of a training step grows with the longest utterance
_MARGIN = 1.0  # seconds of a pause that a piece keeps at either end
_MOST_SAMPLED = 100  # short utterances that are aligned, to see that the transcripts belong to the audio
_MOST_HELD_BACK = 1800.0  # seconds
_SHORTEST_GENERAL, _LONGEST_GENERAL = 0.1, 6.0  # seconds

_UNKNOWN = "words that the model lacks"


class Piece(NamedTuple):
    """Words `first` to `stop - 1` of one of the corpus's utterances, with their seconds in it. It may be the whole."""

    utterance: int
    first: int
    stop: int
    start: float
    end: float

    def cut_from(self, utterances: Sequence[Transcribed]) -> Transcribed:
        whole = utterances[self.utterance]
        words = whole.words[self.first : self.stop]
        if (self.start, self.end) == (0, whole.seconds):
            return replace(whole, words=words)
        key, offset = f"{whole.key}@{self.start:.2f}-{self.end:.2f}", whole.recording.start
        recording = replace(whole.recording, key=key, start=offset + self.start, end=offset + self.end)
        return replace(whole, recording=recording, seconds=self.end - self.start, words=words)


class Dropped(NamedTuple):
    key: str
    reason: str
    detail: str = ""


@dataclass
class Selection:
    usable: list[Piece] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)
    words_not_found: int = 0  # in long recordings

    def add(self, piece: Piece, corpus: MatchedCorpus) -> None:
        if fault := _fault(piece.cut_from(corpus.utterances), corpus):
            self.dropped.append(fault)
        else:
            self.usable.append(piece)


def select_examples(corpus: MatchedCorpus) -> Selection:
    """Short utterances whole, and the stretches of long ones that fit, by the corpus's network as it now is."""
    selection = Selection(dropped=[Dropped(key, "no transcript") for key in corpus.untranscribed])
    long = {}
    for number, utterance in enumerate(corpus.utterances):
        if not utterance.words:
            selection.dropped.append(Dropped(utterance.key, "no words in its transcript"))
        elif utterance.seconds <= LONGEST:
            selection.add(Piece(number, 0, len(utterance.words), 0.0, utterance.seconds), corpus)
        else:
            long[number] = utterance

    step = ceil_div(len(selection.usable), _MOST_SAMPLED) or 1
    sample = [corpus.utterances[piece.utterance] for piece in selection.usable[::step]]
    alignments = list(Aligner(corpus).align_all([*long.values(), *sample]))
    if reason := mismatch(alignments):
        raise ConfigError(reason)

    for (number, utterance), alignment in zip(long.items(), alignments):
        pieces = [piece for stretch in alignment.stretches for piece in _cut(Piece(number, *stretch), alignment)]
        for piece in pieces:
            selection.add(piece, corpus)
        selection.dropped += _words_between(pieces, utterance)
        found = sum(piece.stop - piece.first for piece in pieces)
        selection.words_not_found += len(utterance.words) - len(utterance.unknown_words) - found
        log.info(
            "cut '%s' into %d pieces, with %d of its %d words", utterance.key, len(pieces), found, len(utterance.words)
        )
    return selection


def _fault(utterance: Transcribed, corpus: MatchedCorpus) -> Dropped | None:
    if unknown := utterance.unknown_words:
        return Dropped(utterance.key, _UNKNOWN, " ".join(unknown))
    if utterance.seconds > 2 * LONGEST:
        return Dropped(utterance.key, "one word that lasts too long", utterance.text)
    language = corpus.language
    needed = language.phonetics.numerator(language.sentence(utterance.words)).fewest_frames
    if math.isinf(needed):
        return Dropped(utterance.key, "a pair of phones that the graph lacks")
    if needed > corpus.output_frames(utterance.seconds):
        detail = f"it lasts {utterance.seconds:.2f} s, and needs {needed * corpus.output_shift:.2f} s"
        return Dropped(utterance.key, "too short for its transcript", detail)
    return None


def _cut(stretch: Piece, alignment: Alignment) -> Iterator[Piece]:
    """Pieces of at most LONGEST seconds, which meet in the middle of pauses."""
    starts, ends = np.array([(word.start, word.end) for word in alignment.words[stretch.first : stretch.stop]]).T
    middles = (ends[:-1] + starts[1:]) / 2
    pauses = starts[1:] - ends[:-1]  # number n is after word n
    starts = np.maximum(starts - _MARGIN, np.append(stretch.start, middles))
    ends = np.minimum(ends + _MARGIN, np.append(middles, stretch.end))

    def runs(first: int, last: int) -> Iterator[tuple[int, int]]:
        """The first and last word of each piece. Each cut is at the longest pause that is not near an end."""
        if first == last or ends[last] - starts[first] <= LONGEST:
            yield first, last
            return
        quarter = (last - first) // 4
        after = first + quarter + int(pauses[first + quarter : last - quarter].argmax())
        yield from runs(first, after)
        yield from runs(after + 1, last)

    for first, last in runs(0, len(starts) - 1):
        words = stretch.first + first, stretch.first + last + 1
        yield Piece(stretch.utterance, *words, float(starts[first]), float(ends[last]))


def _words_between(pieces: list[Piece], utterance: Transcribed) -> Iterator[Dropped]:
    """The runs of the utterance's words that are in none of its pieces."""
    edges = [0, *(edge for piece in pieces for edge in (piece.first, piece.stop)), len(utterance.words)]
    for first, stop in zip(edges[::2], edges[1::2]):
        if words := utterance.words[first:stop]:
            reason = _UNKNOWN if any(not word.spelling for word in words) else "not found in the audio"
            yield Dropped(f"{utterance.key}#{first + 1}-{stop}", reason, " ".join(word.text for word in words))


def sentences_outside(pieces: Sequence[Piece], utterances: Sequence[Transcribed]) -> list[list[Word]]:
    """The lines of all the transcripts, but for the words of these pieces."""
    left_out = {(piece.utterance, place) for piece in pieces for place in range(piece.first, piece.stop)}
    sentences: list[list[Word]] = []
    for number, utterance in enumerate(utterances):
        sentences.append([])
        for place, word in enumerate(utterance.words):
            if "\n" in word.before:
                sentences.append([])
            if (number, place) not in left_out:
                sentences[-1].append(word)
            if (number, place) in left_out or "\n" in word.after:
                sentences.append([])
    return [sentence for sentence in sentences if sentence]


def general_chunks(recordings: Sequence[GivenUtterance]) -> list[Transcribed]:
    """General audio has no words to keep whole, so each recording is cut into equal parts."""
    wholes = [Transcribed(each.recording, each.seconds, []) for each in recordings if each.seconds >= _SHORTEST_GENERAL]
    chunks = []
    for number, whole in enumerate(wholes):
        edges = np.linspace(0, whole.seconds, math.ceil(whole.seconds / _LONGEST_GENERAL) + 1).tolist()
        chunks += [Piece(number, 0, 0, start, end).cut_from(wholes) for start, end in pairwise(edges)]
    return chunks


def choose_held_back(utterances: Sequence[Transcribed], share: float, seed: int) -> set[int]:
    """The places of those to hold back: at least one, and not all. Each speaker gives about the same share."""
    share = min(share, _MOST_HELD_BACK / sum(utterance.seconds for utterance in utterances))
    count = min(max(round(share * len(utterances)), 1), len(utterances) - 1)
    shuffled = np.random.default_rng(seed % 2**64).permutation(len(utterances)).tolist()
    by_speaker = sorted(shuffled, key=lambda number: utterances[number].speaker)
    return {by_speaker[int((step + 0.5) * len(utterances) / count)] for step in range(count)}
