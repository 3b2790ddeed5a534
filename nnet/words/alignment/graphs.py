"""The numerator graph of a transcript, and denominator graphs.

Each is made as a graph of units, and then expanded to an acceptor of pdfs, with one arc for each frame. A unit from
state A to state B lasts one frame or more:

    A --first--> B        A --first--> L        L --loop--> L        L --loop--> B

Units with the same loop pdf and the same B share their L. All that can follow a phone hangs on B alone, and not on
each L as in Kaldi's graphs, so the same paths take a quarter of the arcs.

With triphones, a transcript's states also hold the phone that comes next. A denominator's do not, since it would need
phones ** 3 arcs. It lets a phone be any of the units that it has after its left phone, each as likely as the others.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from nnet.formats.fst import Fst
from nnet.formats.io.stream import Array
from nnet.words.lexicon.contexts import NO_UNIT, ContextTable
from nnet.words.lexicon.phone_arcs import ranges
from nnet.words.lexicon.spelling import Pronunciation
from nnet.words.lexicon.units import Units

Sentence: TypeAlias = Sequence[Sequence[Pronunciation]]  # the pronunciations of each word

NO_WORD = -1

_FRAME_COST = math.log(2)  # after each frame, a phone is as likely to end as to go on
_UNSEEN_SHARE = 0.01  # of a phone's probability, which smoothing spreads over all that can follow it


class PhoneGraph(NamedTuple):
    """Each state is a phone, and each arc says which may come next. State 0 is the start, and no arc leads to it."""

    phone: Array  # by state; 0 for the start
    source: Array
    target: Array
    cost: Array  # by arc
    final: Array  # by state, the cost of ending there


class _UnitArcs(NamedTuple):
    source: Array
    target: Array
    left: Array  # the phone before the unit's
    phone: Array
    unit: Array
    cost: Array


@dataclass(frozen=True, eq=False)
class TranscriptGraph:
    """The states numbered below `len(phone)` are those at which a phone has just ended."""

    fst: Fst  # its labels are pdfs plus 1
    phone: Array  # the phone that ends at each of those states
    word: Array  # the place in the transcript of the word that it is in, or NO_WORD for optional silence

    @cached_property
    def fewest_frames(self) -> float:
        """The length of the shortest path; infinity if there is none."""
        fewest = np.where(np.isfinite(self.fst.final), 0, np.inf).tolist()
        source, target = self.fst.source, self.fst.nextstate
        ending = target < len(self.phone)  # a shortest path has only arcs that end a phone
        order = np.argsort(-target[ending], kind="stable")
        for before, after in zip(source[ending][order].tolist(), target[ending][order].tolist()):
            fewest[before] = min(fewest[before], fewest[after] + 1)
        return fewest[self.fst.start]


@dataclass(frozen=True, eq=False)
class Phonetics:
    """All that turns pronunciations into graphs. A *bigram* is P(phone | left phone), by [left phone, phone]."""

    units: Units
    contexts: ContextTable
    silence: int  # the phone that may come before and after any word

    @property
    def num_pdfs(self) -> int:
        return self.units.num_pdfs

    @cached_property
    def pairs(self) -> Array:
        """For each [left phone, phone], whether they can come in that order. Left of an utterance's first is 0."""
        return self.contexts.pairs

    @cached_property
    def inventory(self) -> tuple[Array, Array, Array]:
        """Every unit that occurs in some context: its phone, its first pdf and its loop pdf."""
        left, phone = np.nonzero(self.pairs)
        phone, row = np.unique([phone, self.contexts.row_of[left, phone]], axis=1)
        bounds, choices = self.contexts.choices
        which, choice = ranges(bounds[row], bounds[row + 1])
        phone, unit = np.unique([phone[which], choices[choice]], axis=1)
        return phone, *self.units.pdfs(unit)

    def numerator(self, sentence: Sentence, bigram: Array | None = None) -> TranscriptGraph:
        """Every way to say the sentence. With the denominator's `bigram`, a path costs the same in both graphs."""
        graph, words = self.phone_graph(sentence)
        fst, origin = self.expand(graph, bigram)
        return TranscriptGraph(fst, graph.phone[origin], words[origin])

    def phone_graph(self, sentence: Sentence) -> tuple[PhoneGraph, Array]:
        """Every way to say the sentence; and for each state, its word's place in the sentence, or NO_WORD."""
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
        return PhoneGraph(np.array(phones), source, target, np.zeros(len(arcs)), final), np.array(words)

    def expand(self, graph: PhoneGraph, bigram: Array | None = None) -> tuple[Fst, Array]:
        """The acceptor of pdfs, and the state of `graph` for each of its first states, where phones have just ended."""
        if self.contexts.looks_right:
            return self._expand_triphones(graph, bigram)
        left, phone = graph.phone[graph.source], graph.phone[graph.target]
        arcs = _UnitArcs(graph.source, graph.target, left, phone, self.contexts.unit(left, phone), graph.cost)
        return self._acceptor(arcs, graph.final, bigram), np.arange(len(graph.phone))

    def _expand_triphones(self, graph: PhoneGraph, bigram: Array | None) -> tuple[Fst, Array]:
        """Each arc of `graph` becomes a state: its source has just ended, and its target comes next.

        Arcs to an extra last state stand for the end of the utterance. The arcs from the start all become state 0.
        """
        ending, end = np.flatnonzero(np.isfinite(graph.final)), len(graph.phone)
        order = np.argsort(np.append(graph.source, ending), kind="stable")
        source = np.append(graph.source, ending)[order]
        target = np.append(graph.target, np.full(len(ending), end))[order]
        cost = np.append(graph.cost, graph.final[ending])[order]
        state = np.cumsum(source > 0)

        before, after = ranges(np.searchsorted(source, target), np.searchsorted(source, target, "right"))
        left, phone, right = np.append(graph.phone, 0)[[source[before], target[before], target[after]]]
        unit = self.contexts.unit(left, phone, right)
        origin, final = np.zeros(state[-1] + 1, int), np.full(state[-1] + 1, np.inf)
        origin[state], final[state[target == end]] = source, cost[target == end]
        arcs = _UnitArcs(state[before], state[after], left, phone, unit, cost[before])
        return self._acceptor(arcs, final, bigram), origin

    def denominator(self, bigram: Array | None = None) -> Fst:
        """Any phone after any other. Its first states are the phones themselves; every state is final, as in Kaldi."""
        left, phone = np.nonzero(self.pairs if bigram is None else self.pairs & (bigram > 0))
        (first_choice, choices), row = self.contexts.choices, self.contexts.row_of[left, phone]
        pair, choice = ranges(first_choice[row], first_choice[row + 1])
        left, phone = left[pair], phone[pair]
        arcs = _UnitArcs(left, phone, left, phone, choices[choice], np.zeros(len(pair)))
        fst = self._acceptor(arcs, np.zeros(len(self.pairs)), bigram)
        fst.final[:] = 0
        return fst

    def pdf_loop(self) -> Fst:
        """The least that a denominator can know: any pdf after any other."""
        count = self.num_pdfs
        labels, states = np.arange(1, count + 1), np.zeros(count, int)
        return Fst.from_arcs(0, [0.0], states, labels, labels, np.full(count, math.log(count)), states)

    def _acceptor(self, arcs: _UnitArcs, final: Array, bigram: Array | None) -> Fst:
        """From a graph of units. Those that the tree lacks, or that the bigram forbids, are left out."""
        probability = np.ones(len(arcs.unit))
        if bigram is not None:
            choices = np.diff(self.contexts.choices[0])[self.contexts.row_of[arcs.left, arcs.phone]]
            probability = bigram[arcs.left, arcs.phone] / np.maximum(choices, 1)
        possible = (arcs.unit != NO_UNIT) & (probability > 0)
        source, target = arcs.source[possible], arcs.target[possible]
        cost = _FRAME_COST + arcs.cost[possible] - np.log(probability[possible])

        (first_pdf, later_pdf), num_pdfs = self.units.pdfs(arcs.unit[possible]), self.num_pdfs
        loops, loop_of_unit = np.unique(target.astype(np.int64) * num_pdfs + later_pdf, return_inverse=True)
        loop_end, loop_pdf = np.divmod(loops, num_pdfs)
        loop, loop_cost = len(final) + np.arange(len(loops)), np.full(len(loops), _FRAME_COST)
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
        counts = np.zeros(self.pairs.shape)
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
        return normalised(counts * self.pairs)

    def smoothed(self, bigram: Array) -> Array:
        """A bigram that also allows every other pair of phones that the tree has."""
        uniform = normalised(self.pairs.astype(float))
        return normalised((1 - _UNSEEN_SHARE) * bigram + _UNSEEN_SHARE * uniform)


def normalised(counts: Array) -> Array:
    """Each row divided by its sum, unless that is 0."""
    sums = counts.sum(axis=1, keepdims=True)
    return counts / np.where(sums > 0, sums, 1)
