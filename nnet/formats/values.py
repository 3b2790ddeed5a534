"""The values in a table. Archives do not say what they hold, so the reader names a kind, or has it worked out."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from nnet.errors import ConfigError, FormatError, located, suggest
from nnet.formats.chain_egs import ChainExample, read_chain_example, write_chain_example
from nnet.formats.egs import NnetIo, read_example, write_example
from nnet.formats.quoting import shown
from nnet.formats.sparse import (
    SparseMatrix,
    is_sparse,
    read_general_matrix,
    read_posterior,
    write_posterior,
    write_sparse,
)
from nnet.formats.stream import SIZED_INT, Array, Reader, Writer, decode, encode

KINDS = ("matrix", "vector", "ints", "posterior", "token", "example", "chain", "auto")

_PLURALS = {
    "matrix": "matrices",
    "vector": "vectors",
    "ints": "integer vectors",
    "label": "single integers",
    "posterior": "posteriors",
    "token": "tokens",
    "example": "nnet3 egs",
    "auto": "training targets",
    "chain": "chain (LF-MMI) egs",
    "discriminative": "discriminative egs",
    "nnet2": "nnet2 egs",
}
_TAGS = {"<Nnet3Eg>": "example", "<Nnet3ChainEg>": "chain", "<Nnet3DiscriminativeEg>": "discriminative"}
_TAGS |= {"<NnetExample>": "nnet2", "FV": "vector", "DV": "vector"}
_TAGS |= dict.fromkeys(("FM", "DM", "CM", "CM2", "CM3", "SM"), "matrix")
_TARGETS = ("label", "ints", "posterior", "matrix", "vector")
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def check_kind(kind: str) -> None:
    if kind not in KINDS:
        raise ConfigError(f"unknown kind of table '{kind}'{suggest(kind, KINDS)}")


class Decoder:
    """Reads the values of one table.

    Some targets read two ways: in binary, N zeros are also a posterior of N empty frames. So with "auto", each
    value narrows down what the whole table can be.
    """

    def __init__(self, kind: str) -> None:
        check_kind(kind)
        self.kind = kind
        self._possible: tuple[str, ...] = _TARGETS if kind == "auto" else (kind,)
        self._given: str | None = None  # the kind of the values returned so far

    @property
    def settled(self) -> bool:
        return len(self._possible) == 1

    def read(self, reader: Reader) -> Any:
        kind = self._start(reader)
        if self._given not in (None, kind):
            raise reader.error(f"this table holds {_PLURALS[kind]}, but it began like {_PLURALS[self._given or '']}")
        self._given = kind
        return self._read(reader, kind)

    def skip(self, reader: Reader) -> tuple[int, ...]:
        """Pass a value, by its header alone where that is possible, and give its shape."""
        kind = self._start(reader)
        if reader.binary and kind == "matrix" and not is_sparse(reader):
            header = reader.matrix_header()
            reader.skip(header.size, str(header))
            return header.rows, header.cols
        return shape_of(self._read(reader, kind))

    def _start(self, reader: Reader) -> str:
        reader.read_header()
        if not reader.peek(1):
            raise reader.cut_short("a value")
        if self.kind != "auto":
            _refuse_other_kind(reader, self.kind)
            return self.kind
        found = _candidates(reader)
        if not (possible := tuple(kind for kind in found if kind in self._possible)):
            wanted = "auto" if self._possible == _TARGETS else self._possible[0]
            raise reader.error(f"expected {_PLURALS[wanted]}, found {_PLURALS[found[0]]}")
        self._possible = possible
        return possible[0]

    def _read(self, reader: Reader, kind: str) -> Any:
        value = _READERS[kind](reader)
        if self.kind == "matrix" and isinstance(value, SparseMatrix):
            return value.to_dense()
        return value[None] if (self.kind, kind) == ("auto", "vector") else value


def _refuse_other_kind(reader: Reader, kind: str) -> None:
    found = _tagged_kind(reader)
    if reader.binary and reader.peek(1) == b"\4":
        candidates = _binary_candidates(reader)
        if kind in ("ints", "posterior") and len(reader.peek(6)) < 6:
            return  # empty or cut short, which reading it will show
        found = kind if kind in candidates else candidates[0]
    if found not in (None, kind) and (reader.binary or kind != "token"):
        raise reader.error(f"this table holds {_PLURALS[found or '']}, not {_PLURALS[kind]}")


def _tagged_kind(reader: Reader) -> str | None:
    if reader.binary:
        return None if reader.peek(1) == b"\4" else _TAGS.get(reader.peek_token())
    return _TAGS.get(reader.peek_token()) if reader.peek(1) == b"<" else None


def _candidates(reader: Reader) -> tuple[str, ...]:
    """The kinds that the next value could be, the likeliest first."""
    if kind := _tagged_kind(reader):
        return (kind,)
    return _binary_candidates(reader) if reader.binary else _text_candidates(reader.peek_line())


def _binary_candidates(reader: Reader) -> tuple[str, ...]:
    """Integers and posteriors are runs of 5-byte numbers that start with the byte 4, which no key starts with."""
    head = reader.peek(6)
    if head[:1] != b"\4":
        raise reader.unexpected("training targets")
    count = int.from_bytes(head[1:5], "little", signed=True)
    if head[5:] != b"\4":
        return ("label",) if count else ("label", "ints", "posterior")
    if count < 0:
        raise reader.error(f"the number of frames is negative ({count})")
    reader.require(5 * count + 5, f"a list of {count} frames")
    run = reader.peek(5 * count + 6)[5:]
    if len(run) < 5 * count:
        raise reader.cut_short(f"a list of {count} frames")
    if run[5 * count :] == b"\4" or run[::5].lstrip(b"\4").startswith(b"\x08"):  # 8 starts a double
        return ("posterior",)
    return ("ints",) if np.frombuffer(run, SIZED_INT, count)["value"].any() else ("ints", "posterior")


def _text_candidates(line: bytes) -> tuple[str, ...]:
    if not (text := line.strip()):
        return "ints", "posterior"
    if not text.startswith((b"[", b"rows=")):
        return ("ints",)
    if text.startswith(b"[") and text.count(b"[") > 1:
        return ("posterior",)
    # One bracket on one line is a dense row or one frame of a posterior. Kaldi's spacing tells them apart: a
    # space before a dense row, and one after a frame. Failing that, a frame's weights add up to 1.
    frame = re.fullmatch(rb"\[((?:\s*+\d++\s++[\d.]++(?:e-?\d++)?)*+)\s*\]", text)
    if not frame or line.startswith(b" "):
        return ("matrix",)
    weights = [float(word) for word in frame[1].split()[1::2] if word.count(b".") < 2 and re.match(rb"\.?\d", word)]
    is_frame = b"] " in line or not weights or abs(sum(weights) - 1) < 1e-3
    return ("posterior", "matrix") if is_frame else ("matrix",)


def _read_ints(reader: Reader) -> Array:
    if reader.binary:
        return reader.read_sized_ints(reader.read_count("integers", 5))
    line = reader.peek_line()
    short = re.fullmatch(rb"(?:\s*+-?\d{1,9}+(?!\S))*+\s*", line)  # these need no check one by one
    values = np.array(list(map(int, line.split())) if short else reader.parse_ints(line.split()), np.int32)
    reader.advance(len(line))
    return values


def _read_token(reader: Reader) -> str:
    line = reader.peek_line()
    if len(words := line.split()) != 1:
        raise reader.error(f"expected one word after the key, found {shown(line.strip())}")
    reader.advance(len(line))
    return decode(words[0])


_READERS: dict[str, Callable[[Reader], Any]] = {
    "matrix": read_general_matrix,
    "vector": Reader.read_vector,
    "ints": _read_ints,
    "label": lambda reader: np.array([reader.read_int()], np.int32),
    "posterior": read_posterior,
    "token": _read_token,
    "example": read_example,
    "chain": read_chain_example,
}


def shape_of(value: Any) -> tuple[int, ...]:
    """The shape of an array or sparse matrix; () for a token or an example."""
    return getattr(value, "shape", ())


def require_finite(value: Any) -> None:
    """Refuse NaN, infinity, and what would become infinity as a float32."""
    if isinstance(value, ChainExample):
        value = value.inputs  # its reader checks the supervision
    if isinstance(value, list):
        for io in value:
            with located(f"'{io.name}'"):
                require_finite(io.features)
        return
    numbers = value.values if isinstance(value, SparseMatrix) else value
    if not isinstance(numbers, np.ndarray) or numbers.dtype.kind != "f" or not numbers.size:
        return
    with np.errstate(invalid="ignore"):
        if numbers.min() >= -_FLOAT32_MAX and numbers.max() <= _FLOAT32_MAX:
            return
        place = np.argwhere(~(abs(numbers) <= _FLOAT32_MAX))[0]
    if isinstance(value, SparseMatrix):
        where = f"row {value.row_numbers[place[0]] + 1}"
    else:
        where = "row {}, column {}".format(*place + 1) if len(place) == 2 else f"element {place[0] + 1}"
    bad = float(numbers[tuple(place)])
    what = "NaN" if np.isnan(bad) else "infinity" if np.isinf(bad) else f"{bad:g}, which is infinity as a float32"
    raise FormatError(f"{where} is {what}")


def kind_of(value: Any) -> str:
    if isinstance(value, str):
        return "token"
    if isinstance(value, SparseMatrix):
        return "posterior"
    if isinstance(value, list) and value and isinstance(value[0], NnetIo):
        return "example"
    if isinstance(value, ChainExample):
        return "chain"
    array = np.asarray(value)
    return "matrix" if array.ndim != 1 else "ints" if array.dtype.kind in "iu" else "vector"


def is_word(text: str) -> bool:
    return bool(re.fullmatch(r"[^\x00-\x20\x7f]+", text))


def require_word(word: str, what: str) -> None:
    if not isinstance(word, str) or not is_word(word):
        raise FormatError(f"{what} must be a string without spaces or control characters, not {shown(str(word))}")


def write_value(file: Any, binary: bool, kind: str, value: Any, compress: bool) -> None:
    if kind == "token":  # the same in text and binary, with no header
        require_word(value, "a token")
        file.write(encode(value + "\n"))
        return
    writer = Writer.open(file, binary)
    if kind == "example":
        write_example(writer, value, compress)
    elif kind == "chain":
        write_chain_example(writer, value, compress)
    elif kind == "posterior":
        write_posterior(writer, value)
    elif kind == "ints":
        _write_ints(writer, np.asarray(value))
    elif kind == "vector":
        writer.write_vector(value)
    elif isinstance(value, SparseMatrix):
        write_sparse(writer, value)
    else:
        writer.write_matrix(value, compress)


def _write_ints(writer: Writer, values: Array) -> None:
    if values.ndim != 1 or (values.size and (values.dtype.kind not in "iu" or (values != values.astype("i4")).any())):
        raise FormatError("expected a vector of 32-bit integers")
    if writer.binary:
        writer.write_int(len(values))
    writer.write_sized_ints(values)
    writer.newline()
