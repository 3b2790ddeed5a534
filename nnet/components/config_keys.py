"""The config keys of a component, as `help` lists them."""

from __future__ import annotations

from collections.abc import Iterable

from nnet.components.options import REQUIRED
from nnet.components.summary import as_printed


class ConfigKey:
    """A key of a config line, with its default. `about` explains a key whose default is no plain value."""

    def __init__(self, name: str, default: object, about: str) -> None:
        self.name = name
        self.default = default
        self.about = about

    def __set_name__(self, owner: type, attribute: str) -> None:
        self.name = attribute.strip("_").replace("_", "-")

    @property
    def is_required(self) -> bool:
        return self.default is REQUIRED and not self.about

    def help_line(self) -> str:
        if self.is_required:
            return f"{self.name:30} required"
        if self.default is REQUIRED:
            return f"{self.name:30} {self.about}"
        if callable(self.default):
            return f"{self.name:30} {self.about or 'by default it follows from the others'}"
        setting = f"{self.name}={as_printed(self.default)}"
        return f"{setting:30} {self.about}".rstrip()


def config_key(default: object = REQUIRED, about: str = "") -> ConfigKey:
    """Declare a key that only `initialize` reads: `_bias_stddev = config_key(1.0)` for `bias-stddev`.

    `options.number("bias-stddev")` then falls back on that default.
    """
    return ConfigKey("", default, about)


def keys_help(keys: Iterable[ConfigKey]) -> str:
    """The end of a component's docstring: a line for each key, with the required keys first."""
    lines = [f"    {key.help_line()}" for key in sorted(keys, key=lambda key: not key.is_required)]
    return "\n".join(["Config keys, with their defaults (as keywords, with underscores):", *lines])
