"""The shell commands in Kaldi's file names: `command |` and `| command`."""

from __future__ import annotations

import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, cast

from nnet.errors import FormatError

_READER_LEFT = (-signal.SIGPIPE, 128 + signal.SIGPIPE)  # how `a` ends in `a | head`, which is no failure


def _in_bash(command: str) -> list[str]:
    return ["bash", "-o", "pipefail", "-c", "--", command]


def _failure(command: str, status: int) -> FormatError:
    cause = f"was killed by signal {-status}" if status < 0 else f"failed with exit status {status}"
    return FormatError(f"the command '{command}' {cause}")


@contextmanager
def output_of(command: str) -> Iterator[BinaryIO]:
    process = subprocess.Popen(_in_bash(command), stdout=subprocess.PIPE)
    pipe = cast(BinaryIO, process.stdout)
    try:
        yield pipe
        while pipe.read(1 << 16):  # let it finish: it may yet fail, as gunzip does on a bad checksum
            pass
        process.wait()
    except FormatError:
        # Input that ends early is better explained by the command's failure, if it has failed.
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
        if process.returncode in (None, 0, *_READER_LEFT):
            raise
    finally:
        pipe.close()
        process.kill()
        process.wait()
    if process.returncode not in (0, *_READER_LEFT):
        raise _failure(command, process.returncode)


@contextmanager
def input_to(command: str) -> Iterator[BinaryIO]:
    process = subprocess.Popen(_in_bash(command), stdin=subprocess.PIPE)
    pipe = cast(BinaryIO, process.stdin)
    try:
        yield pipe
        pipe.close()
    except BrokenPipeError:
        if process.wait() == 0:  # otherwise its failure, below, is the better explanation
            raise
    finally:
        with suppress(OSError):
            pipe.close()
        process.wait()
    if process.returncode:
        raise _failure(command, process.returncode)
