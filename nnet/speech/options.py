"""Sets of options that go by Kaldi's flag names, and the `--name=value` files that hold them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from nnet.errors import ConfigError, located, suggest
from nnet.formats.text.settings import converter_for, read_settings
from nnet.scalars import convert_fields

T = TypeVar("T")


def option(default: T, help: str, low: float = -math.inf, high: float = math.inf, choices: Sequence[str] = ()) -> T:
    """A field of `FlagSet`. A number must be from `low` to `high`, and a string one of any `choices`."""
    return field(default=default, metadata={"help": help, "low": low, "high": high, "choices": choices})


def check_option(entry: Field[Any], value: Any) -> None:
    """Refuse what is wrong whatever the other options are."""
    flag = flag_name(entry.name)
    low, high, choices = entry.metadata["low"], entry.metadata["high"], entry.metadata["choices"]
    if not isinstance(entry.default, str):
        if not (math.isfinite(value) and low <= value <= high):
            raise ConfigError(f"{flag} must be {_range(low, high)}, not {value:g}")
    elif not isinstance(value, str):
        raise ConfigError(f"{flag} must be a string, not {value!r}")
    elif choices and value not in choices:
        raise ConfigError(f"{flag}={value}: expected one of {', '.join(choices)}")


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


class ConfValue(NamedTuple):
    text: str
    place: str  # "file:line"

    def converted(self, name: str, kind: type[T]) -> T:
        try:
            return converter_for(kind())(self.text)
        except ValueError as cause:
            raise ConfigError(f"{self.place}: {flag_name(name)}={self.text}: {cause}") from None


def read_option_file(path: str | Path) -> dict[str, ConfValue]:
    """The settings of a file such as mfcc.conf, by name with underscores. A bare flag is true."""
    values = {}
    commented_line = ""
    for setting in read_settings(Path(path)):
        if setting.place == commented_line:
            continue
        text = "true" if setting.value is None else setting.value
        if "#" in text and not setting.quoted:  # Kaldi reads these files too, and to it any `#` starts a comment
            text, commented_line = text.partition("#")[0].rstrip(), setting.place
        values[setting.name.replace("-", "_")] = ConfValue(text, setting.place)
    return values


@dataclass(frozen=True)
class FlagSet:
    """A dataclass of `option` fields, which are checked when it is made."""

    IGNORED = frozenset({"print_args", "verbose"})  # flags of Kaldi's that a file may hold, and that change nothing

    def __post_init__(self) -> None:
        convert_fields(self)
        for entry in fields(self):
            check_option(entry, getattr(self, entry.name))

    @classmethod
    def names(cls) -> list[str]:
        return [entry.name for entry in fields(cls)]

    @classmethod
    def from_conf(cls, path: str | Path | None, overrides: Mapping[str, Any] | None = None) -> Self:
        """From a file, if there is one. Those of `overrides` that are options of this class come before it."""
        with located(str(path or "")):
            return cls.from_settings(read_option_file(path) if path else {}, overrides)

    @classmethod
    def from_settings(cls, settings: Mapping[str, ConfValue], overrides: Mapping[str, Any] | None = None) -> Self:
        entries = {entry.name: entry for entry in fields(cls)}
        given = {name: value for name, value in (overrides or {}).items() if name in entries}
        values: dict[str, Any] = {}
        for name, value in settings.items():
            if name in given:
                continue
            if name in entries:
                values[name] = value.converted(name, type(entries[name].default))
                with located(value.place):
                    check_option(entries[name], values[name])
            elif name not in cls.IGNORED:
                hint = suggest(flag_name(name), map(flag_name, entries))
                raise ConfigError(f"{value.place}: unknown option {flag_name(name)}{hint}")
        return cls(**values, **given)

    def as_conf(self) -> str:
        """A line for each option that is not at its default."""
        changed = (entry.name for entry in fields(self) if getattr(self, entry.name) != entry.default)
        return "".join(f"{flag_name(name)}={str(getattr(self, name)).lower()}\n" for name in changed)


def _range(low: float, high: float) -> str:
    if high < math.inf:
        return f"from {low:g} to {high:g}"
    return f"at least {low:g}" if low > -math.inf else "finite"
