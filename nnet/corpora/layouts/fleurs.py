"""FLEURS's train.tsv, with the audio in audio/train/. It has no header, and seven fields between tabs.

They are the sentence's number, the file, the text as written, the plain text, its letters, the samples and the gender.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from nnet.corpora.source import GivenUtterance, Source
from nnet.errors import FormatError
from nnet.formats.io.files import numbered_lines, read_text

_LINE = re.compile(r"\d+\t(\w+)\.wav\t[^\t]*\t([^\t]*)\t[^\t]*\t\d+\t\w+\s*")


def listings(source: Source) -> list[Path]:
    is_tsv = not source.is_folder and source.path.suffix == ".tsv"
    return [source.path] if is_tsv and _LINE.match(read_text(source.path)) else []


def read(listing: Path, source: Source) -> Iterator[GivenUtterance]:
    for number, line in numbered_lines(read_text(listing)):
        place = f"{listing}: line {number}"
        if match := _LINE.fullmatch(line):
            yield GivenUtterance(source.recording(source.find_audio(match[1], listing, place), place), match[2])
        elif line.strip():
            raise FormatError(f"{place}: expected FLEURS's seven fields")
