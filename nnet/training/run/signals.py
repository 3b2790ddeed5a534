"""Holding back Ctrl-C and SIGTERM until a checkpoint can be saved."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


class Interruption(KeyboardInterrupt):
    """Raise it inside `deferred_signals`, once it is safe to act on the signal with this number."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


@contextmanager
def deferred_signals(received: list[int], second_interrupts: bool) -> Iterator[None]:
    """In the block, SIGINT and SIGTERM only add their numbers to `received`. This works in the main thread alone."""

    def note(number: int, frame: object) -> None:
        if number == signal.SIGINT and received and second_interrupts:
            raise KeyboardInterrupt
        received.append(number)

    try:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, note))
            yield
    except Interruption as interruption:
        handler = signal.getsignal(interruption.number)  # the program's own, which decides its exit status
        if callable(handler):
            handler(interruption.number, None)
        raise
