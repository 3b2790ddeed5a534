"""Script (scp) files: on each line a key, where its value is, and perhaps a range of rows and columns."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np

from nnet.errors import FormatError
from nnet.formats.io.files import input_name, is_input_command, is_output_command, open_input, reporting, split_offset
from nnet.formats.io.jobs import note_input
from nnet.formats.io.kinds import (
    HEAD_SIZE,
    audio_error,
    describe,
    is_archive,
    is_audio,
    may_be_archive,
    names_audio,
    table_error,
)
from nnet.formats.io.source import BOM
from nnet.formats.io.stream import Reader, decode
from nnet.formats.sparse import SparseMatrix
from nnet.formats.tables.decoder import Decoder
from nnet.formats.tables.values import Shape, Value, shape_of
from nnet.formats.text.quoting import name_lookalikes, shown
from nnet.system import safe_across_forks

_OPEN_FILES = 32
_ROW_SLACK = 3  # Kaldi lets a range run this far past the last row, since segment times are rounded
_WITH_RANGE = re.compile(r"(.+)\[([-\d:, ]*)\]")
_TEXT_ARCHIVE = re.compile(rb"\s*[^\s\[\d-]\S*[ \t]+-?\d")  # a key, then integers


class Entry(NamedTuple):
    key: str
    line: int
    location: str
    range: str | None  # the text inside the brackets, such as `3:5`


def read_script(rxfilename: str, allow_pipes: bool | None, of_values: bool = False) -> Iterator[Entry]:
    """A script's entries. `allow_pipes=None` defers to NNET_ALLOW_PIPES. With `of_values`, audio is an error."""
    if allow_pipes is None:
        allow_pipes = os.environ.get("NNET_ALLOW_PIPES", "").lower() in ("1", "true", "yes")
    with open_input(rxfilename) as file:
        reader = Reader(file, input_name(rxfilename), binary=False)
        _require_script(reader, of_values)
        for number, line in enumerate(iter(reader.peek_line, b""), 1):
            if words := line.removeprefix(BOM).strip().split(None, 1):
                entry = _parse_entry(reader, number, words)
                if not allow_pipes:
                    _refuse_command(reader, entry, of_values)
                yield entry
            reader.advance(len(line))


def _require_script(reader: Reader, of_values: bool) -> None:
    head = reader.available(HEAD_SIZE)
    if not may_be_archive(head):
        return
    kind = describe(head)
    if of_values and kind and is_audio(kind) and b"\0" in head:
        raise table_error(reader.name, kind, "an scp file")
    if b"\0" in head or (kind and is_archive(kind)):
        raise reader.kind_error("an scp file")


def _parse_entry(reader: Reader, number: int, words: list[bytes]) -> Entry:
    if len(words) < 2:
        raise reader.error(f"expected a key and a file name, found only {shown(words[0])}")
    key, location = map(decode, words)
    if with_range := _WITH_RANGE.fullmatch(location):
        return Entry(key, number, with_range[1], with_range[2])
    return Entry(key, number, location, None)


def _refuse_command(reader: Reader, entry: Entry, of_values: bool) -> None:
    if not is_input_command(entry.location) and not is_output_command(entry.location):
        return
    if of_values and names_audio(entry.location):
        raise reader.error(f"key '{entry.key}': {audio_error(shown(entry.location))}")
    raise reader.error(
        f"key '{entry.key}' names the command {shown(entry.location)}; commands in an scp file "
        "run only with --allow-pipes or NNET_ALLOW_PIPES=1"
    )


def place_of(script: str, entry: Entry) -> str:
    return f"{input_name(script)}: line {entry.line}: key '{name_lookalikes(entry.key)}'"


class Loader:
    """Fetches the values that a script's entries point to. It keeps the archives that it opened last open."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._files: dict[str, BinaryIO] = {}

    def read(self, entry: Entry) -> Value:
        with self._reader(entry.location) as reader:
            value = self._decoder.read(reader)
        if entry.range is None:
            return value
        if self._decoder.is_ambiguous:  # a range selects other numbers in a dense row than in a posterior
            self._decoder.decide_kind()
            value = self._decoder.resolved(value)
        return _part(value, _slices(entry.range, shape_of(value)))

    def shape(self, entry: Entry) -> Shape:
        with self._reader(entry.location) as reader:
            shape = self._decoder.skip(reader)
        return shape if entry.range is None else tuple(part.stop - part.start for part in _slices(entry.range, shape))

    @contextmanager
    def _reader(self, location: str) -> Iterator[Reader]:
        if location == "-":
            raise FormatError("an scp file cannot point to standard input")
        path, offset = split_offset(location)
        if offset:
            yield self._reader_at(str(path), offset)
        else:
            with self._whole_file(location) as reader:
                yield reader

    def _reader_at(self, path: str, offset: int) -> Reader:
        file = self._open(path)
        with reporting(path, "read"):
            file.seek(offset)
        reader = Reader(file, path, binary=False)
        size = reader.size or 0
        if offset >= size:
            raise FormatError(f"{path}: offset {offset} is past the end of the file, which has {size} bytes")
        if reader.peek(4) == b"RIFF":  # as wav-copy stores it
            raise audio_error(f"{path}:{offset}")
        return reader

    @contextmanager
    def _whole_file(self, location: str) -> Iterator[Reader]:
        """A reader of a file or command that holds one value. If it holds audio or an archive, the error says so."""
        head = b""
        try:
            with open_input(location) as file:
                reader = Reader(file, input_name(location), binary=False)
                head = reader.available(HEAD_SIZE)
                yield reader
                # A text archive with numeric keys reads as a line of integers; only its further lines give it away.
                has_more_lines = self._decoder.kind == "ints" and not reader.binary and not reader.at_end()
        except FormatError:
            kind = describe(head) if head else None
            if is_audio(kind) if kind else names_audio(location):
                raise audio_error(location) from None
            if is_archive(kind) if kind else _TEXT_ARCHIVE.match(head):
                raise _archive_error(location) from None
            raise
        if has_more_lines:
            raise _archive_error(location)

    def _open(self, path: str) -> BinaryIO:
        if path not in self._files:
            if len(self._files) == _OPEN_FILES:
                oldest = next(iter(self._files))
                self._files.pop(oldest).close()
            with reporting(path, "read"):
                note_input(path)
                self._files[path] = safe_across_forks(open(path, "rb"))  # noqa: SIM115
        return self._files[path]

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


def _archive_error(location: str) -> FormatError:
    return FormatError(
        f"{location}: this is an archive, with keys of its own, and not one value; give it as 'ark:{location}', "
        "or point into it with FILE:OFFSET, as the script that 'ark,scp:' writes does"
    )


def _part(value: Value, slices: tuple[slice, ...]) -> Value:
    if not isinstance(value, SparseMatrix):
        return np.asarray(value)[slices].copy()
    rows, columns = slices
    return value[rows] if columns == slice(0, value.cols) else value[rows].to_dense()[:, columns]


def _slices(text: str, shape: Shape) -> tuple[slice, ...]:
    """The meaning of `[first:last]` or `[first:last,first:last]`. A range includes its end."""
    parts = text.replace(" ", "").split(",")
    if not text or len(parts) > len(shape):
        raise FormatError(f"the range [{text}] does not suit a value with {len(shape)} dimensions")
    slices = [slice(0, size) for size in shape]
    for axis, (part, size) in enumerate(zip(parts, shape)):
        if part in ("", ":"):
            continue
        if not (bounds := re.fullmatch("([0-9]{1,10}):([0-9]{1,10})", part)):
            raise FormatError(f"the range [{text}] is not of the form [first:last] or [first:last,first:last]")
        first, last = int(bounds[1]), int(bounds[2])
        slack = _ROW_SLACK if axis == 0 else 0
        if first > last or first >= size or last >= size + slack:
            raise FormatError(f"the range [{text}] is not within a value of size {' x '.join(map(str, shape))}")
        slices[axis] = slice(first, min(last + 1, size))
    return tuple(slices)
