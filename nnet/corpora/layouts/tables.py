"""A CSV or TSV manifest, as spreadsheets and toolkits save it: Common Voice's train.tsv, or a metadata.csv."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nnet.corpora.columns import has_audio_and_text, utterances_in
from nnet.corpora.source import GivenUtterance, Source, is_audio
from nnet.errors import FormatError
from nnet.formats.io.files import numbered_lines, read_text

if TYPE_CHECKING:
    import _csv

_DELIMITERS = "\t,;|"
_MOST_TITLE_LINES = 20  # above the header, such as a title, or Excel's `sep=;`


def listings(source: Source) -> list[Path]:
    return [path for path in source.files if not source.is_folder or path.name in ("metadata.csv", "metadata.tsv")]


def read(listing: Path, source: Source) -> Iterator[GivenUtterance]:
    lines = [line for _, line in numbered_lines(read_text(listing))]
    if not any(line.strip(_DELIMITERS + " ") for line in lines):
        return iter(())
    first, delimiter, header = _table_start(lines, listing)
    titles, rows = header or ["audio", "text"], []
    skipped = first + bool(header)
    reader = _reader("\n".join(lines[skipped:]), delimiter, strict=True)
    try:
        for cells in map(_stripped, reader):
            place = f"{listing}: line {skipped + reader.line_num}"
            if any(cells[len(titles) :]):
                advice = _advice(delimiter, bool(header))
                source.problems.add(f"{place}: expected {len(titles)} cells, found {len(cells)}; {advice}", "cells")
            elif any(cells):
                rows.append((place, cells + [""] * (len(titles) - len(cells))))
    except csv.Error as cause:
        raise FormatError(f"{listing}: line {skipped + reader.line_num}: {cause}; check the quotation marks") from None
    # A spreadsheet divides cells by semicolons where the comma is the decimal mark.
    return utterances_in(titles, rows, listing, source, decimal_comma=delimiter == ";")


def _advice(delimiter: str, has_header: bool) -> str:
    """For a row with too many cells."""
    advice = "a cell cannot hold a tab" if delimiter == "\t" else f"put text that holds {delimiter!r} in double quotes"
    return advice if has_header else f"further columns need a header, such as audio,text,start,end; and {advice}"


def _table_start(lines: list[str], listing: Path) -> tuple[int, str, list[str]]:
    """The index of the table's first line, the delimiter, and the header, if that line is one.

    The delimiter is the one with which that line is a header, or begins with an audio file.
    """
    for index, line in enumerate(lines[: _MOST_TITLE_LINES + 1]):
        splits = {each: _stripped(next(_reader(line[:10_000], each, strict=False), [])) for each in _DELIMITERS}
        for delimiter, cells in splits.items():
            if has_audio_and_text(cells):
                return index, delimiter, cells
        if headless := [each for each, cells in splits.items() if cells and is_audio(cells[0])]:
            return index, min(headless, key=lambda each: len(splits[each][0])), []
    found = next(line for line in lines if line.strip(_DELIMITERS + " "))
    raise FormatError(
        f"{listing}: expected a header with the columns 'audio' and 'text', or an audio file and its transcript; "
        f"found {found[:80]!r}"
    )


def _reader(text: str, delimiter: str, strict: bool) -> _csv.Reader:
    """Between tabs a quotation mark is plain text, and often unmatched."""
    lines = io.StringIO(re.sub(r'" +(?=[,;|\n]|$)', '"', text))  # csv refuses a space after a closing quotation mark
    quote = None if delimiter == "\t" else '"'
    return csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=strict)


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip().strip('"') for cell in cells]
