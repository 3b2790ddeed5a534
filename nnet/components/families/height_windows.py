"""A convolution over time and height, as a few filters over time alone, which a device may have a fast form of.

Put all the frames end to end, so that their heights make one long line. Each output reads a window of that line, at
each time offset. The windows of every fourth height, say, do not overlap, so they are the rows of a view of x.
Four such sets hold every output, and each is a `Spliced` product like a TDNN's.

That is wrong only at the edges, the lowest and highest heights, whose windows reach into the next frame where they
should read zeros. So each edge has a product of its own, with a shorter window. Going forward, it overwrites the wrong
outputs. Going backward, the sets are given a derivative that is zero at the edges.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from nnet.devices import Matrix, Spliced, assign, copy
from nnet.integers import ceil_div

MAX_EDGE_SHARE = 0.2  # of the heights; the edges are computed twice
MAX_SETS = 5  # each is a pass over x


class _Set(NamedTuple):
    """Every `period`th output of the line, from height `first` of the first frame up to `last` of the last."""

    first: int
    last: int
    period: int
    offsets: range  # of height, which they read


_Share = tuple[_Set, Matrix]  # some outputs, and the derivative from which they take theirs


class HeightWindows(NamedTuple):
    """The shape of a convolution that has the same height offsets at each time, and `step` input heights per output."""

    filters_in: int
    filters_out: int
    height_out: int
    step: int
    offsets: range  # of height; 0 is among them

    def suits(self) -> bool:
        """Whether the sets are few, and waste little."""
        edges = self.height_out - len(self._inside)
        return edges <= MAX_EDGE_SHARE * self.height_out and self._period <= min(MAX_SETS, len(self._inside))

    @property
    def _inside(self) -> range:
        """The output heights that are not edges."""
        return range(ceil_div(-self.offsets[0], self.step), self.height_out - self.offsets[-1] // self.step)

    @property
    def _period(self) -> int:
        """Windows must not overlap, and a set must have the same heights in each frame."""
        least = ceil_div(len(self.offsets), self.step)
        divisors = (period for period in range(least, MAX_SETS + 1) if self.height_out % period == 0)
        return next(divisors, self.height_out)

    def _sets(self) -> list[_Set]:
        inside, period = self._inside, self._period
        return [_Set(first, inside[-1], period, self.offsets) for first in inside[:period]]

    def _edges(self) -> Iterator[_Set]:
        for height in range(self.height_out):
            if height not in self._inside:
                below, above = height * self.step, (self.height_out - height) * self.step
                offsets = range(max(self.offsets.start, -below), min(self.offsets.stop, above))
                yield _Set(height, height, self.height_out, offsets)

    def _views(self, outputs: _Set, taps: list[Matrix], y: Matrix) -> tuple[Spliced, Matrix]:
        """The windows that these outputs read, against all the columns of the weights; and the outputs."""
        first, last, period, offsets = outputs
        y_rows = y.blocks(self.filters_out)[first : (y.rows - 1) * self.height_out + last + 1 : period]
        x_start, x_stride = (first * self.step + offsets.start) * self.filters_in, period * self.step * self.filters_in
        parts = []
        for number, tap in enumerate(taps):
            windows = Matrix(tap.buffer, tap.offset + x_start, y_rows.rows, len(offsets) * self.filters_in, x_stride)
            place = number * len(self.offsets) + self.offsets.index(offsets.start)  # among all pairs of offsets
            parts.append((place * self.filters_in, windows))
        return Spliced(y_rows.rows, len(taps) * len(self.offsets) * self.filters_in, parts), y_rows

    def propagate(self, taps: list[Matrix], y: Matrix, weights: Matrix, bias: Matrix) -> None:
        """`taps` has x at each time offset. Here and below, they and y must be contiguous."""
        for outputs in (*self._sets(), *self._edges()):
            windows, y_rows = self._views(outputs, taps, y)
            windows.project(y_rows, weights, plus=bias)

    def split_derivative(self, dy: Matrix) -> list[_Share]:
        """Each set of outputs with the derivative that it is to take, for `add_input_derivative` and `add_gradient`."""
        inside = copy(dy)
        for edge in self._edges():
            assign(inside.columns(edge.first * self.filters_out, self.filters_out), 0.0)
        return [(outputs, inside) for outputs in self._sets()] + [(edge, dy) for edge in self._edges()]

    def add_input_derivative(self, d_taps: list[Matrix], shares: list[_Share], weights: Matrix) -> None:
        for outputs, dy in shares:
            windows, dy_rows = self._views(outputs, d_taps, dy)
            windows.add_product(dy_rows, weights)

    def add_gradient(self, d_weights: Matrix, shares: list[_Share], taps: list[Matrix]) -> None:
        for outputs, dy in shares:
            windows, dy_rows = self._views(outputs, taps, dy)
            windows.weight_gradient(d_weights, dy_rows, add=True)
