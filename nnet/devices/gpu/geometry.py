"""How work is cut into work-groups. Nothing depends on the width of a warp."""

from __future__ import annotations

from math import isqrt
from typing import NamedTuple

from nnet.integers import ceil_div

_MAX_STRIPS = 512  # of a column sum, roughly; each leaves a row of partial sums

# On a CPU
_PATCH = 8192  # elements that are worth a work-group
_CPU_TERMS = 1024  # partial sums that one work-group adds up

# On a GPU
_BUSY_THREADS = 1 << 18  # about as many as a large GPU runs at once; with fewer, it waits for its memory
_MAX_HEIGHT, _MAX_SUMMED_HEIGHT = 8, 32  # of a thread's strip
_SHORT_ROW_LANES = 64
_SUM_WIDTH = 16  # columns of partial sums that one work-group takes
_GPU_TERMS = 64  # partial sums that one thread adds up


def power_of_two_within(limit: int) -> int:
    """The largest that is no more than the limit."""
    return 1 << (int(limit).bit_length() - 1)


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
    """A matrix of rows x cols, cut into patches of height x width. A row of patches is a strip."""

    rows: int
    cols: int
    height: int
    width: int

    @property
    def strips(self) -> int:
        return ceil_div(self.rows, self.height)

    @property
    def across(self) -> int:
        return ceil_div(self.cols, self.width)

    @property
    def total(self) -> int:
        return self.strips * self.across


class Geometry(NamedTuple):
    lanes: int  # threads in a usual work-group, a power of two
    tile: GroupTile
    max_lanes: int = 1  # the most threads that a work-group may have, a power of two
    shared_floats: int = 0  # the most shared memory that a work-group may have

    @property
    def is_gpu(self) -> bool:
        return self.lanes > 1

    def patches(self, rows: int, cols: int, whole_rows: bool = False, summed: bool = False) -> Patches:
        """A kernel's patches. On a GPU each is one column wide and is one thread's, unless it must have `whole_rows`.

        The cut depends on the shape alone, so sums are always taken in the same order. If there is a column sum,
        the height, which is all that it depends on, is the same with `whole_rows` as without.
        """
        if not self.is_gpu:
            width = cols if whole_rows else min(cols, _PATCH)
            return Patches(rows, cols, max(_PATCH // width, ceil_div(rows, _MAX_STRIPS) if summed else 1), width)
        height = max(rows * cols // _BUSY_THREADS, rows // _MAX_STRIPS if summed else 0, 1)
        height = power_of_two_within(min(height, _MAX_SUMMED_HEIGHT if summed else _MAX_HEIGHT))
        if whole_rows:
            return Patches(rows, cols, height if summed else 1, cols)
        return Patches(rows, cols, height, 1)

    def row_lanes(self, cols: int) -> int:
        """The threads of a work-group that takes whole rows."""
        return self.lanes if cols >= self.lanes else min(self.lanes, _SHORT_ROW_LANES)


def sum_patches(rows: int, cols: int, lanes: int) -> Patches:
    """The patches of partial sums that work-groups of `lanes` threads add up."""
    width = power_of_two_within(min(cols, lanes, _SUM_WIDTH))
    return Patches(rows, cols, lanes // width * _GPU_TERMS if lanes > 1 else _CPU_TERMS, width)


# A CPU runs a work-group on one core, so there a group is one thread, with loops that the compiler vectorises.
CPU_GEOMETRY = Geometry(lanes=1, tile=GroupTile(side=1, blocks=32, rows=2, cols=64, depth=32))


def gpu_geometry(max_threads: int, shared_bytes: int = 32 << 10) -> Geometry:
    """For a GPU whose work-groups may have this many threads, and this much shared memory."""
    tile = GroupTile(side=16, blocks=1, rows=4, cols=4, depth=16)
    max_lanes = power_of_two_within(min(max_threads, 1024))
    return Geometry(min(max_lanes, 256), tile.within(max_threads), max_lanes, shared_bytes // 4)
