"""A graph's arcs as a GPU stores them: 64 bits for each, in one buffer with the tables that find them.

In the plain form, one thread sums all the arcs of a target. A denominator has states with thousands of arcs, whose
threads would keep the rest waiting. So its arcs are *sliced*:

1. Each target's arcs are cut into *runs* of at most 32. One thread sums a run, and the runs' sums are then added.
2. The runs are sorted by length, so that neighbouring threads finish together.
3. The runs of 32 neighbouring threads are a *slice*. Their arcs are interleaved, so that the threads' loads are one
   transfer: first the first arc of each run, then the second of each. Arcs of no weight pad the shorter runs.
"""

from __future__ import annotations

import copy
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from nnet.devices.arcs.graphs import Arcs
from nnet.devices.device import Device, Matrix

SLICE = 32  # runs in a slice
_LONGEST_RUN = 32
_NARROW_ITEMS = 1 << 16


class Places(NamedTuple):
    """Where each table starts in the buffer, in 32-bit words. The arcs are last, so their number moves no table."""

    shares_at: int
    leaks_at: int
    starts_at: int  # plain: the first arc of each (graph, target); sliced: the first run of each target
    slices_at: int  # the first arc of each slice
    runs_at: int  # for each thread's run, its number in the order of the targets
    arcs_at: int


class Packed(NamedTuple):
    words: np.ndarray  # they travel as one row of floats, and a copy keeps their bits
    places: Places
    runs: int  # 0 if the arcs are not sliced


class Uploaded(NamedTuple):
    words: Matrix
    places: Places
    runs: int


def is_wide(arcs: Arcs) -> bool:
    """An arc is (left item, right item, weight) in 16 + 16 + 32 bits. A wide one has 32 for each, and 32 unused."""
    return max(arcs.left_items, arcs.right_items) > _NARROW_ITEMS


def packed(arcs: Arcs, sliced: bool) -> Packed:
    """Only a graph that all sequences share can be sliced."""
    group = arcs.graph_of.astype(np.int64) * arcs.targets + arcs.target_of
    order = group.argsort(kind="stable")
    counts = np.bincount(group, minlength=arcs.graphs * arcs.targets)
    records = _records(arcs.left_of[order], arcs.right_of[order], arcs.weights[order], is_wide(arcs))
    starts, slice_starts, run_numbers = _starts(counts), np.empty(0, np.int32), np.empty(0, np.int32)
    if sliced:
        starts, slice_starts, run_numbers, places = _slices(counts)
        nothing = np.zeros(slice_starts[-1], np.int32)
        padded = _records(nothing, nothing, np.full(len(nothing), arcs.semiring.zero), is_wide(arcs))
        padded[places] = records
        records = padded
    tables = [arcs.shares, arcs.leaks, starts, slice_starts, run_numbers]
    *table_places, end = accumulate(map(len, tables), initial=0)
    alignment = np.zeros(end % 2, np.int32)  # an arc is loaded as a 64-bit integer
    words = np.concatenate([table.ravel().view(np.float32) for table in (*tables, alignment, records)])
    return Packed(words[None], Places._make([*table_places, end + end % 2]), len(run_numbers))


def _starts(counts: np.ndarray) -> np.ndarray:
    starts = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=starts[1:])
    return starts


def _records(left: np.ndarray, right: np.ndarray, weights: np.ndarray, wide: bool) -> np.ndarray:
    """A row of 32-bit words for each arc. The weight is the second."""
    records = np.zeros((len(weights), 4 if wide else 2), np.uint32)
    records[:, 1] = weights.astype(np.float32).view(np.uint32)
    if wide:
        records[:, 0], records[:, 2] = left, right
    else:
        records[:, 0] = left.astype(np.uint32) | right.astype(np.uint32) << 16
    return records


def _slices(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """From the number of arcs of each target: the three tables of `Places`, and where each arc goes."""
    first_runs = _starts(-(-counts // _LONGEST_RUN))
    rank = np.arange(counts.sum()) - _starts(counts)[:-1].repeat(counts)  # of each arc among those of its target
    run_of_arc = first_runs[:-1].repeat(counts) + rank // _LONGEST_RUN
    lengths = np.bincount(run_of_arc)
    run_numbers = np.argsort(-lengths, kind="stable")
    slice_starts = _starts(SLICE * lengths[run_numbers[::SLICE]])
    slice_of_arc, column = np.divmod(run_numbers.argsort()[run_of_arc], SLICE)
    places = slice_starts[slice_of_arc] + rank % _LONGEST_RUN * SLICE + column
    return first_runs, slice_starts, run_numbers.astype(np.int32), places


class ArcRoom:
    """Memory on a GPU for the graphs of one minibatch after another.

    A recorded command reads whichever graphs were put here last. They must have the numbers of graphs and items that
    it was recorded with, and `key` must be the same.
    """

    def __init__(self, device: Device) -> None:
        self._memory = device.empty(1, 1)

    @property
    def key(self) -> int:
        """It changes when the room has to grow."""
        return self._memory.buffer.number

    def put(self, arcs: Arcs) -> Arcs:
        """Upload the arcs, and return a copy of them that reads this room."""
        device, (words, places, runs) = self._memory.device, packed(arcs, sliced=False)
        if words.size > self._memory.size:
            self._memory = device.empty(1, 2 * words.size)
        self._memory.columns(0, words.size).set(words)
        here = copy.copy(arcs)
        here.uploaded = {device: Uploaded(self._memory, places, runs)}
        return here
