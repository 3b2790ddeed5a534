"""The programs. Each is a module with `main(argv)`, imported only when it runs; it may return an exit status."""

from __future__ import annotations

import importlib
import io
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nnet.cli.programs import PROGRAMS, module_of
from nnet.errors import ConfigError, NnetError, suggest
from nnet.progress import write_line

__all__ = ["main"]

log = logging.getLogger("nnet")


def main(argv: Sequence[str] | None = None) -> int:
    """Run `[program, *arguments]` as this process's job. A console script `nnet-<program>` is known by its name."""
    if argv is None:
        program = os.path.basename(sys.argv[0]).removesuffix(".exe").partition("-")[2]
        argv = [program, *sys.argv[1:]] if program else sys.argv[1:]
    # The cpu device has threads of its own. BLAS's would only slow start-up and spin against them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.signal(signal.SIGTERM, _terminate)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # names that are not UTF-8 go out as they came in
    if status := run(argv):
        _flush_or_drop_output()
    return status


def run(argv: Sequence[str]) -> int:
    """The exit status of a program. What a user can cause is reported in one line."""
    with _logging_as(f"nnet-{argv[0]}" if argv and argv[0] in PROGRAMS else "nnet"):
        try:
            status = _dispatch(argv)
            sys.stdout.flush()
            return status
        except NnetError as error:
            log.error("%s", error, exc_info=log.isEnabledFor(logging.DEBUG))
        except MemoryError as error:
            log.error("out of memory%s", f": {error}" if str(error) else "")
        except OSError as error:
            log.error("%s%s", f"{error.filename}: " if error.filename else "", error.strerror or error)
        except KeyboardInterrupt as error:
            log.error("terminated" if error.args else "interrupted")
            return 128 + (signal.SIGTERM if error.args else signal.SIGINT)
        except SystemExit as error:  # from --help
            if not isinstance(error.code, int):
                raise
            return error.code
    return 1


def _dispatch(argv: Sequence[str]) -> int:
    if not argv or argv[0] in ("-h", "--help", "help"):
        lines = (f"  {name:<20}{summary}" for name, summary in PROGRAMS.items())
        usage = "usage: nnet <program> [options] <arguments>\n       nnet <program> --help\n"
        print(usage, *lines, sep="\n", file=sys.stdout if argv else sys.stderr)
        return 0 if argv else 1
    if argv[0] not in PROGRAMS:
        raise ConfigError(f"unknown program '{argv[0]}'{suggest(argv[0], PROGRAMS) or '; see nnet --help'}")
    module = importlib.import_module(module_of(argv[0]))
    return module.main(list(argv[1:])) or 0


def _terminate(number: int, frame: object) -> None:
    """Leave as Ctrl-C does, so that half-written files are removed."""
    raise KeyboardInterrupt(number)


def _flush_or_drop_output() -> None:
    """Python flushes standard output at exit, and would report a closed pipe a second time."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _KaldiLog(logging.Handler):
    """Lines such as `WARNING (nnet-copy) ...` on standard error."""

    def __init__(self, program: str) -> None:
        super().__init__()
        self._program = program

    def emit(self, record: logging.LogRecord) -> None:
        level = {logging.DEBUG: "VLOG", logging.INFO: "LOG"}.get(record.levelno, record.levelname)
        try:
            write_line(f"{level} ({self._program}) {self.format(record)}")
        except OSError:  # a full or closed log is no reason to lose the job
            self.handleError(record)


@contextmanager
def _logging_as(program: str) -> Iterator[None]:
    handler, level = _KaldiLog(program), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
