"""Options that are written `--name=value`, and the files that hold them: confs, `--config` files, mfcc.conf.

Outside quotes, `#` starts a comment. The one exception is a `#` inside a file's name, as in `--out=exp/run#2`. Only a
program's flags know which values are file names, so a line is read in two steps: `settings_in_line` drops a comment
that a space sets apart, and `without_comments` drops one that touches a value.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nnet.errors import ConfigError, located, suggest
from nnet.formats.io.files import input_name, numbered_lines, read_text
from nnet.formats.text.quoting import name_lookalikes, shown
from nnet.options import Options

QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}  # the last two come from word processors

_STANDARD_FLAGS = ("print-args", "verbose")  # every Kaldi program takes these, so any file of flags may hold them

_QUOTATION = "|".join(f"(?<=[\\s=:/]){start}[^{end}]*{end}" for start, end in QUOTES.items())
_COMMENT = re.compile(rf"{_QUOTATION}|(?P<found>(?<![^\s|])#|#+\s+\S)")
_NEXT_OPTION = re.compile(rf"{_QUOTATION}|(?P<found>\s--[a-zA-Z])")


class Setting(NamedTuple):
    """One `--name=value`, and where it was written."""

    name: str
    value: str | None  # None for a bare flag
    place: str = ""  # "file:line", or nothing for the command line
    folder: Path | None = None  # what a path in it is relative to; None for the working directory
    quoted: bool = False  # whether a file had the value between quotes

    @classmethod
    def parse(cls, text: str, place: str = "", folder: Path | None = None) -> Setting:
        """As in Kaldi, `--Chunk_Size` is `--chunk-size`."""
        name, equals, value = text.strip().removeprefix("--").partition("=")
        return cls(name.strip().lower().replace("_", "-"), value.strip() if equals else None, place, folder)


def read_settings(
    rxfilename: str | Path, hash_is_in_file_name: Callable[[Setting], bool] = lambda setting: False
) -> list[Setting]:
    """A file that holds nothing but options and comments, as Kaldi's `--config` files and mfcc.conf do."""
    settings = []
    for place, line in placed_lines(rxfilename):
        if line.startswith("--"):
            settings += settings_in_line(line, place)
        elif line and not line.startswith("#"):
            raise ConfigError(f"{place}: expected --option=value, found {shown(line)}")
    return without_comments(settings, hash_is_in_file_name)


def without_comments(settings: Iterable[Setting], hash_is_in_file_name: Callable[[Setting], bool]) -> list[Setting]:
    """Drop each comment that touches a value, as in `--num-epochs=2#was 3`, with the rest of its line."""
    kept = []
    commented_line = None
    for setting in settings:
        if setting.place == commented_line:
            continue
        if setting.value and "#" in setting.value and not setting.quoted and not hash_is_in_file_name(setting):
            commented_line = setting.place
            setting = setting._replace(value=setting.value.partition("#")[0].rstrip())
        kept.append(setting)
    return kept


def keywords_of(settings: Iterable[Setting], *classes: type[Options]) -> dict[str, Any]:
    """The settings as checked keywords of these classes. Any other flag is refused, unless a class ignores it."""
    declared = {each.flag: each for options in reversed(classes) for each in options.declared().values()}
    ignored = {*_STANDARD_FLAGS, *(flag for options in classes for flag in options.IGNORED_FLAGS)}
    keywords: dict[str, Any] = {}
    for setting in settings:
        with located(setting.place):
            if option := declared.get(setting.name):
                if setting.value is None and option.kind != "bool":
                    raise ConfigError(f"--{option.flag} needs a value, as in --{option.flag}=VALUE")
                value = option.checked("true" if setting.value is None else setting.value)
                keywords[option.name] = keywords.get(option.name, ()) + value if option.repeats else value
            elif setting.name not in ignored:
                hint = suggest(setting.name, declared).replace("'", "'--", 1)
                raise ConfigError(f"unknown option {name_lookalikes('--' + setting.name)}{hint}")
    return keywords


def placed_lines(rxfilename: str | Path) -> Iterator[tuple[str, str]]:
    """Each line, stripped, after its place."""
    for number, line in numbered_lines(read_text(rxfilename)):
        yield f"{input_name(rxfilename)}:{number}", line.strip()


def settings_in_line(line: str, place: str, folder: Path | None = None) -> list[Setting]:
    """The options in a line of a file. Unlike in a shell, a value with spaces needs no quotes."""
    text = line[: _find(_COMMENT, line)].strip()
    if "#" in text.partition("=")[0]:  # a comment that touches a bare flag
        text = text.partition("#")[0]
    text = re.sub(r"\s\\$", "", text).rstrip()  # what is left of a shell command that was pasted in
    settings = []
    while text:
        end = _end_of_option(text)
        settings.append(_without_quotes(Setting.parse(text[:end], place, folder)))
        text = text[end:].lstrip()
    return settings


def _find(pattern: re.Pattern[str], text: str) -> int:
    """Where the pattern first occurs outside quotes; the length of the text if it does not."""
    return next((match.start() for match in pattern.finditer(text) if match["found"]), len(text))


def _end_of_option(text: str) -> int:
    """An option runs up to the next, unless it is a command: `--feats=ark:apply-cmvn --norm-vars ... |`."""
    next_option = _find(_NEXT_OPTION, text)
    if "=" not in text[:next_option]:
        return next_option
    command_to_read = re.match(r"(.*\|)(\s+--[^|]*)?$", text)
    return command_to_read.end(1) if command_to_read else next_option


def _without_quotes(setting: Setting) -> Setting:
    value = setting.value
    if not value or value[0] not in QUOTES:
        return setting
    inside, closed, rest = value[1:].partition(QUOTES[value[0]])
    if not closed:
        raise ConfigError(f"{setting.place}: the value of --{setting.name} has no closing quote")
    if rest.endswith("|"):  # a command whose first word is quoted
        return setting
    if rest and not rest.startswith("#"):
        raise ConfigError(f"{setting.place}: the value of --{setting.name} goes on after its closing quote")
    return setting._replace(value=inside, quoted=True)
