"""One GPU's context: making it current, allocating in it, and freeing at a moment when that is safe."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial

from nnet.devices.gpu.cuda.drivers import FAILURES, cupy


class _Disposals:
    """Freeing memory or a graph would spoil a capture, and a finaliser may do so at any moment, in any thread."""

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()  # not reentrant, as the collector may run in the thread that holds it

    def add(self, dispose: Callable[[], None]) -> None:
        """Call `dispose` now, or else after the capture that is under way."""
        self._waiting.append(dispose)
        self._catch_up()

    def _catch_up(self) -> None:
        while self._waiting and self._lock.acquire(blocking=False):
            try:
                if self._waiting:
                    self._waiting.popleft()()
            finally:
                self._lock.release()

    @contextmanager
    def postponed(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        finally:
            self._catch_up()


disposals = _Disposals()


class Allocation:
    """A block of a GPU's memory. It is freed when its owner, usually the device's pool, drops it."""

    def __init__(self, address: int, size: int) -> None:
        self.address = address
        self.size = size  # in bytes


class Context:
    """It refers to no memory and no graph, so a finaliser may keep it without keeping those alive."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.cuda = cupy().cuda
        self._gpu = self.cuda.Device(number)
        self._process = os.getpid()

    def selected(self) -> AbstractContextManager[object]:
        """Makes this GPU the thread's current one, for a `with` block.

        At the end, cupy selects the GPU that was current before. In a thread that has used none, that is GPU 0, and
        since CUDA 12 selecting a GPU makes a context on it. So such a thread is left with this GPU.
        """
        if not self.cuda.driver.ctxGetCurrent():
            self._gpu.use()
        gpu: AbstractContextManager[object] = self._gpu
        return gpu

    def allocate(self, size: int) -> Allocation:
        """`size` bytes. cupy's own `Memory` would be freed with no GPU selected, in whichever thread drops it."""
        with self.selected():
            allocation = Allocation(self.cuda.runtime.malloc(size), size)
        self.release_with(allocation, partial(self.cuda.runtime.free, allocation.address))  # which waits for the queue
        return allocation

    def release_with(self, owner: object, release: Callable[[], None]) -> None:
        """Call `release` once, on this GPU and outside any capture, when `owner` is dropped."""

        def release_here() -> None:
            with suppress(*FAILURES), self.selected():  # a device that has failed refuses every call
                release()

        def finalize() -> None:
            if os.getpid() == self._process:  # a forked process may not call CUDA
                disposals.add(release_here)

        weakref.finalize(owner, finalize).atexit = False
