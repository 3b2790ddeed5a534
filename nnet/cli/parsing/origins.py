"""Telling which line of which file set an option, when an error about it comes long after the file was read."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from nnet.errors import ConfigError

_places: ContextVar[dict[str, str]] = ContextVar("places")  # by the option's name


def note_origin(name: str, place: str) -> None:
    """`place` is "file:line", or nothing for the command line."""
    _places.get({})[name] = place


@contextmanager
def naming_origins() -> Iterator[None]:
    """An error inside that speaks of options from a file says where they are: `(--momentum is set at my.conf:3)`."""
    places: dict[str, str] = {}
    token = _places.set(places)
    try:
        yield
    except ConfigError as error:
        message = str(error)
        origins = [
            f"--{name} is set at {place}"
            for name, place in places.items()
            if place and place not in message and _speaks_of(message, name)
        ]
        if origins:
            error.args = (f"{message} ({'; '.join(origins)})",)
        raise
    finally:
        _places.reset(token)


def _speaks_of(message: str, name: str) -> bool:
    """Whether the message names the option, with or without dashes. A bare single word counts only as its subject."""
    spelling = "[-_]".join(map(re.escape, name.split("-")))
    if "-" in name:
        return bool(re.search(rf"(?:--|(?<![\w/.-])){spelling}(?![\w/-])", message))
    return bool(re.search(rf"--{spelling}(?![\w-])|(?:^|: ){spelling}(?:=| must )", message))
