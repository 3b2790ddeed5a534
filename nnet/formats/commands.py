"""The shell commands in Kaldi's file names: `command |` and `| command`."""

from __future__ import annotations

import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from nnet.errors import FormatError

_READER_LEFT = (-signal.SIGPIPE, 128 + signal.SIGPIPE)  # how `a` ends in `a | head`, which is no failure


def _start(command: str, **pipes: Any) -> Any:
    return subprocess.Popen(["bash", "-o", "pipefail", "-c", "--", command], **pipes)


def _failure(command: str, status: int) -> FormatError:
    cause = f"was killed by signal {-status}" if status < 0 else f"failed with exit status {status}"
    return FormatError(f"the command '{command}' {cause}")


@contextmanager
def output_of(command: str) -> Iterator[BinaryIO]:
    process = _start(command, stdout=subprocess.PIPE)
    try:
        yield process.stdout
        while process.stdout.read(1 << 16):  # let it finish: it may yet fail, as gunzip does on a bad checksum
            pass
        process.wait()
    except FormatError:
        # Input that ends early is better explained by the command's failure, if it has failed.
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
        if process.returncode in (None, 0, *_READER_LEFT):
            raise
    finally:
        process.stdout.close()
        process.kill()
        process.wait()
    if process.returncode not in (0, *_READER_LEFT):
        raise _failure(command, process.returncode)


@contextmanager
def input_to(command: str) -> Iterator[BinaryIO]:
    process = _start(command, stdin=subprocess.PIPE)
    try:
        yield process.stdin
        process.stdin.close()
    except BrokenPipeError:
        if not process.wait():
            raise
    finally:
        with suppress(OSError):
            process.stdin.close()
        process.wait()
    if process.returncode:
        raise _failure(command, process.returncode)
