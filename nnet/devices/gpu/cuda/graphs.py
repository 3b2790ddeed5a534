"""Calls that are captured once as a CUDA graph, which is then launched in their place."""

from __future__ import annotations

import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from nnet.devices.gpu.calls import DeviceCall, launch_all
from nnet.devices.gpu.cuda.drivers import FAILURES

log = logging.getLogger("nnet")

_THREAD_LOCAL = 1  # cudaStreamCaptureModeThreadLocal: other threads may allocate during a capture


class _Disposals:
    """Freeing memory or a graph would spoil a capture, and a finaliser may do so at any moment, in any thread."""

    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()
        self._lock = threading.Lock()  # not reentrant, as the collector may run in the thread that holds it

    def add(self, dispose: Callable[[], None]) -> None:
        """It runs now, or else after the capture that is under way."""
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


class GraphStream:
    """A stream that captures graphs, until one fails. Its user holds the device's guard."""

    def __init__(self, name: str, stream: Any, selected: Callable[[], AbstractContextManager[object]]) -> None:
        self._name = name
        self._stream = stream
        self.selected = selected
        self._has_failed = False

    def capture(self, calls: list[DeviceCall]) -> Any:
        """The graph, or None. Either way, none of the calls has run."""
        if self._has_failed:
            return None
        try:
            with disposals.postponed(), self.selected():
                return self._capture(calls)
        except FAILURES as error:
            self._has_failed = True
            log.warning(f"{self._name}: a CUDA graph could not be made, so kernels are launched one by one: {error}")
            return None

    def _capture(self, calls: list[DeviceCall]) -> Any:
        self._stream.begin_capture(_THREAD_LOCAL)
        try:
            launch_all(calls)
        except BaseException:
            with suppress(*FAILURES):  # a spoilt capture raises as it ends, and the stream is then as before
                self._stream.end_capture()
            raise
        return self._stream.end_capture()

    def launch(self, graph: Any) -> None:
        with self.selected():
            graph.launch(self._stream)


class GraphReplay:
    """The first replay launches the calls one by one, and cuBLAS loads its kernels then. The second captures them."""

    def __init__(
        self, stream: GraphStream, calls: list[DeviceCall], dispose: Callable[[Callable[[], None]], None]
    ) -> None:
        self._stream = stream
        self._calls = calls
        self._replays = 0
        self._graphs: list[Any] = []  # the one reference to its graph, which cupy destroys when that is dropped
        weakref.finalize(self, dispose, self._graphs.clear).atexit = False

    def __call__(self) -> None:
        self._replays += 1
        if self._replays == 2 and (graph := self._stream.capture(self._calls)):
            self._graphs.append(graph)
        if self._graphs:
            self._stream.launch(self._graphs[0])
        else:
            launch_all(self._calls)
