"""The numerator graph of a transcript, and denominator graphs.

Each is made as a graph of units, and then expanded to an acceptor of pdfs, with one arc for each frame. A unit from
state A to state B lasts one frame or more:

    A --first--> B        A --first--> L        L --loop--> L        L --loop--> B

Units with the same loop pdf and the same B share their L. All that can follow a phone hangs on B alone, and not on
each L as in Kaldi's graphs, so the same paths take a quarter of the arcs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from nnet.formats.fst import Fst
from nnet.formats.io.stream import Array
from nnet.words.lexicon.recovery import Pronunciation
from nnet.words.lexicon.units import NO_UNIT, Units

Sentence: TypeAlias = Sequence[Sequence[Pronunciation]]  # the pronunciations of each word

NO_WORD = -1

_FRAME_COST = math.log(2)  # after each frame, a phone is as likely to end as to go on
_UNSEEN_SHARE = 0.01  # of a phone's probability, which smoothing spreads over all that can follow it


@dataclass(frozen=True, eq=False)
class TranscriptGraph:
    """The states numbered below `len(phone)` are those at which a phone has just ended."""

    fst: Fst  # its labels are pdfs plus 1
    phone: Array  # the phone that ends at each of those states
    word: Array  # the place in the transcript of the word that it is in, or NO_WORD for optional silence

    @property
    def fewest_frames(self) -> float:
        return float(self.frames_to_end[self.fst.start])

    @cached_property
    def frames_to_end(self) -> Array:
        """The fewest frames from each state to a final one; infinity if there is no way."""
        fewest = np.where(np.isfinite(self.fst.final), 0, np.inf).tolist()
        source, target = self.fst.source, self.fst.nextstate
        ending = target < len(self.phone)  # a shortest path has only arcs that end a phone
        order = np.argsort(-target[ending], kind="stable")
        for before, after in zip(source[ending][order].tolist(), target[ending][order].tolist()):
            fewest[before] = min(fewest[before], fewest[after] + 1)
        return np.array(fewest)


@dataclass(frozen=True, eq=False)
class Phonetics:
    """All that turns pronunciations into graphs. A *bigram* is P(phone | left phone), laid out as `tree` is."""

    units: Units
    tree: Array  # the unit of each [left phone, phone], or NO_UNIT; left of an utterance's first phone is 0
    silence: int  # the phone that may come before and after any word

    def numerator(self, sentence: Sentence, bigram: Array | None = None) -> TranscriptGraph:
        """Every way to say the sentence. With the denominator's `bigram`, a path costs the same in both graphs."""
        phones, words = [0], [NO_WORD]  # by state; arcs lead only to later states
        arcs: list[tuple[int, int]] = []

        def add_state(phone: int, word: int, sources: list[int]) -> int:
            arcs.extend((source, len(phones)) for source in sources)
            phones.append(phone)
            words.append(word)
            return len(phones) - 1

        between_words = [0, add_state(self.silence, NO_WORD, [0])]
        for place, pronunciations in enumerate(sentence):
            before_last: dict[int, list[int]] = {}  # pronunciations that end in the same phone end in one state
            for *body, last in pronunciations:
                sources = between_words
                for phone in body:
                    sources = [add_state(phone, place, sources)]
                before_last.setdefault(last, []).extend(sources)
            ends = [add_state(last, place, sources) for last, sources in before_last.items()]
            between_words = [*ends, add_state(self.silence, NO_WORD, ends)]

        final = np.full(len(phones), np.inf)
        final[between_words] = 0
        source, target = np.array(arcs).T
        fst = self._expand(np.array(phones), source, target, final, bigram)
        return TranscriptGraph(fst, np.array(phones), np.array(words))

    def denominator(self, bigram: Array | None = None) -> Fst:
        """Any phone after any other. Its first states are the phones themselves; every state is final, as in Kaldi."""
        source, target = np.nonzero(self.tree != NO_UNIT)
        phones = np.arange(len(self.tree))
        fst = self._expand(phones, source, target, np.zeros(len(phones)), bigram)
        fst.final[:] = 0
        return fst

    def pdf_loop(self) -> Fst:
        """The least that a denominator can know: any pdf after any other."""
        count = self.units.num_pdfs
        labels, states = np.arange(1, count + 1), np.zeros(count, int)
        return Fst.from_arcs(0, [0.0], states, labels, labels, np.full(count, math.log(count)), states)

    def _expand(self, phones: Array, source: Array, target: Array, final: Array, bigram: Array | None) -> Fst:
        """From a graph in which each state has the phone that leads to it, and state 0 is the start."""
        unit = self.tree[phones[source], phones[target]]
        probability = np.ones(len(unit)) if bigram is None else bigram[phones[source], phones[target]]
        possible = (unit != NO_UNIT) & (probability > 0)
        source, target, unit = source[possible], target[possible], unit[possible]
        cost = _FRAME_COST - np.log(probability[possible])

        first_pdf, num_pdfs = self.units.first_pdf[unit], self.units.num_pdfs
        loops, loop_of_unit = np.unique(target * num_pdfs + self.units.loop_pdf[unit], return_inverse=True)
        loop_end, loop_pdf = np.divmod(loops, num_pdfs)
        loop, loop_cost = len(phones) + np.arange(len(loops)), np.full(len(loops), _FRAME_COST)
        labels = 1 + np.concatenate([first_pdf, first_pdf, loop_pdf, loop_pdf])
        return Fst.from_arcs(
            start=0,
            final=np.append(final, np.full(len(loops), np.inf)),
            source=np.concatenate([source, source, loop, loop]),
            ilabel=labels,
            olabel=labels,
            weight=np.concatenate([cost, cost, loop_cost, loop_cost]),
            nextstate=np.concatenate([target, loop[loop_of_unit], loop, loop_end]),
        )

    def bigram(self, sentences: Iterable[Sentence]) -> Array:
        """By expected counts, taking a word's pronunciations, and silence or none, as equally likely."""
        counts = np.zeros(self.tree.shape)
        for sentence in sentences:
            ends = [(0, 1.0)]  # each phone that can be the last so far, with its probability
            for pronunciations in sentence:
                share = 1 / len(pronunciations)
                for left, probability in ends:
                    counts[left, self.silence] += probability / 2
                for pronunciation in pronunciations:
                    counts[self.silence, pronunciation[0]] += share / 2
                    for left, probability in ends:
                        counts[left, pronunciation[0]] += share * probability / 2
                    for pair in pairwise(pronunciation):
                        counts[pair] += share
                ends = [(pronunciation[-1], share) for pronunciation in pronunciations]
            for left, probability in ends:
                counts[left, self.silence] += probability / 2
        return normalised(counts * (self.tree != NO_UNIT))

    def smoothed(self, bigram: Array) -> Array:
        """A bigram that also allows every other pair of phones that the tree has."""
        uniform = normalised((self.tree != NO_UNIT).astype(float))
        return normalised((1 - _UNSEEN_SHARE) * bigram + _UNSEEN_SHARE * uniform)


def normalised(counts: Array) -> Array:
    """Each row divided by its sum, unless that is 0."""
    sums = counts.sum(axis=1, keepdims=True)
    return counts / np.where(sums > 0, sums, 1)
