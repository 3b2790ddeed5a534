"""Kaldi's training examples: named inputs and targets, with an (n, t, x) index for each row."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnet.errors import FormatError
from nnet.formats.sparse import SparseMatrix, read_general_matrix, write_sparse
from nnet.formats.stream import SIZED_INT, Array, Reader, Writer
from nnet.limits import MAX_TEXT

# In binary, an index is one byte, its step in t from the index before; or else _ESCAPE and three sized integers.
_ESCAPE = 127
_MAX_STEP = 124
_MATRIX_START = re.compile(rb"[\[r\0]")


class NnetIo(NamedTuple):
    name: str
    indexes: NDArray[np.int32]  # [rows, 3]: n, t, x
    features: Array | SparseMatrix  # float32


Example = list[NnetIo]


def read_example(reader: Reader) -> Example:
    reader.expect("<Nnet3Eg>")
    reader.expect("<NumIo>")
    example = [_read_io(reader) for _ in range(reader.read_count("inputs and outputs"))]
    if not example:
        raise reader.error("the example has no inputs or outputs")
    reader.expect("</Nnet3Eg>")
    return example


def _read_io(reader: Reader) -> NnetIo:
    reader.expect("<NnetIo>")
    name = reader.token("a name")
    reader.expect("<I1V>")
    count = reader.read_count("indexes")
    indexes = _binary_indexes(reader, count) if reader.binary else _text_indexes(reader, count)
    features = read_general_matrix(reader)
    if len(features) != count:
        raise reader.error(f"'{name}' has {count} indexes but {len(features)} rows")
    reader.expect("</NnetIo>")
    with np.errstate(all="ignore"):
        return NnetIo(
            name, indexes, features.astype("f4", copy=False) if isinstance(features, np.ndarray) else features
        )


def _binary_indexes(reader: Reader, count: int) -> NDArray[np.int32]:
    # Each escape lengthens the list by 15 bytes, so look further until no new one turns up.
    escapes: list[int] = []
    data, size, searched = b"", count, 0
    while len(data) < size:
        data = reader.peek(min(4 * size, 16 * count))
        if len(data) < size:
            raise reader.cut_short("a list of indexes")
        while (found := data.find(_ESCAPE, searched, size)) >= 0:
            escapes.append(found)
            searched, size = found + 16, size + 15
    codes = np.frombuffer(data, np.int8, size)
    spelt_out = np.array(escapes, np.intp)[:, None] + np.arange(1, 16)
    records = codes[spelt_out].view(SIZED_INT)
    steps = np.delete(codes, spelt_out.ravel()).astype(np.int32)
    firsts = spelt_out[:, 0] - 1 - 15 * np.arange(len(escapes))  # the rows that escape
    steps[firsts] = 0
    if (records["size"] != 4).any() or (abs(steps) > _MAX_STEP).any():
        raise reader.error("the list of indexes that starts here is damaged")
    reader.advance(size)
    walked = steps.cumsum(dtype=np.int32)
    origins = np.concatenate([np.zeros((1, 3), np.int32), records["value"]])
    origins[1:, 1] -= walked[firsts]
    indexes = origins.repeat(np.diff(firsts, prepend=0, append=count), axis=0)
    indexes[:, 1] += walked
    return indexes


def _text_indexes(reader: Reader, count: int) -> NDArray[np.int32]:
    text = reader.peek(reader.find(_MATRIX_START, MAX_TEXT))
    words = text.split()
    try:
        if len(words) != 4 * count or set(words[::4]) - {b"<I1>"}:
            raise ValueError
        del words[::4]
        indexes = np.array(list(map(int, words)), np.int32).reshape(count, 3)
    except (ValueError, OverflowError):
        raise reader.error(f"expected {count} indexes such as '<I1> 0 -1 0', and then a matrix") from None
    reader.advance(len(text))
    return indexes


def write_example(writer: Writer, example: Sequence[NnetIo], compress: bool = False) -> None:
    """`compress` applies to the dense matrices."""
    writer.token("<Nnet3Eg> <NumIo>")
    writer.write_int(len(example))
    for name, indexes, features in example:
        if np.shape(indexes) != (len(features), 3):
            raise FormatError(f"'{name}' has {len(features)} rows, but indexes of shape {np.shape(indexes)}")
        writer.token(f"<NnetIo> {name} <I1V>")
        writer.write_int(len(indexes))
        _write_indexes(writer, np.asarray(indexes, np.int64))
        if isinstance(features, SparseMatrix):
            write_sparse(writer, features)
        else:
            writer.write_matrix(np.asarray(features, np.float32), compress)
        writer.token("</NnetIo>")
    writer.token("</Nnet3Eg>")


def _write_indexes(writer: Writer, indexes: NDArray[np.int64]) -> None:
    if not writer.binary:
        writer.raw("<I1> %d %d %d " * len(indexes) % tuple(indexes.ravel().tolist()))
        return
    dn, dt, dx = np.diff(indexes, axis=0, prepend=0).T
    codes, start = dt.astype(np.int8).tobytes(), 0
    for row in np.flatnonzero((dn != 0) | (dx != 0) | (abs(dt) > _MAX_STEP)).tolist():
        n, t, x = indexes[row].tolist()
        writer.file.write(codes[start:row] + struct.pack("<bbibibi", _ESCAPE, 4, n, 4, t, 4, x))
        start = row + 1
    writer.file.write(codes[start:])
