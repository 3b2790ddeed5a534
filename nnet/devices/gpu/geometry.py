"""How work is cut into work-groups. Nothing depends on the width of a warp."""

from __future__ import annotations

from math import isqrt
from typing import NamedTuple

from nnet.integers import ceil_div

_MAX_PARTIAL_SUMS = 512  # of a column; one thread adds them up


def power_of_two_within(limit: int) -> int:
    """The largest that is no more than the limit."""
    return 1 << (limit.bit_length() - 1)


class GroupTile(NamedTuple):
    """A product's work-group: side x side threads, each with `blocks` blocks of rows x cols sums."""

    side: int
    blocks: int
    rows: int
    cols: int
    depth: int  # terms of the sums that pass through shared memory at a time

    @property
    def threads(self) -> int:
        return self.side * self.side

    def within(self, max_threads: int) -> GroupTile:
        """This tile, or a smaller one if it has too many threads."""
        if self.side * self.side <= max_threads:
            return self
        return self._replace(side=power_of_two_within(isqrt(max_threads)))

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
    tile: GroupTile
    max_lanes: int = 1  # the most threads that a work-group may have, a power of two
    shared_floats: int = 0  # the most shared memory that a work-group may have

    def patches(self, rows: int, cols: int, whole_rows: bool = False, summed: bool = False) -> Patches:
        """The cut depends on the shape alone, so sums are always taken in the same order.

        Its height, which is all that a column sum depends on, is the same with `whole_rows` as without.
        """
        width = cols if whole_rows else min(cols, self.patch)
        height = max(self.patch // max(width, self.lanes), 1)
        if summed:
            height = max(height, ceil_div(rows, _MAX_PARTIAL_SUMS))
        return Patches(height, width, ceil_div(rows, height), ceil_div(cols, width))


# A CPU runs a work-group on one core, so there a group is one thread, with loops that the compiler vectorises.
CPU_GEOMETRY = Geometry(lanes=1, patch=8192, tile=GroupTile(side=1, blocks=32, rows=2, cols=64, depth=32))


def gpu_geometry(max_threads: int, shared_bytes: int = 32 << 10) -> Geometry:
    """For a GPU whose work-groups may have this many threads, and this much shared memory."""
    tile = GroupTile(side=16, blocks=1, rows=4, cols=4, depth=16)
    max_lanes = power_of_two_within(min(max_threads, 1024))
    return Geometry(min(max_lanes, 64), 256, tile.within(max_threads), max_lanes, shared_bytes // 4)
