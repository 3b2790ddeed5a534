"""The programs. Each is a module with `main(argv)`, imported only when it runs; it may return an exit status."""

from __future__ import annotations

import atexit
import gc
import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

import nnet
from nnet.cli.console import flush_or_drop_output, logging_as, print_any_text
from nnet.cli.parsing.origins import naming_origins
from nnet.cli.programs import NAMESAKES, PROGRAMS, module_of
from nnet.errors import ConfigError, NnetError, suggest
from nnet.formats.io.jobs import job

__all__ = ["main"]

log = logging.getLogger("nnet")


class _Terminated(KeyboardInterrupt):
    """SIGTERM ends a job as Ctrl-C does, so that half-written files are removed."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run `[program, *arguments]` as this process's job. A console script `nnet-<program>` is known by its name."""
    if argv is None:
        program = os.path.basename(sys.argv[0]).removesuffix(".exe").partition("-")[2]
        argv = [program, *sys.argv[1:]] if program else sys.argv[1:]
    # The cpu device has threads of its own. BLAS's would only slow start-up and spin against them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    atexit.register(gc.freeze)  # Python's last collection would only free what the system is about to take back
    gc.set_threshold(20_000)  # reading and planning make many objects, and little garbage in cycles
    signal.signal(signal.SIGTERM, _terminate)
    print_any_text()
    status = run(argv)
    if status:
        flush_or_drop_output()
    return status


def run(argv: Sequence[str]) -> int:
    """The exit status of a program, which may go by its name in Kaldi. A user's error is logged in one line."""
    if argv and argv[0] in NAMESAKES:
        argv = [*NAMESAKES[argv[0]], *argv[1:]]
    with logging_as(f"nnet-{argv[0]}" if argv and argv[0] in PROGRAMS else "nnet"):
        try:
            with job(), naming_origins():
                status = _dispatch(argv)
            sys.stdout.flush()
            return status
        except NnetError as error:
            log.error("%s", error, exc_info=log.isEnabledFor(logging.DEBUG))
        except MemoryError as error:
            log.error("out of memory%s", f": {error}" if str(error) else "")
        except OSError as error:
            log.error("%s%s", f"{error.filename}: " if error.filename else "", error.strerror or error)
        except _Terminated:
            log.error("terminated")
            return 128 + signal.SIGTERM
        except KeyboardInterrupt:
            log.error("interrupted")
            return 128 + signal.SIGINT
        except SystemExit as error:  # from --help or --version
            if not isinstance(error.code, int):
                raise
            return error.code
    return 1


def _dispatch(argv: Sequence[str]) -> int:
    if not argv:
        print(_usage(), file=sys.stderr)
        return 1
    program, *arguments = argv
    if program in PROGRAMS:
        return _imported(module_of(program)).main(arguments) or 0
    if program in ("-h", "--help", "help"):
        print(_usage())
    elif program == "--version":
        print(f"nnet {nnet.__version__}")
    else:
        from nnet.formats.text.quoting import shown

        raise ConfigError(f"unknown program {shown(program)}{suggest(program, PROGRAMS) or '; see nnet --help'}")
    return 0


def _imported(module: str) -> ModuleType:
    """Objects that imports make live to the end, so freezing them spares the garbage collector a search."""
    if module in sys.modules or not gc.isenabled():
        return importlib.import_module(module)
    gc.disable()
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _usage() -> str:
    lines = ["usage: nnet <program> [options] <arguments>", "       nnet <program> --help", ""]
    lines += [f"  {name:<20}{summary}" for name, summary in PROGRAMS.items()]
    return "\n".join(lines)


def _terminate(number: int, frame: object) -> None:
    raise _Terminated(number)
