"""Bytes from a file or pipe, with look-ahead and a position for errors. A size that a file declares is checked."""

from __future__ import annotations

import io
import mmap
import os
import re
import stat
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from nnet import system
from nnet.errors import FormatError
from nnet.formats.io.kinds import describe
from nnet.formats.text.quoting import shown

HEADER = b"\0B"  # what Kaldi puts before a binary object
BOM = b"\xef\xbb\xbf"
_CHUNK = 1 << 16
_MIN_MAPPED = 1 << 20  # bytes; a smaller array is not worth the open file that a mapping keeps
_PIPE_PIECE = 1 << 24  # bytes allocated at first for a size that a pipe declares, which cannot be checked


def _size_of(file: BinaryIO) -> int | None:
    """The file's size in bytes. None for a stream, and for the files of /proc, which claim to be empty."""
    if isinstance(file, io.BytesIO):
        return len(file.getvalue())
    if not isinstance(file, io.BufferedReader | io.BufferedRandom):
        return None
    try:
        status = os.fstat(file.fileno())
    except (OSError, AttributeError):  # a buffer over something else, such as a member of a tar file
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) and status.st_size else None


class ByteSource:
    """A reader that buffers `file`, which nothing else may read meanwhile. It waits on a pipe only for needed bytes."""

    def __init__(self, file: BinaryIO, name: str, binary: bool) -> None:
        self.name = name
        self.binary = binary
        self.size = _size_of(file)  # None for a stream
        self.offset = 0 if self.size is None else file.tell()  # of the next byte to be consumed
        self._file = cast(io.BufferedReader, file)  # BinaryIO does not promise readinto
        self._read_some = getattr(file, "read1", file.read)  # an unbuffered file has no read1, and needs none
        self._ahead = bytearray()  # bytes that are read from the file, and not yet consumed
        self._line = None if self.offset else 1  # known only while the file is read as text from its start

    def error(self, cause: str, ahead: int = 0) -> FormatError:
        """An error at the present place, or `ahead` bytes after it."""
        if self.binary or self._line is None:
            return FormatError(f"{self.name}: byte {self.offset + ahead}: {cause}")
        line = self._line + self._ahead.count(b"\n", 0, ahead)
        return FormatError(f"{self.name}: line {line}: {cause}")

    def kind_error(self, wanted: str) -> FormatError:
        """The error for a file that should hold `wanted` ("an nnet3 model") from here on, and does not."""
        head = self.peek(1 << 22)  # enough to see past a transition model
        if not head.strip():
            return self.error(f"the file ends where {wanted} should be")
        if kind := describe(HEADER + head if self.binary else head):
            return FormatError(f"{self.name}: this is {kind}, not {wanted}")
        return self.error(f"this is not {wanted}: found {shown(head.split(None, 1)[0])}")

    def cut_short(self, what: str) -> FormatError:
        return self.error(f"the file ends before {what} is complete: it is truncated or damaged")

    def peek(self, count: int) -> bytes:
        """The next `count` bytes, or fewer at the end."""
        while len(self._ahead) < count and self._fill():
            pass
        return bytes(self._ahead[:count])

    def available(self, count: int) -> bytes:
        """Up to `count` of the next bytes, without waiting on a pipe for more than one."""
        self.peek(1)
        return self.peek(count if self.size is not None else min(count, len(self._ahead)))

    def take(self, count: int, what: str = "a value") -> bytes:
        data = self.peek(count)
        if len(data) < count:
            raise self.cut_short(what)
        self.advance(count)
        return data

    def skip_prefix(self, prefix: bytes) -> bool:
        found = self.peek(1) == prefix[:1] and self.peek(len(prefix)) == prefix
        if found:
            self.advance(len(prefix))
        return found

    def advance(self, count: int) -> None:
        """Consume bytes that `peek` or `find` has already buffered."""
        if self._line is not None:
            self._line = None if self.binary else self._line + self._ahead.count(b"\n", 0, count)
        del self._ahead[:count]
        self.offset += count

    def find(self, byte: re.Pattern[bytes], limit: int, start: int = 0) -> int:
        """The distance to the first byte that matches the pattern; with no match, to the file's end or to `limit`."""
        while not (match := byte.search(self._ahead, start, limit)):
            start = len(self._ahead)
            if start >= limit or not self._fill():
                return min(start, limit)
        return match.start()

    def buffered(self, pattern: re.Pattern[bytes]) -> re.Match[bytes] | None:
        """A shortcut for the usual case: the match at the present place, among the bytes that are buffered already.

        Its groups are good only until the next read.
        """
        return pattern.match(self._ahead)

    def seek(self, offset: int) -> None:
        """Move within a regular file."""
        if 0 <= offset - self.offset <= len(self._ahead):
            del self._ahead[: offset - self.offset]
        else:
            self._ahead.clear()
            self._file.seek(offset)
        self.offset, self._line = offset, None

    def give_back(self) -> None:
        """Return what was read ahead to a file that can seek, so that the next reader starts where this one ended."""
        if self._ahead.strip() and system.can_seek(self._file):
            self._file.seek(-len(self._ahead), os.SEEK_CUR)
            self._ahead.clear()

    def require(self, count: int, what: str) -> None:
        """Refuse a declared size that the rest of the file cannot hold."""
        if self.size is not None and count > (left := max(self.size - self.offset, 0)):
            raise self.error(f"{what} needs {count} bytes, but only {left} are left: the file is truncated or damaged")

    def skip(self, count: int, what: str) -> None:
        self.require(count, what)
        if self.size is not None:
            self.seek(self.offset + count)
            return
        for done in range(0, count, _PIPE_PIECE):
            self.take(min(_PIPE_PIECE, count - done), what)

    def array(self, dtype: DTypeLike, count: int, what: str) -> NDArray[Any]:
        """`count` raw values, read straight into a new array."""
        size = count * np.dtype(dtype).itemsize
        self.require(size, what)
        data = np.empty(size if self.size is not None else min(size, _PIPE_PIECE), np.uint8)
        self._read_into(data, what)
        while (done := len(data)) < size:  # on a pipe, the array grows only as the bytes really come
            data.resize(min(size, 2 * done), refcheck=False)
            self._read_into(data[done:], what)
        return data.view(dtype)

    def mapped(self, dtype: DTypeLike, count: int, what: str) -> NDArray[Any]:
        """As `array`, but a large part of a regular file is mapped into memory, read-only, and not copied."""
        size = count * np.dtype(dtype).itemsize
        is_on_disk = self.size is not None and not isinstance(self._file, io.BytesIO)
        if size < _MIN_MAPPED or not is_on_disk or not system.CAN_REPLACE_MAPPED_FILES:
            return self.array(dtype, count, what)
        start = self.offset
        self.skip(size, what)
        return np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), dtype, count, start)

    def _read_into(self, data: NDArray[np.uint8], what: str) -> None:
        done = min(len(data), len(self._ahead))
        data.data[:done] = self._ahead[:done]
        self.advance(done)
        while done < len(data):
            try:
                count = self._file.readinto(data.data[done:])
            except OSError as cause:
                raise self._unreadable(cause) from None
            if not count:
                raise self.cut_short(what)
            done += count
            self.offset += count

    def _fill(self) -> bool:
        """Buffer more bytes. False at the end of the file."""
        try:
            chunk = self._read_some(_CHUNK)
        except OSError as cause:
            raise self._unreadable(cause) from None
        self._ahead += chunk
        return bool(chunk)

    def _unreadable(self, cause: OSError) -> FormatError:
        return self.error(f"cannot read: {cause.strerror or cause}")
