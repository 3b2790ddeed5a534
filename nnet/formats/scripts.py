"""Script (scp) files: on each line a key, where its value is, and perhaps a range of rows and columns."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

from nnet.errors import FormatError
from nnet.formats.files import input_name, is_input_command, is_output_command, open_input, reporting, split_offset
from nnet.formats.kinds import describe
from nnet.formats.quoting import shown
from nnet.formats.source import BOM
from nnet.formats.sparse import SparseMatrix
from nnet.formats.stream import Reader, decode
from nnet.formats.values import Decoder, shape_of

_OPEN_FILES = 32
_ROW_SLACK = 3  # Kaldi lets a range run this far past the last row, since segment times are rounded


class Entry(NamedTuple):
    key: str
    line: int
    location: str
    range: str | None  # what is inside the brackets


def read_script(rxfilename: str, allow_pipes: bool | None) -> Iterator[Entry]:
    """`allow_pipes=None` leaves the choice to NNET_ALLOW_PIPES."""
    if allow_pipes is None:
        allow_pipes = os.environ.get("NNET_ALLOW_PIPES", "").lower() in ("1", "true", "yes")
    name = input_name(rxfilename)
    with open_input(rxfilename) as file:
        reader = Reader(file, name, False)
        head = reader.available(4096)
        if head and (b"\0" in head or (describe(head) or "").startswith("an archive")):
            raise reader.kind_error("an scp file")
        for number, line in enumerate(iter(reader.peek_line, b""), 1):
            if words := line.removeprefix(BOM).strip().split(None, 1):
                if len(words) < 2:
                    raise reader.error(f"expected a key and a file name, found only {shown(words[0])}")
                ranged = re.fullmatch(r"(.+)\[([-\d:, ]*)\]", location := decode(words[1]))
                entry = Entry(
                    decode(words[0]), number, ranged[1] if ranged else location, ranged[2] if ranged else None
                )
                if not allow_pipes and (is_input_command(entry.location) or is_output_command(entry.location)):
                    raise reader.error(
                        f"key '{entry.key}' names the command {shown(entry.location)}; commands in an scp file "
                        "run only with --allow-pipes or NNET_ALLOW_PIPES=1"
                    )
                yield entry
            reader.advance(len(line))


def place_of(script: str, entry: Entry) -> str:
    return f"{input_name(script)}: line {entry.line}: key '{entry.key}'"


class Loader:
    """Fetches the values that entries point to, keeping the latest archives open."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._files: dict[str, BinaryIO] = {}

    def read(self, entry: Entry) -> Any:
        with self._reader(entry.location) as reader:
            value = self._decoder.read(reader)
        if entry.range is None:
            return value
        slices = _slices(entry.range, shape_of(value))
        if not isinstance(value, SparseMatrix):
            return value[slices].copy()
        return value[slices[0]] if slices[1] == slice(0, value.cols) else value[slices[0]].to_dense()[:, slices[1]]

    def shape(self, entry: Entry) -> tuple[int, ...]:
        with self._reader(entry.location) as reader:
            shape = self._decoder.skip(reader)
        return shape if entry.range is None else tuple(part.stop - part.start for part in _slices(entry.range, shape))

    @contextmanager
    def _reader(self, location: str) -> Iterator[Reader]:
        if location == "-":
            raise FormatError("an scp file cannot point to standard input")
        path, offset = split_offset(location)
        if not offset:
            with open_input(location) as file:
                yield Reader(file, input_name(location), False)
            return
        file = self._open(str(path))
        with reporting(str(path), "read"):
            file.seek(offset)
        reader = Reader(file, str(path), False)
        if offset >= (reader.size or 0):
            raise FormatError(
                f"{path}: offset {offset} is past the end of the file, which has {reader.size or 0} bytes"
            )
        yield reader

    def _open(self, path: str) -> BinaryIO:
        if path not in self._files:
            if len(self._files) == _OPEN_FILES:
                self._files.pop(next(iter(self._files))).close()
            with reporting(path, "read"):
                self._files[path] = open(path, "rb")  # noqa: SIM115
        return self._files[path]

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


def _slices(text: str, shape: tuple[int, ...]) -> tuple[slice, ...]:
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
        if first > last or first >= size or last >= size + (0 if axis else _ROW_SLACK):
            raise FormatError(f"the range [{text}] is not within a value of size {' x '.join(map(str, shape))}")
        slices[axis] = slice(first, min(last + 1, size))
    return tuple(slices)
