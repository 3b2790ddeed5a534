"""Reading or writing in one thread while another computes."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_PATIENCE = 1.0  # seconds to wait for an abandoned reader, which may be blocked on a pipe


def read_ahead(items: Generator[T, None, None], depth: int = 2) -> Generator[T, None, None]:
    """The same items, then the same exception if there is one. At most `depth` are made before they are asked for."""
    ready: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    room, abandoned = threading.Semaphore(depth), threading.Event()

    def read() -> None:
        try:
            with closing(items):
                while room.acquire() and not abandoned.is_set():
                    ready.put((next(items), None))
        except BaseException as end:
            ready.put((None, end))

    reader = threading.Thread(target=read, name="nnet-reader", daemon=True)
    reader.start()
    try:
        while True:
            item, end = ready.get()
            if isinstance(end, StopIteration):
                return
            if end:
                raise end
            room.release()
            yield item
    finally:
        abandoned.set()
        room.release()
        reader.join(_PATIENCE)


@contextmanager
def writing_behind(write: Callable[..., None]) -> Iterator[Callable[..., None]]:
    """A function that hands its arguments to `write` in another thread, after waiting for the call before."""
    threads: list[threading.Thread] = []
    failures: list[BaseException] = []

    def call(*args: Any) -> None:
        try:
            write(*args)
        except BaseException as failure:
            failures.append(failure)

    def wait() -> None:
        while threads:
            threads.pop().join()

    def hand_over(*args: Any) -> None:
        wait()
        if failures:
            raise failures[0]
        threads.append(threading.Thread(target=call, args=args, name="nnet-writer", daemon=True))
        threads[0].start()

    try:
        yield hand_over
    finally:
        wait()
    if failures:
        raise failures[0]
