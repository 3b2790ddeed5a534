"""Kaldi's style of command line, on argparse.

Flags are `--name=value`, and may stand before or after the arguments, or in a file. A bare boolean flag is true.
argparse gets the flags one at a time, so that an error can name the line that holds it.
"""

from __future__ import annotations

import argparse
import logging
import shlex
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import nnet
from nnet.cli.parsing.conf import read_config_file
from nnet.cli.parsing.imports import import_all
from nnet.cli.parsing.kaldi_flags import CACHE_FLAGS, COMPUTATION_FLAGS, CUDA_FLAGS
from nnet.cli.parsing.origins import note_origin
from nnet.cli.parsing.values import (
    at_least,
    one_of,
    text_to_convert,
    to_input,
    to_module,
    to_path,
    to_table,
    without_comment,
)
from nnet.errors import ConfigError, located, suggest
from nnet.formats.text.quoting import name_lookalikes
from nnet.formats.text.settings import Convert, Setting, converter_for
from nnet.options import Options
from nnet.progress import write_line
from nnet.scalars import to_flag as boolean
from nnet.scalars import to_float, to_int

# What a program needs to declare its command line.
__all__ = [
    "CACHE_FLAGS",
    "COMPUTATION_FLAGS",
    "CUDA_FLAGS",
    "Convert",
    "Flags",
    "Setting",
    "at_least",
    "boolean",
    "keywords",
    "one_of",
    "split",
    "to_input",
    "to_path",
    "to_table",
]

_METAVARS: dict[object, str] = {
    boolean: "BOOL",
    to_int: "N",
    to_float: "X",
    to_path: "PATH",
    to_input: "FILE",
    to_table: "TABLE",
}


_CONVERTERS: dict[str, Convert] = {
    "bool": boolean,
    "int": to_int,
    "float": to_float,
    "str": str,
    "Path": to_path,
    "InputName": to_input,
    "TableName": to_table,
}


def keywords(args: argparse.Namespace, *classes: type[Options]) -> dict[str, Any]:
    """The options of these classes that the user set, as keywords for the function that does the program's job."""
    given = (declared for options in classes for declared in options.declared().values() if declared.flag in args.given)
    return {declared.name: getattr(args, declared.flag.replace("-", "_").replace(".", "_")) for declared in given}


def split(argv: Sequence[str]) -> tuple[list[Setting], list[str]]:
    """The flags and the arguments of a command line. Everything after `--` is an argument."""
    end = argv.index("--") if "--" in argv else len(argv)
    words = ["--help" if word == "-h" else word for word in argv[:end]]
    settings = [Setting.parse(word) for word in words if word.startswith("--")]
    arguments = [word for word in words if not word.startswith("--")]
    return settings, [*arguments, *argv[end + 1 :]]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = message.replace(": -- ", ": ", 1)  # `parse` put that `--` there, not the user
        raise ConfigError(f"{name_lookalikes(message)}; {self.format_usage().strip()}")


class _KaldiHelp(argparse.RawDescriptionHelpFormatter):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=38, width=120)  # so that nearly every flag takes one line

    def _format_action_invocation(self, action: argparse.Action) -> str:
        """`--name=VALUE`, for `--name VALUE` would not work."""
        return super()._format_action_invocation(action).replace(" ", "=")


class Flags:
    """The command line of one program. `parse` gives a namespace, with underscores for hyphens and dots."""

    def __init__(self, program: str, description: str | None) -> None:
        self._program, self._description = program, description
        self._argument_parser = _Parser(program, "%(prog)s [options]", add_help=False)
        self._option_parser = _Parser(program, add_help=False)
        self._group = self._option_parser.add_argument_group("options")
        self._groups = {"options": self._group}
        self._options: dict[str, tuple[Convert, str]] = {}  # the converter and the metavar of each
        self._defaults: dict[str, object] = {}
        self._ignored: set[str] = set()

    def argument(self, name: str, help: str, count: str | None = None) -> None:
        """`count` is "?" for an optional argument, "+" for one or more, and "*" for any number."""
        parser, shown = self._argument_parser, f"<{name}>"
        parser.add_argument(name.replace("-", "_"), metavar=shown, nargs=count, help=help.replace("%", "%%"))
        usage = {None: shown, "?": f"[{shown}]", "+": f"{shown}...", "*": f"[{shown}...]"}[count]
        parser.usage = f"{parser.usage} {usage}"

    def option(self, name: str, default: object, help: str, convert: Convert | None = None, metavar: str = "") -> None:
        """The default's type tells how to read a value, unless `convert` does. If it is a list, the flag may repeat.

        Give a file name `to_path`, `to_input` or `to_table`: then `~` works, and in a conf it is relative to the conf.
        """
        convert = convert or converter_for(default)
        metavar = metavar or _METAVARS.get(convert) or _METAVARS.get(converter_for(default), "VALUE")
        if default not in (None, "", []):
            help += f" (default: {str(default).lower() if isinstance(default, bool) else default})"
        action = self._group.add_argument(
            f"--{name}",
            action="append" if isinstance(default, list) else "store",
            dest=name.replace("-", "_").replace(".", "_"),
            default=argparse.SUPPRESS,  # argparse would convert a default that is a string
            type=_refusing(convert),
            metavar=metavar,
            help=help.replace("%", "%%"),
        )
        self._options[name] = convert, metavar
        self._defaults[action.dest] = default

    def options(self, *classes: type[Options]) -> None:
        """Add a flag for each option of these classes. `keywords` then gives the values."""
        for options in classes:
            self.ignore(*options.IGNORED_FLAGS)
            for declared in options.declared().values():
                default = list(declared.default) if declared.repeats else declared.default
                convert = one_of(*declared.choices) if declared.choices else _CONVERTERS[declared.kind]
                with self.group(declared.group or self._group.title or ""):
                    self.option(declared.flag, default, declared.help, convert)

    @contextmanager
    def group(self, title: str) -> Iterator[None]:
        """--help lists the options that are added inside under this title, which may have been used before."""
        if title not in self._groups:
            self._groups[title] = self._option_parser.add_argument_group(title)
        outer, self._group = self._group, self._groups[title]
        yield
        self._group = outer

    def ignore(self, *names: str) -> None:
        """Accept flags of Kaldi's that have no meaning here. An option of the same name comes first."""
        self._ignored.update(names)

    def table_options(self) -> None:
        """Pass `args.allow_pipes` to tables. It is None unless given, which leaves the choice to the environment."""
        self.option("allow-pipes", None, "run commands found in scp files; so does NNET_ALLOW_PIPES=1", boolean)

    def parse(self, argv: Sequence[str], conf: Iterable[Setting] = ()) -> argparse.Namespace:
        """`--config` files override `conf`, and the command line both. `args.given` has the names that were set."""
        if "config" not in self._options:
            self._add_standard_options()
        typed, arguments = split(argv)
        self._answer_help_and_version(typed)
        args = argparse.Namespace(given=set(), **self._defaults)
        self._apply_all(list(conf), args)
        self._apply_all(typed, args)
        if "--" not in argv:
            self._refuse_flags_among(arguments)
        self._argument_parser.parse_args(["--", *arguments] if arguments else [], args)
        self._obey_standard_options(args, argv)
        return args

    def format_help(self) -> str:
        return argparse.ArgumentParser(
            self._program,
            self._argument_parser.usage,
            self._description,
            self._list_ignored(),
            parents=[self._argument_parser, self._option_parser],
            formatter_class=_KaldiHelp,
            add_help=False,
        ).format_help()

    def _list_ignored(self) -> str | None:
        names = {f"{name.partition('.')[0]}.*" if "." in name else name for name in self._ignored - set(self._options)}
        if not names:
            return None
        lines = textwrap.wrap(" ".join(f"--{name}" for name in sorted(names)), 76, break_on_hyphens=False)
        return "\n  ".join(["Kaldi's flags that have no meaning here, and are accepted and ignored:", *lines])

    def _add_standard_options(self) -> None:
        with self.group("standard options"):
            self.option("config", [], "a file of flags, which the command line overrides", to_input)
            self.option("import", [], "a Python file or module with your components or objectives", to_module, "FILE")
            self.option("print-args", False, "print the command line to standard error")
            self.option("verbose", 0, "1 logs more; -1 logs only warnings and errors")
            self._group.add_argument("--version", action="version", help="print the version and exit")
            self._group.add_argument("--help", action="help", help="print this and exit")

    def _answer_help_and_version(self, typed: list[Setting]) -> None:
        names = {setting.name for setting in typed}
        if "help" in names:
            print(self.format_help(), end="")
            raise SystemExit(0)
        if "version" in names:
            print(f"{self._program} {nnet.__version__}")
            raise SystemExit(0)

    def _apply_all(self, settings: list[Setting], args: argparse.Namespace) -> None:
        """First come the contents of any `--config` files among the settings."""
        settings = list(self._without_comments(settings))
        for config in settings:
            if config.name == "config" and config.value:
                self._apply(config, args)
                self._apply_all(read_config_file(args.config[-1]), args)
        for setting in settings:
            if setting.name != "config" or not setting.value:
                self._apply(setting, args)

    def _without_comments(self, settings: list[Setting]) -> Iterator[Setting]:
        """Only an option's type tells whether a `#` in its value starts a comment, which then takes the whole line."""
        ended_line = None
        for setting in settings:
            if setting.place != ended_line:
                convert = self._options[setting.name][0] if setting.name in self._options else str
                kept = without_comment(setting, convert)
                if kept != setting:
                    ended_line = setting.place
                yield kept

    def _apply(self, setting: Setting, args: argparse.Namespace) -> None:
        with located(setting.place):
            if setting.name in self._options:
                self._set_option(setting, args)
            elif setting.name not in self._ignored:
                raise self._unknown(setting.name)

    def _set_option(self, setting: Setting, args: argparse.Namespace) -> None:
        name = setting.name
        convert, metavar = self._options[name]
        if setting.value is None and convert is boolean:
            setting = setting._replace(value="true")
        try:
            text = text_to_convert(setting, convert)
            if setting.value is None or text == "--":  # argparse would drop a `--`
                raise ConfigError(f"--{name} needs a value, as in --{name}={metavar}")
            self._option_parser.parse_args([f"--{name}={text}"], args)
        except (ValueError, _RefusedValue) as cause:
            raise ConfigError(name_lookalikes(f"--{name}={setting.value}: {cause}")) from None
        args.given.add(name)
        note_origin(name, setting.place)

    def _unknown(self, name: str) -> ConfigError:
        flag, first_word = name_lookalikes(f"--{name}"), name.partition(" ")[0]
        if first_word in self._options:
            return ConfigError(f"{flag}: expected '=' between --{first_word} and its value")
        hint = suggest(name, [*self._options, *self._ignored]).replace("'", "'--", 1)
        return ConfigError(f"unknown option {flag}{hint or f'; see {self._program} --help'}")

    def _refuse_flags_among(self, arguments: list[str]) -> None:
        """Such as `-binary=false`, or `--binary=false` after a word processor has made its hyphens a dash."""
        for word in arguments:
            rest = word.lstrip("-\u2010\u2011\u2013\u2014\u2212")
            if rest != word and Setting.parse(rest).name in self._options:
                raise ConfigError(f"unknown option {name_lookalikes(word)}; did you mean '--{rest}'?")

    def _obey_standard_options(self, args: argparse.Namespace, argv: Sequence[str]) -> None:
        logging.getLogger("nnet").setLevel(_log_level(args.verbose))
        if args.print_args:
            write_line(shlex.join([self._program, *argv]))
        import_all(getattr(args, "import"))


class _RefusedValue(Exception):
    """It gets past argparse, which would replace the reason of a ValueError by "invalid value"."""


def _refusing(convert: Convert) -> Convert:
    def checked(text: str) -> object:
        try:
            return convert(text)
        except ValueError as cause:
            raise _RefusedValue(cause) from None

    return checked


def _log_level(verbose: int) -> int:
    if verbose == 0:
        return logging.INFO
    return logging.DEBUG if verbose > 0 else logging.WARNING
