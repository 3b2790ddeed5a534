"""Finding a key in an archive, which may be a regular file or a stream that can be read only once."""

from __future__ import annotations

import io
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, cast

from nnet.errors import ConfigError, FormatError, located
from nnet.formats.io.files import input_name, open_input, reporting
from nnet.formats.io.stream import Reader, decode, encode
from nnet.formats.tables.archives import no_entries, walk
from nnet.formats.tables.decoder import Decoder
from nnet.formats.tables.specifiers import Specifier
from nnet.formats.tables.values import Shape, Value
from nnet.system import safe_across_forks

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class _Place(NamedTuple):
    offset: int
    shape: Shape


class ArchiveIndex:
    """The offset and shape of each value. A regular file is indexed at once; a stream, as far as each key needs.

    A stream's latest value is held in memory, and earlier ones in a temporary file, unless the options `s,cs` promise
    that they will not be asked for. Keys are compared as bytes, as `LC_ALL=C sort` compares them.
    """

    def __init__(self, specifier: Specifier, decoder: Decoder) -> None:
        self._name = input_name(specifier.archive)
        self._decoder = decoder
        self._permissive = "p" in specifier.options
        self._sorted = "s" in specifier.options
        self._places: dict[str, _Place] = {}
        self._file: BinaryIO | None = None  # what the places point into: the archive, or the temporary file

        # Only a stream needs the fields below.
        self._latest_key, self._latest_data = "", b""
        self._last_asked = b""
        self._may_forget = self._sorted and "cs" in specifier.options
        self._has_forgotten = self._closing = self._ended = False
        self._scan = self._scanning(specifier.archive)
        try:
            self._advance()
            while not decoder.knows_kind and not self._ended:
                self._advance()
            if not self._places:
                raise no_entries(self._name)
        except BaseException:
            self.close(finish=False)
            raise

    def has(self, key: str) -> bool:
        if self._may_forget:
            if encode(key) < self._last_asked:
                order = f"'{key}' was asked for after '{decode(self._last_asked)}'"
                raise ConfigError(f"{self._name}: option cs promises requests in sorted order, but {order}")
            self._last_asked = encode(key)
        while key not in self._places and not self._ended:
            if self._sorted and encode(self._latest_key) > encode(key):
                break
            self._advance()
        return key in self._places

    def keys(self) -> list[str]:
        if self._has_forgotten:
            cause = "with options s,cs, the keys of a stream must be listed before any is read"
            raise ConfigError(f"{self._name}: {cause}")
        self._may_forget = False
        while not self._ended:
            self._advance()
        return list(self._places)

    def shape(self, key: str) -> Shape:
        return self._places[key].shape

    def read(self, key: str) -> Value:
        file = io.BytesIO(self._latest_data) if key == self._latest_key or self._file is None else self._file
        file.seek(self._places[key].offset)
        with located(f"{self._name}: key '{key}'"):
            return self._decoder.read(Reader(file, self._name, binary=False))

    def close(self, finish: bool) -> None:
        """With `finish`, wait for a command that gives the archive, and raise if it fails."""
        self._closing = True
        if self._file:
            self._file.close()
        if finish:
            self._advance()
        self._scan.close()

    def _advance(self) -> None:
        self._ended = next(self._scan, None) is None

    def _scanning(self, rxfilename: str | Path) -> Generator[str, None, None]:
        """Index the archive. On a stream, pause after each entry, and give its key."""
        with open_input(rxfilename) as file:
            reader = Reader(file, self._name, binary=False)
            if reader.size is None:
                yield from self._scanning_stream(_RetainingStream(file))
                return
            self._may_forget = False
            for key, place in self._walk(reader):
                self._places[key] = place
            self._file = safe_across_forks(os.fdopen(os.dup(file.fileno()), "rb"))

    def _scanning_stream(self, stream: _RetainingStream) -> Iterator[str]:
        reader = Reader(cast(BinaryIO, stream), self._name, binary=False)
        for key, place in self._walk(reader):
            if self._sorted and encode(key) < encode(self._latest_key):
                order = f"'{key}' follows '{self._latest_key}'"
                raise FormatError(f"{self._name}: option s promises sorted keys, but {order}")
            if self._latest_key:
                self._retire_latest()
            self._latest_key, self._latest_data = key, stream.cut(place.offset, reader.offset)
            self._places[key] = _Place(0, place.shape)
            yield key
            if self._closing:
                return

    def _walk(self, reader: Reader) -> Iterator[tuple[str, _Place]]:
        for key, place in walk(reader, self._pass_value, self._permissive):
            if key in self._places:
                raise FormatError(f"{self._name}: key '{key}' occurs twice")
            yield key, place

    def _pass_value(self, reader: Reader) -> _Place:
        offset = reader.offset
        return _Place(offset, self._decoder.skip(reader))

    def _retire_latest(self) -> None:
        """Move the latest value to the temporary file, or forget it."""
        shape = self._places.pop(self._latest_key).shape
        if self._may_forget and encode(self._latest_key) < self._last_asked:
            self._has_forgotten = True
            return
        import tempfile

        with reporting(f"a temporary copy of {self._name}", "write"):
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._places[self._latest_key] = _Place(self._file.seek(0, os.SEEK_END), shape)
            self._file.write(self._latest_data + b"\n")  # a text value must not run into the next
            self._file.flush()


class _RetainingStream(io.RawIOBase):
    """A stream that keeps the bytes read from it until `cut`, so that a value can be measured first and read later."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = cast(io.BufferedReader, file)
        self._data = bytearray()
        self._offset = 0  # of the first byte kept

    def read(self, size: int = -1) -> bytes:
        chunk = self._file.read1(size)
        self._data += chunk
        return chunk

    def readinto(self, buffer: WriteableBuffer) -> int:
        count = self._file.readinto(buffer)
        self._data += memoryview(buffer)[:count]
        return count

    def cut(self, start: int, stop: int) -> bytes:
        """The bytes between two offsets. Every byte before `stop` is then dropped."""
        piece = bytes(self._data[start - self._offset : stop - self._offset])
        del self._data[: stop - self._offset]
        self._offset = stop
        return piece
