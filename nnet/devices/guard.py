"""One command at a time, and none after a failure."""

from __future__ import annotations

import threading

from nnet.errors import DeviceError


class Guard:
    """Every command of a device runs inside its guard.

    A command that fails leaves old numbers in its outputs, and one that was queued may fail long after its caller
    has moved on. So from the first failure on, nothing more can be computed or read.
    """

    def __init__(self, name: str, failures: tuple[type[Exception], ...] = ()) -> None:
        self._name = name
        self._failures: tuple[type[Exception], ...] = (DeviceError, MemoryError, *failures)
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
                self.failure = self.failure or str(error).removeprefix(f"{self._name}: ") or type(error).__name__
                raise DeviceError(f"{self._name}: {self.failure}") from error
        finally:
            self.lock.release()
