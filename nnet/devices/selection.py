"""Lists of rows or columns to sum: one form for gather, scatter-add and pooling."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


class Selection:
    """Target i is the sum of the sources `indices[starts[i]:starts[i + 1]]`.

    A scatter-add is a gather by the transpose, so no device needs atomic adds and every sum has a fixed order.
    """

    def __init__(self, starts: ArrayLike, indices: ArrayLike, sources: int) -> None:
        self.starts = np.ascontiguousarray(starts, np.int32)
        self.indices = np.ascontiguousarray(indices, np.int32)
        self.targets = len(self.starts) - 1
        self.sources = sources
        if len(self.indices) and not 0 <= self.indices.min() <= self.indices.max() < sources:
            raise IndexError(f"a selection reaches outside its {sources} sources")
        self.uploaded: dict[Any, Any] = {}  # each device's copy of the two arrays

    @classmethod
    def of(cls, table: ArrayLike, sources: int) -> Selection:
        """From a source per target, or a row of sources per target; -1 is no source."""
        table = np.asarray(table)
        table = table[:, None] if table.ndim == 1 else table
        present = table >= 0
        return cls(np.append(0, present.sum(axis=1).cumsum()), table[present], sources)

    @cached_property
    def owners(self) -> np.ndarray:
        """The target of each entry of `indices`."""
        return np.repeat(np.arange(self.targets, dtype=np.int32), np.diff(self.starts))

    @cached_property
    def T(self) -> Selection:
        """The transpose: for each source, the targets that take it."""
        counts = np.bincount(self.indices, minlength=self.sources)
        order = np.argsort(self.indices, kind="stable")
        return Selection(np.append(0, counts.cumsum()), self.owners[order], self.targets)
