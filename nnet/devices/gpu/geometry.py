"""How work is cut into work-groups. Nothing depends on the width of a warp."""

from __future__ import annotations

from typing import NamedTuple

from nnet.integers import ceil_div

_MAX_PARTIAL_SUMS = 512  # of a column; one thread adds them up


class Tile(NamedTuple):
    """A product's work-group: side x side threads, each with `blocks` blocks of rows x cols sums."""

    side: int
    blocks: int
    rows: int
    cols: int
    depth: int  # terms of the sums that pass through shared memory at a time

    @property
    def height(self) -> int:
        return self.side * self.blocks * self.rows

    @property
    def width(self) -> int:
        return self.side * self.cols


class Patches(NamedTuple):
    """A matrix cut into `down` x `across` patches of `height` x `width` elements, one for each work-group."""

    height: int
    width: int
    down: int
    across: int


class Geometry(NamedTuple):
    lanes: int  # threads in a work-group, a power of two; they take neighbouring columns
    patch: int  # elements that are worth a work-group
    tile: Tile

    @property
    def largest_group(self) -> int:
        """Threads in a work-group that has much to do, such as a product's."""
        return self.tile.side**2

    def patches(self, rows: int, cols: int, whole_rows: bool = False, summed: bool = False) -> Patches:
        """The cut depends on the shape alone, so sums are always taken in the same order."""
        width = cols if whole_rows else min(cols, self.patch)
        height = max(self.patch // max(width, self.lanes), ceil_div(rows, _MAX_PARTIAL_SUMS) if summed else 1)
        return Patches(height, width, ceil_div(rows, height), ceil_div(cols, width))


# A CPU runs a work-group on one core, so there a group is one thread, with loops that the compiler vectorises.
CPU_GEOMETRY = Geometry(lanes=1, patch=8192, tile=Tile(side=1, blocks=32, rows=2, cols=64, depth=32))


def gpu_geometry(max_threads: int) -> Geometry:
    """For a GPU whose work-groups may have this many threads."""
    bits = min(max_threads, 256).bit_length() - 1
    return Geometry(min(1 << bits, 64), 256, Tile(side=1 << bits // 2, blocks=1, rows=4, cols=4, depth=16))
