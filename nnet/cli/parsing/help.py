"""A program's arguments and flags as they were declared, and the text of its --help."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from nnet.cli.parsing.values import Convert
from nnet.options import as_text

_WIDTH = 120
_INDENT = " " * 38  # of the explanations; nearly every flag fits before it


class Argument(NamedTuple):
    name: str
    help: str
    repeat: str | None  # None for exactly one word; otherwise "?", "+" or "*", as in a regular expression

    @property
    def fewest(self) -> int:
        return 1 if self.repeat in (None, "+") else 0


class Flag(NamedTuple):
    name: str
    default: object
    help: str
    convert: Convert
    metavar: str
    group: str


def usage(program: str, arguments: Sequence[Argument]) -> str:
    forms = {None: "<{}>", "?": "[<{}>]", "+": "<{}>...", "*": "[<{}>...]"}
    return " ".join([f"usage: {program} [options]", *(forms[each.repeat].format(each.name) for each in arguments)])


def format_help(
    program: str, description: str, arguments: Sequence[Argument], flags: Iterable[Flag], ignored: Collection[str]
) -> str:
    groups = {"arguments": [_entry(f"<{each.name}>", each.help) for each in arguments], "options": []}
    for flag in flags:
        default = "" if flag.default in (None, "", []) else f" (default: {as_text(flag.default)})"
        groups.setdefault(flag.group, []).append(_entry(f"--{flag.name}={flag.metavar}", flag.help + default))
    groups["standard options"] = [
        *groups.pop("standard options"),
        _entry("--version", "print the version and exit"),
        _entry("--help", "print this and exit"),
    ]
    groups["Kaldi's flags that have no meaning here, and are accepted and ignored"] = _listed(ignored)
    sections = ["\n".join([f"{title}:", *lines]) for title, lines in groups.items() if lines]
    return "\n\n".join([usage(program, arguments), description.strip(), *sections]) + "\n"


def _entry(name: str, help: str) -> str:
    start = f"  {name}  ".ljust(len(_INDENT))
    return textwrap.fill(help, _WIDTH, initial_indent=start, subsequent_indent=_INDENT, break_on_hyphens=False)


def _listed(names: Collection[str]) -> list[str]:
    """A family such as `--optimization.*` is listed once."""
    families = {f"--{name.partition('.')[0]}.*" if "." in name else f"--{name}" for name in names}
    return [f"  {line}" for line in textwrap.wrap(" ".join(sorted(families)), 76, break_on_hyphens=False)]
