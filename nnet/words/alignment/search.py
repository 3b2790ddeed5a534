"""Viterbi's search in a transcript's graph, with gaps for speech that is not written and words that are not spoken.

A *boundary* is a place between words: boundary k comes before word k. Each has a filler state, which any frame fits
equally well. A path may leave the text at a boundary, for `GAP_COST`, stay in the filler for as long as it likes, and
come back at that boundary or any later one:

    text      0 --the-- 1 --cat-- 2 --sat-- 3
              |         |         |         |
    filler   F0 ------ F1 ------ F2 ------ F3

Where the model lacks a word, its boundary has a second filler state, which is free to enter and cannot be bypassed.
Scores are relative to the filler's, so a path gains where the text is spoken, and loses where it is not.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from nnet.formats.io.stream import Array
from nnet.words.alignment.graphs import NO_WORD, TranscriptGraph

GAP_COST = 14.0
_UNKNOWN_COST = 0.04  # for each frame of a word that the model lacks, so that it does not last for minutes

GAP, UNKNOWN = -2, -3  # beside NO_WORD, which is silence, the frames of a path that are in no known word


class BestPath(NamedTuple):
    """Each field has a value for each frame."""

    word: Array  # its place in the graph's sentence; or NO_WORD, GAP or UNKNOWN
    boundary: Array  # the last one that the path has reached
    phone: Array  # 0 in a filler
    ends_phone: Array
    gain: Array  # what the frame adds to the path's score, without the cost of gaps


class _Arcs(NamedTuple):
    source: Array
    target: Array
    pdf: Array  # -1 for the filler
    cost: Array

    def select(self, chosen: Array) -> _Arcs:
        return _Arcs(*(column[chosen] for column in self))


def _filler_arcs(source: Array, target: Array, cost: float) -> _Arcs:
    return _Arcs(source, target, np.full(len(source), -1), np.full(len(source), cost))


class _Text:
    """A transcript's graph, with the places where a path can leave it and come back."""

    def __init__(self, graph: TranscriptGraph) -> None:
        fst, num_ends = graph.fst, len(graph.phone)
        self.arcs = arcs = _Arcs(fst.source, fst.nextstate, fst.ilabel - 1, fst.weight)
        phone_end = np.arange(fst.num_states)  # for each state, the one at which its phone ends
        leaving_loops = arcs.select((arcs.source >= num_ends) & (arcs.target < num_ends))
        phone_end[leaving_loops.source] = leaving_loops.target
        word = graph.word[phone_end]
        self.word, self.phone = word, graph.phone[phone_end]  # by state

        into_silence = arcs.select((arcs.source < num_ends) & (word[arcs.target] == NO_WORD))
        self.boundary = np.maximum(word, 0)  # by state, the last one that it has reached
        self.boundary[into_silence.target] = word[into_silence.source] + 1

        # A path leaves where a word or a silence has ended, and comes back as it would after a silence.
        self.exits = exits = np.union1d(into_silence.source, np.flatnonzero(graph.word == NO_WORD))
        self.exit_boundary = np.where(word[exits] == NO_WORD, self.boundary[exits], word[exits] + 1)
        self.starts_word = (word[arcs.target] != NO_WORD) & (word[arcs.source] != word[arcs.target])  # by arc
        self.entries = arcs.select(self.starts_word & (word[arcs.source] == NO_WORD) & (arcs.source != fst.start))

    def with_fillers(self, gaps: Array, unknowns: Array, has_unknown: Array) -> _Arcs:
        """All the arcs, by target, given each boundary's two filler states and whether it has unknown words."""
        word, exits, entries = self.word, self.exits, self.entries
        before_unknown = has_unknown[self.exit_boundary]
        after_unknown = entries.select(has_unknown[word[entries.target]])
        parts = [
            self.arcs.select(~(self.starts_word & has_unknown[word[self.arcs.target]])),
            # Into a gap, round it, and out of it.
            _filler_arcs(exits, gaps[self.exit_boundary], GAP_COST),
            _filler_arcs(gaps, gaps, 0),
            entries._replace(source=gaps[word[entries.target]]),
            # Into unknown words, round them, and out of them to the next word or a gap.
            _filler_arcs(exits[before_unknown], unknowns[self.exit_boundary[before_unknown]], 0),
            _filler_arcs(unknowns[has_unknown], unknowns[has_unknown], _UNKNOWN_COST),
            after_unknown._replace(source=unknowns[word[after_unknown.target]]),
            _filler_arcs(unknowns[has_unknown], gaps[has_unknown], GAP_COST),
        ]
        arcs = _Arcs(*map(np.concatenate, zip(*parts)))
        return arcs.select(np.argsort(arcs.target, kind="stable"))


class GappedSearch:
    """The search is exact. It keeps every state's score at every frame, so give it a minute or so at a time.

    `unknown` holds the boundaries at which there are words that the model lacks.
    """

    def __init__(self, graph: TranscriptGraph, unknown: Collection[int] = ()) -> None:
        text, boundaries = _Text(graph), np.arange(graph.word.max() + 2)
        self._gaps = graph.fst.num_states + boundaries
        unknowns, has_unknown = self._gaps + len(boundaries), np.isin(boundaries, list(unknown))
        arcs = text.with_fillers(self._gaps, unknowns, has_unknown)
        source, target, pdf = (column.astype(np.intp) for column in arcs[:3])  # `take` would convert them each time
        self._arcs = _Arcs(source, target, pdf, arcs.cost.astype(np.float32))

        self._word = np.concatenate([text.word, np.repeat([GAP, UNKNOWN], len(boundaries))])
        self._boundary = np.concatenate([text.boundary, boundaries, boundaries])
        self._phone = np.concatenate([text.phone, np.zeros(2 * len(boundaries), int)])
        self._first_arc = np.searchsorted(target, np.arange(len(self._word) + 1)).tolist()
        self._start, self._num_ends = graph.fst.start, len(graph.phone)
        self._finals = unknowns[-1:] if has_unknown[-1] else np.flatnonzero(np.isfinite(graph.fst.final))

    def best_path(
        self, gains: Array, *, starts_in_gap: bool = False, must_finish: bool = True, forced: bool = False
    ) -> BestPath | None:
        """For `Frames.gains`. A path that must finish ends after the last word, or in a gap.

        A forced path has no gaps, and is None if there are too few frames for the text.
        """
        source, target, pdf, cost = self._arcs
        gains = np.column_stack([gains, np.zeros(len(gains), np.float32)])  # the filler's is the last
        scores = np.full((len(gains) + 1, len(self._word)), -np.inf, np.float32)
        gaps = slice(self._gaps[0], self._gaps[-1] + 1)
        scores[0, gaps if starts_in_gap else self._start] = 0
        for before, after, row in zip(scores, scores[1:], gains):
            through_arcs = before.take(source)
            through_arcs += row.take(pdf)
            through_arcs -= cost
            np.maximum.at(after, target, through_arcs)
            after[gaps] = -np.inf if forced else np.maximum.accumulate(after[gaps])

        ends = np.append(self._finals, self._gaps[-1]) if must_finish else np.arange(len(self._word))
        last = int(ends[scores[-1, ends].argmax()])
        return self._trace_back(last, scores, gains) if np.isfinite(scores[-1, last]) else None

    def _trace_back(self, state: int, scores: Array, gains: Array) -> BestPath:
        source, _, pdf, cost = self._arcs
        first_gap, last_gap = self._gaps[[0, -1]].tolist()
        taken = np.empty(len(gains), int)
        for frame in reversed(range(len(gains))):
            if first_gap <= state <= last_gap:  # a filler's score is that of the first filler that has it
                state = first_gap + int(scores[frame + 1, first_gap : state + 1].argmax())
            first, stop = self._first_arc[state], self._first_arc[state + 1]
            through_arcs = scores[frame, source[first:stop]] + gains[frame, pdf[first:stop]] - cost[first:stop]
            taken[frame] = arc = first + through_arcs.argmax()
            state = source[arc]
        arcs = self._arcs.select(taken)
        gain = np.where(arcs.pdf < 0, 0, gains[np.arange(len(gains)), arcs.pdf] - arcs.cost)
        states = arcs.target
        return BestPath(self._word[states], self._boundary[states], self._phone[states], states < self._num_ends, gain)
