"""The numerator: the total probability of the pdf sequences that each sequence's own graph accepts.

It is the same forward-backward as the denominator's, without a leak and in logarithms. On a long utterance and a
poor model, the paths that reach a final state may be e^-10000 times as likely as the best ones half way through.

Each graph gets an extra state, the end, which its final states reach by an extra pdf, "silence after the end". That
pdf is the only one possible from a sequence's last frame on, and impossible before. So sequences of any lengths run
together, for one frame more than the longest, and the sum of the frames' log-totals is the log-probability.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnet.devices import (
    LOG_PROBABILITIES,
    Arcs,
    Expr,
    Items,
    Matrix,
    column,
    exp,
    fill,
    gather_columns,
    kernel,
    recur,
    row_max,
    row_sum,
    sum_arcs,
    total,
    where,
)
from nnet.errors import ConfigError
from nnet.formats.fst import Fst
from nnet.objectives.chain.layout import in_turn, side_by_side

_AFTER_THE_END = -1  # the extra pdf; it sorts first, so it has slot 0


class _AllArcs(NamedTuple):
    """The arcs of all the graphs, with those into the end state, which has the last number in each."""

    owner: np.ndarray
    source: np.ndarray
    destination: np.ndarray
    pdf: np.ndarray
    cost: np.ndarray


def _all_arcs(acceptors: Sequence[Fst], pdfs: int) -> _AllArcs:
    sequences = np.arange(len(acceptors))
    states = np.array([fst.num_states for fst in acceptors])
    owner = sequences.repeat(states)  # of each state
    state = np.arange(states.sum()) - (states.cumsum() - states)[owner]
    leaving = np.concatenate([fst.first_arc[1:] - fst.first_arc[:-1] for fst in acceptors])
    final = np.concatenate([fst.final for fst in acceptors])
    is_final, end = final < math.inf, states.max()
    real = _AllArcs(
        owner.repeat(leaving),
        state.repeat(leaving),
        np.concatenate([fst.nextstate for fst in acceptors]),
        np.concatenate([fst.ilabel for fst in acceptors]) - 1,
        np.concatenate([fst.weight for fst in acceptors]),
    )
    if (wrong := (real.pdf < 0) | (real.pdf >= pdfs)).any():
        sequence, label = real.owner[wrong.argmax()], real.pdf[wrong.argmax()] + 1
        raise ConfigError(f"the graph of sequence {sequence} has the label {label}, out of the range 1 to {pdfs}")
    endings = np.broadcast_arrays(owner[is_final], state[is_final], end, _AFTER_THE_END, final[is_final])
    loops = np.broadcast_arrays(sequences, end, end, _AFTER_THE_END, 0.0)
    return _AllArcs(*map(np.concatenate, zip(real, endings, loops)))


class NumeratorPass(NamedTuple):
    log_prob: Matrix  # 1 x 1, summed over the sequences
    scores: Matrix  # a row for each frame of each sequence, and a column for each slot
    scores_by_frame: Matrix  # the same, with the sequences side by side
    alpha: Matrix


@kernel
def _scores(output: Expr, live: Expr) -> Expr:
    return where(column() < 1, where(live, -math.inf, 0), where(live, output, -math.inf))


@kernel
def _sum(values: Expr) -> Expr:
    return total(values)


@kernel
def _posteriors(occupancy: Expr, scores: Expr) -> Expr:
    relative = exp(occupancy + scores - row_max(occupancy + scores))
    return relative / row_sum(relative)


class Numerator:
    """The forward-backward of one acceptor for each sequence.

    A graph uses few of the pdfs, so each sequence numbers its own from 1. Those numbers are its slots.
    """

    def __init__(self, acceptors: Sequence[Fst], pdfs: int) -> None:
        self.sequences, self._starts = len(acceptors), np.array([fst.start for fst in acceptors])
        if self._starts.min() < 0:
            raise ConfigError(f"the graph of sequence {self._starts.argmin()} is empty")
        arcs = _all_arcs(acceptors, pdfs)
        self._states = int(arcs.destination.max()) + 1
        self.largest_pdf = int(arcs.pdf.max())

        # Each (sequence, pdf) that occurs gets a slot.
        pairs, pair_of_arc = np.unique(arcs.owner * (pdfs + 1) + arcs.pdf + 1, return_inverse=True)
        pair_owner, pair_label = np.divmod(pairs, pdfs + 1)
        pair_slot = np.arange(len(pairs)) - pair_owner.searchsorted(pair_owner)
        self.slots = int(pair_slot.max()) + 1
        pdf_in_slot = np.full((self.sequences, self.slots), -1)
        pdf_in_slot[pair_owner, pair_slot] = pair_label - 1
        self._from_output = in_turn(pdf_in_slot, pdfs)
        self._by_frame = side_by_side(np.tile(np.arange(self.slots), (self.sequences, 1)), self.slots)

        source, destination = Items(arcs.source, self._states), Items(arcs.destination, self._states)
        slot, owners = Items(pair_slot[pair_of_arc], self.slots), Items(arcs.owner, self.sequences)
        self._forward = Arcs(LOG_PROBABILITIES, destination, source, slot, -arcs.cost, owners)
        self._backward = Arcs(LOG_PROBABILITIES, source, destination, slot, -arcs.cost, owners)
        self._by_slot = Arcs(LOG_PROBABILITIES, slot, source, destination, -arcs.cost, owners)

    def pick(self, picked: Matrix, output: Matrix) -> None:
        """For each row of a contiguous output, its values in the sequence's slots."""
        gather_columns(self._frames(picked), self._frames(output), self._from_output)

    def spread(self, output: Matrix, picked: Matrix, scale: float = 1.0, add: bool = False) -> None:
        """The reverse of `pick`."""
        gather_columns(self._frames(output), self._frames(picked), self._from_output.T, scale, add)

    def _frames(self, matrix: Matrix) -> Matrix:
        return matrix.blocks(self.sequences * matrix.cols)

    def forward(self, output: Matrix, live: Matrix) -> NumeratorPass:
        """`live` has a 1 for each row of the output that is not padding, and then a frame of zeros."""
        device, frames = output.device, live.rows // self.sequences
        scores = device.zeros(live.rows, self.slots)
        self.pick(scores[: output.rows], output)
        _scores(scores, live, out=scores)
        scores_by_frame = device.empty(frames, self.slots * self.sequences)
        gather_columns(scores_by_frame, self._frames(scores), self._by_frame)

        at_start = np.full((self._states, self.sequences), -np.inf)
        at_start[self._starts, np.arange(self.sequences)] = 0
        alpha, log_prob = device.empty(frames + 1, at_start.size), device.empty(1, 1)
        alpha[:1].set(at_start.ravel())
        _sum(recur(alpha, scores_by_frame, self._forward), out=log_prob)
        return NumeratorPass(log_prob, scores, scores_by_frame, alpha)

    def posteriors(self, forward: NumeratorPass) -> Matrix:
        """For each row of the output, the posterior of each slot. In padding, slot 0 has it all."""
        _, scores, scores_by_frame, alpha = forward
        device = alpha.device
        beta = device.empty(*alpha.shape)
        fill(beta[-1:], 0.0)
        recur(beta, scores_by_frame, self._backward, backward=True)
        occupancy, posteriors = device.empty(*scores_by_frame.shape), device.empty(*scores.shape)
        sum_arcs(occupancy, alpha[:-1], beta[1:], self._by_slot)
        gather_columns(self._frames(posteriors), occupancy, self._by_frame.T)
        _posteriors(posteriors, scores, out=posteriors)
        return posteriors[: -self.sequences]
