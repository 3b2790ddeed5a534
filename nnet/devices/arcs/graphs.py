"""Sums over the arcs of a graph, for many frames and sequences at once: all that a forward-backward needs.

A row of each matrix is one frame. It holds a value for each item (a state, or a pdf) and each sequence. For each frame
and sequence,

    out[i] = the sum, over the arcs e whose target is i, of weight[e] * left[left_item[e]] * right[right_item[e]]

With alpha on the left and the frame's likelihoods on the right, that is the next alpha. With the arcs reversed, it
is beta. With pdfs as targets, alpha on the left and beta on the right, it gives the occupancies.

The device's `sequences_side_by_side` says where item i of sequence n lies in the row:

    side by side   column i * sequences + n   A CPU's vector takes one item of many sequences.
    in turn        column n * items + i       A GPU's work-group takes all the items of one sequence.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnet.devices.arcs.semirings import Semiring


class Items(NamedTuple):
    """For each arc, the number of one of `size` items."""

    numbers: np.ndarray
    size: int


class ArcTables(NamedTuple):
    """For sequences side by side. Target i's arcs are rows starts[i] to starts[i + 1] - 1 of the next three tables.

    Those have one column if all sequences share the graph, and else one for each, padded with arcs of no weight.
    """

    starts: np.ndarray
    left: np.ndarray
    right: np.ndarray
    weights: np.ndarray
    shares: np.ndarray
    leaks: np.ndarray


class Arcs:
    """A graph's arcs. Devices group them by target, so that none needs atomic adds and every sum has a fixed order.

    With `owners`, each sequence has a graph of its own, and `owners` says which graph each arc is in. `shares` and
    `leaks` have a number for each target; see `recur`.
    """

    def __init__(
        self,
        semiring: Semiring,
        targets: Items,
        left: Items,
        right: Items,
        weights: np.ndarray,
        owners: Items | None = None,
        shares: ArrayLike | None = None,
        leaks: ArrayLike | None = None,
    ) -> None:
        self.has_owners = owners is not None
        owners = owners or Items(np.zeros(len(weights), np.intp), 1)
        for items in (targets, left, right, owners):
            if len(weights) and not 0 <= items.numbers.min() <= items.numbers.max() < items.size:
                raise IndexError(f"an arc reaches outside its {items.size} items")
        self.semiring, self.weights = semiring, weights
        self.target_of, self.targets = targets
        self.left_of, self.left_items = left
        self.right_of, self.right_items = right
        self.graph_of, self.graphs = owners
        self.shares = np.full(targets.size, semiring.one if shares is None else shares, np.float32)
        self.leaks = np.full(targets.size, semiring.zero if leaks is None else leaks, np.float32)
        self.uploaded: dict[Any, Any] = {}  # each GPU's copy of the arcs

    @property
    def is_shared(self) -> bool:
        return self.graphs == 1

    @cached_property
    def tables(self) -> ArcTables:
        starts, rows = self._table_rows()

        def table(values: np.ndarray, padding: float, dtype: type) -> np.ndarray:
            filled: np.ndarray = np.full((starts[-1], self.graphs), padding, dtype)
            filled[rows, self.graph_of] = values
            return filled

        left, right = table(self.left_of, 0, np.int32), table(self.right_of, 0, np.int32)
        weights = table(self.weights, self.semiring.zero, np.float32)
        return ArcTables(starts.astype(np.int32), left, right, weights, self.shares, self.leaks)

    def _table_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each target's rows start, and each arc's row. Arcs that read one right item are kept together."""
        group = self.target_of.astype(np.int64) * self.graphs + self.graph_of
        sizes = np.bincount(group, minlength=self.targets * self.graphs)
        starts = np.append(0, sizes.reshape(self.targets, self.graphs).max(axis=1).cumsum())
        order = np.argsort(group * self.right_items + self.right_of, kind="stable")
        places = np.empty(len(group), np.intp)
        places[order] = np.arange(len(group))
        first_places = sizes.cumsum() - sizes
        return starts, starts[self.target_of] + places - first_places[group]
