"""What was recovered from a large decoding graph, kept on disk, since recovering it takes seconds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import msgpack
import numpy as np

from nnet.devices.resources.cache import CodeCache
from nnet.formats.io.files import reporting
from nnet.formats.io.jobs import note_input
from nnet.formats.io.stream import Array

_FORMAT = 1  # raise it when what is recovered changes
_SMALLEST = 1 << 20  # bytes; smaller files are read as quickly as the cache
_FILES_KEPT = 24


def cached(
    name: str, files: Sequence[Path], recover: Callable[[], Sequence[Array]], depends_on: object = ()
) -> list[Array]:
    """The arrays that `recover` makes of `files`. They are made again if a file, or `depends_on`, has changed."""
    states = [_state(path) for path in files]
    if sum(size for size, *_ in states) < _SMALLEST:
        return list(recover())
    cache, key = CodeCache("lexicons"), CodeCache.key(_FORMAT, name, states, depends_on)
    if (kept := cache.get(key)) is not None:
        return [np.frombuffer(data, dtype).reshape(shape) for dtype, shape, data in msgpack.unpackb(kept)]
    arrays = list(recover())
    cache.put(key, msgpack.packb([(array.dtype.str, array.shape, array.tobytes()) for array in arrays]))
    cache.keep_latest(_FILES_KEPT)
    return arrays


def _state(path: Path) -> tuple[int, ...]:
    note_input(path)
    with reporting(str(path), "read"):
        status = path.stat()
    return status.st_size, status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
