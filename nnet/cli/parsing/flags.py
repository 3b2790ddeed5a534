"""Kaldi's style of command line.

Flags are `--name=value`, and may stand before or after the arguments, or in a file. A bare boolean flag is true.
Flags are applied one at a time, so that an error can name the line that holds the flag.
"""

from __future__ import annotations

import logging
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import nnet
from nnet.cli.parsing.conf import read_config_file, refuse_grants
from nnet.cli.parsing.help import Argument, Flag, format_help, usage
from nnet.cli.parsing.imports import import_all
from nnet.cli.parsing.origins import note_origin
from nnet.cli.parsing.values import (
    Convert,
    converter_for,
    hash_is_in_file_name,
    text_to_convert,
    to_input,
    to_module,
    to_path,
    to_path_or_none,
    to_table,
)
from nnet.errors import ConfigError, located, suggest
from nnet.formats.text.quoting import name_lookalikes
from nnet.formats.text.settings import Setting, without_comments
from nnet.options import Options
from nnet.progress import write_line
from nnet.scalars import to_flag, to_float, to_int

__all__ = ["Arguments", "Flags", "attribute_of", "keywords", "split", "to_input", "to_path", "to_table"]

_METAVARS: dict[Convert, str] = {
    to_flag: "BOOL",
    to_int: "N",
    to_float: "X",
    to_path: "PATH",
    to_path_or_none: "PATH",
    to_input: "FILE",
    to_table: "TABLE",
}
# By an option's kind. These converters also mark a flag as one that may be bare, or that names a file.
_CONVERTERS: dict[str, Convert] = {
    "bool": to_flag,
    "Path": to_path,
    "Path | None": to_path_or_none,
    "InputName": to_input,
    "TableName": to_table,
}
_KIND_METAVARS = {"int": "N", "Seed": "N", "float": "X"}

# A program with one of these flags may be given a downloaded model's mfcc.conf or ivector_extractor.conf as --config.
_FRONT_END_FLAGS = ("sample-frequency", "ivector-period")
_DASHES = "-\u2010\u2011\u2013\u2014\u2212"


class Arguments(SimpleNamespace):
    """The value of each flag and argument, under the name that `attribute_of` gives."""

    given: set[str]  # the flags that the user set


def keywords(args: Arguments, *classes: type[Options]) -> dict[str, Any]:
    """The options of these classes that the user set, as keywords for the function that does the program's job."""
    given = (declared for options in classes for declared in options.declared().values() if declared.flag in args.given)
    return {declared.name: getattr(args, attribute_of(declared.flag)) for declared in given}


def attribute_of(flag: str) -> str:
    """The name under which `Flags.parse` gives a flag's value."""
    return flag.replace("-", "_").replace(".", "_")


def split(argv: Sequence[str]) -> tuple[list[Setting], list[str]]:
    """The flags and the arguments of a command line. Everything after `--` is an argument."""
    end = argv.index("--") if "--" in argv else len(argv)
    words = ["--help" if word == "-h" else word for word in argv[:end]]
    settings = [Setting.parse(word) for word in words if word.startswith("--")]
    arguments = [word for word in words if not word.startswith("--")]
    return settings, [*arguments, *argv[end + 1 :]]


class Flags:
    """The command line of one program."""

    def __init__(self, program: str, description: str | None) -> None:
        self._program, self._description = program, description or ""
        self._arguments: list[Argument] = []
        self._flags: dict[str, Flag] = {}
        self._ignored: set[str] = set()
        self._group = "options"

    def argument(self, name: str, help: str, count: str | None = None) -> None:
        """`count` is "?" for an optional argument, "+" for one or more, and "*" for any number."""
        self._arguments.append(Argument(name, help, count))

    def options(self, *classes: type[Options]) -> None:
        """Add a flag for each option of these classes, unless it is there already. `keywords` then gives the values."""
        for options in classes:
            self.ignore(*options.IGNORED_FLAGS)
            for declared in options.declared().values():
                if declared.flag not in self._flags:
                    default = list(declared.default) if declared.repeats else declared.default
                    kind = "Path | None" if declared.kind == "Path" and declared.optional else declared.kind
                    convert = _CONVERTERS.get(kind, declared.read)
                    metavar = "NAME" if declared.choices else _KIND_METAVARS.get(declared.kind, "")
                    with self.group(declared.group or self._group):
                        self.option(declared.flag, default, declared.help, convert, metavar)

    def option(self, name: str, default: object, help: str, convert: Convert | None = None, metavar: str = "") -> None:
        """Add a flag that is no Python keyword. If its default is a list, it may be given several times.

        The default's type tells how to read a value, unless `convert` does. Give a file name `to_path`, `to_input` or
        `to_table`: then `~` works, and in a conf the name is relative to the conf.
        """
        convert = convert or converter_for(default)
        metavar = metavar or _METAVARS.get(convert) or _METAVARS.get(converter_for(default), "VALUE")
        self._flags[name] = Flag(name, default, help, convert, metavar, self._group)

    @contextmanager
    def group(self, title: str) -> Iterator[None]:
        """--help lists the flags that are added inside under this title, which may have been used before."""
        outer, self._group = self._group, title
        yield
        self._group = outer

    def ignore(self, *names: str) -> None:
        """Accept flags of Kaldi's that have no meaning here. A declared flag of the same name keeps its meaning."""
        self._ignored.update(names)

    def table_options(self) -> None:
        """Pass `args.allow_pipes` to tables. It is None unless given, which leaves the choice to the environment."""
        self.option("allow-pipes", None, "run commands found in scp files; so does NNET_ALLOW_PIPES=1", to_flag)

    def parse(self, argv: Sequence[str], conf: Iterable[Setting] = ()) -> Arguments:
        """`--config` files override `conf`, and the command line overrides both."""
        self._add_standard_options()
        typed, words = split(argv)
        self._answer_help_and_version(typed)
        args = Arguments(given=set(), **{attribute_of(name): flag.default for name, flag in self._flags.items()})
        self._apply_all(without_comments(conf, self._hash_is_in_file_name), args)
        self._apply_all(typed, args)
        if "--" not in argv:
            self._refuse_flags_among(words)
        self._assign_arguments(words, args)
        self._obey_standard_options(args, argv)
        return args

    def format_help(self) -> str:
        self._add_standard_options()
        ignored = self._ignored - self._flags.keys()
        return format_help(self._program, self._description, self._arguments, self._flags.values(), ignored)

    def _add_standard_options(self) -> None:
        with self.group("standard options"):
            self.option("config", [], "a file of flags, which the command line overrides", to_input)
            self.option("import", [], "a Python file or module with your components or objectives", to_module, "FILE")
            self.option("print-args", False, "print the command line to standard error")
            self.option("verbose", 0, "1 logs more; -1 logs only warnings and errors")

    def _answer_help_and_version(self, typed: list[Setting]) -> None:
        names = {setting.name for setting in typed}
        if "help" in names:
            print(self.format_help(), end="")
            raise SystemExit(0)
        if "version" in names:
            print(f"{self._program} {nnet.__version__}")
            raise SystemExit(0)

    def _hash_is_in_file_name(self, setting: Setting) -> bool:
        return setting.name in self._flags and hash_is_in_file_name(setting, self._flags[setting.name].convert)

    def _apply_all(self, settings: list[Setting], args: Arguments) -> None:
        """The contents of any `--config` files are applied first, so that the other settings override them."""
        configs = [setting for setting in settings if setting.name == "config" and setting.value]
        for config in configs:
            self._apply(config, args)
            contents = read_config_file(args.config[-1], self._hash_is_in_file_name)
            if any(name in self._flags for name in _FRONT_END_FLAGS):
                refuse_grants(contents)
            self._apply_all(contents, args)
        for setting in settings:
            if setting not in configs:
                self._apply(setting, args)

    def _apply(self, setting: Setting, args: Arguments) -> None:
        with located(setting.place):
            if setting.name in self._flags:
                self._set(self._flags[setting.name], setting, args)
            elif setting.name not in self._ignored:
                raise self._unknown(setting.name)

    def _set(self, flag: Flag, setting: Setting, args: Arguments) -> None:
        if setting.value is None and flag.convert is to_flag:
            setting = setting._replace(value="true")
        if setting.value in (None, "--"):
            raise ConfigError(f"--{flag.name} needs a value, as in --{flag.name}={flag.metavar}")
        try:
            value = flag.convert(text_to_convert(setting, flag.convert))
        except ValueError as cause:
            raise ConfigError(name_lookalikes(f"--{flag.name}={setting.value}: {cause}")) from None
        attribute = attribute_of(flag.name)
        setattr(args, attribute, [*getattr(args, attribute), value] if isinstance(flag.default, list) else value)
        args.given.add(flag.name)
        note_origin(flag.name, setting.place)

    def _unknown(self, name: str) -> ConfigError:
        flag, first_word = name_lookalikes(f"--{name}"), name.partition(" ")[0]
        if first_word in self._flags:
            return ConfigError(f"{flag}: expected '=' between --{first_word} and its value")
        hint = suggest(name, [*self._flags, *self._ignored]).replace("'", "'--", 1)
        return ConfigError(f"unknown option {flag}{hint or f'; see {self._program} --help'}")

    def _refuse_flags_among(self, words: list[str]) -> None:
        """Refuse `-binary=false`, or `--binary=false` after a word processor has made its hyphens a dash."""
        for word in words:
            rest = word.lstrip(_DASHES)
            if rest != word and Setting.parse(rest).name in self._flags:
                raise ConfigError(f"unknown option {name_lookalikes(word)}; did you mean '--{rest}'?")

    def _assign_arguments(self, words: list[str], args: Arguments) -> None:
        """Each required argument takes a word. The spare words go to the first arguments that can take them."""
        required = [f"<{argument.name}>" for argument in self._arguments if argument.fewest]
        spare = len(words) - len(required)
        if spare < 0:
            raise self._misuse(f"the following arguments are required: {', '.join(required[len(words) :])}")
        for argument in self._arguments:
            extra = {None: 0, "?": min(spare, 1)}.get(argument.repeat, spare)
            taken, words = words[: argument.fewest + extra], words[argument.fewest + extra :]
            spare -= extra
            is_list = argument.repeat in ("+", "*")
            setattr(args, attribute_of(argument.name), taken if is_list else next(iter(taken), None))
        if words:
            raise self._misuse(f"unrecognized arguments: {' '.join(words)}")

    def _misuse(self, cause: str) -> ConfigError:
        return ConfigError(f"{name_lookalikes(cause)}; {usage(self._program, self._arguments)}")

    def _obey_standard_options(self, args: Arguments, argv: Sequence[str]) -> None:
        logging.getLogger("nnet").setLevel(_log_level(args.verbose))
        if args.print_args:
            write_line(shlex.join([self._program, *argv]))
        import_all(getattr(args, "import"))


def _log_level(verbose: int) -> int:
    if verbose == 0:
        return logging.INFO
    return logging.DEBUG if verbose > 0 else logging.WARNING
