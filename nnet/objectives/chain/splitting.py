"""Kaldi merges constrained supervision by joining the sequences' graphs end to end. This takes them apart again."""

from __future__ import annotations

import numpy as np

from nnet.errors import FormatError
from nnet.formats.fst import Fst


def split_sequences(fst: Fst, sequences: int, frames: int) -> list[Fst]:
    """One acceptor for each sequence.

    Where two graphs were joined, each final state of the first got a copy of the arcs that start the second, with its
    final cost added to theirs. So one of those states can start the second graph, and what the arcs of the others cost
    beyond its own is their final cost in the first.
    """
    if sequences == 1:
        return [fst]
    first_state = _state_times(fst, sequences * frames).searchsorted(np.arange(sequences * frames + 2))
    acceptors = []
    for sequence in range(sequences):
        start, second_frame = first_state[sequence * frames :][:2]
        first_final, stop = first_state[(sequence + 1) * frames :][:2]
        final = np.full(stop - start, np.inf, np.float32)
        is_last = sequence == sequences - 1
        final[first_final - start :] = fst.final[first_final:] if is_last else _joining_costs(fst, first_final, stop)

        offsets = fst.first_arc
        arcs = np.r_[offsets[start] : offsets[start + 1], offsets[second_frame] : offsets[first_final]]
        leaving = np.diff(offsets[start : stop + 1])
        leaving[1 : second_frame - start] = leaving[first_final - start :] = 0
        label, nextstate = fst.ilabel[arcs], (fst.nextstate[arcs] - start).astype(np.int32)
        acceptors.append(Fst(0, final, np.append(0, leaving.cumsum()), label, label, fst.weight[arcs], nextstate))
    return acceptors


def _state_times(fst: Fst, frames: int) -> np.ndarray:
    """The number of arcs before each state. Each turn of the loop doubles the distance to the known ancestor."""
    source = fst.source
    ancestor, times = np.zeros(fst.num_states, np.intp), np.ones(fst.num_states, np.int64)
    ancestor[fst.nextstate], times[0] = source, 0
    for _ in range(frames.bit_length()):
        times += times[ancestor]
        ancestor = ancestor[ancestor]
    in_order = fst.start == 0 and np.isin(np.diff(times), (0, 1)).all() and times[-1] == frames
    if not in_order or (times[fst.nextstate] != times[source] + 1).any():
        raise FormatError(f"the supervision's graph does not have its states in order of time, over {frames} frames")
    return times


def _joining_costs(fst: Fst, first: int, stop: int) -> np.ndarray:
    """For the states between two sequences, how much more their arcs cost than those of the first such state."""
    counts = np.diff(fst.first_arc[first : stop + 1])
    if counts[0] and (counts == counts[0]).all():
        arcs = slice(fst.first_arc[first], fst.first_arc[stop])
        destinations = np.sort(fst.nextstate[arcs].reshape(len(counts), -1))
        if (destinations == destinations[0]).all():
            least = fst.weight[arcs].reshape(len(counts), -1).min(axis=1)
            return least - least[0]
    raise FormatError("the supervision's graph is not its sequences' graphs end to end, as nnet3-chain-merge-egs gives")
