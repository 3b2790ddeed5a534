"""Table specifiers: `ark,s,cs:feats.ark`, `scp:feats.scp`, `ark,scp:out.ark,out.scp`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from nnet.errors import ConfigError
from nnet.formats.io.kinds import audio_error, names_audio
from nnet.formats.text.quoting import name_lookalikes, shown

TABLE_PREFIX = re.compile(r"(\w{1,3},)*(ark|scp)(,\w{1,3})*:")  # how a specifier starts, unlike a file's name

_READ_OPTIONS = ("b", "t", "o", "no", "p", "np", "s", "ns", "cs", "ncs", "bg")
_WRITE_OPTIONS = ("b", "t", "f", "nf", "p")
_CANCELS = {"b": "t", "no": "o", "np": "p", "ns": "s", "ncs": "cs", "nf": "f"}


class Specifier(NamedTuple):
    archive: str | Path  # "" if there is none
    script: str
    options: frozenset[str]


def parse_rspecifier(text: str | Path) -> Specifier:
    return _parse(text, _READ_OPTIONS, (["ark"], ["scp"]))


def parse_wspecifier(text: str | Path) -> Specifier:
    return _parse(text, _WRITE_OPTIONS, (["ark"], ["scp"], ["ark", "scp"]))


def _parse(text: str | Path, known: tuple[str, ...], forms: tuple[list[str], ...]) -> Specifier:
    if isinstance(text, Path):
        return Specifier(text, "", frozenset())
    prefix, colon, name = text.partition(":")
    words = prefix.replace(",", " ").split()
    form = [word for word in words if word in ("ark", "scp")]
    if not colon or not form:
        raise _not_a_specifier(text, reading=known is _READ_OPTIONS)
    if form not in forms:
        prefixes = [",".join(allowed) + ":" for allowed in forms]
        raise ConfigError(f"{text}: expected {' or '.join(prefixes)}")
    options: set[str] = set()
    for word in words:
        if word not in (*known, *form):
            raise ConfigError(f"{text}: unknown option {shown(word)}; the options are {', '.join(known)}")
        options.discard(_CANCELS.get(word, ""))
        options.add(word)
    names = name.split(",", len(form) - 1)
    if len(names) < len(form) or not all(map(str.strip, names)):
        raise ConfigError(f"{text}: expected {','.join(word.upper() + '_FILE' for word in form)} after the colon")
    files = dict(zip(form, names))
    return Specifier(files.get("ark", ""), files.get("scp", ""), frozenset(options))


def _not_a_specifier(text: str, reading: bool) -> ConfigError:
    if reading and names_audio(text):
        return ConfigError(str(audio_error(text)))
    name = name_lookalikes(text)
    guess = f"{'scp' if text.endswith('.scp') else 'ark'}:{name or 'FILE'}"
    return ConfigError(f"'{name}' is not a table specifier, which starts with ark: or scp:, as in '{guess}'")
