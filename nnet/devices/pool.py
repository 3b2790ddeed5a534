"""Reuse of device memory, so that a steady job allocates nothing."""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from nnet.integers import round_up, round_up_coarsely

_capacity = itemgetter(0)
_SLACK = 1 << 20  # elements that may always lie idle


def _rounded(size: int) -> int:
    return round_up_coarsely(round_up(max(size, 1), 16))


class Pool:
    """Hands out the smallest free block that fits, and holds little more than the most that was ever in use."""

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self._allocate, self.lock = allocate, threading.Lock()
        self.returned: deque[tuple[int, Any]] = deque()  # finalisers append here, at any moment, without the lock
        self._free: list[tuple[int, Any]] = []  # (capacity, storage), by capacity
        self._held = self._in_use = self._peak = 0
        self.allocations = 0

    def take(self, size: int) -> tuple[int, Any]:
        """The capacity and the storage of a block. Append both to `returned` when it is done with."""
        with self.lock:
            while self.returned:
                self._reclaim(*self.returned.popleft())
            return self._lend(size)

    def release_idle(self) -> None:
        """Drop every free block, because the device is short of memory."""
        with self.lock:
            while self.returned:
                self._reclaim(*self.returned.popleft())
            self._free.clear()
            self._held = self._peak = self._in_use

    def _reclaim(self, capacity: int, storage: Any) -> None:
        self._in_use -= capacity
        self._free.insert(bisect_left(self._free, capacity, key=_capacity), (capacity, storage))  # warmest first

    def _lend(self, size: int) -> tuple[int, Any]:
        place = bisect_left(self._free, size, key=_capacity)
        fits = place < len(self._free) and self._may_waste(self._free[place][0] - size, size)
        block = self._free.pop(place) if fits else self._new(_rounded(size))
        self._in_use += block[0]
        self._peak = max(self._peak, self._in_use)
        return block

    def _may_waste(self, waste: int, size: int) -> bool:
        """Much, if there is no room for a better block; or else varying sizes would evict each other for ever."""
        return waste <= size // 2 + 64 or (waste <= 3 * size + 64 and not self._has_room(_rounded(size)))

    def _has_room(self, size: int) -> bool:
        return self._held + size <= max(self._peak, self._in_use + size) * 5 // 4 + _SLACK

    def _new(self, capacity: int) -> tuple[int, Any]:
        """It replaces only smaller blocks, so that the pool settles."""
        while not self._has_room(capacity) and (smaller := bisect_left(self._free, capacity, key=_capacity)):
            self._held -= self._free.pop(smaller - 1)[0]
        storage = self._allocate(capacity)
        self._held += capacity
        self.allocations += 1
        return capacity, storage
