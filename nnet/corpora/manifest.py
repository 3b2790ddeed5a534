"""The rows of a CSV or TSV manifest, as spreadsheets and other toolkits save them."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path

from nnet.corpora.problems import Problems
from nnet.errors import ConfigError, FormatError
from nnet.formats.io.files import numbered_lines, read_text
from nnet.scalars import to_float
from nnet.speech.audio.recordings import SUFFIXES

_MOST_TITLE_LINES = 20  # above the header, such as a title, or Excel's `sep=;`

# What a manifest's header may call each column, the preferred name first.
_COLUMNS = {
    "audio": ("audio", "path", "wav", "file", "filename", "file_name", "wav_filename", "audio_filepath", "audio_path"),
    "text": ("text", "transcript", "transcription", "sentence", "wrd", "words"),
    "id": ("id", "key", "utterance", "utt_id"),
    "speaker": ("speaker", "speaker_id", "spk_id", "client_id"),
    "start": ("start",),
    "end": ("end",),
}


def manifest_rows(path: Path, problems: Problems) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place, and its cells by the names of _COLUMNS."""
    if path.suffix.lower() in SUFFIXES:
        raise ConfigError(f"{path}: this is one audio file; give its folder, with the transcript in {path.stem}.txt")
    text = _without_titles(read_text(path))
    first_line = next((line for line in text.splitlines() if line.strip(",;|\t ")), "")
    delimiter = _delimiter_of(first_line)
    rows = _split_rows(text, delimiter, path)
    if not rows:
        return
    columns = _header(rows[0][1])
    if _is_header(rows[0][1]):
        width = len(rows.pop(0)[1])
    elif Path(rows[0][1][0]).suffix.lower() in SUFFIXES:
        columns, width = {"audio": 0, "text": 1}, 2
    else:
        raise FormatError(
            f"{rows[0][0]}: expected a header with the columns 'audio' and 'text', or an audio file and its "
            f"transcript; found {first_line[:80]!r}"
        )
    for place, cells in rows:
        if any(cells[width:]):
            advice = f"put text that holds {delimiter!r} in double quotes"
            if delimiter == "\t":
                advice = "a cell cannot hold a tab"
            problems.add(f"{place}: expected {width} cells, found {len(cells)}; {advice}", "cells")
        else:
            cells += [""] * (width - len(cells))
            row = {name: cells[number] for name, number in columns.items()}
            if delimiter == ";":  # a spreadsheet divides cells so where the comma is the decimal mark
                row |= {name: row[name].replace(",", ".") for name in ("start", "end") if name in row}
            yield place, row


def _without_titles(text: str) -> str:
    """The lines above a header are made blank, so the rest keep their numbers. One that names audio is no title."""
    lines = [line for _, line in numbered_lines(text)]
    for number, line in enumerate(lines[: _MOST_TITLE_LINES + 1]):
        cells = [cell.strip(' "') for cell in line.split(_delimiter_of(line))]
        if _is_header(cells):
            return "\n" * number + "\n".join(lines[number:])
        if any(cell.lower().endswith(SUFFIXES) for cell in cells):
            break
    return text


def _delimiter_of(line: str) -> str:
    return "\t" if "\t" in line.strip() else next(iter(re.findall("[,;|]", line)), ",")


def _is_header(cells: list[str]) -> bool:
    return {"audio", "text"} <= _header(cells).keys()


def _split_rows(text: str, delimiter: str, path: Path) -> list[tuple[str, list[str]]]:
    """Those that are not blank. Between tabs a quotation mark is plain text, and often unmatched."""
    quote = None if delimiter == "\t" else '"'
    lines = io.StringIO(re.sub(r'" +(?=[,;|\r\n]|$)', '"', text), newline=None)  # csv refuses a space after a quote
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True)
    rows = []
    try:
        for row in reader:
            if any(cells := [cell.strip().strip('"') for cell in row]):
                rows.append((f"{path}: line {reader.line_num}", cells))
    except csv.Error as cause:
        raise FormatError(f"{path}: line {reader.line_num}: {cause}; check the quotation marks") from None
    return rows


def _header(cells: list[str]) -> dict[str, int]:
    titles = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
    columns = {}
    for column, names in _COLUMNS.items():
        if known := [name for name in names if name in titles]:
            columns[column] = titles.index(known[0])
    return columns


def seconds_in(row: dict[str, str], column: str, place: str) -> float | None:
    if not row.get(column):
        return None
    try:
        if (seconds := to_float(row[column])) < 0:
            raise ValueError("it is negative")
    except ValueError as cause:
        raise FormatError(f"{place}: the {column} must be in seconds, and is '{row[column]}': {cause}") from None
    return seconds
