"""The host's memory for matrices.

Large blocks are cut from a few regions of pages, and join their neighbours when they come back. So whatever the sizes
that a job asks for, it touches little more memory than it uses at once, and the system clears each page only once.
"""

from __future__ import annotations

import mmap
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import NamedTuple

import numpy as np

from nnet.devices.pool import Pool
from nnet.errors import DeviceError
from nnet.integers import round_up

_LINE, _PAGE = 16, 1024  # floats
_LARGE = 1 << 16  # floats in the smallest block that is cut from a region
_SMALLEST_REGION, _LARGEST_USUAL_REGION = 1 << 23, 1 << 28  # floats; pages cost nothing until they are touched


class Storage(NamedTuple):
    array: np.ndarray
    address: int
    region: int = -1  # with `start`, where a large block was cut from
    start: int = 0


class _Gap(NamedTuple):
    region: int
    start: int
    stop: int


@contextmanager
def _asking_for(size: int) -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError):
        raise DeviceError(f"cpu: out of memory, with {4 * size / 2**20:.0f} MiB more needed") from None


def _small_block(size: int) -> Storage:
    with _asking_for(size):
        array = np.empty(size + _LINE, np.float32)
    skip = -array.ctypes.data // 4 % _LINE
    return Storage(array[skip:], array.ctypes.data + 4 * skip)


def _pages(size: int) -> Storage:
    """Memory that goes back to the system when it is freed, where malloc's would leave a hole."""
    memory = mmap.mmap(-1, 4 * size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(memory, np.float32)
    return Storage(array, array.ctypes.data)


class HostPool(Pool):
    """A large block comes from the first gap that fits, which keeps the pages in use together."""

    def __init__(self) -> None:
        super().__init__(_small_block)
        self._regions: dict[int, Storage] = {}
        self._region_numbers = count()
        self._gaps: list[_Gap] = []  # sorted, and none touches the next

    def _lend(self, size: int) -> tuple[int, Storage]:
        if size < _LARGE:
            return super()._lend(size)
        capacity = round_up(size, _PAGE)
        place = next((place for place, gap in enumerate(self._gaps) if gap.stop - gap.start >= capacity), None)
        if place is None:
            self._add_region(capacity)
            place = len(self._gaps) - 1
        region, start, stop = self._gaps[place]
        self._gaps[place : place + 1] = [_Gap(region, start + capacity, stop)] if start + capacity < stop else []
        array, address, *_ = self._regions[region]
        return capacity, Storage(array[start : start + capacity], address + 4 * start, region, start)

    def _reclaim(self, capacity: int, storage: Storage) -> None:
        if storage.region < 0:
            super()._reclaim(capacity, storage)
            return
        gaps, (_, _, region, start), stop = self._gaps, storage, storage.start + capacity
        place = bisect_left(gaps, (region, start))
        if place < len(gaps) and (gaps[place].region, gaps[place].start) == (region, stop):
            stop = gaps.pop(place).stop
        if place and (gaps[place - 1].region, gaps[place - 1].stop) == (region, start):
            place -= 1
            start = gaps.pop(place).start
        gaps.insert(place, _Gap(region, start, stop))

    def _add_region(self, least: int) -> None:
        """As large as all the others together. It replaces those that are empty, since they were too small."""
        held = sum(len(region.array) for region in self._regions.values())
        for gap in [gap for gap in self._gaps if gap.stop - gap.start == len(self._regions[gap.region].array)]:
            self._gaps.remove(gap)
            del self._regions[gap.region]
        with _asking_for(least):
            try:
                pages = _pages(max(least, _SMALLEST_REGION, min(held, _LARGEST_USUAL_REGION)))
            except OSError:  # the process may have a limit on its addresses
                pages = _pages(least)
        number = next(self._region_numbers)
        self._regions[number] = pages
        self._gaps.append(_Gap(number, 0, len(pages.array)))
        self.allocations += 1
