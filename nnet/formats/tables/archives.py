"""Walking through an archive: a key, a space and a value, over and over."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

from nnet.errors import FormatError
from nnet.formats.io.kinds import HEAD_SIZE, describe, is_archive, table_error
from nnet.formats.io.source import BOM
from nnet.formats.io.stream import Reader
from nnet.formats.tables.values import is_word
from nnet.formats.text.quoting import name_lookalikes

T = TypeVar("T")

_PLAIN_KEY = re.compile(rb"[!-~]{1,200}+ ")


def walk(reader: Reader, visit: Callable[[Reader], T], permissive: bool) -> Iterator[tuple[str, T]]:
    """Each key, with what `visit` makes of its value. If `permissive`, damage ends the archive with a warning."""
    head = reader.available(HEAD_SIZE)
    if head.startswith((b"\0B", b"<TransitionModel>")):  # a model or matrix; `kind_error` reads on to name it
        raise reader.kind_error("an archive")
    is_first = True
    while True:
        try:
            entry = _next_entry(reader, visit)
        except FormatError as error:
            if is_first and (kind := describe(head)) and not is_archive(kind):
                raise table_error(reader.name, kind, "an archive") from None
            if not permissive:
                raise
            logging.getLogger("nnet").warning("%s (ignoring the rest of the archive)", error)
            return
        if entry is None:
            return
        is_first = False
        yield entry


def _next_entry(reader: Reader, visit: Callable[[Reader], T]) -> tuple[str, T] | None:
    if (key := _next_key(reader)) is None:
        return None
    try:
        return key, visit(reader)
    except FormatError as error:
        cause = str(error).removeprefix(f"{reader.name}: ")
        raise FormatError(f"{reader.name}: key '{name_lookalikes(key)}': {cause}") from None


def _next_key(reader: Reader) -> str | None:
    if reader.peek(1) and (plain := reader.buffered(_PLAIN_KEY)):
        return reader.take(plain.end())[:-1].decode()
    reader.skip_space()
    reader.skip_prefix(BOM)  # a byte-order mark stands at the start, or where files were joined
    if reader.at_end():
        return None
    if not is_word(reader.peek_token()):
        raise reader.unexpected("a key")
    return reader.token("a key")


def no_entries(name: str) -> FormatError:
    return FormatError(f"{name}: the table is empty: it has no entries")
