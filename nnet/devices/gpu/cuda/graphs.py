"""Calls that are captured once as a CUDA graph, which is then launched in their place."""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import Any

from nnet.devices.gpu.calls import DeviceCall, launch_all
from nnet.devices.gpu.cuda.context import disposals
from nnet.devices.gpu.cuda.drivers import FAILURES
from nnet.devices.gpu.cuda.queue import Queue

log = logging.getLogger("nnet")

_THREAD_LOCAL = 1  # cudaStreamCaptureModeThreadLocal: other threads may allocate during a capture


class GraphCapturer:
    """It captures graphs on a queue's stream, until one fails. Its user holds the device's guard."""

    def __init__(self, name: str, queue: Queue) -> None:
        self._name = name
        self.queue = queue
        self._has_failed = False

    def capture(self, calls: list[DeviceCall]) -> Any:
        """The graph, or None. Either way, none of the calls has run. Each must have been launched before."""
        if self._has_failed:
            return None
        self.queue.flush()
        self.queue.finish_building()
        try:
            with disposals.postponed(), self.queue.context.selected():
                return self._capture(calls)
        except FAILURES as error:
            self._has_failed = True
            log.warning(f"{self._name}: a CUDA graph could not be made, so kernels are launched one by one: {error}")
            return None

    def _capture(self, calls: list[DeviceCall]) -> Any:
        stream = self.queue.stream
        stream.begin_capture(_THREAD_LOCAL)
        try:
            launch_all(calls)
        except BaseException:
            with suppress(*FAILURES):  # a spoilt capture raises as it ends, and the stream is then as before
                stream.end_capture()
            raise
        return stream.end_capture()


class GraphReplay:
    """The first replay launches the calls one by one, and cuBLAS loads its kernels then. The second captures them."""

    def __init__(self, capturer: GraphCapturer, calls: list[DeviceCall]) -> None:
        self._capturer = capturer
        self._calls = calls
        self._replays = 0
        self._graphs: list[Any] = []  # the one reference to its graph, which cupy destroys when that is dropped
        capturer.queue.context.release_with(self, self._graphs.clear)

    def __call__(self) -> None:
        self._replays += 1
        if self._replays == 2 and (graph := self._capturer.capture(self._calls)):
            self._graphs.append(graph)
        if self._graphs:
            self._capturer.queue.submit(self._launch_graph)
        else:
            launch_all(self._calls)

    def _launch_graph(self) -> None:
        self._graphs[0].launch(self._capturer.queue.stream)
