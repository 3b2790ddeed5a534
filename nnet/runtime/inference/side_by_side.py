"""Running whole batches side by side, one on each of a CPU's threads.

Threads that share out one batch meet after every layer, pass its rows from cache to cache, and all wait while Python
makes the next batch. Threads that each replay a batch of their own do none of that. But a batch then takes longer, so
this begins only once a job has shown that it is long.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from nnet.devices import Device, Matrix
from nnet.devices.replay.routines import Recorded, Replica
from nnet.runtime.runner import Computation

Finish = Callable[[Matrix], None]  # takes a batch's output, which lasts only for the call

_BATCHES_BEFORE = 2  # for each thread: the last batch then adds at most half to the time so far


class SideBySide:
    """`width` is how many batches may be in progress at once: 0 until this begins, which on a GPU it never does."""

    def __init__(self, device: Device) -> None:
        self._device, self._threads = device, device.concurrent_replays
        self._pool = ThreadPoolExecutor(self._threads, "nnet-batch", self._start_thread)
        self._this_thread = threading.local()  # its `replica`
        self._in_progress: deque[Future[None]] = deque()
        self._offered = 0
        self.width = 0

    def start(self, computation: Computation, inputs: Mapping[str, np.ndarray], finish: Finish) -> Future[None] | None:
        """None if the caller is to run this batch itself."""
        self._offered += 1
        if self._threads == 1 or self._offered <= _BATCHES_BEFORE * self._threads:
            return None
        if not (recorded := computation.recorded()):
            return None
        if not self.width:
            self.width = 2 * self._threads  # so that each thread has its next batch waiting
            computation.runner.replays.release_if_idle()  # a replica can use that memory
        while len(self._in_progress) >= self.width:
            self._in_progress.popleft().result()
        copies = {name: rows.copy() for name, rows in inputs.items()}
        self._in_progress.append(self._pool.submit(self._replay, recorded, copies, finish))
        return self._in_progress[-1]

    def _start_thread(self) -> None:
        self._this_thread.replica = Replica(self._device)

    def _replay(self, recorded: Recorded, inputs: Mapping[str, np.ndarray], finish: Finish) -> None:
        with self._device.on_this_thread_alone():
            finish(self._this_thread.replica.replay(recorded, inputs)["output"])

    def close(self) -> None:
        """It does not wait, as the collector may close an abandoned job in a thread that holds the device's lock."""
        self._pool.shutdown(wait=False, cancel_futures=True)
