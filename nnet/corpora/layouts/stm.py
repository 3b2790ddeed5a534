"""NIST's STM, as in TED-LIUM. A line is `recording channel speaker start end [<labels>] text`, or a `;;` comment."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from nnet.corpora.source import GivenUtterance, Source
from nnet.errors import FormatError
from nnet.scalars import to_float
from nnet.speech.audio.recordings import word_lines

_CHANNELS = {"A": 0, "1": 0, "B": 1, "2": 1}


def listings(source: Source) -> list[Path]:
    return [path for path in source.files if path.suffix.lower() == ".stm"]


def read(listing: Path, source: Source) -> Iterator[GivenUtterance]:
    for place, words in word_lines(listing):
        if words[0].startswith(";;") or words[-1].lower() == "ignore_time_segment_in_scoring":
            continue
        with source.problems.noted("row"):
            try:
                name, channel, speaker, start, end, *text = words
                times = to_float(start), to_float(end)
            except ValueError:
                raise FormatError(f"{place}: expected a recording, channel, speaker, start, end and text") from None
            audio = source.find_audio(name, listing, place)
            recording = source.recording(audio, place, f"{name}-{start}", *times, _CHANNELS.get(channel.upper(), -1))
            yield GivenUtterance(recording, _spoken(" ".join(text)), speaker)


def _spoken(text: str) -> str:
    """Without the labels, or TED-LIUM's marks: `{NOISE}`, the `(2)` of a pronunciation, and the space in `it 's`."""
    return " ".join(re.sub(r"^<[^ ]*>|\{\w+\}|\(\d\)| (?='(?:s|t|d|m|re|ve|ll)\b)", "", text).split())
