"""The two kinds of file that hold options: a conf, which may also hold a network, and Kaldi's `--config` file."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from nnet.errors import ConfigError
from nnet.formats.io.files import input_name
from nnet.formats.text.config import ConfigLine, parse_config
from nnet.formats.text.settings import Setting, placed_lines, read_settings, settings_in_line

_GRANTS = ("import", "allow-pipes")


def read_conf(rxfilename: str) -> tuple[list[Setting], list[ConfigLine]]:
    """A conf's options, and its network lines. The paths in both are relative to the conf."""
    folder = Path(rxfilename).parent if os.path.isfile(rxfilename) else None
    settings: list[Setting] = []
    network_lines = []
    for place, line in placed_lines(rxfilename):
        if line.startswith("--"):
            settings += settings_in_line(line, place, folder)
            network_lines.append("")  # so that the lines after it keep their numbers
        else:
            network_lines.append(line)
    return settings, parse_config("\n".join(network_lines), input_name(rxfilename), folder)


def read_config_file(rxfilename: str, hash_is_in_file_name: Callable[[Setting], bool]) -> list[Setting]:
    """The options of a `--config` file. As in Kaldi, its paths are relative to the working directory."""
    settings = read_settings(rxfilename, hash_is_in_file_name)
    for setting in settings:
        if setting.name == "config":
            raise ConfigError(f"{setting.place}: one --config file cannot name another")
    return settings


def refuse_grants(settings: Iterable[Setting]) -> None:
    """For a file that may have come with a model: it must not run code or commands, or choose a file to write."""
    for setting in settings:
        if setting.name in _GRANTS or setting.name.startswith("write-") or "|" in (setting.value or ""):
            raise ConfigError(
                f"{setting.place}: this program's --config may be a downloaded model's, so it can hold no commands, "
                f"imports or outputs; if you trust this --{setting.name}, give it on the command line"
            )
