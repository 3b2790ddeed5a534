"""Sums over the arcs of a graph, for many frames and sequences at once: all that a forward-backward needs.

A row of each matrix is one frame. It holds a value for each item (a state, or a pdf) and each sequence, with item i
of sequence n in column i * sequences + n. For each frame and sequence,

    out[i] = the sum, over the arcs e whose target is i, of weight[e] * left[left_item[e]] * right[right_item[e]]

With alpha on the left and the frame's likelihoods on the right, that is the next alpha. With the arcs reversed, it
is beta. With pdfs as targets, alpha on the left and beta on the right, it gives the occupancies.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nnet.devices.arcs.semirings import Semiring


class Items(NamedTuple):
    """For each arc, the number of one of `size` items."""

    numbers: np.ndarray
    size: int


class ArcTables(NamedTuple):
    """The arcs of target i are rows starts[i] to starts[i + 1] - 1 of the next three tables.

    Those have one column if all sequences share the graph, and else one for each, padded with arcs of no weight.
    """

    starts: np.ndarray
    left: np.ndarray
    right: np.ndarray
    weights: np.ndarray
    shares: np.ndarray  # of each target in a recursion's total
    leaks: np.ndarray  # what a recursion adds to each target


class Arcs:
    """A graph's arcs, grouped by target, so that no device needs atomic adds and every sum has a fixed order.

    With `owners`, each sequence has a graph of its own, and they say which one each arc is in. `shares` and `leaks`
    have a number for each target; see `recur`.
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
        owners = owners or Items(np.zeros(len(weights), np.intp), 1)
        for items in (targets, left, right, owners):
            if len(weights) and not 0 <= items.numbers.min() <= items.numbers.max() < items.size:
                raise IndexError(f"an arc reaches outside its {items.size} items")
        self.semiring, self.graphs = semiring, owners.size
        self.targets, self.left_items, self.right_items = targets.size, left.size, right.size
        starts, rows = _table_rows(targets, right, owners)

        def table(values: np.ndarray, padding: float, dtype: type) -> np.ndarray:
            filled: np.ndarray = np.full((starts[-1], owners.size), padding, dtype)
            filled[rows, owners.numbers] = values
            return filled

        self.tables = ArcTables(
            starts.astype(np.int32),
            table(left.numbers, 0, np.int32),
            table(right.numbers, 0, np.int32),
            table(weights, semiring.zero, np.float32),
            np.full(targets.size, semiring.one if shares is None else shares, np.float32),
            np.full(targets.size, semiring.zero if leaks is None else leaks, np.float32),
        )
        self.uploaded: dict[Any, Any] = {}  # each device's copy of the tables

    @property
    def is_shared(self) -> bool:
        return self.graphs == 1


def _table_rows(targets: Items, right: Items, owners: Items) -> tuple[np.ndarray, np.ndarray]:
    """Where each target's rows start, and each arc's row. Arcs that read one right item are kept together."""
    group = targets.numbers.astype(np.int64) * owners.size + owners.numbers
    sizes = np.bincount(group, minlength=targets.size * owners.size)
    starts = np.append(0, sizes.reshape(targets.size, owners.size).max(axis=1).cumsum())
    order = np.argsort(group * right.size + right.numbers, kind="stable")
    places = np.empty(len(group), np.intp)
    places[order] = np.arange(len(group))
    first_places = sizes.cumsum() - sizes
    return starts, starts[targets.numbers] + places - first_places[group]
