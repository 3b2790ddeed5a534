"""What the columns of a manifest mean, by their titles. The keys of JSON objects count as titles too.

To ignore a column of times would make each row mean its whole recording. So a column that may hold times is either
understood, or refused by name.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from nnet.corpora.source import GivenUtterance, Source
from nnet.errors import FormatError

Row = tuple[str, Sequence[str]]  # its place, for messages, and a cell for each title

# The titles of each role, the preferred first.
_TITLES = {
    "audio": "audio path wav file filename file_name wav_filename audio_filepath audio_path audio_file audio_filename "
    "file_path filepath wav_path wav_file",
    "text": "text transcript transcription sentence wrd words normalized_text raw_text txt",
    "id": "id key utterance utt_id",
    "speaker": "speaker speaker_id spk_id client_id speaker_name",
}
# The title of a time is one of these words, with perhaps a unit and some fillers: `Start (s)`, `segmentEndMs`.
_TIME_WORDS = {
    **dict.fromkeys(("start", "begin", "beginning", "from", "offset", "onset", "tmin", "xmin"), "start"),
    **dict.fromkeys(("end", "stop", "finish", "to", "until", "tmax", "xmax"), "end"),
    **dict.fromkeys(("duration", "dur", "length", "len"), "duration"),
}
_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 0.001),
}
_FILLERS = {"t", "time", "timestamp", "at", "in", "segment", "seg", "clip", "utt", "utterance", "audio", *_UNITS}
_MAYBE_TIME = re.compile(r"start|begin|onset|offset|time|\b(end|stop|from|to|in|out|t ?[012]?)\b")
_TIME = re.compile(r"(?:(?:(\d{1,3}):)?(\d{1,4}):)?\+?((?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?)")
_NO_POSITION = 1e9  # a number this large is a date, in seconds since 1970


class _Time(NamedTuple):
    column: int
    unit: float  # in seconds


def has_audio_and_text(titles: Sequence[str]) -> bool:
    return {"audio", "text"} <= _roles(titles).keys()


def utterances_in(
    titles: Sequence[str], rows: Sequence[Row], listing: Path, source: Source, decimal_comma: bool = False
) -> Iterator[GivenUtterance]:
    """With `decimal_comma`, 1,250 is one and a quarter. Otherwise that is refused, as it could be a whole number."""
    roles = _roles(titles)
    times = _time_columns(titles, rows, set(roles.values()), listing)
    for place, cells in rows:
        with source.problems.noted("row"):
            cell = {role: cells[column] for role, column in roles.items()}
            seconds = {
                role: _seconds(cells[time.column], time.unit, decimal_comma, f"{place}: column '{titles[time.column]}'")
                for role, time in times.items()
                if cells[time.column]
            }
            start, end, duration = (seconds.get(role) for role in ("start", "end", "duration"))
            if duration and end and end - (start or 0) > duration + 1:
                names = " and ".join(f"'{titles[times[role].column]}'" for role in ("end", "duration"))
                raise FormatError(f"{place}: the columns {names} disagree; both must be in seconds")
            if duration and end is None and start is not None:
                end = start + duration
            audio = source.find_audio(cell["audio"], listing, place)
            recording = source.recording(audio, place, cell.get("id", ""), start or 0.0, end)
            yield GivenUtterance(recording, cell["text"], cell.get("speaker", ""), duration if end is None else None)


def _words(title: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title).lower())


def _roles(titles: Sequence[str]) -> dict[str, int]:
    """The column of each role that the titles have."""
    plain = ["_".join(_words(title)) for title in titles]
    found = {role: [plain.index(name) for name in names.split() if name in plain] for role, names in _TITLES.items()}
    return {role: columns[0] for role, columns in found.items() if columns}


def _time_columns(titles: Sequence[str], rows: Sequence[Row], used: set[int], listing: Path) -> dict[str, _Time]:
    """The start, end and duration, where there are such columns."""
    cells = {column: [row[column] for _, row in rows if row[column]] for column in range(len(titles))}
    numbers = {column: _numbers(each) for column, each in cells.items() if each and column not in used}
    words = {column: _words(re.sub("(?i)time(stamp)?", r" \g<0> ", titles[column])) for column in numbers}
    names = {column: " ".join(word for word in each if word not in _FILLERS) for column, each in words.items()}
    has_start = any(_TIME_WORDS.get(name) == "start" and numbers[column] for column, name in names.items())

    times: dict[str, _Time] = {}
    for column, name in names.items():
        role = "end" if name == "offset" and "onset" in names.values() else _TIME_WORDS.get(name)
        is_other = (name in ("from", "to") and not numbers[column]) or (name in ("length", "len") and not has_start)
        if role is None or is_other:  # such as a letter's sender, or a count of characters
            continue
        if role in times:
            raise FormatError(
                f"{listing}: both '{titles[times[role].column]}' and '{titles[column]}' could be the {role}"
            )
        times[role] = _Time(column, next((_UNITS[word] for word in words[column] if word in _UNITS), 1.0))

    if not ("start" in times and len(times) > 1):
        known = {time.column for time in times.values()}
        edges = {times[role].column for role in ("start", "end") if role in times}
        _refuse_possible_times(
            titles, {c: each for c, each in numbers.items() if each and c not in known}, edges, listing
        )
    return times


def _refuse_possible_times(
    titles: Sequence[str], numbers: dict[int, list[float]], edges: set[int], listing: Path
) -> None:
    """`numbers` has the columns of unknown meaning, and `edges` those of a start or an end that lacks its partner.

    A time shows by its title; by lying next to such an edge; or as fractions that always exceed the column before.
    """
    doubtful = {column for column in numbers if _MAYBE_TIME.search(" ".join(_words(titles[column])))}
    doubtful |= {column for column in numbers if edges & {column - 1, column + 1}}
    for first, second in pairwise(numbers):
        spans = list(zip(numbers[first], numbers[second]))
        if second == first + 1 and all(a < b for a, b in spans) and any(b % 1 for _, b in spans):
            doubtful |= {first, second}
    if doubtful:
        names = " and ".join(f"'{titles[column]}'" for column in sorted(doubtful))
        raise FormatError(
            f"{listing}: {names} may hold times in the audio. If so, give them in seconds, in the columns 'start' and "
            "'end'; if not, delete the column"
        )


def _numbers(cells: list[str]) -> list[float]:
    """Empty unless all of the cells could be times."""
    try:
        numbers = [_seconds(cell, 1.0, True, "") for cell in cells]
    except FormatError:
        return []
    return numbers if max(numbers) < _NO_POSITION else []


def _seconds(cell: str, unit: float, decimal_comma: bool, place: str) -> float:
    """From a number, or from a time such as 1:02:03.5 or 02:03,500."""
    is_ambiguous = not decimal_comma and re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell)
    match = None if is_ambiguous else _TIME.fullmatch(cell.replace(",", "."))
    if not match:
        raise FormatError(f"{place}: expected a time such as 62.5 or 1:02.5, found '{cell[:40]}'")
    hours, minutes, seconds = match.groups()
    if minutes is None:
        return float(seconds) * unit
    return 3600 * int(hours or 0) + 60 * int(minutes) + float(seconds)
