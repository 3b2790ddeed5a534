"""Kaldi's style of command line: `--flag=value`, before or after the arguments, or in a `--config` file."""

from __future__ import annotations

import argparse
import importlib
import logging
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from nnet.errors import ConfigError, NnetError, located, suggest
from nnet.formats.config import to_bool, to_float, to_int
from nnet.formats.files import input_name, read_text
from nnet.progress import write_line

Convert = Callable[[str], Any]

_OPTIMIZATIONS = """allocate-from-other allow-left-merge allow-right-merge backprop-in-place consolidate-model-update
    convert-addition extend-matrices initialize-undefined max-deriv-time max-deriv-time-relative min-deriv-time
    memory-compression-level move-sizing-commands optimize optimize-row-ops propagate-in-place remove-assignments
    snip-row-ops split-row-ops"""

# Groups of flags that only tune Kaldi's internals, for `Flags.ignore`.
COMPUTATION_FLAGS = (
    *(f"optimization.{name}" for name in _OPTIMIZATIONS.split()),
    *("computation.debug", "debug-computation", "compiler.cache-capacity", "compiler.use-shortcut"),
)
CUDA_FLAGS = ("cuda-cache-memory", "cuda-memory-proportion", "cuda-use-tensor-cores", "cuda-use-tf32-compute")
CACHE_FLAGS = ("read-cache", "write-cache", "binary-write-cache")


class Setting(NamedTuple):
    """One `--name=value`, and where it was written."""

    name: str
    value: str | None  # None for a bare flag
    place: str = ""  # "file:line", or nothing for the command line
    folder: Path | None = None  # what a path in it is relative to; None for the working directory

    @classmethod
    def parse(cls, text: str, place: str = "", folder: Path | None = None) -> Setting:
        name, equals, value = text.strip().removeprefix("--").partition("=")
        return cls(name.strip().lower().replace("_", "-"), value.strip() if equals else None, place, folder)


def split(argv: Sequence[str]) -> tuple[list[Setting], list[str]]:
    """The flags and the arguments. Everything after `--` is an argument."""
    end = argv.index("--") if "--" in argv else len(argv)
    words = ["--help" if word == "-h" else word for word in argv[:end]]
    arguments = [word for word in words if not word.startswith("--")]
    return [Setting.parse(word) for word in words if word.startswith("--")], [*arguments, *argv[end + 1 :]]


def boolean(text: str) -> bool:
    return text == "1" if text in ("0", "1") else to_bool(text)


def at_least(minimum: float) -> Convert:
    """Reads an integer, or any number if `minimum` is a float."""

    def convert(text: str) -> float:
        if (value := _CONVERTERS[type(minimum)](text)) < minimum:
            raise ValueError(f"expected at least {minimum}")
        return value

    return convert


def one_of(*choices: str) -> Convert:
    def convert(text: str) -> str:
        if text not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}{suggest(text, choices)}")
        return text

    return convert


def to_path(text: str) -> Path:
    """A plain file or folder. In a setting that has a folder, it is relative to that."""
    if not text:
        raise ValueError("expected a path")
    return Path(text)


def to_input(text: str) -> str:
    """A file in Kaldi's extended sense. In a setting that has a folder, it is relative to that."""
    return text


def to_table(text: str) -> str:
    """A table to read, likewise. A bare file name is an scp file if it ends in .scp, and otherwise an archive."""
    bare = text and not re.match(r"(\w{1,3},)*(ark|scp)(,\w{1,3})*:", text)
    return f"{'scp' if text.endswith('.scp') else 'ark'}:{text}" if bare else text


def _moved(text: str, folder: Path, is_table: bool) -> str:
    prefix, name = text[: text.find(":") + 1] * is_table, text[(text.find(":") + 1) * is_table :]
    if name.rstrip().endswith("|"):
        return f"{prefix}cd {shlex.quote(os.path.abspath(folder))} && {name}"
    return text if name in ("", "-") else prefix + os.path.join(folder, name)


_CONVERTERS: dict[type, Convert] = {bool: boolean, int: to_int, float: to_float, str: str}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message.replace(': -- ', ': ', 1)}; {self.format_usage().strip()}")


class _Help(argparse.RawDescriptionHelpFormatter):
    def _format_action_invocation(self, action: argparse.Action) -> str:
        return super()._format_action_invocation(action).replace(" ", "=")


class Flags:
    """The command line of one program. `parse` gives a namespace, with underscores for hyphens and dots."""

    def __init__(self, program: str, description: str | None) -> None:
        self._program = program
        self._parser = _Parser(program, "%(prog)s [options]", description, add_help=False, formatter_class=_Help)
        self._options: dict[str, tuple[argparse.Action, Convert]] = {}
        self._ignored: set[str] = set()

    def argument(self, name: str, help: str, count: str | None = None) -> None:
        """`count` is "?" for an optional argument, "+" for one or more, and "*" for any number."""
        shown = f"<{name}>"
        self._parser.add_argument(name.replace("-", "_"), metavar=shown, nargs=count, help=help.replace("%", "%%"))
        usage = {None: shown, "?": f"[{shown}]", "+": f"{shown}...", "*": f"[{shown}...]"}[count]
        self._parser.usage = f"{self._parser.usage} {usage}"

    def option(self, name: str, default: Any, help: str, convert: Convert | None = None, metavar: str = "") -> None:
        """The default's type tells how to read a value, unless `convert` does; that raises ValueError.

        An option whose default is a list may be repeated.
        """
        convert = convert or _CONVERTERS.get(type(default), str)
        kind = bool if convert is boolean else type(default)
        metavar = metavar or {bool: "BOOL", int: "N", float: "X"}.get(kind, "PATH" if convert is to_path else "VALUE")
        if default not in (None, "", []):
            help += f" (default: {str(default).lower() if kind is bool else default})"
        dest, help = name.replace("-", "_").replace(".", "_"), help.replace("%", "%%")
        action = self._parser.add_argument(f"--{name}", dest=dest, metavar=metavar, help=help)
        action.default = default
        self._options[name] = (action, convert)

    def ignore(self, *names: str) -> None:
        """Accept flags that only tune Kaldi's internals. An option of the same name comes first."""
        self._ignored.update(names)
        shown = sorted({f"--{name.partition('.')[0]}{'.*' * ('.' in name)}" for name in self._ignored})
        self._parser.epilog = "\n  ".join(["accepted and ignored, as they only tune Kaldi's internals:", *shown])

    def table_options(self) -> None:
        """Pass `args.allow_pipes` to tables. It is None unless given, which leaves the choice to the environment."""
        self.option("allow-pipes", None, "run commands found in scp files; so does NNET_ALLOW_PIPES=1", boolean)

    def parse(self, argv: Sequence[str], conf: Iterable[Setting] = ()) -> argparse.Namespace:
        """`--config` files override `conf`, and the command line both. `args.given` has the names that were set."""
        if "config" not in self._options:
            self._add_standard_options()
        typed, arguments = split(argv)
        if any(setting.name == "help" for setting in typed):
            self._parser.print_help()
            raise SystemExit(0)
        args = argparse.Namespace(given=set(), **{action.dest: action.default for action, _ in self._options.values()})
        for setting in [*_with_configs(list(conf)), *_with_configs(typed)]:
            with located(setting.place):
                self._apply(setting, args)
        for word in arguments:
            if word.startswith("-") and Setting.parse(word[1:]).name in self._options and "--" not in argv:
                raise ConfigError(f"unknown option {word}; did you mean '-{word}'?")
        self._parser.parse_args(["--", *arguments] if arguments else [], args)
        self._obey_standard_options(args, argv)
        return args

    def _apply(self, setting: Setting, args: argparse.Namespace) -> None:
        name, text = setting.name, setting.value
        if name not in self._options:
            if name in self._ignored:
                return
            hint = suggest(name, [*self._options, *self._ignored]).replace("'", "'--", 1)
            raise ConfigError(f"unknown option --{name}{hint or f'; see {self._program} --help'}")
        action, convert = self._options[name]
        if text is None and convert is not boolean:
            raise ConfigError(f"--{name} needs a value, as in --{name}={action.metavar}")
        try:
            value = convert("true" if text is None else text)
        except ValueError as cause:
            raise ConfigError(f"--{name}={text}: {cause}") from None
        if setting.folder and isinstance(value, Path):
            value = setting.folder / value
        elif setting.folder and convert in (to_input, to_table):
            value = _moved(value, setting.folder, convert is to_table)
        setattr(args, action.dest, [*getattr(args, action.dest), value] if isinstance(action.default, list) else value)
        args.given.add(name)

    def _add_standard_options(self) -> None:
        self.option("import", [], "a Python file or module that defines components of your own", _to_module, "MODULE")
        self.option("config", [], "a file of --option=value lines, which the command line overrides", metavar="FILE")
        self.option("print-args", False, "print the command line to standard error")
        self.option("verbose", 0, "1 logs more; -1 logs only warnings and errors")
        self._parser.add_argument("--help", action="help", help="print this and exit")

    def _obey_standard_options(self, args: argparse.Namespace, argv: Sequence[str]) -> None:
        level = logging.DEBUG if args.verbose > 0 else logging.WARNING if args.verbose < 0 else logging.INFO
        logging.getLogger("nnet").setLevel(level)
        if args.print_args:
            write_line(shlex.join([self._program, *argv]))
        for module in getattr(args, "import"):
            _import(module)


def _with_configs(settings: list[Setting]) -> list[Setting]:
    configs = [each for each in settings if each.name == "config" and each.value]
    names = [config.folder / str(config.value) if config.folder else str(config.value) for config in configs]
    return [*(setting for name in names for setting in _read_settings(name)), *settings]


def _read_settings(rxfilename: str | Path) -> Iterable[Setting]:
    for number, line in enumerate(read_text(rxfilename).splitlines(), 1):
        if text := line.partition("#")[0].strip():
            setting = Setting.parse(text, f"{input_name(rxfilename)}:{number}")
            if not text.startswith("--"):
                raise ConfigError(f"{setting.place}: expected --option=value, found {text[:60]!r}")
            if setting.name == "config":
                raise ConfigError(f"{setting.place}: one --config file cannot name another")
            yield setting


def _to_module(text: str) -> str | Path:
    return to_path(text) if text.endswith(".py") or os.sep in text or not text else text


def _import(module: str | Path) -> None:
    """Run a user's code, whose component classes register themselves."""
    try:
        if isinstance(module, str):
            importlib.import_module(module)
        else:
            _import_file(module.resolve())
    except Exception as cause:
        kind = "" if isinstance(cause, NnetError) else f"{type(cause).__name__}: "
        raise ConfigError(f"--import={module}: {kind}{cause} (--verbose=1 shows where)") from cause


def _import_file(path: Path) -> None:
    from importlib.machinery import SourceFileLoader
    from types import ModuleType

    name = f"<{path}>"  # it cannot shadow a real module
    if name not in sys.modules:
        code = SourceFileLoader(name, str(path)).source_to_code(path.read_bytes(), str(path))
        sys.modules[name] = module = ModuleType(name)
        module.__file__ = str(path)
        sys.path.append(str(path.parent))  # so that it can import its neighbours
        exec(code, module.__dict__)
