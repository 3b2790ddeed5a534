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
_SMALL_WASTE = 64  # elements by which a block may always be too large


def _rounded(size: int) -> int:
    return round_up_coarsely(round_up(max(size, 1), 16))


class Pool:
    """Hands out the smallest free block that fits, and holds little more than the most that was ever in use.

    The pool owns every block, even one that is lent. A block is freed when the pool drops it, and never with its
    borrower: the collector finalises a cycle's members in any order, and would both free the block and return it.
    """

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self._allocate = allocate
        self.lock = threading.Lock()
        self.returned: deque[tuple[int, Any]] = deque()  # finalisers append here, at any moment, without the lock
        self._free: list[tuple[int, Any]] = []  # (capacity, storage), by capacity
        self._lent: dict[int, Any] = {}  # the storage of the blocks in use, by its id
        self._held = 0  # elements in all the blocks, free or not
        self._in_use = 0
        self._peak = 0  # the most that was in use at once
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
        self._lent.pop(id(storage), None)
        self._in_use -= capacity
        place = bisect_left(self._free, capacity, key=_capacity)  # ahead of its equals, as it may be in the cache
        self._free.insert(place, (capacity, storage))

    def _lend(self, size: int) -> tuple[int, Any]:
        place = bisect_left(self._free, size, key=_capacity)
        fits = place < len(self._free) and self._may_waste(self._free[place][0] - size, size)
        capacity, storage = self._free.pop(place) if fits else self._new(_rounded(size))
        self._lent[id(storage)] = storage
        self._in_use += capacity
        self._peak = max(self._peak, self._in_use)
        return capacity, storage

    def _may_waste(self, waste: int, size: int) -> bool:
        """Whether a free block that is `waste` too large may serve.

        A loose fit will do if the pool has no room for a better one. Otherwise the blocks of utterances of different
        lengths would evict each other for ever.
        """
        if waste <= size // 2 + _SMALL_WASTE:
            return True
        return waste <= 3 * size + _SMALL_WASTE and not self._has_room(_rounded(size))

    def _has_room(self, size: int) -> bool:
        """The pool may hold a quarter more than was ever in use."""
        peak = max(self._peak, self._in_use + size)
        return self._held + size <= peak * 5 // 4 + _SLACK

    def _new(self, capacity: int) -> tuple[int, Any]:
        """A new block. To make room, only smaller ones are dropped, the largest first, so that the pool settles."""
        while not self._has_room(capacity):
            smaller_blocks = bisect_left(self._free, capacity, key=_capacity)
            if not smaller_blocks:
                break
            self._held -= _capacity(self._free.pop(smaller_blocks - 1))
        storage = self._allocate(capacity)
        self._held += capacity
        self.allocations += 1
        return capacity, storage
