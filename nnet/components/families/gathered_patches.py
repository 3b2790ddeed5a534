"""A convolution over time and height as one large product, which is the quick way on a GPU, and is Kaldi's.

Each output height of each frame gets a row that holds its patch: the input filters at every pair of offsets, with
zeros for the heights outside the input. Then y, viewed with one row for each height, is patches @ weights^T.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nnet.devices import Matrix, Selection, gather_columns, matmul
from nnet.devices.device import narrowest_type

_MOST_NUMBERS = 1 << 26  # in the patches at one time; more frames are taken in several runs


class GatheredPatches(NamedTuple):
    """The shape of a convolution. In its methods, `taps` has x at each time offset, and y is contiguous."""

    filters_in: int
    height_in: int
    height_out: int
    step: int  # input heights for each output height
    offsets: tuple[tuple[int, int], ...]  # in the order of the weights' columns: which tap, and the height offset

    def propagate(self, taps: list[Matrix], y: Matrix, weights: Matrix, bias: Matrix) -> None:
        for rows in self._runs(y.rows):
            patches = self._gather([tap[rows] for tap in taps], y)
            matmul(y[rows].blocks(weights.rows), patches, weights.T, plus=bias)

    def add_input_derivative(self, d_taps: list[Matrix], dy: Matrix, weights: Matrix) -> None:
        for rows in self._runs(dy.rows):
            d_patches = dy.device.empty_as(narrowest_type(d_taps[0], dy), dy[rows].rows, self._width)
            matmul(d_patches.blocks(weights.cols), dy[rows].blocks(weights.rows), weights)
            for number, d_tap in enumerate(d_taps):  # they overlap, so each needs a command of its own
                gather_columns(d_tap[rows], d_patches, _from_one_tap(self, number).T, add=True)

    def add_gradient(self, d_weights: Matrix, dy: Matrix, taps: list[Matrix]) -> None:
        for rows in self._runs(dy.rows):
            patches = self._gather([tap[rows] for tap in taps], dy)
            matmul(d_weights, dy[rows].blocks(d_weights.rows).T, patches, plus=d_weights)

    @property
    def _width(self) -> int:
        """The numbers in one frame's patches."""
        return self.height_out * len(self.offsets) * self.filters_in

    def _runs(self, frames: int) -> Iterator[slice]:
        length = max(_MOST_NUMBERS // self._width, 1)
        return (slice(start, start + length) for start in range(0, frames, length))

    def _gather(self, taps: list[Matrix], y: Matrix) -> Matrix:
        """One gather reads all the taps, through a view whose rows reach from the first tap to the last."""
        x = min(taps, key=lambda tap: tap.offset)
        selection = _from_all_taps(self, tuple(int(tap.offset - x.offset) for tap in taps))
        patches = x.device.empty_as(narrowest_type(x, y), x.rows, self._width)
        gather_columns(patches, Matrix(x.buffer, x.offset, x.rows, selection.sources, x.stride), selection)
        return patches.blocks(len(self.offsets) * self.filters_in)

    def sources(self) -> tuple[np.ndarray, np.ndarray]:
        """For each number in a frame's patches: its tap, and its column there, or -1 if it is outside."""
        taps, offsets = np.array(self.offsets).T[:, :, None]
        heights = np.arange(self.height_out)[:, None, None] * self.step + offsets  # [output height, offset, filter]
        is_inside = (heights >= 0) & (heights < self.height_in)
        columns = np.where(is_inside, heights * self.filters_in + np.arange(self.filters_in), -1)
        return np.broadcast_to(taps, columns.shape).ravel(), columns.ravel()


@lru_cache(maxsize=256)
def _from_all_taps(shape: GatheredPatches, starts: tuple[int, ...]) -> Selection:
    """`starts` has each tap's first column in the view of them all."""
    taps, columns = shape.sources()
    table = np.where(columns < 0, -1, np.array(starts)[taps] + columns)
    return Selection.of(table, max(starts) + shape.height_in * shape.filters_in)


@lru_cache(maxsize=256)
def _from_one_tap(shape: GatheredPatches, tap: int) -> Selection:
    taps, columns = shape.sources()
    return Selection.of(np.where(taps == tap, columns, -1), shape.height_in * shape.filters_in)
