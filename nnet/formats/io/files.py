"""Kaldi's extended file names, and output that appears whole or not at all.

A string may name a file, `-`, `command |`, `| command` or `file:offset`. A Path is always a plain file. A binary file
object is used from where it stands, and left open.
"""

from __future__ import annotations

import errno
import io
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, BinaryIO, cast

from nnet import system
from nnet.errors import FormatError
from nnet.formats.io.jobs import allow_replacing, note_input, refuse_if_input, writing
from nnet.formats.io.kinds import SOUND_SUFFIXES, describe
from nnet.formats.io.stream import Array, Reader, Writer, decode
from nnet.formats.text.quoting import name_lookalikes
from nnet.limits import MAX_TEXT
from nnet.overlap import writing_behind

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

FileOrName = str | os.PathLike[str] | IO[bytes] | io.IOBase

_SYNC_SIZE = 1 << 24  # bytes
_SPECIFIER = re.compile(r"([a-z]{1,3},)*(ark|scp)(,[a-z]{1,3})*:")
_WORD = re.compile(r"""[^\s'"|<>;&()=:]+""")
_DESCRIPTOR = re.compile(r"/dev/(std(out|err)|fd/\d+)|/proc/[^/]+/fd/\d+")


def input_name(rxfilename: FileOrName) -> str:
    """What messages call an input."""
    return "standard input" if rxfilename == "-" else _name_of(rxfilename)


def output_name(wxfilename: FileOrName) -> str:
    return "standard output" if wxfilename == "-" else _name_of(wxfilename)


def _name_of(file: FileOrName) -> str:
    if isinstance(file, str | os.PathLike):
        return os.fspath(file)
    name = getattr(file, "name", None)  # not every file object has one, and a descriptor's is a number
    return name if name and isinstance(name, str) else "<file object>"


def _binary_file(file: object) -> BinaryIO:
    """A caller's own file object."""
    if isinstance(file, io.TextIOBase):
        raise FormatError(f"{_name_of(file)}: the file is open as text; open it in binary mode, with 'rb' or 'wb'")
    if file is None or isinstance(file, bytes | int):
        raise FormatError(f"expected a file name or a binary file object, not {type(file).__name__}")
    if isinstance(file, io.IOBase) and file.closed:
        raise FormatError(f"{_name_of(file)}: the file is closed")
    return cast(BinaryIO, file)


def is_input_command(name: str | Path) -> bool:
    return isinstance(name, str) and name.rstrip().endswith("|")


def is_output_command(name: str | Path) -> bool:
    return isinstance(name, str) and name.lstrip().startswith("|")


def files_named_in(rxfilename: str | Path) -> list[str | Path]:
    """The file itself; or each word of a command that may be a file which it reads, such as `a.scp` in `scp:a.scp`."""
    return [*_WORD.findall(str(rxfilename))] if is_input_command(rxfilename) else [rxfilename]


def split_offset(rxfilename: str | Path) -> tuple[str | Path, int]:
    r"""`file:offset` as its two parts. Only digits make an offset, so the colon of `C:\feats.ark` does not."""
    if isinstance(rxfilename, str):
        path, _, digits = rxfilename.rpartition(":")
        if path and re.fullmatch("[0-9]{1,18}", digits) and not os.path.lexists(rxfilename):
            return path, int(digits)
    return rxfilename, 0


@contextmanager
def reporting(name: str, action: str) -> Iterator[None]:
    """Turn the system's errors into "name: cannot read: cause"."""
    if not name or "\0" in name:
        raise FormatError(f"cannot {action} {name!r}: it is not a file name")
    try:
        yield
    except OSError as cause:
        spelt = name_lookalikes(name) if isinstance(cause, FileNotFoundError) else name
        raise FormatError(f"{spelt}: cannot {action}: {cause.strerror or cause}") from None


def _refuse_specifier(name: str | Path) -> None:
    if isinstance(name, str) and _SPECIFIER.match(name) and not os.path.lexists(name):
        raise FormatError(f"{name}: expected a file name here, not a table specifier")


@contextmanager
def open_input(rxfilename: FileOrName) -> Iterator[BinaryIO]:
    with reporting(input_name(rxfilename), "read"), _input(rxfilename) as file:
        yield file


def _input(source: FileOrName) -> AbstractContextManager[BinaryIO]:
    if not isinstance(source, str | os.PathLike):
        return nullcontext(_binary_file(source))
    name = source if isinstance(source, str) else Path(source)
    _refuse_specifier(name)
    if name == "-":
        note_input("/dev/stdin")  # the shell may have opened a file for it
        return nullcontext(sys.stdin.buffer)
    if is_input_command(name):
        from nnet.formats.io.pipes import output_of

        for path in files_named_in(name):
            note_input(path)
        return output_of(str(name).rstrip()[:-1].strip())
    return _file_at(*split_offset(name))


@contextmanager
def _file_at(path: str | Path, offset: int) -> Iterator[BinaryIO]:
    note_input(path)
    with open(path, "rb") as file:
        if offset:
            if offset >= (size := file.seek(0, os.SEEK_END)):
                raise FormatError(f"{path}: offset {offset} is past the end of the file, which has {size} bytes")
            file.seek(offset)
        yield file


@contextmanager
def open_output(wxfilename: FileOrName) -> Iterator[BinaryIO]:
    """A regular file is replaced only when the block ends without an error."""
    with reporting(output_name(wxfilename), "write"), _output(wxfilename) as file:
        yield file


def _output(destination: FileOrName) -> AbstractContextManager[BinaryIO]:
    if not isinstance(destination, str | os.PathLike):
        return _flushing(_binary_file(destination))
    name = destination if isinstance(destination, str) else Path(destination)
    if name == "-":
        sys.stdout.flush()
        return _closing(open(sys.stdout.fileno(), "wb", closefd=False))
    if is_output_command(name):
        from nnet.formats.io.pipes import input_to

        return input_to(str(name).lstrip()[1:].strip())
    target = _replaceable(name)
    return _replacing(target) if target else _closing(open(name, "ab"))


@contextmanager
def _flushing(file: BinaryIO) -> Iterator[BinaryIO]:
    yield file
    file.flush()


@contextmanager
def _closing(file: BinaryIO) -> Iterator[BinaryIO]:
    """Close a file, without letting a failed flush hide an earlier error."""
    try:
        yield file
        file.close()
    finally:
        with suppress(OSError):
            file.close()


def _replaceable(name: str | Path) -> str | None:
    """The regular file, present or not, that `name` leads to; None for a device, FIFO or open descriptor."""
    _refuse_specifier(name)
    if is_input_command(name):
        raise FormatError(f"{name}: a command to write to is given as '| command'")
    archive, offset = split_offset(name)
    if offset and os.path.isfile(archive):  # a new file of this name would be read in place of the archive's entry
        raise FormatError(f"{name}: cannot write into the middle of {archive}; write a new archive, with ark,scp:")
    if os.path.isdir(name) or str(name).endswith(("/", os.sep)):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    refuse_if_input(name)
    with suppress(FileNotFoundError):
        mode = os.stat(name).st_mode  # this also refuses a loop of links
        if not os.access(name, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        if not stat.S_ISREG(mode):
            return None
        if os.fspath(name).lower().endswith(SOUND_SUFFIXES):  # as when a wildcard's last match is taken for the output
            raise FormatError(f"{name}: this output would replace a recording; choose another name")
    path = os.fspath(name)  # follow links one by one, as /dev/stdout may be a link to a regular file
    while not _DESCRIPTOR.fullmatch(os.path.abspath(path)):
        if not os.path.islink(path):
            return os.path.realpath(path)
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return None


class _Draft(io.FileIO):
    """A long file goes to the disk as it grows, so that the last fsync is short and it does not fill the cache."""

    on_growth: Callable[[], None]
    _unsynced = 0

    def write(self, data: ReadableBuffer) -> int:
        written = super().write(data)
        self._unsynced += written
        if self._unsynced > _SYNC_SIZE:
            self._unsynced = 0
            self.on_growth()
        return written

    def settle(self) -> None:
        os.fsync(self.fileno())
        system.drop_from_page_cache(self.fileno())


def _draft_beside(target: str) -> str:
    return os.path.join(os.path.dirname(target), f".nnet-{os.urandom(8).hex()}.tmp")


@contextmanager
def _replacing(target: str) -> Iterator[BinaryIO]:
    draft = _draft_beside(target)
    try:
        raw = _Draft(draft, "x")
        with _closing(io.BufferedWriter(raw)) as file, writing(target):
            system.copy_mode_and_owner(target, draft)
            with writing_behind(raw.settle) as settle_behind:
                raw.on_growth = settle_behind
                yield file
                file.flush()
            os.fsync(file.fileno())
        system.replace_file(draft, target)
        allow_replacing(target)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise


def check_writable(path: str | Path) -> None:
    """Fail now, before a long job, if `open_output(path)` could not start. Nothing is changed."""
    if path == "-" or is_output_command(path):
        return
    with reporting(str(path), "write"):
        if target := _replaceable(path):
            draft = Path(_draft_beside(target))
            draft.touch(exist_ok=False)
            draft.unlink()


def read_text(rxfilename: FileOrName) -> str:
    """A whole text file, without its byte-order mark."""
    name, data = input_name(rxfilename), bytearray()
    with open_input(rxfilename) as file:
        while chunk := file.read(1 << 20):
            data += chunk
            if b"\0" in chunk:
                raise FormatError(f"{name}: this is {describe(bytes(data[:4096])) or 'binary data'}, not plain text")
            if len(data) > MAX_TEXT:
                raise FormatError(f"{name}: a text file may hold at most {MAX_TEXT} bytes")
    return decode(bytes(data)).removeprefix("\ufeff")


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """From 1, as an editor counts them. `splitlines` would also end a line at a form feed, or at U+2028."""
    return enumerate(re.split(r"\r\n?|\n", text), 1)


@contextmanager
def read_object(rxfilename: FileOrName) -> Iterator[Reader]:
    """A file object that can seek is left just after what was read, where another object may start."""
    with open_input(rxfilename) as file:
        reader = Reader.open(file, input_name(rxfilename))
        yield reader
        reader.give_back()


@contextmanager
def write_object(wxfilename: FileOrName, binary: bool) -> Iterator[Writer]:
    with open_output(wxfilename) as file:
        yield Writer.open(file, binary)


def read_matrix(rxfilename: FileOrName) -> Array:
    with read_object(rxfilename) as reader:
        _require_array(reader, "a matrix")
        return reader.read_matrix()


def read_vector(rxfilename: FileOrName) -> Array:
    with read_object(rxfilename) as reader:
        _require_array(reader, "a vector")
        return reader.read_vector()


def _require_array(reader: Reader, wanted: str) -> None:
    if not re.match(r"[FDC][MV][23]?$" if reader.binary else r"\[", reader.peek_token()):
        raise reader.kind_error(wanted)
