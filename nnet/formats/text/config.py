"""Kaldi's config lines: `first-token key=value key=value with spaces key='quoted'`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, overload

from nnet.errors import ConfigError, suggest
from nnet.formats.io.files import input_name, numbered_lines, read_text
from nnet.formats.text.quoting import name_lookalikes, shown
from nnet.scalars import to_int

T = TypeVar("T")
D = TypeVar("D")
Number = TypeVar("Number", int, float)

_REQUIRED = object()
_FIRST = re.compile(r"\s*+([^\s=]++)(?!=)")
_KEY = re.compile(r"\s*+([^\W\d][\w.-]*+)=")
_NEXT_KEY = re.compile(r"\s[^\s=]*+=")  # an unquoted value runs up to the next key


@dataclass
class ConfigLine:
    """One parsed line. The code that reads it calls `take` for each key that it knows; `finish` refuses the rest."""

    first: str = ""
    values: dict[str, str] = field(default_factory=dict)
    place: str = ""  # "file:line"
    text: str = ""
    folder: Path | None = None  # what file names in the line are relative to; None for the working directory
    # The keys that the reader has looked for, and those whose values it has taken.
    _asked: set[str] = field(default_factory=set, init=False, repr=False, compare=False)
    _used: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    @classmethod
    def parse(cls, text: str, place: str = "", folder: Path | None = None) -> ConfigLine:
        text = text.strip()
        first = _FIRST.match(text)
        line = cls(first[1] if first else "", {}, place, text, folder)
        position = first.end() if first else 0
        while position < len(text):
            if not (key := _KEY.match(text, position)):
                raise line.error(f"expected key=value, found {shown(text[position:].strip())}")
            value, position = line._value_at(key.end(), key[1])
            line.values.setdefault(key[1], value)  # of a repeated key, Kaldi keeps the first
        return line

    def _value_at(self, start: int, key: str) -> tuple[str, int]:
        """The value that starts at this position in the text, and the position after it."""
        text = self.text
        if text.startswith(("'", '"'), start):
            if (end := text.find(text[start], start + 1)) < 0:
                raise self.error(f"the value of {key} has no closing quote")
            return text[start + 1 : end], end + 1
        following = _NEXT_KEY.search(text, start)
        end = following.start() if following else len(text)
        return text[start:end].strip(), end

    def __contains__(self, key: str) -> bool:
        self._asked.add(key)
        return key in self.values

    @overload
    def take(self, key: str, convert: Callable[[str], T]) -> T: ...
    @overload
    def take(self, key: str, convert: Callable[[str], T], default: D) -> T | D: ...
    def take(self, key: str, convert: Callable[[str], object], default: object = _REQUIRED) -> object:
        """The converted value of `key`, which is required unless it has a default."""
        if key not in self:
            if default is _REQUIRED:
                hint = suggest(key, self.values.keys() - self._asked).replace("did you mean", "is it misspelt as")
                raise self.error(f"{key}= is required{hint}")
            return default
        self._used.add(key)
        try:
            return convert(self.values[key])
        except ValueError as cause:
            raise self.error(f"{key}={shown(self.values[key])[1:-1]}: {cause}") from None

    def finish(self) -> None:
        """Refuse any key that was not taken."""
        for key in self.values:
            if key in self._asked - self._used:
                raise self.error(f"'{key}' cannot be used with the other keys of this line")
            if key not in self._used:
                raise self.error(f"unknown key {shown(key)}{suggest(key, sorted(self._asked))}")

    def error(self, cause: str) -> ConfigError:
        cause = name_lookalikes(cause)
        return ConfigError(f"{self.place}: {cause}" if self.place else cause)


def within(convert: Callable[[str], Number], low: int, high: float = math.inf) -> Callable[[str], Number]:
    """A converter for `ConfigLine.take` that also refuses a number outside this range."""

    def checked(text: str) -> Number:
        if not low <= (value := convert(text)) <= high:
            bounds = f"a number from {low} to {high}" if high < math.inf else f"at least {low}"
            raise ValueError(f"expected {bounds}")
        return value

    return checked


def to_ints(text: str) -> list[int]:
    try:
        return [to_int(word) for word in re.split("[,:]", text) if word.strip()]
    except ValueError:
        raise ValueError("expected integers separated by commas") from None


def parse_config(text: str, name: str, folder: Path | None = None) -> list[ConfigLine]:
    """The parsed lines of a config, without its comments and blank lines."""
    lines = []
    for number, line in numbered_lines(text.removeprefix("\ufeff")):
        if content := line.partition("#")[0].strip():
            lines.append(ConfigLine.parse(content, f"{name}:{number}", folder))
    return lines


def read_config(rxfilename: str | Path, folder: Path | None = None) -> list[ConfigLine]:
    return parse_config(read_text(rxfilename), input_name(rxfilename), folder)
