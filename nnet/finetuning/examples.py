"""Choosing what to train on: cutting long recordings, dropping what cannot be used, and holding some back."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from nnet.words.alignment.aligner import Aligner, Span
from nnet.words.matched_corpus import MatchedCorpus, Transcribed

log = logging.getLogger("nnet")

LONGEST = 20.0  # seconds; the memory of a training step grows with the longest utterance
_MARGIN = 1.0  # seconds of a pause that a piece keeps at either end
_MOST_HELD_BACK = 1800.0  # seconds

_TOO_SHORT = "too short for its transcript"


class Dropped(NamedTuple):
    key: str
    reason: str
    detail: str = ""


@dataclass
class ChosenExamples:
    usable: list[Transcribed] = field(default_factory=list)
    dropped: list[Dropped] = field(default_factory=list)


def select_examples(material: MatchedCorpus) -> ChosenExamples:
    selection = ChosenExamples(dropped=[Dropped(key, "no transcript") for key in material.untranscribed])
    short, long = [], []
    for utterance in material.utterances:
        if not utterance.words:
            selection.dropped.append(Dropped(utterance.key, "no words in its transcript"))
        elif utterance.seconds <= LONGEST:
            short.append(utterance)
        else:
            long.append(utterance)

    for utterance, alignment in zip(long, Aligner(material).align_all(long)):
        if alignment.words:
            pieces = list(_cut(utterance, alignment.words))
            log.info("cut '%s', of %.0f s, into %d pieces", utterance.key, utterance.seconds, len(pieces))
            short += pieces
        else:
            selection.dropped.append(Dropped(utterance.key, _TOO_SHORT))

    for utterance in short:
        if fault := _fault(utterance, material):
            selection.dropped.append(fault)
        else:
            selection.usable.append(utterance)
    return selection


def _fault(utterance: Transcribed, material: MatchedCorpus) -> Dropped | None:
    if unknown := utterance.unknown_words:
        return Dropped(utterance.key, "words that the model lacks", " ".join(unknown))
    if utterance.seconds > 2 * LONGEST:
        return Dropped(utterance.key, "one word that lasts too long", utterance.text)
    language = material.language
    needed = language.phonetics.numerator(language.sentence(utterance.words)).fewest_frames
    if math.isinf(needed):
        return Dropped(utterance.key, "a pair of phones that the graph lacks")
    if needed > material.output_frames(utterance.seconds):
        detail = f"it lasts {utterance.seconds:.2f} s, and needs {needed * material.output_shift:.2f} s"
        return Dropped(utterance.key, _TOO_SHORT, detail)
    return None


def _cut(utterance: Transcribed, spans: list[Span]) -> Iterator[Transcribed]:
    """Pieces of at most LONGEST seconds, which meet in the middle of pauses."""
    starts, ends = np.array([span.start for span in spans]), np.array([span.end for span in spans])
    middles = (ends[:-1] + starts[1:]) / 2
    pauses = starts[1:] - ends[:-1]  # number n is after word n
    starts = np.maximum(starts - _MARGIN, np.append(0, middles))
    ends = np.minimum(ends + _MARGIN, np.append(middles, utterance.seconds))

    def runs(first: int, last: int) -> Iterator[tuple[int, int]]:
        """The first and last word of each piece. Each cut is at the longest pause that is not near an end."""
        if first == last or ends[last] - starts[first] <= LONGEST:
            yield first, last
            return
        quarter = (last - first) // 4
        after = first + quarter + int(pauses[first + quarter : last - quarter].argmax())
        yield from runs(first, after)
        yield from runs(after + 1, last)

    whole = utterance.recording
    for first, last in runs(0, len(spans) - 1):
        start, end = float(starts[first]), float(ends[last])
        key = f"{whole.key}@{start:.2f}-{end:.2f}"
        recording = replace(whole, key=key, start=whole.start + start, end=whole.start + end)
        yield Transcribed(recording, end - start, utterance.words[first : last + 1], utterance.speaker)


def hold_back(utterances: list[Transcribed], share: float, seed: int) -> tuple[list[Transcribed], list[Transcribed]]:
    """Those to train on, and at least one to hold back. Each speaker gives about the same share."""
    share = min(share, _MOST_HELD_BACK / sum(utterance.seconds for utterance in utterances))
    count = min(max(round(share * len(utterances)), 1), len(utterances) - 1)
    shuffled = np.random.default_rng(seed).permutation(len(utterances)).tolist()
    by_speaker = sorted(shuffled, key=lambda number: utterances[number].speaker)
    chosen = {by_speaker[int((turn + 0.5) * len(utterances) / count)] for turn in range(count)}
    training = [each for number, each in enumerate(utterances) if number not in chosen]
    return training, [each for number, each in enumerate(utterances) if number in chosen]
