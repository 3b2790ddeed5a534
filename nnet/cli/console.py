"""A program's standard output, and its log on standard error."""

from __future__ import annotations

import codecs
import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from nnet.errors import shortened
from nnet.progress import write_line
from nnet.system import use_plain_text


def print_any_text() -> None:
    """Make standard output take every name, whatever the terminal's encoding."""
    codecs.register_error("nnet", _unprintable)
    if isinstance(sys.stderr, io.TextIOWrapper):
        use_plain_text(sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):
        use_plain_text(sys.stdout)
        sys.stdout.reconfigure(errors="nnet")


def _unprintable(error: UnicodeError) -> tuple[str | bytes, int]:
    r"""Bytes that were not UTF-8 go out as they came in. A letter that the terminal lacks is written like \uc548."""
    assert isinstance(error, UnicodeEncodeError)
    try:
        return codecs.lookup_error("surrogateescape")(error)
    except UnicodeError:
        return codecs.backslashreplace_errors(error)


def flush_or_drop_output() -> None:
    """Python flushes standard output at exit, and would report a closed pipe a second time."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class KaldiLog(logging.Handler):
    """Lines such as `WARNING (nnet-copy) ...` on standard error."""

    def __init__(self, program: str) -> None:
        super().__init__()
        self._program = program

    def emit(self, record: logging.LogRecord) -> None:
        level = {logging.DEBUG: "VLOG", logging.INFO: "LOG"}.get(record.levelno, record.levelname)
        try:
            write_line(f"{level} ({self._program}) {shortened(self.format(record))}")
        except OSError:  # a full or closed log is no reason to lose the job
            self.handleError(record)


@contextmanager
def logging_as(program: str) -> Iterator[None]:
    """While inside, the package logs to standard error under the program's name."""
    log = logging.getLogger("nnet")
    handler, level = KaldiLog(program), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
