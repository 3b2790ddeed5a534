"""The two kinds of file that hold options: a conf, which may also hold a network, and Kaldi's `--config` file."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from nnet.cli.settings import Setting, settings_in_line
from nnet.errors import ConfigError
from nnet.formats.config import ConfigLine, parse_config
from nnet.formats.files import input_name, read_text
from nnet.formats.quoting import shown


def read_conf(rxfilename: str) -> tuple[list[Setting], list[ConfigLine]]:
    """A conf's options, and its network lines. The paths in both are relative to the conf."""
    folder = Path(rxfilename).parent if os.path.isfile(rxfilename) else None
    settings: list[Setting] = []
    network_lines = []
    for place, line in _lines(rxfilename):
        if line.startswith("--"):
            settings += settings_in_line(line, place, folder)
            network_lines.append("")  # so that the lines after it keep their numbers
        else:
            network_lines.append(line)
    return settings, parse_config("\n".join(network_lines), input_name(rxfilename), folder)


def read_config_file(rxfilename: str) -> list[Setting]:
    """The options of a `--config` file. As in Kaldi, its paths are relative to the working directory."""
    settings: list[Setting] = []
    for place, line in _lines(rxfilename):
        if line.startswith("--"):
            settings += settings_in_line(line, place)
        elif line and not line.startswith("#"):
            raise ConfigError(f"{place}: expected --option=value, found {shown(line)}")
    for setting in settings:
        if setting.name == "config":
            raise ConfigError(f"{setting.place}: one --config file cannot name another")
    return settings


def _lines(rxfilename: str) -> Iterator[tuple[str, str]]:
    """Each line, after its place."""
    for number, line in enumerate(re.split(r"\r\n?|\n", read_text(rxfilename)), 1):
        yield f"{input_name(rxfilename)}:{number}", line.strip()
