"""One command at a time, and none after a failure."""

from __future__ import annotations

import threading
from collections.abc import Callable

from nnet.devices.errors import OutOfMemoryError
from nnet.errors import DeviceError


def is_memory_error(error: BaseException) -> bool:
    return isinstance(error, (MemoryError, OutOfMemoryError))


class Guard:
    """Every command of a device runs inside its guard.

    A command that fails leaves old numbers in its outputs, and one that was queued may fail long after its caller
    has moved on. So from the first failure on, nothing more can be computed or read.
    """

    def __init__(
        self,
        name: str,
        failures: tuple[type[Exception], ...] = (),
        is_out_of_memory: Callable[[BaseException], bool] = is_memory_error,
    ) -> None:
        """`failures` are the exceptions that the device's driver or compiler raises."""
        self._name = name
        self._failures: tuple[type[Exception], ...] = (DeviceError, MemoryError, *failures)
        self._is_out_of_memory = is_out_of_memory
        self.lock = threading.RLock()
        self.failure: str | None = None

    def __enter__(self) -> None:
        self.lock.acquire()
        if self.failure is not None:
            self.lock.release()
            raise DeviceError(f"{self._name}: its matrices were lost in an earlier failure: {self.failure}")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None and isinstance(error, self._failures):
                raise self._failed_with(error) from error
        finally:
            self.lock.release()

    def _failed_with(self, error: Exception) -> DeviceError:
        if self.failure is None:
            reason = str(error).removeprefix(f"{self._name}: ")  # an inner guard has put the name there
            self.failure = reason or type(error).__name__
        kind = OutOfMemoryError if self._is_out_of_memory(error) else DeviceError
        return kind(f"{self._name}: {self.failure}")
