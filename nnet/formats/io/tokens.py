"""The tokens, scalars and lists of integers in Kaldi's files, in text and binary. stream.py adds the arrays."""

from __future__ import annotations

import io
import re
import struct
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO, Self

import numpy as np
from numpy.typing import NDArray

from nnet.errors import FormatError
from nnet.formats.io import compressed
from nnet.formats.io.source import BOM, HEADER, ByteSource
from nnet.formats.text.quoting import shown
from nnet.limits import MAX_TEXT, MAX_TOKEN

Array = NDArray[Any]

SIZED_INT = np.dtype([("size", "u1"), ("value", "<i4")])  # a binary int32: the byte 4, and the number

_SPACE, _NOT_SPACE = re.compile(rb"\s"), re.compile(rb"\S")
_SHORT_TOKEN = re.compile(rb"\s{0,80}+(\S{1,80}+)\s")
_LINE_END, _BRACKET = re.compile(rb"[\n\0]"), re.compile(rb"[\[\]\0]")
_NUMBER = re.compile(r"[-+]?((\d++\.?\d*+|\.\d++)(e[-+]?\d++)?|inf|infinity|nan)", re.IGNORECASE | re.ASCII)
# What messages call the value that each token starts.
CONTENTS = {"FV": "a vector", "DV": "a vector", "SV": "a sparse vector", "SM": "a sparse matrix"}
CONTENTS |= dict.fromkeys(("FM", "DM", *compressed.TOKENS), "a matrix")


def decode(data: bytes) -> str:
    """A key or name as text. Bytes that are not UTF-8 are kept, so that `encode` gives them back."""
    return data.decode(errors="surrogateescape")


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def is_number(word: str) -> bool:
    return bool(_NUMBER.fullmatch(word))


class TokenReader(ByteSource):
    """Reads tokens, scalars and lists of integers. A token is a word, such as `<Dim>`, that ends at white space."""

    @classmethod
    def open(cls, file: BinaryIO, name: str) -> Self:
        """A reader for a whole object, such as a model, whose header says whether it is binary."""
        reader = cls(file, name, False)
        reader.read_header()
        if not reader.binary and reader.at_end():
            raise FormatError(f"{name}: the file is empty")
        return reader

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "<bytes>") -> Self:
        return cls.open(io.BytesIO(data), name)

    def read_header(self) -> None:
        self.binary = self.skip_prefix(HEADER)
        if not self.binary:
            self.skip_prefix(BOM)

    def _next_token(self) -> tuple[int, bytes]:
        """The distance to the next token, and its bytes, which are empty at the end of the file."""
        if match := self.buffered(_SHORT_TOKEN):
            return match.start(1), bytes(match[1])
        start = self.find(_NOT_SPACE, MAX_TEXT)
        end = self.find(_SPACE, start + MAX_TOKEN + 1, start)
        return start, self.peek(end)[start:]

    def _ends_at(self, ahead: int) -> bool:
        return len(self.peek(ahead + 1)) == ahead

    def skip_space(self) -> None:
        self.advance(self.find(_NOT_SPACE, MAX_TEXT))

    def at_end(self) -> bool:
        """Whether only white space is left."""
        return self._ends_at(self.find(_NOT_SPACE, MAX_TEXT))

    def peek_token(self) -> str:
        return decode(self._next_token()[1])

    def token(self, what: str = "a token") -> str:
        start, word = self._next_token()
        if not word:
            raise self.error(f"the file ends where {what} should be: it is truncated or damaged")
        if len(word) > MAX_TOKEN:
            raise self.error(f"expected {what}, found over {MAX_TOKEN} bytes without a space: {shown(word)}", start)
        end = start + len(word)
        if self.peek(end + 1)[end:] in (b" ", b"\t"):  # consume only one separator, as binary data may come next
            end += 1
        self.advance(end)
        return decode(word)

    def accept(self, token: str) -> bool:
        """Consume the next token if it is this one."""
        as_written = token.encode(errors="surrogateescape") + b" "
        if self._ahead.startswith(as_written):  # the usual case, and much the quickest
            self.advance(len(as_written))
            return True
        if self.peek_token() != token:
            return False
        self.token()
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.unexpected(token)

    def unexpected(self, wanted: str) -> FormatError:
        """The error for a next token that is not `wanted`."""
        start, word = self._next_token()
        if not word or (self.binary and self._ends_at(start + len(word))):
            return self.error(f"the file ends where {wanted} should be: it is truncated or damaged")
        return self.error(f"expected {wanted}, found {CONTENTS.get(decode(word)) or shown(word)}", start)

    def peek_line(self) -> bytes:
        """The rest of the line, with its ending."""
        end = self.find(_LINE_END, MAX_TEXT)
        line = self.peek(end + 1)
        if line[end:] not in (b"\n", b""):
            raise self.error("expected a line of text, found binary data")
        if b"\r" in line.rstrip():
            raise self.error("a line ends in a bare carriage return; save the file with LF or CRLF line endings")
        return line

    def line(self) -> str:
        if not (line := self.peek_line()):
            raise self.error("the file ends where a line should be: it is truncated or damaged")
        self.advance(len(line))
        return decode(line.rstrip(b"\r\n"))

    def read_int(self) -> int:
        if not self.binary:
            return self.parse_ints([encode(self.token("an integer"))])[0]
        if self.peek(1) != b"\4":
            raise self.unexpected("an integer")
        return int.from_bytes(self.take(5, "an integer")[1:], "little", signed=True)

    def read_count(self, what: str, item_size: int = 1) -> int:
        """Read the length of a list, and check that the file can hold that many items of `item_size` bytes each."""
        if (count := self.read_int()) < 0:
            raise self.error(f"the number of {what} is negative ({count})")
        self.require(count * (item_size if self.binary else 1), f"a list of {count} {what}")
        return count

    def read_float(self) -> float:
        if not self.binary:
            return self.parse_float(encode(self.token("a number")))
        if (size := self.peek(1)) not in (b"\4", b"\x08"):
            raise self.unexpected("a number")
        layout = "<xf" if size == b"\4" else "<xd"  # the size, then a float or a double
        return struct.unpack(layout, self.take(struct.calcsize(layout), "a number"))[0]

    def read_bool(self) -> bool:
        if not self.binary:
            self.skip_space()
        if self.peek(1) not in (b"T", b"F"):
            raise self.unexpected("T or F")
        return self.take(1) == b"T"

    def parse_float(self, word: bytes) -> float:
        if not is_number(decode(word)):
            raise self.error(f"expected a number, found {shown(word)}")
        return float(word)

    def parse_ints(self, words: Sequence[bytes]) -> list[int]:
        for word in words:
            if not re.fullmatch(rb"[-+]?\d{1,10}", word) or not -(1 << 31) <= int(word) < 1 << 31:
                raise self.error(f"expected a 32-bit integer, found {shown(word)}")
        return [int(word) for word in words]

    def read_ints(self) -> list[int]:
        if self.binary:
            return self._binary_ints(1).tolist()
        return self.parse_ints(self._take_bracketed("a list of integers").split())

    def read_sized_ints(self, count: int) -> Array:
        """The integers that `count` calls of `read_int` would give, as an array."""
        if not self.binary:
            return np.array([self.read_int() for _ in range(count)], np.int32)
        records = self.array(SIZED_INT, count, f"a list of {count} integers")
        if (records["size"] != 4).any():
            raise self.error("the list that ends here does not hold 32-bit integers")
        return records["value"].astype(np.int32)

    def read_int_pairs(self) -> list[tuple[int, int]]:
        if self.binary:
            numbers = self._binary_ints(2).tolist()
        else:
            pairs = [word.split(b",") for word in self._take_bracketed("a list of pairs").split()]
            if any(len(pair) != 2 for pair in pairs):
                raise self.error("expected pairs of integers, such as 1,2")
            numbers = self.parse_ints([word for pair in pairs for word in pair])
        return list(zip(numbers[::2], numbers[1::2]))

    def _binary_ints(self, width: int) -> Array:
        return self.array("<i4", width * self.read_count("integers", 4 * width), "a list of integers")

    def _bracketed(self, what: str) -> bytes:
        """Consume `[`, and return the text up to `]` without consuming it."""
        self.skip_space()
        if not self.skip_prefix(b"["):
            raise self.unexpected(f"{what} in [ ]")
        end = self.find(_BRACKET, MAX_TEXT)
        text = self.peek(end + 1)
        if not text.endswith(b"]"):
            raise self.error(f"{what} starts here and has no closing ]: the file is truncated or damaged")
        return text[:end]

    def _take_bracketed(self, what: str) -> bytes:
        text = self._bracketed(what)
        self.advance(len(text) + 1)
        return text


class TokenWriter:
    def __init__(self, file: BinaryIO, binary: bool) -> None:
        self.file = file
        self.binary = binary

    @classmethod
    def open(cls, file: BinaryIO, binary: bool) -> Self:
        if binary:
            file.write(HEADER)
        return cls(file, binary)

    def raw(self, text: str) -> None:
        self.file.write(encode(text))

    def token(self, token: str) -> None:
        self.raw(token + " ")

    def newline(self) -> None:
        """End a line, in text only."""
        if not self.binary:
            self.raw("\n")

    def write_int(self, value: int) -> None:
        if not -(1 << 31) <= value < 1 << 31:
            raise FormatError(f"{value} does not fit in a 32-bit integer")
        self.file.write(struct.pack("<bi", 4, value) if self.binary else b"%d " % value)

    def write_float(self, value: float) -> None:
        with np.errstate(over="ignore"):
            single = np.float32(value)
        self.file.write(struct.pack("<bf", 4, single) if self.binary else b"%.7g " % single)

    def write_double(self, value: float) -> None:
        self.file.write(struct.pack("<bd", 8, value) if self.binary else b"%.7g " % value)

    def write_bool(self, value: bool) -> None:
        letter = "T" if value else "F"
        self.raw(letter if self.binary else letter + " ")

    def write_ints(self, values: Iterable[int]) -> None:
        self._int_list(np.array(list(values), "<i4"), "%d ")

    def write_sized_ints(self, values: Array) -> None:
        """Write the values as `write_int` would write each, but in one operation."""
        if not self.binary:
            self.raw(formatted("%d ", values.ravel()))
            return
        records = np.empty(values.shape, SIZED_INT)
        records["size"], records["value"] = 4, values
        self.file.write(records.tobytes())

    def write_int_pairs(self, pairs: Iterable[tuple[int, int]]) -> None:
        self._int_list(np.array(list(pairs), "<i4"), "%d,%d ")

    def _int_list(self, values: Array, item: str) -> None:
        if self.binary:
            self.write_int(len(values))
            self.file.write(values.tobytes())
        else:
            self.raw(f"[ {formatted(item, values)}]\n")


def formatted(item: str, values: Array) -> str:
    """The format `item` applied to each element or row, in one operation, which is much quicker than one for each."""
    return (item * len(values)) % tuple(values.ravel().tolist())
