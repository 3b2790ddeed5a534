"""How rows travel from the nodes that a descriptor reads to the matrix that it describes, and back.

Positions count keys. In a batch of n sequences, each stands for n rows.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nnet.devices import Matrix, Selection, assign, fill, gather_rows
from nnet.indexes import Positions, widen


class Link:
    """Position i of the target gains `scale` times position `positions[i]` of the source, unless that is -1.

    With no source it gains just `scale`. Evenly spaced positions are a view; others are gathered.
    """

    __slots__ = ("_selections", "column", "count", "first", "positions", "scale", "source", "start", "step")

    def __init__(self, source: str | None, column: int, scale: float, positions: Positions) -> None:
        self.source, self.column, self.scale, self.positions = source, column, scale, positions
        self._selections: dict[int, Selection] = {}
        if len(positions) == 1:  # as in most steps of a recurrence
            self.first, self.start, self.step = 0, int(positions[0]), 1
            self.count = int(self.start >= 0)
            return
        used = np.flatnonzero(positions >= 0)
        self.count, self.first = len(used), int(used[0]) if len(used) else 0
        run = positions[self.first : self.first + self.count]
        self.start, self.step = int(run[0]) if len(run) else 0, int(run[1] - run[0]) if len(run) > 1 else 1
        if self.step < 1 or run.min(initial=0) < 0 or (run[1:] - run[:-1] != self.step).any():
            self.step = 0

    def is_view(self, n: int) -> bool:
        return self.step == 1 or (self.step > 1 and n == 1)

    def is_plain(self, n: int) -> bool:
        """Whether the whole target is a view of the source."""
        return self.source is not None and self.scale == 1 and self.count == len(self.positions) and self.is_view(n)

    def view(self, source: Matrix, width: int, n: int) -> Matrix:
        offset = source.offset + self.start * n * source.stride + self.column
        return Matrix(source.buffer, offset, self.count * n, width, source.stride * self.step)

    def _selection(self, rows: int, n: int) -> Selection:
        if n not in self._selections:
            self._selections[n] = Selection.of(widen(self.positions, n), rows)
        return self._selections[n]

    def pull(self, out: Matrix, values: Mapping[str, Matrix], n: int, add: bool) -> None:
        if self.source is None and self.count == len(self.positions):
            assign(out, self.scale, add=add)
        elif self.source is None:
            mask = out.device.matrix(np.repeat(self.positions >= 0, n)[:, None])
            assign(out, mask, self.scale, add)
        elif self.is_view(n):
            if self.count < len(self.positions) and not add:
                fill(out, 0.0)
            source = self.view(values[self.source], out.cols, n)
            assign(out.row_range(self.first * n, source.rows), source, self.scale, add)
        else:
            source = values[self.source].columns(self.column, out.cols)
            gather_rows(out, source, self._selection(source.rows, n), self.scale, add)

    def push(self, derivative: Matrix, total: Matrix, n: int, add: bool = True) -> None:
        """Add the target's derivative to the source's."""
        if self.is_view(n):
            rows = derivative.row_range(self.first * n, self.count * n)
            assign(self.view(total, derivative.cols, n), rows, self.scale, add)
        else:
            columns = total.columns(self.column, derivative.cols)
            gather_rows(columns, derivative, self._selection(total.rows, n).T, self.scale, add)


class Block(NamedTuple):
    """The columns of one part of a descriptor. `back` is `links` without constants and what deriv-times cut."""

    start: int
    width: int
    links: list[Link]
    back: list[Link]

    def view(self, values: Mapping[str, Matrix], n: int) -> Matrix | None:
        if len(self.links) == 1 and (link := self.links[0]).is_plain(n):
            return link.view(values[link.source or ""], self.width, n)
        return None

    def pull(self, out: Matrix, values: Mapping[str, Matrix], n: int) -> Matrix:
        for number, link in enumerate(self.links):
            link.pull(out, values, n, add=number > 0)
        if not self.links:
            fill(out, 0.0)
        return out
