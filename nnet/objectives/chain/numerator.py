"""The numerator: the total probability of the pdf sequences that each sequence's own graph accepts.

It is the same forward-backward as the denominator's, without a leak and in logarithms. On a long utterance and a
poor model, the paths that reach a final state may be e^-10000 times as likely as the best ones half way through.

Each graph gets an extra state, the end, which its final states reach by a padding pdf that the network does not have.
That pdf has probability 1 in the frames after a sequence has ended, where no other is possible, and 0 before. So
sequences of any lengths run together, for one frame more than the longest, and the sum of the frames' log-totals is the
log-probability.

A graph uses few of the pdfs, so each sequence numbers its own from 1. Those numbers are its *slots*.

The layout of a frame depends on the device. A CPU interleaves the sequences, and `Selection`s move the numbers there.
A GPU keeps each sequence's together, and a `Pick` command reads them by a table that may change between replays.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnet.devices import (
    LOG_PROBABILITIES,
    Arcs,
    Device,
    Expr,
    Items,
    Matrix,
    Selection,
    assign,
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
from nnet.devices.arcs.packing import ArcRoom
from nnet.devices.arcs.picking import Pick
from nnet.errors import ConfigError
from nnet.formats.fst import Fst
from nnet.formats.fst.lists import FstList
from nnet.formats.ragged import offsets
from nnet.objectives.chain.layout import one_after_another, side_by_side

_AFTER_THE_END = -1  # the padding pdf; it sorts first, so it has slot 0
_LEAST_GPU_SIZE = 128  # a GPU pads the states and the slots of each graph to at least this many


class _AllArcs(NamedTuple):
    """The arcs of all the graphs, with those into the end state, which has the last number in each."""

    owner: np.ndarray
    source: np.ndarray
    destination: np.ndarray
    pdf: np.ndarray
    cost: np.ndarray


def _all_arcs(graphs: FstList, pdfs: int) -> _AllArcs:
    sequences, states, final, leaving = np.arange(len(graphs)), graphs.state_counts, graphs.final, graphs.arc_counts
    owner = sequences.repeat(states)  # of each state
    state = np.arange(len(owner)) - offsets(states)[owner]
    is_final, end = final < math.inf, states.max()
    real = _AllArcs(owner.repeat(leaving), state.repeat(leaving), graphs.nextstate, graphs.ilabel - 1, graphs.weight)
    if (wrong := (real.pdf < 0) | (real.pdf >= pdfs)).any():
        sequence, label = real.owner[wrong.argmax()], real.pdf[wrong.argmax()] + 1
        raise ConfigError(f"the graph of sequence {sequence} has the label {label}, out of the range 1 to {pdfs}")
    endings = np.broadcast_arrays(owner[is_final], state[is_final], end, _AFTER_THE_END, final[is_final])
    loops = np.broadcast_arrays(sequences, end, end, _AFTER_THE_END, 0.0)
    return _AllArcs(*map(np.concatenate, zip(real, endings, loops)))


class NumeratorTables(NamedTuple):
    """The graphs of a minibatch in one device's layout. `arrays` are to be uploaded, and given to `Numerator`."""

    sequences: int
    slots: int
    forward: Arcs
    backward: Arcs
    by_slot: Arcs
    arrays: dict[str, np.ndarray]
    # Only for a CPU: the gathers from a frame of the output to its slots, and from those to interleaved sequences.
    selections: tuple[Selection, Selection] | None

    def put_in(self, rooms: Sequence[ArcRoom]) -> tuple[NumeratorTables, Hashable]:
        """Upload the three sets of arcs to GPU buffers that outlast the minibatch, so that a replay can read them.

        Returns tables that point there, and a key. Minibatches with equal keys can share a recording.
        """
        forward, backward, by_slot = map(ArcRoom.put, rooms, (self.forward, self.backward, self.by_slot))
        key = self.sequences, forward.targets, self.slots, *(room.key for room in rooms)
        return self._replace(forward=forward, backward=backward, by_slot=by_slot), key


class NumeratorGraphs:
    """One acceptor for each sequence, with the end states and the slots."""

    def __init__(self, acceptors: Sequence[Fst], pdfs: int) -> None:
        graphs = FstList.of(acceptors)
        self._starts, self._pdfs = graphs.starts, pdfs
        if self._starts.min() < 0:
            raise ConfigError(f"the graph of sequence {self._starts.argmin()} is empty")
        self._arcs = _all_arcs(graphs, pdfs)
        self.largest_pdf = int(self._arcs.pdf.max())
        self._tables: dict[bool, NumeratorTables] = {}

    def tables(self, device: Device) -> NumeratorTables:
        """They are kept, so a thread that reads ahead may make them early."""
        are_side_by_side = device.sequences_side_by_side
        if are_side_by_side not in self._tables:
            self._tables[are_side_by_side] = self._laid_out(are_side_by_side)
        return self._tables[are_side_by_side]

    def _laid_out(self, are_side_by_side: bool) -> NumeratorTables:
        arcs, sequences, labels = self._arcs, len(self._starts), self._pdfs + 1
        pairs, pair_of_arc = np.unique(arcs.owner * labels + arcs.pdf + 1, return_inverse=True)
        pair_owner, pair_label = np.divmod(pairs, labels)  # each (sequence, pdf) that occurs gets a slot
        pair_slot = np.arange(len(pairs)) - pair_owner.searchsorted(np.arange(sequences))[pair_owner]
        states, slots = int(arcs.destination.max()) + 1, int(pair_slot.max()) + 1
        if not are_side_by_side:
            states, slots = _rounded_up(states), _rounded_up(slots)
        pdf_in_slot = np.full((sequences, slots), -1, np.int32)
        pdf_in_slot[pair_owner, pair_slot] = pair_label - 1
        at_start = np.full((sequences, states), -np.inf, np.float32)
        at_start[np.arange(sequences), self._starts] = 0

        source, destination = Items(arcs.source, states), Items(arcs.destination, states)
        slot, owners = Items(pair_slot[pair_of_arc], slots), Items(arcs.owner, sequences)
        roles = (destination, source, slot), (source, destination, slot), (slot, source, destination)
        forward, backward, by_slot = (Arcs(LOG_PROBABILITIES, *items, -arcs.cost, owners) for items in roles)
        if not are_side_by_side:
            arrays = {"start": at_start.reshape(1, -1), "pdfs": pdf_in_slot.astype(np.float32)}
            return NumeratorTables(sequences, slots, forward, backward, by_slot, arrays, None)
        for each in (forward, backward, by_slot):
            each.tables  # noqa: B018 (they are made when first asked for)
        every_slot = np.tile(np.arange(slots), (sequences, 1))
        selections = one_after_another(pdf_in_slot, self._pdfs), side_by_side(every_slot, slots)
        arrays = {"start": at_start.T.reshape(1, -1)}
        return NumeratorTables(sequences, slots, forward, backward, by_slot, arrays, selections)


def _rounded_up(count: int) -> int:
    """A number of states or slots, rounded to a power of two so that on a GPU one recording serves most minibatches."""
    return max(_LEAST_GPU_SIZE, 1 << (count - 1).bit_length())


class NumeratorForward(NamedTuple):
    log_prob: Matrix  # 1 x 1, summed over the sequences
    scores: Matrix  # a row for each frame of each sequence, and a column for each slot
    scores_by_frame: Matrix  # the same, in the device's layout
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
    """The forward-backward of a minibatch's graphs. `matrices` are the tables' `arrays`, on the device."""

    def __init__(self, tables: NumeratorTables, matrices: Mapping[str, Matrix]) -> None:
        self._tables, self._matrices = tables, matrices

    def pick(self, picked: Matrix, output: Matrix) -> None:
        """For each row of a contiguous output, its values in the sequence's slots."""
        if selections := self._tables.selections:
            gather_columns(self._frames(picked), self._frames(output), selections[0])
        else:
            output.device.commands.run(Pick(picked, output, self._matrices["pdfs"]))

    def spread(self, output: Matrix, picked: Matrix, scale: float = 1.0, add: bool = False) -> None:
        """The reverse of `pick`."""
        if selections := self._tables.selections:
            gather_columns(self._frames(output), self._frames(picked), selections[0].T, scale, add)
            return
        if not add:
            fill(output, 0.0)
        output.device.commands.run(Pick(picked, output, self._matrices["pdfs"], scale, put_back=True))

    def _frames(self, matrix: Matrix) -> Matrix:
        """A view with a row for each frame, which holds the sequences one after another."""
        return matrix.blocks(self._tables.sequences * matrix.cols)

    def _to_device_layout(self, by_row: Matrix) -> Matrix:
        frames = self._frames(by_row)
        if not self._tables.selections:
            return frames
        moved = frames.device.empty(*frames.shape)
        gather_columns(moved, frames, self._tables.selections[1])
        return moved

    def _from_device_layout(self, frames: Matrix) -> Matrix:
        if not self._tables.selections:
            return frames.blocks(self._tables.slots)
        moved = frames.device.empty(*frames.shape)
        gather_columns(moved, frames, self._tables.selections[1].T)
        return moved.blocks(self._tables.slots)

    def forward(self, output: Matrix, live: Matrix) -> NumeratorForward:
        """`live` has a 1 for each row of the output that is not padding, and then a frame of zeros."""
        device, at_start = output.device, self._matrices["start"]
        scores = device.zeros(live.rows, self._tables.slots)
        self.pick(scores[: output.rows], output)
        _scores(scores, live, out=scores)
        scores_by_frame = self._to_device_layout(scores)
        alpha, log_prob = device.empty(scores_by_frame.rows + 1, at_start.cols), device.empty(1, 1)
        assign(alpha[:1], at_start)
        _sum(recur(alpha, scores_by_frame, self._tables.forward), out=log_prob)
        return NumeratorForward(log_prob, scores, scores_by_frame, alpha)

    def posteriors(self, forward: NumeratorForward) -> Matrix:
        """For each row of the output, the posterior of each slot. In padding, slot 0 has it all."""
        _, scores, scores_by_frame, alpha = forward
        beta, occupancy = alpha.device.empty(*alpha.shape), alpha.device.empty(*scores_by_frame.shape)
        fill(beta[-1:], 0.0)
        recur(beta, scores_by_frame, self._tables.backward, backward=True)
        sum_arcs(occupancy, alpha[:-1], beta[1:], self._tables.by_slot)
        posteriors = self._from_device_layout(occupancy)
        _posteriors(posteriors, scores, out=posteriors)
        return posteriors[: -self._tables.sequences]
