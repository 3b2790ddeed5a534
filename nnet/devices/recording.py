"""Record the commands that some Python issues to a device, and issue them again without that Python.

On matrices of a few rows, deciding what to do takes several times as long as doing it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

import numpy as np

from nnet.devices.device import Device, Matrix, Product

_one_at_a_time = threading.RLock()


class CommandList:
    """Commands on fixed matrices, which it keeps alive. A replay reads whatever they then hold.

    It is not `is_faithful` if the Python read a matrix, as the commands may then depend on the numbers.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.commands: list[Callable[[], None]] = []
        self.flops = 0
        self.is_faithful = True

    def replay(self) -> None:
        with self.device.sole_writer():
            for command in self.commands:
                command()
        self.device.flops += self.flops


class _CommandRecorder:
    """It stands in as `device.commands`, and passes every command on."""

    def __init__(self, recording: CommandList) -> None:
        self._recording = recording
        self._device = recording.device
        self._thread: int | None = threading.get_ident()  # whose commands are recorded
        self.launch = partial(self._run_and_record, self._device.launch)
        self.gather = partial(self._run_and_record, self._device.gather)
        self.sum_arcs = partial(self._run_and_record, self._device.sum_arcs)

    def multiply(self, product: Product) -> None:
        if threading.get_ident() == self._thread:
            self._recording.flops += 2 * product.c.size * product.depth * product.repeat.turns
        self._run_and_record(self._device.multiply, product)

    def upload(self, matrix: Matrix, array: np.ndarray) -> None:
        self._run_and_record(self._device.upload, matrix, array.copy())

    def download(self, matrix: Matrix, array: np.ndarray) -> None:
        if threading.get_ident() == self._thread:
            self._recording.is_faithful = False
        self._device.download(matrix, array)

    def _run_and_record(self, command: Callable[..., None], *arguments: object) -> None:
        thread = self._thread
        if threading.get_ident() != thread:
            command(*arguments)
            return
        self._recording.commands.append(partial(command, *arguments))
        self._thread = None  # a command may issue others, which are not recorded: its replay will issue them again
        try:
            command(*arguments)
        finally:
            self._thread = thread


@contextmanager
def record(device: Device) -> Iterator[CommandList]:
    """This thread's commands take effect as usual, and are also recorded."""
    recording = CommandList(device)
    with _one_at_a_time:
        device.commands = cast("Device", _CommandRecorder(recording))
        try:
            yield recording
        finally:
            device.commands = device
