"""Whether a path may be written: a job never replaces a file that it reads, and two jobs never share a folder.

Each program, and each public function that both reads and writes, runs inside `job()`. `open_input` notes what the job
reads. `open_output` asks here as it starts, and for as long as it is `writing`, so the order in which a job opens its
files does not matter.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from nnet.errors import ConfigError, FormatError

FileId = tuple[int, int]  # the device and inode, which are the same by any name or link

LOCK_NAME = ".nnet.lock"


@dataclass
class _Job:
    inputs: dict[FileId, str] = field(default_factory=dict)  # with the absolute name by which each was last read
    outputs: dict[str, FileId | None] = field(default_factory=dict)  # those being written, by real path
    replaceable: set[str] = field(default_factory=set)  # real paths
    locked: set[str] = field(default_factory=set)  # real paths of folders


_current: ContextVar[_Job | None] = ContextVar("job", default=None)


@contextmanager
def job() -> Iterator[None]:
    """A block, or as a decorator a function, whose inputs are kept safe. Inside another job, it is part of that one."""
    token = _current.set(_current.get() or _Job())
    try:
        yield
    finally:
        _current.reset(token)


def note_input(path: str | os.PathLike[str]) -> None:
    """Record that the job reads a file. `open_input` does this; call it for a file that a library opens."""
    if (current := _current.get()) and (file := _file_id(path)):
        current.inputs[file] = os.path.abspath(path)
        if file in current.outputs.values():
            refuse_if_input(path)


def allow_replacing(path: str | os.PathLike[str]) -> None:
    """Let the job write a file that it reads: a model that is edited in place, or a file that the job itself wrote."""
    if current := _current.get():
        current.replaceable.add(os.path.realpath(path))


def refuse_if_input(path: str | os.PathLike[str]) -> None:
    current, file = _current.get(), _file_id(path)
    if current is None or file not in current.inputs or os.path.realpath(path) in current.replaceable:
        return
    read_as = current.inputs[file]
    if _file_id(read_as) == file:  # otherwise the input was deleted, and the system gave its inode to a new file
        alias = "" if read_as == os.path.abspath(path) else f" ({read_as})"
        raise ConfigError(f"{path}: this output is also an input{alias}, which would be lost; choose another name")


def require_distinct(*outputs: str | Path | None) -> None:
    """For outputs that are written one after another, of which `writing` would see only one at a time."""
    paths = [os.path.realpath(output) for output in outputs if output and str(output) != "-"]
    if len(set(paths)) < len(paths):
        raise _same_name(max(paths, key=paths.count))


def _same_name(path: str) -> ConfigError:
    return ConfigError(f"{path}: two outputs have this name, and one would be lost")


@contextmanager
def writing(target: str) -> Iterator[None]:
    """For the time that a file, named by its real path, is being written. Reading it meanwhile is refused at once."""
    current = _current.get() or _Job()
    if target in current.outputs:
        raise _same_name(target)
    current.outputs[target] = _file_id(target)
    try:
        yield
        refuse_if_input(target)  # the caller may have caught the first refusal
    finally:
        del current.outputs[target]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a folder, which must exist, for this job alone. The system ends the lock if the process dies."""
    import filelock

    held, name = (_current.get() or _Job()).locked, os.path.realpath(folder)
    if name in held:
        yield
        return
    try:
        lock = filelock.FileLock(folder / LOCK_NAME).acquire(blocking=False)
    except filelock.Timeout:
        raise ConfigError(f"{folder}: another run is using this folder; wait for it, or choose another") from None
    except OSError as cause:
        raise FormatError(f"{folder}: cannot write: {cause.strerror or cause}") from None
    held.add(name)
    with lock:
        try:
            yield
        finally:
            held.remove(name)
            with suppress(OSError):  # Windows refuses while the file is open, and filelock then removes it itself
                (folder / LOCK_NAME).unlink()


def _file_id(path: str | os.PathLike[str]) -> FileId | None:
    """None unless it is a regular file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
