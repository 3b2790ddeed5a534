"""The background model, which explains any speech without a transcript.

A chain model's outputs mean nothing by themselves; only the difference between two paths does. So a transcript is
measured against the likelihood of all sequences of phones, under a bigram of the lexicon's phones. Its *margin* is its
own log-likelihood minus that one. For a frame of clear speech, the right text has a margin of about 0.3, and another
text about -1.1. On a channel that the model finds hard, the two move towards each other.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from nnet.devices import PROBABILITIES, Arcs, Device, Expr, Items, exp, kernel, maximum, recur
from nnet.formats.fst import Fst
from nnet.formats.io.stream import Array

FILLER_MARGIN = -0.6  # of a frame of speech that the text does not have; between a wrong text's and a hard channel's

_FRAME_COST = np.log(2)  # what each frame costs in every graph
_SMOOTHING = 5  # frames over which a pause is told from speech
_LOWEST_OUTPUT = -60.0  # below a frame's best, so that no path's probability underflows


class Frames(NamedTuple):
    """Consecutive frames of a recording."""

    gains: Array  # [frame, pdf]: the network's outputs, less the filler's log-likelihood
    filler_margin: Array  # by frame; a path's margin is its gain plus this
    is_speech: Array  # by frame

    def select(self, frames: slice) -> Frames:
        return Frames(*(column[frames] for column in self))

    def followed_by(self, later: Frames) -> Frames:
        return Frames(*map(np.concatenate, zip(self, later)))


@kernel
def _likelihoods(outputs: Expr, best: Expr) -> Expr:
    return exp(maximum(outputs - best, _LOWEST_OUTPUT))


class Background:
    """`graph` is a denominator graph. The filler is silence in a pause, and otherwise a little below the background."""

    def __init__(self, graph: Fst, silence_pdfs: Array, pdfs: int, device: Device) -> None:
        self._graph, self._silence_pdfs, self._device = graph, silence_pdfs, device
        source, target = Items(graph.source, graph.num_states), Items(graph.nextstate, graph.num_states)
        self._arcs = Arcs(PROBABILITIES, target, source, Items(graph.ilabel - 1, pdfs), np.exp(-graph.weight))

    def frames(self, outputs: Iterable[Array]) -> Iterator[Frames]:
        """For each block of one recording's outputs."""
        occupancy = np.zeros(self._graph.num_states)
        occupancy[self._graph.start] = 1
        for block in filter(len, outputs):
            background, occupancy = self._forward(block, occupancy)
            speech, silence = background + FILLER_MARGIN, block[:, self._silence_pdfs].max(axis=1) - _FRAME_COST
            is_speech = _sum_around(speech - silence) > 0
            filler = np.where(is_speech, speech, np.minimum(silence, background)).astype(np.float32)
            gains = block - filler[:, None]
            # Well inside a pause, silence neither gains nor loses, so that the pause's length decides nothing.
            gains[np.ix_(_sum_around(is_speech) == 0, self._silence_pdfs)] = _FRAME_COST
            yield Frames(gains, filler - background, is_speech)

    def _forward(self, block: Array, occupancy: Array) -> tuple[Array, Array]:
        """The forward algorithm: each frame's log-likelihood given the earlier ones, and the last state occupancy."""
        best, states = block.max(axis=1), self._device.empty(len(block) + 1, len(occupancy))
        states[:1].set(occupancy[None])
        likelihoods = self._device.matrix(block)
        _likelihoods(likelihoods, self._device.matrix(best[:, None]), out=likelihoods)
        totals = recur(states, likelihoods, self._arcs).numpy()[:, 0]
        return best + np.log(totals, dtype=float), states[-1:].numpy()[0]


def _sum_around(values: Array) -> Array:
    return np.convolve(values, np.ones(_SMOOTHING))[_SMOOTHING // 2 :][: len(values)]
