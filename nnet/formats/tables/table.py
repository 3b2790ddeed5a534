"""Kaldi's tables of keys and values: reading one in order, and writing one. random_access.py reads by key."""

from __future__ import annotations

import logging
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, Self, TypeVar, overload

from numpy.typing import ArrayLike

from nnet.errors import ConfigError, FormatError, located
from nnet.formats.io.files import input_name, is_output_command, open_input, open_output, output_name, reporting
from nnet.formats.io.stream import Array, Reader, encode
from nnet.formats.sparse import SparseMatrix
from nnet.formats.tables.archives import no_entries, walk
from nnet.formats.tables.decoder import Decoder
from nnet.formats.tables.random_access import RandomAccessTable
from nnet.formats.tables.scripts import Loader, place_of, read_script
from nnet.formats.tables.specifiers import Specifier, parse_rspecifier, parse_wspecifier
from nnet.formats.tables.values import ArrayKind, Value, check_kind, kind_of, require_finite, require_word, write_value

if TYPE_CHECKING:
    from nnet.formats.chain_egs import ChainExample
    from nnet.formats.egs import Example
    from nnet.formats.fst import Fst

__all__ = ["RandomAccessTable", "TableWriter", "read_table"]

V = TypeVar("V")
Entries = Generator[tuple[str, V], None, None]

# The kind of table that each value of --targets-type stands for.
TARGET_KINDS = {"auto": "auto", "dense": "dense", "posterior": "posterior", "names": "token"}


@overload
def read_table(
    rspecifier: str | Path, kind: ArrayKind = ..., allow_pipes: bool | None = ..., finite: bool = ...
) -> Entries[Array]: ...
@overload
def read_table(
    rspecifier: str | Path, kind: Literal["posterior"], allow_pipes: bool | None = ..., finite: bool = ...
) -> Entries[SparseMatrix]: ...
@overload
def read_table(
    rspecifier: str | Path, kind: Literal["token"], allow_pipes: bool | None = ..., finite: bool = ...
) -> Entries[str]: ...
@overload
def read_table(
    rspecifier: str | Path, kind: Literal["example"], allow_pipes: bool | None = ..., finite: bool = ...
) -> Entries[Example]: ...
@overload
def read_table(
    rspecifier: str | Path, kind: Literal["chain"], allow_pipes: bool | None = ..., finite: bool = ...
) -> Entries[ChainExample]: ...
@overload
def read_table(
    rspecifier: str | Path, kind: Literal["fst"], allow_pipes: bool | None = ..., finite: bool = ...
) -> Entries[Fst]: ...
@overload
def read_table(
    rspecifier: str | Path, kind: str, allow_pipes: bool | None = ..., finite: bool = ...
) -> Entries[Any]: ...
def read_table(
    rspecifier: str | Path, kind: str = "matrix", allow_pipes: bool | None = None, finite: bool = True
) -> Entries[Any]:
    """Each (key, value) of a table, one at a time. A Path is an archive. A table with no entries is an error.

    `kind` is matrix, vector, ints, posterior, token, example, chain or fst; or for training targets, auto or dense.
    `allow_pipes` lets commands in an scp file run; None leaves that to NNET_ALLOW_PIPES.
    `finite` refuses NaN and infinity.
    """
    specifier = parse_rspecifier(rspecifier)
    name = input_name(specifier.archive or specifier.script)
    decoder = Decoder(kind, name)
    if specifier.script:
        return _checked(_script_entries(specifier, decoder, allow_pipes), decoder, name, finite)
    return _checked(_archive_entries(specifier, decoder), decoder, name, finite)


def _checked(entries: Entries[Value], decoder: Decoder, name: str, finite: bool) -> Entries[Value]:
    is_empty = True
    with closing(entries):
        for key, value in _disambiguated(entries, decoder):
            if finite:
                with located(f"{name}: key '{key}'"):
                    require_finite(value)
            is_empty = False
            yield key, value
    if is_empty:
        raise no_entries(name)


def _disambiguated(entries: Entries[Value], decoder: Decoder) -> Iterator[tuple[str, Value]]:
    """Hold entries back until the table's kind is known. Each ambiguous entry is one row, so little is held."""
    held: list[tuple[str, Value]] = []

    def released() -> Iterator[tuple[str, Value]]:
        for key, row in held:
            yield key, decoder.resolved(row)
        held.clear()

    for entry in entries:
        if decoder.is_ambiguous:
            held.append(entry)
        else:
            yield from released()
            yield entry
    decoder.decide_kind()
    yield from released()


def _archive_entries(specifier: Specifier, decoder: Decoder) -> Entries[Value]:
    with open_input(specifier.archive) as file:
        reader = Reader(file, input_name(specifier.archive), binary=False)
        yield from walk(reader, decoder.read, permissive="p" in specifier.options)


def _script_entries(specifier: Specifier, decoder: Decoder, allow_pipes: bool | None) -> Entries[Value]:
    with closing(Loader(decoder)) as loader:
        for entry in read_script(specifier.script, allow_pipes, of_values=True):
            try:
                with located(place_of(specifier.script, entry)):
                    value = loader.read(entry)
            except FormatError as error:
                if "p" not in specifier.options:
                    raise
                logging.getLogger("nnet").warning("%s (skipped)", error)
            else:
                yield entry.key, value


class TableWriter:
    """`with TableWriter("ark:out.ark") as table: table.write(key, value)`.

    Regular files appear when the block ends without an error. With kind "auto", a value's type decides how it is
    written; a SparseMatrix is then a posterior. `compress` applies to dense matrices in binary.
    """

    def __init__(
        self, wspecifier: str | Path, kind: str = "auto", allow_pipes: bool | None = None, compress: bool = False
    ) -> None:
        check_kind(kind)
        self._archive_name, self._script_name, self._options = parse_wspecifier(wspecifier)
        self.name = output_name(self._archive_name or self._script_name)
        self._kind, self._compress = kind, compress
        self._archive: BinaryIO | None = None
        self._script: BinaryIO | None = None
        self._locations: dict[str, str] = {}
        self._closed = False
        with ExitStack() as stack:
            if not self._archive_name:
                self._locations = {entry.key: entry.location for entry in read_script(self._script_name, allow_pipes)}
            elif self._script_name:
                self._require_addressable()
                self._script = stack.enter_context(open_output(self._script_name))
            if self._archive_name:  # the archive is opened last, so that it is in place before its script is
                self._archive = stack.enter_context(open_output(self._archive_name))
            self._stack = stack.pop_all()

    def _require_addressable(self) -> None:
        archive = Path(self._archive_name)
        if self._archive_name == "-" or is_output_command(self._archive_name) or archive.is_fifo():
            raise ConfigError(f"{self.name}: ark,scp needs an archive that is a file, to point into")
        if archive.resolve() == Path(self._script_name).resolve():
            raise ConfigError(f"{self.name}: ark,scp needs two different files")

    def write(self, key: str, value: Value | ArrayLike) -> None:
        """Add an entry. A failure closes the table, and leaves its files as they were."""
        if self._closed:
            raise FormatError(f"{self.name}: the table is closed")
        self._closed = True  # unless the block below gets to its end
        with self._stack as stack:
            with located(self.name):
                require_word(key, "a key")
            if self._archive:
                self._append(self._archive, key, value)
            elif key in self._locations:
                with open_output(self._locations[key]) as file:
                    self._write_value(file, key, value)
            elif "p" not in self._options:
                raise FormatError(f"{self.name}: there is no line for key '{key}'")
            self._stack = stack.pop_all()  # all went well, so the files stay open
        self._closed = False

    __setitem__ = write

    def _append(self, archive: BinaryIO, key: str, value: Value | ArrayLike) -> None:
        archive.write(encode(key + " "))
        offset = archive.tell() if self._script else 0
        self._write_value(archive, key, value)
        if "f" in self._options:
            archive.flush()
        if self._script:
            with reporting(output_name(self._script_name), "write"):
                self._script.write(encode(f"{key} {self._archive_name}:{offset}\n"))
                self._script.flush()  # so that a full disk shows before the archive is replaced

    def _write_value(self, file: BinaryIO, key: str, value: Value | ArrayLike) -> None:
        with located(f"{self.name}: key '{key}'"):
            kind = kind_of(value) if self._kind == "auto" else self._kind
            write_value(file, "t" not in self._options, kind, value, self._compress)

    def close(self) -> None:
        """Finish the table. Only now do regular files appear under their names."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._closed = True
        if isinstance(error, OSError):
            # An OSError comes from the caller's code, as `write` raises FormatError. Discard the files without
            # passing it to `open_output`, which would report it as a failure to write.
            self._stack.__exit__(GeneratorExit, GeneratorExit(), None)
        else:
            self._stack.__exit__(error_type, error, traceback)
