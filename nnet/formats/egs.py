"""Kaldi's training examples: named inputs and targets, with an (n, t, x) index for each row."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnet.errors import FormatError
from nnet.formats.io.stream import SIZED_INT, Array, Reader, Writer
from nnet.formats.sparse import SparseMatrix, read_general_matrix, write_sparse
from nnet.limits import MAX_TEXT

# In binary, an index is one byte, its step in t from the index before; or else _ESCAPE and three sized integers.
_ESCAPE = 127
_ESCAPED_SIZE = 16
_ESCAPED_RUN = re.compile(rb"(?:\x7f.{15})++", re.DOTALL)
_MAX_STEP = 124
_MAX_CACHED = 1 << 16  # indexes in a list whose decoding is kept
_AFTER_TEXT_INDEXES = re.compile(rb"[\[rS\0]")  # in `[`, `rows=` or `<Supervision>`


class NnetIo(NamedTuple):
    name: str
    indexes: NDArray[np.int32]  # [rows, 3]: n, t, x
    features: Array | SparseMatrix  # float32


Example = list[NnetIo]


def read_example(reader: Reader) -> Example:
    reader.expect("<Nnet3Eg>")
    reader.expect("<NumIo>")
    example = [read_io(reader) for _ in range(reader.read_count("inputs and outputs"))]
    if not example:
        raise reader.error("the example has no inputs or outputs")
    reader.expect("</Nnet3Eg>")
    return example


def read_io(reader: Reader) -> NnetIo:
    reader.expect("<NnetIo>")
    name = reader.token("a name")
    indexes = read_indexes(reader)
    features = read_general_matrix(reader)
    if len(features) != len(indexes):
        raise reader.error(f"'{name}' has {len(indexes)} indexes but {len(features)} rows")
    reader.expect("</NnetIo>")
    if isinstance(features, np.ndarray) and features.dtype != np.float32:
        with np.errstate(all="ignore"):
            features = features.astype(np.float32)
    return NnetIo(name, indexes, features)


def read_indexes(reader: Reader) -> NDArray[np.int32]:
    reader.expect("<I1V>")
    count = reader.read_count("indexes")
    return _read_binary_indexes(reader, count) if reader.binary else _read_text_indexes(reader, count)


def _read_binary_indexes(reader: Reader, count: int) -> NDArray[np.int32]:
    data, escaped_runs = _peek_indexes(reader, count)
    # The egs of one table repeat a few lists of indexes.
    decode = _decode_indexes if count > _MAX_CACHED else _decode_indexes_once
    indexes = decode(data, escaped_runs)
    if indexes is None:
        raise reader.error("the list of indexes that starts here is damaged")
    reader.advance(len(data))
    return indexes.copy()


def _peek_indexes(reader: Reader, count: int) -> tuple[bytes, tuple[range, ...]]:
    """The bytes of `count` indexes, and the offsets in them of the escapes, as runs."""
    runs: list[range] = []
    data, searched = b"", 0
    size = count  # if no more escapes turn up; each adds 15 bytes, which must be looked at in their turn
    while True:
        if len(data) < size:
            data = reader.peek(min(4 * size, _ESCAPED_SIZE * count))
            if len(data) < size:
                raise reader.cut_short("a list of indexes")
        start = data.find(_ESCAPE, searched, size)
        if start < 0:
            return data[:size], tuple(runs)
        indexes_left = size - start
        run = _ESCAPED_RUN.match(data, start, start + _ESCAPED_SIZE * indexes_left)
        searched = run.end() if run else start + _ESCAPED_SIZE
        runs.append(range(start, searched, _ESCAPED_SIZE))
        size += (_ESCAPED_SIZE - 1) * len(runs[-1])


def _decode_indexes(data: bytes, escaped_runs: tuple[range, ...]) -> NDArray[np.int32] | None:
    """The (n, t, x) rows, or None if the bytes are damaged."""
    codes = np.frombuffer(data, np.int8)
    escapes = np.fromiter(chain.from_iterable(escaped_runs), np.intp)
    spelt_out = escapes[:, None] + np.arange(1, _ESCAPED_SIZE)
    records = codes[spelt_out].view(SIZED_INT)
    escaped_rows = escapes - (_ESCAPED_SIZE - 1) * np.arange(len(escapes))
    steps = np.delete(codes, spelt_out.ravel()).astype(np.int32)
    steps[escaped_rows] = 0
    if (records["size"] != 4).any() or (abs(steps) > _MAX_STEP).any():
        return None
    # A row's index is the latest one that was spelt out, or else (0, 0, 0), plus the steps in t since then.
    walked = steps.cumsum(dtype=np.int32)
    origins = np.concatenate([np.zeros((1, 3), np.int32), records["value"]])
    origins[1:, 1] -= walked[escaped_rows]
    indexes = origins.repeat(np.diff(escaped_rows, prepend=0, append=len(steps)), axis=0)
    indexes[:, 1] += walked
    return indexes


_decode_indexes_once = lru_cache(maxsize=32)(_decode_indexes)


def _read_text_indexes(reader: Reader, count: int) -> NDArray[np.int32]:
    text = reader.peek(reader.find(_AFTER_TEXT_INDEXES, MAX_TEXT)).removesuffix(b"<")
    words = text.split()
    try:
        if len(words) != 4 * count or set(words[::4]) - {b"<I1>"}:
            raise ValueError
        del words[::4]
        indexes = np.array(list(map(int, words)), np.int32).reshape(count, 3)
    except (ValueError, OverflowError):
        raise reader.error(f"expected {count} indexes such as '<I1> 0 -1 0', and then their data") from None
    reader.advance(len(text))
    return indexes


def write_example(writer: Writer, example: Sequence[NnetIo], compress: bool = False) -> None:
    """`compress` applies to the dense matrices."""
    writer.token("<Nnet3Eg> <NumIo>")
    writer.write_int(len(example))
    for io in example:
        write_io(writer, io, compress)
    writer.token("</Nnet3Eg>")


def write_io(writer: Writer, io: NnetIo, compress: bool) -> None:
    name, indexes, features = io
    if np.shape(indexes) != (len(features), 3):
        raise FormatError(f"'{name}' has {len(features)} rows, but indexes of shape {np.shape(indexes)}")
    writer.token(f"<NnetIo> {name}")
    write_indexes(writer, indexes)
    if isinstance(features, SparseMatrix):
        write_sparse(writer, features)
    else:
        writer.write_matrix(np.asarray(features, np.float32), compress)
    writer.token("</NnetIo>")


def write_indexes(writer: Writer, indexes: ArrayLike) -> None:
    rows = np.asarray(indexes, np.int64)
    writer.token("<I1V>")
    writer.write_int(len(rows))
    if not writer.binary:
        writer.raw("".join(f"<I1> {n} {t} {x} " for n, t, x in rows.tolist()))
        return
    dn, dt, dx = np.diff(rows, axis=0, prepend=0).T
    steps, written = dt.astype(np.int8).tobytes(), 0
    for row in np.flatnonzero((dn != 0) | (dx != 0) | (abs(dt) > _MAX_STEP)).tolist():
        n, t, x = rows[row].tolist()
        writer.file.write(steps[written:row] + struct.pack("<bbibibi", _ESCAPE, 4, n, 4, t, 4, x))
        written = row + 1
    writer.file.write(steps[written:])
