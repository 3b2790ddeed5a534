"""Tables read by key. Memory holds an index, and never the archive."""

from __future__ import annotations

import io
import logging
import os
import threading
from collections.abc import Generator, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from nnet.errors import ConfigError, FormatError, located
from nnet.formats.archives import no_entries, walk
from nnet.formats.files import input_name, open_input, reporting
from nnet.formats.scripts import Entry, Loader, place_of, read_script
from nnet.formats.specifiers import Specifier, parse_rspecifier
from nnet.formats.stream import Reader, encode
from nnet.formats.values import Decoder, require_finite

Shape = tuple[int, ...]


class RandomAccessTable:
    """`table[key]`, `key in table`, `keys()` and `rows(key)`. It may be shared by threads.

    With `utt2spk`, a table of tokens, keys are utterances and the table itself is keyed by speaker.
    The other arguments are those of `read_table`.
    """

    def __init__(
        self,
        rspecifier: str | Path,
        kind: str = "matrix",
        utt2spk: str | Path | None = None,
        allow_pipes: bool | None = None,
        finite: bool = True,
    ) -> None:
        specifier, decoder = parse_rspecifier(rspecifier), Decoder(kind)
        self.name = input_name(specifier.archive or specifier.script)
        self._finite = finite
        self._lock = threading.Lock()
        self._speakers: dict[str, str] | None = None
        if utt2spk:
            with RandomAccessTable(utt2spk, "token", allow_pipes=allow_pipes) as speakers:
                self._speakers = {key: speakers[key] for key in speakers.keys()}  # noqa: SIM118
        self._store = _Script(specifier, decoder, allow_pipes) if specifier.script else _Archive(specifier, decoder)

    def __contains__(self, key: str) -> bool:
        stored = key if self._speakers is None else self._speakers.get(key)
        with self._lock:
            return stored is not None and self._store.has(stored)

    def __getitem__(self, key: str) -> Any:
        with self._lock:
            value = self._store.read(stored := self._stored_key(key))
        if self._finite:
            with located(f"{self.name}: key '{stored}'"):
                require_finite(value)
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def keys(self) -> list[str]:
        """All keys, in the table's order. A stream is read to its end."""
        with self._lock:
            keys = self._store.keys()
        if self._speakers is None:
            return keys
        present = set(keys)
        return [key for key, speaker in self._speakers.items() if speaker in present]

    def shape(self, key: str) -> Shape:
        """The shape of a value; for a binary matrix, from its header alone."""
        with self._lock:
            return self._store.shape(self._stored_key(key))

    def rows(self, key: str) -> int:
        """The length of an array or posterior; 1 for a token or an example."""
        return (*self.shape(key), 1)[0]

    def _stored_key(self, key: str) -> str:
        stored = key if self._speakers is None else self._speakers.get(key)
        if stored is None:
            raise FormatError(f"{self.name}: utt2spk has no speaker for '{key}'")
        if not self._store.has(stored):
            raise FormatError(
                f"{self.name}: there is no key '{stored}'" + f", the speaker of '{key}'" * (stored != key)
            )
        return stored

    def close(self) -> None:
        """This waits for a command to finish, and raises if it fails."""
        self._store.close(True)

    def __enter__(self) -> RandomAccessTable:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._store.close(failure is None)


def _repeated(name: str, key: str) -> FormatError:
    return FormatError(f"{name}: key '{key}' occurs twice")


class _Script:
    def __init__(self, specifier: Specifier, decoder: Decoder, allow_pipes: bool | None) -> None:
        self._script = specifier.script
        self._permissive = "p" in specifier.options
        self._loader = Loader(decoder)
        self._entries: dict[str, Entry] = {}
        self._shapes: dict[str, Shape] = {}
        for entry in read_script(self._script, allow_pipes):
            if self._entries.setdefault(entry.key, entry) is not entry:
                raise _repeated(f"{input_name(self._script)}: line {entry.line}", entry.key)
        if not self._entries:
            raise no_entries(input_name(self._script))
        for key in self._entries:
            if decoder.settled:
                break
            with suppress(FormatError):  # reported when the key is asked for
                self.shape(key)

    def has(self, key: str) -> bool:
        if self._permissive and key in self._entries:
            try:
                self.shape(key)
            except FormatError as error:
                logging.getLogger("nnet").warning("%s (skipped)", error)
                del self._entries[key]
        return key in self._entries

    def keys(self) -> list[str]:
        return [key for key in list(self._entries) if self.has(key)]

    def shape(self, key: str) -> Shape:
        if key not in self._shapes:
            with located(place_of(self._script, self._entries[key])):
                self._shapes[key] = self._loader.shape(self._entries[key])
        return self._shapes[key]

    def read(self, key: str) -> Any:
        with located(place_of(self._script, self._entries[key])):
            return self._loader.read(self._entries[key])

    def close(self, finish: bool) -> None:
        self._loader.close()


class _Recorder:
    """A stream that keeps what is read from it, until told to forget."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._data = bytearray()
        self._offset = 0  # of the first byte kept

    def read(self, size: int) -> bytes:
        chunk = self._file.read1(size)
        self._data += chunk
        return chunk

    def readinto(self, buffer: memoryview) -> int:
        count = self._file.readinto(buffer)
        self._data += buffer[:count]
        return count

    def cut(self, start: int, stop: int) -> bytes:
        """The bytes between two offsets. All before `stop` is forgotten."""
        piece = bytes(self._data[start - self._offset : stop - self._offset])
        del self._data[: stop - self._offset]
        self._offset = stop
        return piece


class _Archive:
    """A regular file is indexed at once. A stream is read only as far as each key needs.

    A stream's latest value is held in memory, and earlier ones in a temporary file, unless `s,cs` promises that
    they will not be asked for.
    """

    def __init__(self, specifier: Specifier, decoder: Decoder) -> None:
        self._name = input_name(specifier.archive)
        self._options = specifier.options
        self._decoder = decoder
        self._index: dict[str, tuple[int, Shape]] = {}  # key -> offset in `_file`, shape
        self._file: BinaryIO | None = None
        self._latest, self._latest_data = "", b""
        self._asked = b""
        self._forgets = {"s", "cs"} <= self._options
        self._forgot = self._stopping = self._ended = False
        self._steps = self._scan(specifier.archive)
        try:
            self._advance()
            while not decoder.settled and not self._ended:
                self._advance()
            if not self._index:
                raise no_entries(self._name)
        except BaseException:
            self.close(False)
            raise

    def _scan(self, rxfilename: str | Path) -> Generator[bool, None, None]:
        """Index the archive. On a stream, pause after each entry."""
        with open_input(rxfilename) as file:
            reader = Reader(file, self._name, False)
            if reader.size is not None:
                self._forgets = False
                for key, (offset, shape) in self._walk(reader):
                    self._index[key] = offset, shape
                self._file = os.fdopen(os.dup(file.fileno()), "rb")
                return
            recorder: Any = _Recorder(file)
            reader = Reader(recorder, self._name, False)
            for key, (offset, shape) in self._walk(reader):
                if "s" in self._options and encode(key) < encode(self._latest):
                    raise FormatError(
                        f"{self._name}: option s promises sorted keys, but '{key}' follows '{self._latest}'"
                    )
                self._retire_latest()
                self._latest, self._latest_data = key, recorder.cut(offset, reader.offset)
                self._index[key] = 0, shape
                yield True
                if self._stopping:
                    return

    def _walk(self, reader: Reader) -> Iterable[tuple[str, tuple[int, Shape]]]:
        for key, found in walk(reader, lambda at: (at.offset, self._decoder.skip(at)), "p" in self._options):
            if key in self._index:
                raise _repeated(self._name, key)
            yield key, found

    def _retire_latest(self) -> None:
        if not self._latest:
            return
        _, shape = self._index.pop(self._latest)
        if self._forgets and encode(self._latest) < self._asked:
            self._forgot = True
            return
        import tempfile

        with reporting(f"a temporary copy of {self._name}", "write"):
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._index[self._latest] = self._file.seek(0, os.SEEK_END), shape
            self._file.write(self._latest_data + b"\n")  # a text value must not run into the next
            self._file.flush()

    def _advance(self) -> None:
        self._ended = not next(self._steps, False)

    def has(self, key: str) -> bool:
        if self._forgets:
            if encode(key) < self._asked:
                order = f"'{key}' was asked for after '{self._asked.decode(errors='replace')}'"
                raise ConfigError(f"{self._name}: option cs promises requests in sorted order, but {order}")
            self._asked = encode(key)
        while key not in self._index and not self._ended:
            if "s" in self._options and encode(self._latest) > encode(key):
                break
            self._advance()
        return key in self._index

    def keys(self) -> list[str]:
        if self._forgot:
            raise ConfigError(
                f"{self._name}: with options s,cs, the keys of a stream must be listed before any is read"
            )
        self._forgets = False
        while not self._ended:
            self._advance()
        return list(self._index)

    def shape(self, key: str) -> Shape:
        return self._index[key][1]

    def read(self, key: str) -> Any:
        file = io.BytesIO(self._latest_data) if key == self._latest or not self._file else self._file
        file.seek(self._index[key][0])
        with located(f"{self._name}: key '{key}'"):
            return self._decoder.read(Reader(file, self._name, False))

    def close(self, finish: bool) -> None:
        self._stopping = True
        if self._file:
            self._file.close()
        if finish:
            self._advance()
        self._steps.close()
