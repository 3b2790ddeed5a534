"""The best path through a graph, given the network's output for each frame."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nnet.formats.fst import Fst
from nnet.formats.io.stream import Array
from nnet.words.alignment.graphs import TranscriptGraph
from nnet.words.lexicon.recovery import ranges

_MAX_ACTIVE = 400  # states; the graph of a sentence has fewer, so only the search in a long recording is pruned


class BestPath(NamedTuple):
    states: Array  # where it is after each frame
    gains: Array  # what each frame adds to its score


class ForcedSearch:
    """Viterbi's search in a transcript's graph, which must have a path that is no longer than `frames`."""

    def __init__(self, graph: TranscriptGraph, frames: int) -> None:
        self._fst, self._frames_to_end, self._frames_left = graph.fst, graph.frames_to_end, frames
        self._states, self._scores = np.array([graph.fst.start]), np.zeros(1)
        self._history: list[tuple[Array, Array, Array]] = []  # by frame: the active states, their origins and gains

    def advance(self, output: Array) -> None:
        """Take one frame."""
        fst = self._fst
        self._frames_left -= 1
        origin, arcs = ranges(fst.first_arc[self._states], fst.first_arc[self._states + 1])
        targets = fst.nextstate[arcs]
        gains = output[fst.ilabel[arcs] - 1] - fst.weight[arcs]
        scores = self._scores[origin] + gains
        best_first = np.argsort(-scores, kind="stable")
        best_first = best_first[self._frames_to_end[targets[best_first]] <= self._frames_left]
        _, winners = np.unique(targets[best_first], return_index=True)
        kept = best_first[np.sort(winners)[:_MAX_ACTIVE]]
        self._states, self._scores = targets[kept], scores[kept]
        self._history.append((self._states, origin[kept].astype(np.int16), gains[kept]))

    def best_path(self) -> BestPath:
        """After the last frame, when only final states are active, the best first."""
        path_states, path_gains, place = [], [], 0
        for states, origins, gains in reversed(self._history):
            path_states.append(states[place])
            path_gains.append(gains[place])
            place = origins[place]
        return BestPath(np.array(path_states[::-1]), np.array(path_gains[::-1]))


class FreeSearch:
    """The score of the best path of a denominator graph, which is what the network hears when it has no transcript."""

    def __init__(self, fst: Fst) -> None:
        order = np.argsort(fst.nextstate, kind="stable")
        self._source, self._pdf, self._cost = fst.source[order], fst.ilabel[order] - 1, fst.weight[order]
        self._targets, self._first_arc = np.unique(fst.nextstate[order], return_index=True)
        self._num_states, self._start = fst.num_states, fst.start
        self.restart()

    def restart(self) -> None:
        self._scores = np.full(self._num_states, -np.inf, np.float32)  # relative to the best
        self._scores[self._start] = 0

    def advance(self, output: Array) -> float:
        """Take one frame, and return what the best score gains by it."""
        through_arcs = self._scores.take(self._source) + output.take(self._pdf) - self._cost
        best = np.maximum.reduceat(through_arcs, self._first_arc)
        gain = best.max()
        self._scores[self._start] = -np.inf
        self._scores[self._targets] = best - gain
        return float(gain)
