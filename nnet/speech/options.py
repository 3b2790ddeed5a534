"""Sets of options that go by Kaldi's flag names, and the `--name=value` files that hold them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from nnet.errors import ConfigError, located, suggest
from nnet.formats.config import to_bool, to_float, to_int
from nnet.formats.files import read_text
from nnet.scalars import convert_fields

T = TypeVar("T")


def option(default: T, help: str, low: float = -math.inf, high: float = math.inf) -> T:
    """A field of `FlagSet`. A number must be from `low` to `high`."""
    return field(default=default, metadata={"help": help, "low": low, "high": high})


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


class ConfValue(NamedTuple):
    text: str
    place: str  # "file:line"

    def converted(self, name: str, kind: type[T]) -> T:
        converters: dict[type, Callable[[str], Any]] = {bool: _to_bool, int: to_int, float: to_float, str: str}
        try:
            return converters[kind](self.text)
        except ValueError as cause:
            raise ConfigError(f"{self.place}: {flag_name(name)}={self.text}: {cause}") from None


def _to_bool(text: str) -> bool:
    """A bare flag is true."""
    return to_bool({"": "true", "1": "true", "0": "false"}.get(text, text))


def read_conf(path: str | Path) -> dict[str, ConfValue]:
    """The settings of a file such as mfcc.conf, by name with underscores."""
    settings = {}
    for number, line in enumerate(read_text(Path(path)).splitlines(), 1):
        text = line.partition("#")[0].strip()
        if text and not text.startswith("--"):
            raise ConfigError(f"{path}:{number}: expected --option=value, found {text[:60]!r}")
        if text:
            name, _, value = text.removeprefix("--").partition("=")
            settings[name.strip().lower().replace("-", "_")] = ConfValue(value.strip().strip("\"'"), f"{path}:{number}")
    return settings


@dataclass(frozen=True)
class FlagSet:
    """A dataclass of `option` fields, which are checked when it is made."""

    IGNORED = frozenset({"print_args", "verbose"})  # flags of Kaldi's that a file may hold, and that change nothing

    def __post_init__(self) -> None:
        convert_fields(self)
        for entry in fields(self):
            value, low, high = getattr(self, entry.name), entry.metadata["low"], entry.metadata["high"]
            if isinstance(entry.default, str):
                if not isinstance(value, str):
                    raise ConfigError(f"{flag_name(entry.name)} must be a string, not {value!r}")
            elif not (math.isfinite(value) and low <= value <= high):
                raise ConfigError(f"{flag_name(entry.name)} must be {_range(low, high)}, not {value:g}")

    @classmethod
    def names(cls) -> list[str]:
        return [entry.name for entry in fields(cls)]

    @classmethod
    def from_conf(cls, path: str | Path | None, overrides: Mapping[str, Any] | None = None) -> Self:
        """From a file, if there is one. Those of `overrides` that are options of this class come before it."""
        with located(str(path or "")):
            return cls.from_settings(read_conf(path) if path else {}, overrides)

    @classmethod
    def from_settings(cls, settings: Mapping[str, ConfValue], overrides: Mapping[str, Any] | None = None) -> Self:
        kinds = {entry.name: type(entry.default) for entry in fields(cls)}
        values: dict[str, Any] = {}
        for name, value in settings.items():
            if name in kinds:
                values[name] = value.converted(name, kinds[name])
            elif name not in cls.IGNORED:
                hint = suggest(flag_name(name), map(flag_name, kinds))
                raise ConfigError(f"{value.place}: unknown option {flag_name(name)}{hint}")
        values.update({name: value for name, value in (overrides or {}).items() if name in kinds})
        return cls(**values)

    def as_conf(self) -> str:
        """A line for each option that is not at its default."""
        changed = (entry.name for entry in fields(self) if getattr(self, entry.name) != entry.default)
        return "".join(f"{flag_name(name)}={str(getattr(self, name)).lower()}\n" for name in changed)


def _range(low: float, high: float) -> str:
    if high < math.inf:
        return f"from {low:g} to {high:g}"
    return f"at least {low:g}" if low > -math.inf else "finite"
