"""The shell commands in Kaldi's file names: `command |` and `| command`."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, cast

from nnet import system
from nnet.errors import FormatError

_NO_FAILURE = (0, *system.BROKEN_PIPE_STATUSES)  # exit statuses; in `a | head`, `a` may be cut off


def _failure(command: str, status: int) -> FormatError:
    cause = f"was killed by signal {-status}" if status < 0 else f"failed with exit status {status}"
    return FormatError(f"the command '{command}' {cause}")


@contextmanager
def output_of(command: str) -> Iterator[BinaryIO]:
    process = system.start_command(command, stdout=subprocess.PIPE)
    pipe = cast(BinaryIO, process.stdout)
    try:
        yield pipe
        while pipe.read(1 << 16):  # the command may yet fail, as gunzip does on a bad checksum at the end
            pass
        process.wait()
    except FormatError:
        # If the command has failed, that explains the damaged input, and is the error to report.
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
        if process.returncode in (None, *_NO_FAILURE):
            raise
    finally:
        pipe.close()
        process.kill()
        process.wait()
    if process.returncode not in _NO_FAILURE:
        raise _failure(command, process.returncode)


@contextmanager
def input_to(command: str) -> Iterator[BinaryIO]:
    process = system.start_command(command, stdin=subprocess.PIPE)
    pipe = cast(BinaryIO, process.stdin)
    try:
        yield pipe
        pipe.close()
    except OSError as error:
        if not system.is_broken_pipe(error):
            raise
        with suppress(OSError):
            pipe.close()
        if process.wait() == 0:  # otherwise the command's failure, below, explains the broken pipe
            raise
    finally:
        with suppress(OSError):
            pipe.close()
        process.wait()
    if process.returncode:
        raise _failure(command, process.returncode)
