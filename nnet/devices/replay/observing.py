"""Observing the commands that one thread issues to a device, while they take effect as usual."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from nnet import system
from nnet.devices.commands import Gather, Launch
from nnet.devices.device import ArcSums, Command, Device, Matrix, Product
from nnet.devices.kernels.trace import Trace
from nnet.devices.selection import Selection

_one_thread_at_a_time = threading.RLock()
_observing: list[Observer] = []  # from the outermost in


def _after_fork() -> None:
    """The child has only the thread that forked. If another was being observed, it will never finish."""
    global _one_thread_at_a_time
    if _observing and not _observing[-1].observes_this_thread:
        _one_thread_at_a_time = threading.RLock()
        for observer in _observing:
            observer.device.commands = observer.device
        _observing.clear()


system.register_at_fork(after_in_child=_after_fork)


class Observer:
    """While `observing`, it stands in as `device.commands`, and passes everything on to what was there before.

    That may be another observer of the same thread. A subclass says what to do with each command.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self._receiver = device
        self._thread: int | None = None  # the thread whose commands it sees

    def on_command(self, command: Command) -> None:
        raise NotImplementedError

    def on_upload(self, matrix: Matrix, array: np.ndarray) -> None:
        self.on_other()

    def on_other(self) -> None:
        """Called for work that is no `Command`, such as a download, and so cannot be issued again."""
        raise NotImplementedError

    @property
    def observes_this_thread(self) -> bool:
        return self._thread == threading.get_ident()

    @contextmanager
    def observing(self) -> Iterator[None]:
        with _one_thread_at_a_time:
            self._receiver, self._thread = self.device.commands, threading.get_ident()
            self.device.commands = cast("Device", self)
            _observing.append(self)
            try:
                yield
            finally:
                _observing.pop()
                self.device.commands, self._thread = self._receiver, None

    @contextmanager
    def paused(self) -> Iterator[bool]:
        """Gives whether this thread was being observed. What a command itself issues is not to be seen twice."""
        if not self.observes_this_thread:
            yield False
            return
        self._thread = None
        try:
            yield True
        finally:
            self._thread = threading.get_ident()

    def _pass_on(self, command: Command | None, issue: Callable[..., None], *arguments: object) -> None:
        with self.paused() as is_observed:
            if is_observed:
                if command is None:
                    self.on_other()
                else:
                    self.on_command(command)
            issue(*arguments)

    # The commands of a device

    def launch(self, trace: Trace, operands: list[Any], rows: int, cols: int) -> None:
        command = Launch(trace, operands, rows, cols)
        self._pass_on(command, self._receiver.launch, *command)

    def multiply(self, product: Product) -> None:
        self._pass_on(product, self._receiver.multiply, product)

    def gather(self, out: Matrix, source: Matrix, selection: Selection, axis: int, scale: float, add: bool) -> None:
        command = Gather(out, source, selection, axis, scale, add)
        self._pass_on(command, self._receiver.gather, *command)

    def run(self, command: Command) -> None:
        self._pass_on(command, self._receiver.run, command)

    def sum_arcs(self, sums: ArcSums) -> None:
        self._pass_on(sums, self._receiver.sum_arcs, sums)

    def download(self, matrix: Matrix, array: np.ndarray) -> None:
        self._pass_on(None, self._receiver.download, matrix, array)

    def upload(self, matrix: Matrix, array: np.ndarray) -> None:
        with self.paused() as is_observed:
            self._receiver.upload(matrix, array)
            if is_observed:
                self.on_upload(matrix, array)
