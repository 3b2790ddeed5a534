"""The checkpoint file: four msgpack values, which are a name, a version, a SHA-256 and the state's bytes.

The state is plain maps, lists, numbers, strings and bytes. An array is extension 1: [dtype, shape, bytes].
"""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from nnet.errors import FormatError
from nnet.formats.files import open_input, open_output
from nnet.formats.kinds import describe

VERSION = 1
_NAME = msgpack.packb("nnet-checkpoint")
_ARRAY, _DTYPES = 1, ("<f4", "<f8", "<i4", "<i8")
_TEXT: dict[str, Any] = {"unicode_errors": "surrogateescape"}


def _packed(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    return msgpack.ExtType(_ARRAY, msgpack.packb([value.dtype.str, value.shape, value.tobytes()]))


def _unpacked(code: int, data: bytes) -> np.ndarray:
    dtype, shape, numbers = msgpack.unpackb(data)
    if code != _ARRAY or dtype not in _DTYPES:
        raise ValueError("an unknown kind of array")
    return np.frombuffer(numbers, dtype).reshape(shape)


def save(path: Path, state: dict[str, Any]) -> None:
    body = msgpack.packb(state, default=_packed, **_TEXT)
    with open_output(path) as file:
        file.write(_NAME + msgpack.packb(VERSION) + msgpack.packb(hashlib.sha256(body).digest()))
        file.write(msgpack.packb(body))


def load(path: Path) -> dict[str, Any]:
    with open_input(path) as file:
        if (start := file.read(len(_NAME))) != _NAME:
            kind = describe(start + file.read(1 << 16))
            raise FormatError(f"{path}: this is {f'{kind}, ' if kind else ''}not an nnet checkpoint")
        data = file.read()
    try:
        values = msgpack.Unpacker(max_buffer_size=len(data) + 1)
        values.feed(data)
        if (version := values.unpack()) != VERSION:
            if isinstance(version, int) and version > VERSION:
                raise FormatError(f"{path}: it is from a newer nnet: format {version}, where this one reads {VERSION}")
            raise ValueError("its version is wrong")
        digest, body = values.unpack(), values.unpack()
        if hashlib.sha256(body).digest() != digest:
            raise ValueError("its checksum is wrong")
        return dict(msgpack.unpackb(body, ext_hook=_unpacked, **_TEXT))
    except msgpack.OutOfData:
        raise FormatError(f"{path}: the checkpoint is truncated, at byte {len(_NAME) + len(data)}") from None
    except (ValueError, TypeError, msgpack.UnpackException) as cause:
        raise FormatError(f"{path}: the checkpoint is damaged: {cause}") from None
