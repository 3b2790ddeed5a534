"""Everything that differs between Linux, macOS and Windows. Other modules ask here, and do not look at the system."""

from __future__ import annotations

import errno
import io
import mmap
import os
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO, TYPE_CHECKING, BinaryIO

if TYPE_CHECKING:
    import subprocess

    from _typeshed import WriteableBuffer

# Type checkers understand only a test of `sys.platform` itself, so that is used around calls that some systems lack.
WINDOWS = sys.platform == "win32"

# Windows will not replace or delete a file while it is mapped, and an array keeps its mapping for as long as it lives.
CAN_REPLACE_MAPPED_FILES = not WINDOWS

# How `a` ends in `a | head`: by SIGPIPE, as Python and as a shell report it. Windows has no such signal.
BROKEN_PIPE_STATUSES = () if WINDOWS else (-13, 128 + 13)

_PAUSES_BEFORE_REPLACING = (0.05, 0.2, 0.75, 2.0)  # seconds


# Processes and threads


def usable_cores() -> int:
    """How many cores this process may use. On Linux, taskset or a container may allow fewer than the machine has."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def yield_function_address() -> int:
    """For compiled code: the address of an `int f(void)` that offers this thread's core to another thread."""
    import ctypes

    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def register_at_fork(**actions: Callable[[], object]) -> None:
    """As `os.register_at_fork`. Windows never forks."""
    if sys.platform != "win32":
        os.register_at_fork(**actions)


def private_pages(size: int) -> mmap.mmap:
    """`size` bytes of zeros, straight from the system. A forked child gets a copy of its own."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel may be built without huge pages
            pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


class _ReadsAtOwnPosition(io.RawIOBase):
    """A file that is read with `pread`, which neither uses nor moves the position that forked processes share."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._file.fileno()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        starts = {os.SEEK_SET: 0, os.SEEK_CUR: self._position}
        self._position = offset + (starts[whence] if whence in starts else os.fstat(self.fileno()).st_size)
        return self._position

    def readinto(self, buffer: WriteableBuffer) -> int:
        target = memoryview(buffer).cast("B")
        data = os.pread(self.fileno(), len(target), self._position)
        target[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()


def safe_across_forks(file: BinaryIO) -> BinaryIO:
    """Wrap a file that stays open for reading, so that a forked process cannot move its position."""
    if sys.platform == "win32" or not file.seekable():
        return file
    return io.BufferedReader(_ReadsAtOwnPosition(file))


# Commands and pipes


def start_command(command: str, stdin: int | None = None, stdout: int | None = None) -> subprocess.Popen[bytes]:
    """Run a user's command line in bash, or on Windows in cmd.exe."""
    import subprocess

    if WINDOWS:
        return subprocess.Popen(command, shell=True, stdin=stdin, stdout=stdout)
    return subprocess.Popen(["bash", "-o", "pipefail", "-c", "--", command], stdin=stdin, stdout=stdout)


def command_in_folder(command: str, folder: str) -> str:
    """A command line for `start_command` that runs `command` in another folder."""
    import shlex

    if WINDOWS:
        return f'cd /d "{folder}" && {command}'  # /d changes the drive too; no Windows name holds a double quote
    return f"cd {shlex.quote(folder)} && {command}"


def is_broken_pipe(error: OSError) -> bool:
    """Whether a write to a pipe failed because its reader has gone, which Windows calls an invalid argument."""
    return isinstance(error, BrokenPipeError) or (WINDOWS and error.errno == errno.EINVAL)


def use_plain_text(stream: io.TextIOWrapper) -> None:
    """Make a redirected stream write UTF-8 and LF, as nnet's files have. Windows would use a code page and CRLF."""
    if WINDOWS and not stream.isatty():
        encoding = stream.encoding if os.environ.get("PYTHONIOENCODING") else "utf-8"
        stream.reconfigure(encoding=encoding, errors=stream.errors, newline="\n")


def can_seek(file: IO[bytes]) -> bool:
    """Whether a file can seek. On Windows, `seekable()` is true for a pipe too."""
    if WINDOWS and isinstance(file, io.BufferedReader | io.FileIO):
        with suppress(OSError, AttributeError):  # a buffer over something else, such as a member of a tar file
            return stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    return file.seekable()


# Files


def is_private(status: os.stat_result) -> bool:
    """Whether only this user can write to a file. Windows has no such bits; there a user's own folders are private."""
    if sys.platform == "win32":
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def allows_running_code(folder: str) -> bool:
    """Whether programs in a folder can run: false on a file system mounted `noexec`, which only Linux reports."""
    if sys.platform == "linux":
        return not os.statvfs(folder).f_flag & os.ST_NOEXEC
    return True


def copy_mode_and_owner(source: str, destination: str) -> None:
    """Copy what this user may set, if the source exists. On Windows, a new file takes its folder's permissions."""
    if sys.platform != "win32":
        with suppress(FileNotFoundError, PermissionError):
            status = os.stat(source)
            os.chmod(destination, stat.S_IMODE(status.st_mode))
            os.chown(destination, status.st_uid, status.st_gid)


def drop_from_page_cache(descriptor: int) -> None:
    """Advise the system that a written file will not be read soon. Only Linux takes such advice."""
    if sys.platform == "linux":
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def replace_file(source: str, target: str) -> None:
    """As `os.replace`. Windows refuses while either file is open, and a virus scanner opens each new one briefly."""
    for pause in _PAUSES_BEFORE_REPLACING if WINDOWS else ():
        try:
            os.replace(source, target)
            return
        except PermissionError:
            time.sleep(pause)
    try:
        os.replace(source, target)
    except PermissionError as error:
        if WINDOWS:
            raise PermissionError(error.errno, "it is open in this or another program", target) from None
        raise


def reopen_temporary(path: str) -> IO[bytes]:
    """An unbuffered reader of a `NamedTemporaryFile` that is still open, with a position of its own."""
    if sys.platform == "win32":  # every handle must agree that the file goes when the last one closes
        return open(os.open(path, os.O_RDONLY | os.O_BINARY | os.O_TEMPORARY), "rb", buffering=0)
    return open(path, "rb", buffering=0)
