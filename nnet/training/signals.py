"""Holding back Ctrl-C and SIGTERM until a checkpoint can be saved."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def deferred_signals(received: list[int], second_interrupts: bool) -> Iterator[None]:
    """Their numbers are put in `received`. Only the main thread can catch them."""

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and received and second_interrupts:
            raise KeyboardInterrupt
        received.append(number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, note))
        yield


def interruption(number: int) -> KeyboardInterrupt:
    """What the signal would have raised in one of our programs."""
    return KeyboardInterrupt() if number == signal.SIGINT else KeyboardInterrupt(number)
