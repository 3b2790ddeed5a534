"""The progress of a long job: a bar on a terminal, and a plain line now and then in a log."""

from __future__ import annotations

import logging
import math
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any, Self, TypeVar

T = TypeVar("T")

_bars: list[Any] = []  # those now on the terminal


class Progress:
    """`with Progress("training", "steps", total) as progress: progress.advance(status="loss 0.3")`."""

    def __init__(
        self, title: str, unit: str, total: int | None = None, done: int = 0, seconds: float = 10.0, shown: bool = True
    ) -> None:
        """`done` is where a resumed job starts, and `seconds` is the time between the lines of a log."""
        self._title, self._unit, self._total, self._done, self._seconds = title, unit, total, done, seconds
        self._logged = time.monotonic() if shown else math.inf
        self._bar: Any = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty() and self._logged < math.inf:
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
        elif (now := time.monotonic()) - self._logged >= self._seconds:
            self._logged = now
            done = self._done if self._total is None else f"{self._done} of {self._total}"
            logging.getLogger("nnet").info("%s: %s %s%s", self._title, done, self._unit, status and f", {status}")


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
