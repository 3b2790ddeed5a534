"""LJSpeech's metadata.csv: `id|text` or `id|text|normalised text`, with no header, and the audio in wavs/.

A quotation mark is plain text, and often unmatched. Speech synthesis toolkits vary the layout: the id may be a path,
and the second or third field may be the speaker.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from nnet.corpora.columns import has_audio_and_text
from nnet.corpora.source import GivenUtterance, Source, is_audio
from nnet.errors import FormatError
from nnet.formats.io.files import numbered_lines, read_text

_LEAST_LIKENESS = 50  # percent


def listings(source: Source) -> list[Path]:
    return [path for path in source.files if (not source.is_folder or path.name == "metadata.csv") and _is_ours(path)]


def _is_ours(path: Path) -> bool:
    """It has a bar in each line, no header, and no other delimiter after an audio file's name."""
    rows = [fields for _, fields in _rows(path)[:20]]
    if not rows or len(rows[0]) < 2 or any(map(has_audio_and_text, rows)):
        return False
    return is_audio(rows[0][0]) or not set(rows[0][0]) & set(",;\t")


def _rows(path: Path) -> list[tuple[str, list[str]]]:
    lines = ((number, line) for number, line in numbered_lines(read_text(path)) if line.strip("| \t"))
    return [
        (f"{path}: line {number}", [field.strip() for field in line.rstrip("| ").split("|")]) for number, line in lines
    ]


def read(listing: Path, source: Source) -> Iterator[GivenUtterance]:
    rows = _rows(listing)
    is_third_text = not _is_third_the_speaker([fields for _, fields in rows if len(fields) == 3])
    for place, (name, *texts) in rows:
        with source.problems.noted("row"):
            if len(texts) > 2:
                raise FormatError(f"{place}: expected 2 or 3 fields between bars, found {len(texts) + 1}")
            audio = source.find_audio(name.strip('"'), listing, place)
            text = "".join(texts[-1:] if is_third_text else texts[:1])
            yield GivenUtterance(source.recording(audio, place), text, str(listing.parent))


def _is_third_the_speaker(rows: list[list[str]]) -> bool:
    """A normalised text resembles the text. A speaker is told by being numbers, or fewer values or words."""
    from rapidfuzz.fuzz import ratio

    if sum(ratio(second.lower(), third.lower()) for _, second, third in rows) >= _LEAST_LIKENESS * len(rows):
        return False

    def variety(values: set[str]) -> tuple[bool, int, int]:
        return not all(map(str.isdigit, values)), len(values), sum(len(value.split()) for value in values)

    return variety({row[2] for row in rows}) < variety({row[1] for row in rows})
