"""The order of a stage's steps, and the loop that most of a recurrence is.

With a(t) = f(x(t), h(t - 1)) and h(t) = g(a(t)) on frames 0 to 99, the first step reads no h, so it is the *prologue*.
Then come 99 *iterations* of the steps [h(t), a(t + 1)], and h(99) is the *epilogue*. Every iteration reads and writes
the same pattern of rows, and each pattern moves the same distance from one iteration to the next.

The loop is found here alone. The executor and the devices are handed it, and only measure how far their matrices move.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnet.indexes import Mask
from nnet.runtime.planning.steps import NodePlan, PlanStep

_MIN_ITERATIONS = 10  # with fewer, a loop costs as much to set up as it saves
_MAX_TRIALS = 64  # lengths of an iteration that are tried


class LoopBounds(NamedTuple):
    """From step number `start` on, there are `iterations` iterations of `length` steps."""

    start: int
    length: int
    iterations: int


class Schedule:
    """Steps run in order of depth; those of one depth, in the order of their nodes. A step is made when it is taken."""

    def __init__(self, nodes: Sequence[NodePlan]) -> None:
        self._nodes = nodes
        counts = [node.step_count for node in nodes]
        order = np.argsort(np.concatenate([node.depths for node in nodes]), kind="stable")
        self._node_numbers = np.repeat(np.arange(len(nodes)), counts)[order]
        self._step_numbers = np.concatenate([np.arange(count) for count in counts])[order]  # each within its node

    def __iter__(self) -> Iterator[PlanStep]:
        return self._steps(0, len(self._step_numbers))

    def prologue(self) -> Iterator[PlanStep]:
        assert self.loop
        return self._steps(0, self.loop.start)

    def iteration(self, number: int) -> Iterator[PlanStep]:
        assert self.loop
        start, length, _ = self.loop
        return self._steps(start + number * length, start + (number + 1) * length)

    def epilogue(self) -> Iterator[PlanStep]:
        assert self.loop
        start, length, iterations = self.loop
        return self._steps(start + iterations * length, len(self._step_numbers))

    def _steps(self, start: int, stop: int) -> Iterator[PlanStep]:
        for node, step in zip(self._node_numbers[start:stop].tolist(), self._step_numbers[start:stop].tolist()):
            yield self._nodes[node].step(step)

    @cached_property
    def loop(self) -> LoopBounds | None:
        """The loop with the shortest iteration that covers at least the middle half of the rows, if there is one.

        A component that works across frames has a layout of its own for each step, so its recurrence has none.
        """
        is_short = max(node.step_count for node in self._nodes) < _MIN_ITERATIONS
        if is_short or any(node.is_across_frames for node in self._nodes):
            return None
        rows = _RowsInOrder(self._nodes)
        starts = rows.step_starts
        middle = len(starts) // 2
        later_starts = starts[middle + 1 : middle + 1 + len(starts) // _MIN_ITERATIONS]
        could_start_iteration = (rows.patterns[:, later_starts] == rows.patterns[:, starts[middle], None]).all(axis=0)
        for length in (np.flatnonzero(could_start_iteration)[:_MAX_TRIALS] + 1).tolist():
            rows_per_iteration = int(starts[middle + length] - starts[middle])
            steady = rows.steady_range(rows_per_iteration, around=int(starts[middle]))
            if steady.start <= rows.count // 4 and steady.stop >= rows.count * 3 // 4:
                first = int(starts.searchsorted(steady.start))
                return LoopBounds(first, length, (steady.stop - int(starts[first])) // rows_per_iteration)
        return None


class _RowsInOrder:
    """Two tables, with a column for each row of the recurrence, in the order in which they are computed.

    A row has a position in its node's matrix, and one in the source of each link. Each of those is split in two: the
    `anchor` is the greatest in the row's step, and the `pattern` is how far before it this one is, or -1 for none.
    The last line of `patterns` has the number of the row's node.
    """

    def __init__(self, nodes: Sequence[NodePlan]) -> None:
        lines = 1 + max(len(node.links) for node in nodes)
        patterns, anchors, depths = [], [], []
        for number, node in enumerate(nodes):
            sizes = np.diff(node.output_bounds)
            positions = np.full((lines, len(node.keys)), -1, np.int32)
            positions[0] = np.arange(len(node.keys))
            for line, link in enumerate(node.links, 1):
                positions[line] = link.positions
            anchor = np.maximum.reduceat(positions, node.output_bounds[:-1], axis=1).repeat(sizes, axis=1)
            pattern = np.where(positions < 0, -1, anchor - positions)
            patterns.append(np.vstack([pattern, np.full(len(node.keys), number, np.int32)]))
            anchors.append(anchor)
            depths.append(node.depths.repeat(sizes))
        order = np.argsort(np.concatenate(depths), kind="stable")
        self.count = len(order)
        self.patterns: NDArray[np.int32] = np.hstack(patterns).take(order, axis=1)
        self._anchors: NDArray[np.int32] = np.hstack(anchors).take(order, axis=1)
        step_ends = np.flatnonzero(self.patterns[0] == 0) + 1  # the last row of a step is its own anchor
        self.step_starts = np.append(0, step_ends[:-1])

    def steady_range(self, lag: int, around: int) -> range:
        """The rows on either side of `around` in which, every `lag` rows, patterns recur and anchors move evenly."""
        recurs: Mask = (self.patterns[:, lag:] == self.patterns[:, :-lag]).all(axis=0)
        moves = self._anchors[:, lag:] - self._anchors[:, :-lag]
        is_even: Mask = (moves[:, lag:] == moves[:, :-lag]).all(axis=0)
        breaks = np.flatnonzero(~(is_even & recurs[lag:] & recurs[:-lag]))  # each speaks of rows i, i + lag, i + 2 lag
        start = int(breaks[breaks <= around].max(initial=-1)) + 1
        stop = int(breaks[breaks > around].min(initial=len(is_even))) + 2 * lag
        return range(start, min(stop, self.count))
