"""Reading or writing in one thread while another computes. The thread shares its caller's context variables."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import ParamSpec, TypeVar

from nnet.errors import NnetError

T = TypeVar("T")
P = ParamSpec("P")

_JOIN_TIMEOUT = 1.0  # seconds to wait for an abandoned reader, which may be blocked on a pipe


def read_ahead(items: Generator[T, None, None], depth: int = 2) -> Generator[T, None, None]:
    """Yield the generator's items, and raise its exception if it has one. A thread makes the next `depth` items early.

    The reader is a daemon thread, and not an executor's: Python waits for those at exit, and so would never end
    while one is blocked on a pipe.
    """
    requests: SimpleQueue[Future[T] | None] = SimpleQueue()
    pending: deque[Future[T]] = deque()

    def request() -> None:
        pending.append(Future())
        requests.put(pending[-1])

    reader = threading.Thread(
        target=copy_context().run, args=(_serve, items, requests), name="nnet-reader", daemon=True
    )
    reader.start()
    try:
        for _ in range(depth):
            request()
        while not isinstance(pending[0].exception(), StopIteration):
            item = pending.popleft().result()
            request()
            yield item
    finally:
        for future in pending:
            future.cancel()
        requests.put(None)
        reader.join(_JOIN_TIMEOUT)


def _serve(items: Generator[T, None, None], requests: SimpleQueue[Future[T] | None]) -> None:
    """Answer each request with the next item, until None comes."""
    with suppress(NnetError), closing(items):  # once the consumer has gone, a failure to close cannot be reported
        while (future := requests.get()) is not None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(next(items))
                except BaseException as end:
                    future.set_exception(end)


@contextmanager
def writing_behind(write: Callable[P, None]) -> Iterator[Callable[P, None]]:
    """A function that hands its arguments to `write` in another thread, after waiting for the call before."""
    latest: Future[None] | None = None

    def hand_over(*args: P.args, **keywords: P.kwargs) -> None:
        nonlocal latest
        if latest is not None:
            latest.result()
        latest = executor.submit(copy_context().run, partial(write, *args, **keywords))

    with ThreadPoolExecutor(1, "nnet-writer") as executor:
        yield hand_over
    if latest is not None:
        latest.result()
