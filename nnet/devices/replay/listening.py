"""Hearing the commands that one thread issues to a device, while they take effect as usual."""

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
_listening: list[Listener] = []  # from the outermost in


def _after_fork() -> None:
    """The child has only the thread that forked. If another was being heard, it will never finish."""
    global _one_thread_at_a_time
    if _listening and not _listening[-1].hears_this_thread:
        _one_thread_at_a_time = threading.RLock()
        for listener in _listening:
            listener.device.commands = listener.device
        _listening.clear()


system.register_at_fork(after_in_child=_after_fork)


class Listener:
    """While `listening`, it stands in as `device.commands`, and passes everything on to what was there before.

    That may be another listener of the same thread. A subclass says what to do with what it hears.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self._receiver = device
        self._thread: int | None = None  # the one that it hears

    def hear(self, command: Command) -> None:
        raise NotImplementedError

    def hear_upload(self, matrix: Matrix, array: np.ndarray) -> None:
        self.hear_other()

    def hear_other(self) -> None:
        """Something that is no `Command`, and so cannot be issued again."""
        raise NotImplementedError

    @property
    def hears_this_thread(self) -> bool:
        return self._thread == threading.get_ident()

    @contextmanager
    def listening(self) -> Iterator[None]:
        with _one_thread_at_a_time:
            self._receiver, self._thread = self.device.commands, threading.get_ident()
            self.device.commands = cast("Device", self)
            _listening.append(self)
            try:
                yield
            finally:
                _listening.pop()
                self.device.commands, self._thread = self._receiver, None

    @contextmanager
    def paused(self) -> Iterator[bool]:
        """Gives whether this thread was being heard. A command may issue others, and will do so again if repeated."""
        if not self.hears_this_thread:
            yield False
            return
        self._thread = None
        try:
            yield True
        finally:
            self._thread = threading.get_ident()

    def _pass_on(self, command: Command | None, issue: Callable[..., None], *arguments: object) -> None:
        with self.paused() as is_heard:
            if is_heard:
                if command is None:
                    self.hear_other()
                else:
                    self.hear(command)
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
        with self.paused() as is_heard:
            self._receiver.upload(matrix, array)
            if is_heard:
                self.hear_upload(matrix, array)
