"""Sparse matrices and posteriors. Both are rows of (column, value) pairs, and differ only in their framing."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnet.errors import FormatError
from nnet.formats.io.stream import Array, Reader, Writer, decode, is_number
from nnet.formats.ragged import offsets, ranges
from nnet.formats.text.quoting import shown
from nnet.limits import MAX_DIM, MAX_ELEMENTS

_INT_SIZE, _PAIR_SIZE = 5, 10  # bytes in a binary integer, and in a pair of one and a float
_MAX_REGULAR = 1 << 26  # bytes looked at in the hope that all rows are as long as the first


@dataclass(eq=False)
class SparseMatrix:
    """Row r has `values[i]` at `columns[i]`, for i in `range(starts[r], starts[r + 1])`."""

    starts: NDArray[np.int64]
    columns: NDArray[np.int32]
    values: NDArray[np.float32]
    cols: int  # a posterior does not state this, and gets its largest column + 1

    @classmethod
    def one_hot(cls, labels: ArrayLike, cols: int) -> SparseMatrix:
        columns = np.asarray(labels, np.int32)
        return cls(np.arange(len(columns) + 1), columns, np.ones(len(columns), np.float32), cols)

    @classmethod
    def from_rows(cls, rows: Iterable[Iterable[tuple[int, float]]], cols: int) -> SparseMatrix:
        lists = [list(row) for row in rows]
        pairs = np.array([pair for row in lists for pair in row], float).reshape(-1, 2)
        starts = offsets([len(row) for row in lists])
        return cls(starts, pairs[:, 0].astype(np.int32), pairs[:, 1].astype(np.float32), cols)

    def __len__(self) -> int:
        return len(self.starts) - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.cols

    @property
    def row_numbers(self) -> NDArray[np.int64]:
        """The row of each value."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    def __getitem__(self, rows: slice | ArrayLike) -> SparseMatrix:
        """Some rows, by a slice or an array of row numbers."""
        chosen = rows if isinstance(rows, slice) else np.asarray(rows, np.intp)
        firsts = self.starts[:-1][chosen]
        counts = self.starts[1:][chosen] - firsts
        places = ranges(firsts, counts)
        return SparseMatrix(offsets(counts), self.columns[places], self.values[places], self.cols)

    def to_dense(self) -> NDArray[np.float32]:
        """Values that share a place are added."""
        if len(self) * int(self.cols) > MAX_ELEMENTS:
            raise FormatError(f"a {len(self)} x {self.cols} matrix is too large (the limit is {MAX_ELEMENTS} values)")
        dense = np.zeros(self.shape, np.float32)
        with np.errstate(all="ignore"):
            np.add.at(dense, (self.row_numbers, self.columns), self.values)
        return dense


def _pair_type(float_size: int = 4) -> np.dtype:
    """A binary (column, value) pair. As everywhere in the stream, each number follows a byte that gives its size."""
    return np.dtype([("int_size", "u1"), ("column", "<i4"), ("float_size", "u1"), ("value", f"<f{float_size}")])


def _row_prefix(cols: int) -> bytes:
    """What precedes a row's count in a binary sparse matrix. In a posterior, nothing does."""
    return b"SV " + struct.pack("<bi", 4, cols)


def is_sparse(reader: Reader) -> bool:
    token = reader.peek_token()
    return token == "SM" if reader.binary else token.startswith("rows=")


def read_general_matrix(reader: Reader) -> Array | SparseMatrix:
    return read_sparse(reader) if is_sparse(reader) else reader.read_matrix()


def read_sparse(reader: Reader) -> SparseMatrix:
    if not reader.binary:
        return _read_sparse_text(reader)
    reader.expect("SM")
    prefix_size = len(_row_prefix(0))
    rows = reader.read_count("sparse rows", prefix_size + _INT_SIZE)
    cols = int.from_bytes(reader.peek(prefix_size)[-4:], "little", signed=True) if rows else 0  # from the first row
    return _checked(reader, *_binary_rows(reader, rows, _row_prefix(cols)), cols)


def read_posterior(reader: Reader) -> SparseMatrix:
    if reader.binary:
        return _checked(reader, *_binary_rows(reader, reader.read_count("frames", _INT_SIZE), b""), None)
    line = reader.peek_line()
    posterior = _checked(reader, *_text_rows(reader, line), None)
    reader.advance(len(line))
    return posterior


def _checked(reader: Reader, starts: Array, columns: Array, values: Array, cols: int | None) -> SparseMatrix:
    if cols is not None and not 0 <= cols <= MAX_DIM:
        raise reader.error(f"a sparse matrix has {cols} columns; the limit is {MAX_DIM}")
    limit = MAX_DIM if cols is None else cols
    if (outside := (columns < 0) | (columns >= limit)).any():
        place = outside.argmax()
        row = starts.searchsorted(place, "right")
        raise reader.error(f"row {row} has label {columns[place]:.0f}, which is out of the range 0 to {limit - 1}")
    if cols is None:
        cols = int(columns.max(initial=-1)) + 1
    with np.errstate(all="ignore"):
        return SparseMatrix(starts, columns.astype(np.int32), values.astype(np.float32), cols)


def _binary_rows(reader: Reader, rows: int, prefix: bytes) -> tuple[Array, Array, Array]:
    counts, pairs = _regular_rows(reader, rows, prefix) or _irregular_rows(reader, rows, prefix)
    if (pairs["int_size"] != 4).any() or (pairs["float_size"] != pairs["value"].itemsize).any():
        raise reader.error("the rows that end here do not hold pairs of an integer and a number")
    return offsets(counts), pairs["column"], pairs["value"]


def _regular_rows(reader: Reader, rows: int, prefix: bytes) -> tuple[Array, Array] | None:
    """All rows at once, if they have the same number of pairs, as one-hot targets do."""
    head = reader.peek(len(prefix) + _INT_SIZE) if rows else b""
    count = int.from_bytes(head[-4:], "little")
    size = rows * (len(head) + _PAIR_SIZE * count)
    if head[:-4] != prefix + b"\4" or size > _MAX_REGULAR or len(data := reader.peek(size)) < size:
        return None
    table = np.frombuffer(data, np.uint8).reshape(rows, -1)
    heads, float_sizes = table[:, : len(head)], table[:, len(head) + _INT_SIZE :: _PAIR_SIZE]
    if (heads != heads[0]).any() or (float_sizes != 4).any():
        return None
    reader.advance(size)
    return np.full(rows, count), table[:, len(head) :].ravel().view(_pair_type())


def _irregular_rows(reader: Reader, rows: int, prefix: bytes) -> tuple[list[int], Array]:
    counts, pieces, float_size = [], [], 0
    for row in range(rows):
        head = reader.take(len(prefix) + _INT_SIZE, "a sparse row")
        count = int.from_bytes(head[-4:], "little", signed=True)
        if head[:-4] != prefix + b"\4" or count < 0:
            raise reader.error(f"sparse row {row + 1} is damaged, or has another dimension than the first")
        if count:
            if not float_size:  # the first pair shows whether values are floats or doubles
                float_size = 8 if reader.peek(_INT_SIZE + 1)[_INT_SIZE:] == b"\x08" else 4
            size = count * (_INT_SIZE + 1 + float_size)
            reader.require(size, "a sparse row")
            pieces.append(reader.take(size, "a sparse row"))
        counts.append(count)
    return counts, np.frombuffer(b"".join(pieces), _pair_type(float_size or 4))


def _read_sparse_text(reader: Reader) -> SparseMatrix:
    if not (header := re.fullmatch("rows=([0-9]{1,9})", reader.peek_token())):
        raise reader.unexpected("rows=N")
    reader.token()
    rows = int(header[1])
    if not rows:
        return SparseMatrix.from_rows([], 0)
    text = _take_text_rows(reader, rows)
    dim = re.match(rb"\s*(dim=([0-9]{1,9}))\s", text)
    if not dim or text.split().count(dim[1]) != rows:
        raise reader.error("every row of a sparse matrix must start with the same dim=N")
    return _checked(reader, *_text_rows(reader, text.replace(dim[1], b"")), int(dim[2]))


def _take_text_rows(reader: Reader, rows: int) -> bytes:
    """The text up to the closing bracket of the last row, on whichever line that is."""
    pieces = []
    while rows:
        if not (line := reader.peek_line()):
            raise reader.cut_short("a sparse matrix")
        *closed, rest = line.split(b"]", rows)
        rows -= len(closed)
        pieces.append(reader.take(len(line) if rows else len(line) - len(rest)))
    return b"".join(pieces)


def _text_rows(reader: Reader, text: bytes) -> tuple[Array, Array, Array]:
    """Parse `[ 3 0.5 7 0.5 ] [ ] ...` in bulk, with the pair (inf, 0) standing for each row's end."""
    try:
        if not re.fullmatch(rb"(?:\s*+\[[^\[\]]*+\])*+\s*", text):
            raise ValueError
        columns, values = np.array(text.replace(b"[", b" ").replace(b"]", b" inf 0 ").split(), float).reshape(-1, 2).T
        ends = columns == np.inf
        if ends.sum() != text.count(b"]") or (columns != np.floor(columns)).any():
            raise ValueError
    except ValueError:
        raise _text_error(reader, text) from None
    pairs_per_row = np.diff(np.flatnonzero(ends), prepend=-1) - 1
    return offsets(pairs_per_row), columns[~ends], values[~ends]


def _text_error(reader: Reader, text: bytes) -> FormatError:
    expected = "expected rows of labels and weights, such as [ 3 0.5 7 0.5 ] [ 2 1 ]"
    for word in re.findall(rb"[^\s\[\]]+", text):
        if not is_number(decode(word)):
            return reader.error(f"{expected}, found {shown(word)}")
    return reader.error(expected)


def write_sparse(writer: Writer, matrix: SparseMatrix) -> None:
    if writer.binary:
        writer.token("SM")
        _write_binary_rows(writer, matrix, _row_prefix(matrix.cols))
    else:
        writer.token(f"rows={len(matrix)}")
        _write_text_rows(writer, matrix, f"dim={matrix.cols} ")


def write_posterior(writer: Writer, matrix: SparseMatrix) -> None:
    if writer.binary:
        _write_binary_rows(writer, matrix, b"")
    else:
        _write_text_rows(writer, matrix, "")


def _write_binary_rows(writer: Writer, matrix: SparseMatrix, prefix: bytes) -> None:
    writer.write_int(len(matrix))
    pairs = np.empty(len(matrix.values), _pair_type())
    pairs["int_size"], pairs["column"], pairs["float_size"], pairs["value"] = 4, matrix.columns, 4, matrix.values
    data, rows = pairs.tobytes(), []
    for start, end in pairwise(matrix.starts.tolist()):
        rows.append(prefix + struct.pack("<bi", 4, end - start) + data[_PAIR_SIZE * start : _PAIR_SIZE * end])
    writer.file.write(b"".join(rows))


def _write_text_rows(writer: Writer, matrix: SparseMatrix, prefix: str) -> None:
    pairs = [f"{column} {value:.7g} " for column, value in zip(matrix.columns.tolist(), matrix.values.tolist())]
    starts = matrix.starts.tolist()
    writer.raw("".join(f"{prefix}[ {''.join(pairs[at:end])}] " for at, end in pairwise(starts)) + "\n")
