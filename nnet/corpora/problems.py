"""Gathering all that is wrong with the inputs, so that one error can list it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nnet.errors import ConfigError, NnetError

_MOST_SHOWN = 20


def listed(items: Iterable[str], separator: str = ", ") -> str:
    """The first few, and the number of the others."""
    items = list(items)
    shown = items[:_MOST_SHOWN]
    if len(items) > _MOST_SHOWN:
        shown.append(f"and {len(items) - _MOST_SHOWN} more")
    return separator.join(shown)


class Problems:
    def __init__(self) -> None:
        self._by_kind: dict[str, list[str]] = {}

    def count(self) -> int:
        return sum(map(len, self._by_kind.values()))

    def add(self, message: str, kind: str = "") -> None:
        """Only the first few of a kind are shown, so that they do not bury the other kinds."""
        self._by_kind.setdefault(kind or message, []).append(message)

    @contextmanager
    def noted(self, kind: str = "") -> Iterator[None]:
        """An error inside ends the block, and is kept for later."""
        try:
            yield
        except NnetError as error:
            self.add(str(error), kind)

    def raise_if_any(self) -> None:
        count = self.count()
        lines = "\n  ".join(listed(messages, "\n  ") for messages in self._by_kind.values())
        if count:
            raise ConfigError(lines if count == 1 else f"{count} things are wrong:\n  {lines}")
