"""The checkpoint file. docs/training.md describes it.

It is a run of msgpack values: a name, a version, the number of ranks, and then a part for what is common and one for
each rank. A part is a SHA-256, a number of pieces, and those pieces of the bytes of a map. So the first rank can write
each rank's part as it arrives, a rank need keep only its own, and no value meets msgpack's limit of 4 GiB.

The maps hold plain maps, lists, numbers, strings and bytes. An array is extension 1: [dtype, shape, bytes].
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import msgpack
import numpy as np

from nnet.errors import FormatError
from nnet.formats.io.files import open_input, open_output
from nnet.formats.io.kinds import describe

State: TypeAlias = dict[str, Any]

VERSION = 2
_NAME = msgpack.packb("nnet-checkpoint")
_ARRAY = 1
_DTYPES = ("<f4", "<f8", "<i4", "<i8")
_PIECE_BYTES = 1 << 28


def _packed(value: np.ndarray | np.generic) -> object:
    if isinstance(value, np.generic):
        return value.item()
    return msgpack.ExtType(_ARRAY, msgpack.packb([value.dtype.str, value.shape, value.tobytes()]))


def _unpacked(code: int, data: bytes) -> np.ndarray:
    dtype, shape, numbers = msgpack.unpackb(data)
    if code != _ARRAY or dtype not in _DTYPES:
        raise ValueError("an unknown kind of array")
    return np.frombuffer(numbers, dtype).reshape(shape)


def pack(state: Mapping[str, Any]) -> bytes:
    return bytes(msgpack.packb(state, default=_packed, unicode_errors="surrogateescape"))


def as_saved(settings: Mapping[str, object]) -> dict[str, object]:
    """Plain values as they will come back from a checkpoint, where a tuple is a list."""
    return dict(msgpack.unpackb(pack(settings), unicode_errors="surrogateescape", strict_map_key=False))


def in_pieces(data: bytes) -> list[bytes]:
    """Split bytes that may exceed msgpack's limit, such as a model's."""
    return [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]


def save(path: Path, common: Mapping[str, Any], ranks: int = 0, packed_steppers: Iterable[bytes] = ()) -> None:
    with open_output(path) as file:
        file.write(_NAME + msgpack.packb(VERSION) + msgpack.packb(ranks))
        _write_part(file, pack(common))
        for body in packed_steppers:
            _write_part(file, body)


def _write_part(file: BinaryIO, body: bytes) -> None:
    pieces = in_pieces(body)
    for value in (hashlib.sha256(body).digest(), len(pieces), *pieces):
        file.write(msgpack.packb(value))


def load(path: Path, rank: int = 0) -> State:
    """The common state, with the number of `ranks` and this rank's `stepper`. Extra ranks reuse the saved ones."""
    with open_input(path) as file:
        if (start := file.read(len(_NAME))) != _NAME:
            kind = describe(start + file.read(1 << 16))
            found = f"{kind}, not" if kind else "not"
            raise FormatError(f"{path}: this is {found} an nnet checkpoint")
        size = os.path.getsize(path)
        values = msgpack.Unpacker(file, max_buffer_size=size)
        try:
            version = values.unpack()
            if version == 1:
                return _from_version_1(_decoded(values.unpack(), values.unpack()), rank)
            if version == VERSION:
                return _read_parts(values, rank)
            if isinstance(version, int) and version > VERSION:
                raise FormatError(f"{path}: it is from a newer nnet: format {version}, where this one reads {VERSION}")
            raise ValueError("its version is wrong")
        except (msgpack.OutOfData, msgpack.BufferFull):
            raise FormatError(f"{path}: the checkpoint is truncated, at byte {size}") from None
        except (ValueError, TypeError, LookupError, ZeroDivisionError, msgpack.UnpackException) as cause:
            raise FormatError(f"{path}: the checkpoint is damaged: {cause}") from None


def _read_parts(values: msgpack.Unpacker, rank: int) -> State:
    ranks = values.unpack()
    state = _decoded(*_read_part(values))
    for number in range(ranks):
        part = _read_part(values)
        if number == rank % ranks:
            state |= {"ranks": ranks, "stepper": _decoded(*part)}
    return state


def _read_part(values: msgpack.Unpacker) -> tuple[bytes, bytes]:
    digest, count = values.unpack(), values.unpack()
    return digest, b"".join([values.unpack() for _ in range(count)])


def _decoded(digest: bytes, body: bytes) -> State:
    if hashlib.sha256(body).digest() != digest:
        raise ValueError("its checksum is wrong")
    return dict(msgpack.unpackb(body, ext_hook=_unpacked, unicode_errors="surrogateescape"))


def _from_version_1(state: State, rank: int) -> State:
    """Format 1 had one part, where each rank's state repeated the statistics. It had one term, and no best epoch."""
    steppers = state.pop("steppers")
    stepper = dict(steppers[rank % len(steppers)])
    stepper["optimizer"] = stepper.pop("sgd")
    return state | {
        "ranks": len(steppers),
        "statistics": stepper.pop("statistics"),
        "stepper": stepper,
        "model": [state["model"]],
        "sum": [state["sum"]] if state["sum"] else [],
        "history": [[*epoch, {}] for epoch in state["history"]],
        "terms": {"output": state["score"]},
        "baseline": None,
        "best": None,
    }
