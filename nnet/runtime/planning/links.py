"""How rows travel from the nodes that a descriptor reads to the matrix that it describes, and back.

Take `Append(Offset(a, -1), Sum(a, Scale(2, b)))` at frames 1 and 2, where `a` and `b` hold frames 0 to 2. Its matrix
has two blocks of columns. The first has one link, to positions [0, 1] of `a`. The second has two: to positions [1, 2]
of `a`, and to positions [1, 2] of `b` with a scale of 2.

Positions count keys. In a batch, each position stands for one row of every sequence.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nnet.devices import Matrix, Selection, assign, fill, gather_rows
from nnet.indexes import Positions, widen

CONSTANT = ""  # the source of a `Const`, which is no node
_MANY_TIMES = 8


class Link:
    """Position i of the target gains `scale` times position `positions[i]` of the source, unless that is -1.

    The source's columns start at `column`. If the source is CONSTANT, the target gains just `scale`.

    Most links are evenly spaced, and need no gather: [-1, 4, 6, 8] is `count` = 3 positions from `target_start` = 1
    on, which come from `source_start` = 4 on, with `spacing` = 2. For other links, `spacing` is 0. Positions
    that are known to be consecutive may be given as a range.
    """

    __slots__ = (
        "_selections",
        "column",
        "count",
        "is_full",
        "positions",
        "scale",
        "source",
        "source_start",
        "spacing",
        "target_start",
    )

    def __init__(self, source: str, column: int, scale: float, positions: Positions | range) -> None:
        self.source = source
        self.column = column
        self.scale = scale
        self.positions = np.arange(positions.start, positions.stop) if isinstance(positions, range) else positions
        self._selections: dict[int, tuple[int, Selection]] = {}  # with their first rows, by the number of sequences
        self.target_start, self.source_start, self.spacing = 0, 0, 1
        length = len(positions)
        if isinstance(positions, range):
            self.source_start, self.count = positions.start, length
        elif length == 1:  # as in most steps of a recurrence, where numpy's calls would be most of the planning
            self.source_start = int(positions[0])
            self.count = int(self.source_start >= 0)
        else:
            self._find_spacing()
        self.is_full = self.count == length  # whether it reaches every position of the target

    def _find_spacing(self) -> None:
        targets = np.flatnonzero(self.positions >= 0)
        self.count = len(targets)
        if not self.count:
            return
        self.target_start = int(targets[0])
        sources = self.positions[self.target_start : self.target_start + self.count]
        self.source_start = int(sources[0])
        if self.count > 1:
            spacing = int(sources[1] - sources[0])
            is_even = spacing > 0 and (sources[1:] - sources[:-1] == spacing).all()
            self.spacing = spacing if is_even else 0

    def is_view(self, sequences: int) -> bool:
        """Whether the source's rows are a strided view. With gaps between positions, a batch's rows are not."""
        return self.spacing == 1 or (self.spacing > 1 and sequences == 1)

    def is_plain_view(self, sequences: int) -> bool:
        """Whether a view of the source can serve as the whole target, with no copy."""
        return self.is_full and self.scale == 1 and self.source != CONSTANT and self.is_view(sequences)

    def view(self, source: Matrix, width: int, sequences: int) -> Matrix:
        offset = source.offset + self.source_start * sequences * source.stride + self.column
        return Matrix(source.buffer, offset, self.count * sequences, width, source.stride * self.spacing)

    def _reached(self, source: Matrix, width: int, sequences: int) -> tuple[Matrix, Selection]:
        """The source from the first row that is read to the last, and the selection that gathers from those rows.

        So the steps of a recurrence have equal selections, whose size does not depend on the source's.
        """
        if sequences not in self._selections:
            is_used = self.positions >= 0
            first = int(self.positions[is_used].min())
            rows = widen(np.where(is_used, self.positions - first, -1), sequences)
            self._selections[sequences] = first * sequences, Selection.of(rows, int(rows.max()) + 1)
        first_row, selection = self._selections[sequences]
        return source.row_range(first_row, selection.sources).columns(self.column, width), selection

    def read(self, target: Matrix, values: Mapping[str, Matrix], sequences: int, add: bool) -> None:
        """Add the link's rows to the target. Without `add`, the target is taken to be zeros."""
        if self.source == CONSTANT:
            if self.is_full:
                assign(target, self.scale, add=add)
            else:
                mask = target.device.matrix(np.repeat(self.positions >= 0, sequences)[:, None])
                assign(target, mask, self.scale, add)
        elif self.is_view(sequences):
            if not self.is_full and not add:
                fill(target, 0.0)
            self.copy_view(target, values, sequences, add)
        else:
            rows, selection = self._reached(values[self.source], target.cols, sequences)
            gather_rows(target, rows, selection, self.scale, add)

    def copy_view(self, target: Matrix, values: Mapping[str, Matrix], sequences: int, add: bool = False) -> None:
        """For a link that `is_view`: set or add to its rows of the target, and leave the others alone."""
        rows = self.view(values[self.source], target.cols, sequences)
        assign(target.row_range(self.target_start * sequences, rows.rows), rows, self.scale, add)

    def backprop(self, d_target: Matrix, d_source: Matrix, sequences: int, add: bool = True) -> None:
        """The transpose of `read`. Without `add`, the link must reach every row of the source."""
        if self.is_view(sequences):
            rows = d_target.row_range(self.target_start * sequences, self.count * sequences)
            assign(self.view(d_source, d_target.cols, sequences), rows, self.scale, add)
        else:
            rows, selection = self._reached(d_source, d_target.cols, sequences)
            gather_rows(rows, d_target, selection.T, self.scale, add)


class ColumnBlock(NamedTuple):
    """The columns of one part of a descriptor, which are the sum of its links."""

    start: int
    width: int
    links: list[Link]
    backward_links: list[Link]  # the links that carry a derivative: no constants, and nothing outside the deriv-times
    starts_with_halves: bool = False  # see `are_halves`

    def cut(self, rows: slice) -> ColumnBlock:
        """The block of just these positions of the target."""
        links = _cut(self.links, rows)
        backward_links = links if self.backward_links == self.links else _cut(self.backward_links, rows)
        return ColumnBlock(self.start, self.width, links, backward_links)

    def view(self, values: Mapping[str, Matrix], sequences: int) -> Matrix | None:
        """The block without a copy, if it is just some rows of one node."""
        if len(self.links) != 1:
            return None
        link = self.links[0]
        return link.view(values[link.source], self.width, sequences) if link.is_plain_view(sequences) else None

    def repeats_rows(self) -> bool:
        """Whether the block is a node's first few positions, unscaled, each many times over."""
        if len(self.links) != 1:
            return False
        link = self.links[0]
        is_plain = link.is_full and link.scale == 1 and link.column == 0 and link.source != CONSTANT
        return is_plain and not link.spacing and _MANY_TIMES * (link.positions.max() + 1) <= link.count

    def read(self, target: Matrix, values: Mapping[str, Matrix], sequences: int) -> None:
        """Fill the target, which has just this block's columns."""
        links, add = self.links, False
        if self.starts_with_halves:
            links[0].copy_view(target, values, sequences)
            links[1].copy_view(target, values, sequences)
            links, add = links[2:], True
        for link in links:
            link.read(target, values, sequences, add)
            add = True
        if not add:
            fill(target, 0.0)


def _cut(links: list[Link], rows: slice) -> list[Link]:
    pieces = [Link(link.source, link.column, link.scale, link.positions[rows]) for link in links]
    return [link for link in pieces if link.count]


def are_halves(top: Link, bottom: Link) -> bool:
    """Whether `top` fills the target's first rows and `bottom` the rest, so that the target needs no clearing.

    That is how a stream joins the rows that it has kept to those that are new.
    """
    are_runs = top.spacing == bottom.spacing == 1 and CONSTANT not in (top.source, bottom.source)
    meet = top.target_start == 0 and bottom.target_start == top.count
    return are_runs and meet and top.count + bottom.count == len(top.positions)
