"""A JSON object on each line, as in NeMo's manifests and Hugging Face's metadata.jsonl; or one array of objects.

{"audio_filepath": "talk.wav", "offset": 12.5, "duration": 3.2, "text": "hello"}
"""

from __future__ import annotations

import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nnet.corpora.columns import has_audio_and_text, utterances_in
from nnet.corpora.problems import listed
from nnet.corpora.source import GivenUtterance, Source
from nnet.errors import FormatError
from nnet.formats.io.files import numbered_lines, open_input, read_text

SUFFIXES = (".json", ".jsonl", ".ndjson", ".manifest", ".json.gz", ".jsonl.gz")
_MOST_DEPTH = 10


def listings(source: Source) -> list[Path]:
    if source.is_folder:
        return [path for path in source.files if path.name == "metadata.jsonl"]
    return [source.path] if source.path.name.lower().endswith(SUFFIXES) else []


def read(listing: Path, source: Source) -> Iterator[GivenUtterance]:
    rows = [(place, _cells(each)) for place, each in objects_in(listing)]
    keys = list(dict.fromkeys(key for _, cells in rows for key in cells))
    if rows and not has_audio_and_text(keys):
        raise FormatError(f"{rows[0][0]}: expected the keys 'audio_filepath' and 'text', found {listed(keys)}")
    return utterances_in(
        keys, [(place, [cells.get(key, "") for key in keys]) for place, cells in rows], listing, source
    )


def _cells(values: dict[str, Any], prefix: str = "") -> dict[str, str]:
    """The strings and numbers. An inner one has a title such as `segment.start`, `audio.path` or `times.0`."""
    cells: dict[str, str] = {}
    for key, value in values.items():
        if isinstance(value, list) and len(value) == 2 and all(isinstance(each, int | float) for each in value):
            value = dict(enumerate(value))
        if isinstance(value, dict) and prefix.count(".") < _MOST_DEPTH:
            cells |= _cells(value, f"{prefix}{key}.")
        elif isinstance(value, str | int | float):
            cells[f"{prefix}{key}"] = str(value).strip()
    return cells


def objects_in(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object, with its place for messages."""
    text = _unzipped_text(path) if path.suffix.lower() == ".gz" else read_text(path)
    if text.lstrip().startswith("["):
        values = [(f"{path}: item {number}", each) for number, each in enumerate(_parsed(text, str(path)), 1)]
    else:
        lines = ((f"{path}: line {number}", line) for number, line in numbered_lines(text) if line.strip())
        values = [(place, _parsed(line, place)) for place, line in lines]
    for place, value in values:
        if not isinstance(value, dict):
            raise FormatError(f"{place}: expected a JSON object")
        yield place, value


def _unzipped_text(path: Path) -> str:
    try:
        with open_input(path) as file:
            return read_text(gzip.GzipFile(str(path), fileobj=file))
    except (EOFError, zlib.error) as cause:
        raise FormatError(f"{path}: it is truncated or damaged: {cause}") from None


def _parsed(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as cause:
        raise FormatError(f"{place}: expected a JSON object on each line, or an array of them: {cause}") from None
