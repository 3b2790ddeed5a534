"""Kaldi merges constrained supervision by joining the sequences' graphs end to end. This takes them apart again."""

from __future__ import annotations

import numpy as np

from nnet.errors import FormatError
from nnet.formats.fst import Fst
from nnet.formats.fst.lists import FstList
from nnet.formats.ragged import offsets, ranges


def split_sequences(fst: Fst, sequences: int, frames: int) -> FstList:
    """One acceptor for each sequence.

    Where two graphs were joined, each final state of the first got a copy of the arcs that start the second, with its
    final cost added to theirs. So one of those states can start the second graph, and what the arcs of the others cost
    beyond its own is their final cost in the first.
    """
    if sequences == 1:
        return FstList.of([fst])
    times = _state_times(fst, sequences * frames)
    borders = frames * np.arange(sequences + 1)  # the states of these times end one sequence and start the next
    first, after = times.searchsorted(borders), times.searchsorted(borders, "right")
    final_costs = fst.final.copy()
    final_costs[ranges(first[1:-1], (after - first)[1:-1])] = _joining_costs(fst, first[1:-1], after[1:-1])

    state_counts = after[1:] - first[:-1]
    states, owner = ranges(first[:-1], state_counts), np.arange(sequences).repeat(state_counts)
    is_final = states >= first[owner + 1]
    is_spare_start = (states > first[owner]) & (states < after[owner])
    arc_counts = np.where(is_final | is_spare_start, 0, np.diff(fst.first_arc)[states])
    arcs = ranges(fst.first_arc[states], arc_counts)
    final = np.where(is_final, final_costs[states], np.float32(np.inf))
    label, nextstate = fst.ilabel[arcs], (fst.nextstate[arcs] - first[owner].repeat(arc_counts)).astype(np.int32)
    starts = np.zeros(sequences, np.int64)
    return FstList(starts, state_counts, final, arc_counts, label, label, fst.weight[arcs], nextstate)


def _state_times(fst: Fst, frames: int) -> np.ndarray:
    """The number of arcs before each state. Each iteration doubles the distance to the known ancestor."""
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


def _joining_costs(fst: Fst, first: np.ndarray, after: np.ndarray) -> np.ndarray:
    """For the states of each join, from `first` up to `after`: how much more their arcs cost than the first state's."""
    states, leader = ranges(first, after - first), offsets(after - first)[:-1].repeat(after - first)
    counts = np.diff(fst.first_arc)[states]
    if counts.all() and (counts == counts[leader]).all():
        arcs, starts = ranges(fst.first_arc[states], counts), offsets(counts)[:-1]
        destinations = fst.nextstate[arcs][np.lexsort((fst.nextstate[arcs], states.repeat(counts)))]
        if (destinations == destinations[ranges(starts[leader], counts)]).all():
            least = np.minimum.reduceat(fst.weight[arcs], starts)
            return least - least[leader]
    raise FormatError("the supervision's graph is not its sequences' graphs end to end, as nnet3-chain-merge-egs gives")
