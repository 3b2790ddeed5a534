"""The progress of a long job: a bar on a terminal, and a plain line now and then in a log."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Self, TypeVar

if TYPE_CHECKING:
    from tqdm import tqdm

T = TypeVar("T")

_bars: list[tqdm] = []  # the bars that are now on the terminal


class Progress:
    """`with Progress("training", "steps", total) as progress: progress.advance(status="loss 0.3")`."""

    def __init__(
        self, title: str, unit: str, total: int | None = None, done: int = 0, seconds: float = 10.0, shown: bool = True
    ) -> None:
        """`done` is where a resumed job starts, and `seconds` is the time between the lines of a log."""
        self._title, self._unit = title, unit
        self._total, self._done = total, done
        self._seconds, self._shown = seconds, shown
        self._last_logged = time.monotonic()
        self._bar: tqdm | None = None

    def __enter__(self) -> Self:
        if self._shown and sys.stderr.isatty():
            from tqdm import tqdm

            self._bar = tqdm(desc=self._title, unit=f" {self._unit}", total=self._total, initial=self._done)
            _bars.append(self._bar)
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            _bars.pop().close()

    def advance(self, count: int = 1, status: str = "") -> None:
        self._done += count
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
            self._bar.update(count)
        elif self._shown and time.monotonic() - self._last_logged >= self._seconds:
            self._log(status)

    def _log(self, status: str) -> None:
        self._last_logged = time.monotonic()
        done = self._done if self._total is None else f"{self._done} of {self._total}"
        line = f"{self._title}: {done} {self._unit}"
        logging.getLogger("nnet").info("%s", f"{line}, {status}" if status else line)


def track(items: Iterable[T], title: str, unit: str, total: int | None = None) -> Iterator[T]:
    with Progress(title, unit, total) as progress:
        for item in items:
            yield item
            progress.advance()


def write_line(text: str) -> None:
    """Print to standard error, above any bar."""
    if _bars:
        _bars[-1].write(text, file=sys.stderr)
    else:
        sys.stderr.write(text + "\n")  # one write, as the programs of a pipeline share a log
        sys.stderr.flush()
