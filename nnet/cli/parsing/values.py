"""Reading the value of a flag. A converter takes the text, and raises ValueError with what it expected."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nnet.formats.tables.specifiers import TABLE_PREFIX
from nnet.formats.text.settings import QUOTES, Setting
from nnet.scalars import to_flag, to_float, to_int
from nnet.system import command_in_folder

Convert = Callable[[str], Any]

_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")


def converter_for(example: object) -> Convert:
    """How to read values of the example's type."""
    by_type: dict[type, Convert] = {bool: to_flag, int: to_int, float: to_float}
    return by_type.get(type(example), str)


def to_path(text: str) -> Path:
    """A plain file or folder."""
    if not text:
        raise ValueError("expected a path")
    if text.endswith("|"):
        raise ValueError("expected a path, not a command; give each option a line of its own")
    return Path(text)


def to_path_or_none(text: str) -> Path | None:
    return to_path(text) if text else None


def to_input(text: str) -> str:
    """A file in Kaldi's extended sense, which may be `-` or `command |`."""
    return text


def to_table(text: str) -> str:
    """A table to read. A bare file name is an scp file if it ends in .scp, and otherwise an archive."""
    if not text or TABLE_PREFIX.match(text):
        return text
    return f"scp:{text}" if text.endswith(".scp") else f"ark:{text}"


def to_module(text: str) -> str | Path:
    """A Python file, or the name of a module."""
    return text if _is_module_name(text) else to_path(text)


def hash_is_in_file_name(setting: Setting, convert: Convert) -> bool:
    """Whether the `#` that touches a value belongs to a file's name, as in `--out=exp/run#2`.

    For a file to read, the disk shows which was meant: `--model=final.mdl#old` has a comment if only final.mdl exists.
    """
    text = setting.value or ""
    shorter = setting._replace(value=text.partition("#")[0].rstrip())
    if convert in (to_input, to_table) or (convert is to_module and not _is_module_name(shorter.value or "")):
        return text.endswith("|") or _is_there(setting, convert) or not _is_there(shorter, convert)
    return convert in (to_path, to_path_or_none)


def _is_there(setting: Setting, convert: Convert) -> bool:
    try:
        name = text_to_convert(setting, convert)
    except ValueError:  # an unknown variable
        return False
    if prefix := TABLE_PREFIX.match(name):
        name = name[prefix.end() :]
    return name == "-" or os.path.isfile(name)


def text_to_convert(setting: Setting, convert: Convert) -> str:
    """The value of a setting, with any file name in it made fit to open from the working directory."""
    text = setting.value or ""
    if convert is to_table:
        prefix = match[0] if (match := TABLE_PREFIX.match(text)) else ""
        return prefix + _input_name(text.removeprefix(prefix), setting)
    if convert is to_input:
        return _input_name(text, setting)
    if convert in (to_path, to_path_or_none) or (convert is to_module and not _is_module_name(text)):
        return _file_name(text, setting)
    return text


def _is_module_name(text: str) -> bool:
    return bool(text) and not text.endswith(".py") and not os.path.dirname(text)


def _input_name(name: str, setting: Setting) -> str:
    if setting.place:
        name = _unquoted(name)
    if name.endswith("|") and setting.folder:
        return command_in_folder(name, os.path.abspath(setting.folder))
    if name.endswith("|") or name == "-":
        return name
    return _file_name(name, setting)


def _file_name(name: str, setting: Setting) -> str:
    if not name:
        return name
    folder = setting.folder or ""
    if setting.place and not os.path.lexists(os.path.join(folder, name)):
        name = _as_a_shell_reads(name)
    return os.path.join(folder, os.path.expanduser(name))  # a shell leaves the ~ of `--out=~/exp` alone


def _unquoted(name: str) -> str:
    """The name in `ark:"my feats.ark"`."""
    is_quoted = len(name) > 1 and name[0] in QUOTES and name.find(QUOTES[name[0]], 1) == len(name) - 1
    return name[1:-1] if is_quoted else name


def _as_a_shell_reads(name: str) -> str:
    r"""A file name that is written like `$HOME/exp`, `exp/"my run"` or `exp/my\ run`."""
    for variable in _VARIABLE.findall(name):
        if variable not in os.environ:
            raise ValueError(f"the environment has no variable {variable}")
    parts = [_unquoted(part) for part in name.replace("\\ ", " ").split(os.sep)]
    return os.path.expandvars(os.sep.join(parts))
