"""The two failures of a device that a caller can do something about."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from nnet.errors import DeviceError


class OutOfMemoryError(DeviceError):
    """The device has no room for what was asked."""


class BusyError(DeviceError):
    """A GPU is there, but other processes hold it, or all of its memory. It may be free later."""


@contextmanager
def memory_for_minibatch(size: int) -> Iterator[None]:
    """If memory runs out inside, the error says what to change."""
    try:
        yield
    except OutOfMemoryError as error:
        error.args = (f"{error}; the minibatch size is {size}, and a smaller one needs less",)
        raise
