"""The host's memory for matrices. Sizes and positions are counted in floats.

Small blocks come from numpy, and `Pool` keeps them for reuse. Large blocks are cut from a few regions of pages. A large
block that comes back becomes a gap, and merges with the gaps beside it:

    region   | in use | gap | returned | gap | in use |   ->   | in use |      gap      | in use |

So whatever the sizes that a job asks for, it touches little more memory than it uses at once, and the system has to
clear each page only once.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

import numpy as np

from nnet.devices.cpu.host import CACHE_LINE
from nnet.devices.errors import OutOfMemoryError
from nnet.devices.resources.pool import Pool
from nnet.integers import round_up
from nnet.system import private_pages

_FLOAT_BYTES = 4
_PAGE = 1024
_LARGE_BLOCK = 1 << 16  # the smallest block that is cut from a region
_SMALLEST_REGION = 1 << 23  # pages cost nothing until they are touched
_LARGEST_USUAL_REGION = 1 << 28  # a larger region is made only for a larger block


class Storage(NamedTuple):
    """A block of memory, which starts on a cache line."""

    array: np.ndarray
    address: int
    region: int | None = None  # with `start`, where a large block was cut from
    start: int = 0


class _Gap(NamedTuple):
    """A free part of a region."""

    region: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def ends_at(self, other: _Gap) -> bool:
        return self.region == other.region and self.stop == other.start


@contextmanager
def _reporting_shortage(size: int) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError):
        raise OutOfMemoryError(f"cpu: out of memory, with {_FLOAT_BYTES * size / 2**20:.0f} MiB more needed") from None


def _new_small_block(size: int) -> Storage:
    with _reporting_shortage(size):
        array = np.empty(size + CACHE_LINE, np.float32)
    position = array.ctypes.data // _FLOAT_BYTES
    aligned = array[round_up(position, CACHE_LINE) - position :]
    return Storage(aligned, aligned.ctypes.data)


def _new_region(size: int) -> Storage:
    """A region's pages go back to the system when it is freed, where malloc's would leave a hole."""
    array = np.frombuffer(private_pages(_FLOAT_BYTES * size), np.float32)
    return Storage(array, array.ctypes.data)


class HostPool(Pool):
    """A large block comes from the first gap that fits, which keeps the pages in use together."""

    def __init__(self) -> None:
        super().__init__(_new_small_block)
        self._regions: dict[int, Storage] = {}
        self._region_numbers = count()
        self._gaps: list[_Gap] = []  # sorted, and none touches the next

    def _lend(self, size: int) -> tuple[int, Storage]:
        if size < _LARGE_BLOCK:
            return super()._lend(size)
        capacity = round_up(size, _PAGE)
        index = self._find_or_make_gap(capacity)
        gap = self._gaps[index]
        stop = gap.start + capacity
        if stop < gap.stop:
            self._gaps[index] = _Gap(gap.region, stop, gap.stop)
        else:
            del self._gaps[index]
        region = self._regions[gap.region]
        address = region.address + _FLOAT_BYTES * gap.start
        return capacity, Storage(region.array[gap.start : stop], address, gap.region, gap.start)

    def _reclaim(self, capacity: int, storage: Storage) -> None:
        if storage.region is None:
            super()._reclaim(capacity, storage)
            return
        gaps = self._gaps
        gap = _Gap(storage.region, storage.start, storage.start + capacity)
        index = bisect_left(gaps, gap)
        if index < len(gaps) and gap.ends_at(gaps[index]):
            following = gaps.pop(index)
            gap = _Gap(gap.region, gap.start, following.stop)
        if index > 0 and gaps[index - 1].ends_at(gap):
            gaps[index - 1] = _Gap(gap.region, gaps[index - 1].start, gap.stop)
        else:
            gaps.insert(index, gap)

    def _find_or_make_gap(self, size: int) -> int:
        """The index of the first gap that is large enough."""
        for index, (_, start, stop) in enumerate(self._gaps):
            if stop - start >= size:
                return index
        self._add_region(size)
        return len(self._gaps) - 1

    def _add_region(self, needed: int) -> None:
        """The new region is as large as all the others together, so that there are only ever a few."""
        held = sum(len(region.array) for region in self._regions.values())
        wanted = max(needed, _SMALLEST_REGION, min(held, _LARGEST_USUAL_REGION))
        self._free_empty_regions()  # they were too small
        with _reporting_shortage(needed):
            try:
                region = _new_region(wanted)
            except OSError:  # the process may have a limit on its addresses
                region = _new_region(needed)
        number = next(self._region_numbers)
        self._regions[number] = region
        self._gaps.append(_Gap(number, 0, len(region.array)))
        self.allocations += 1

    def _free_empty_regions(self) -> None:
        for gap in self._gaps.copy():
            if gap.size == len(self._regions[gap.region].array):
                self._gaps.remove(gap)
                del self._regions[gap.region]
