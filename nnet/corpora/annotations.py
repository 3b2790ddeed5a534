"""The text of subtitles and of Praat's TextGrids."""

from __future__ import annotations

import html
import re
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from nnet.errors import FormatError
from nnet.formats.io.files import read_text, reporting
from nnet.formats.io.jobs import note_input

SUBTITLES = (".srt", ".vtt", ".ass", ".ssa")

# `>>` marks a new speaker, whose name may follow. Without that mark, only a name in capitals is taken for one.
_SPEAKER = re.compile(r">>+ ?([\w.' -]{1,30}:(?!\d))? ?|^(- ?)?[A-Z][A-Z\d.' -]{1,30}:(?!\d) ?")


class Interval(NamedTuple):
    start: float
    end: float | None
    text: str
    tier: str


def subtitle_text(path: Path) -> str:
    """All the cues, one on each line. Their times are made for reading, and too loose to cut speech by."""
    text = read_text(path).replace("\r\n", "\n").replace("\r", "\n")
    cues = _webvtt_cues(text, path) if path.suffix.lower() == ".vtt" else _other_cues(text, path)
    if text.strip() and not cues:
        raise FormatError(f"{path}: expected subtitles, but found no cue with its times")
    lines = [[" ".join(line.split()) for line in html.unescape(cue).split("\n") if line.strip()] for cue in cues]
    spoken = (" ".join(_SPEAKER.sub("", line) for line in cue).strip() for cue in _unrolled(list(filter(None, lines))))
    return "\n".join(filter(None, spoken))


def _unrolled(cues: list[list[str]]) -> list[list[str]]:
    """Captions may roll up, as YouTube's and television's do: each cue then begins with the last lines before it."""
    repeats = [0] + [
        max(count for count in range(len(before) + 1) if cue[:count] == before[len(before) - count :])
        for before, cue in pairwise(cues)
    ]
    of_long_cues = [count > 0 for count, cue in zip(repeats[1:], cues[1:]) if len(cue) > 1]
    is_rolling = 2 * sum(of_long_cues) > len(of_long_cues)
    return [cue[count:] for count, cue in zip(repeats, cues)] if is_rolling else cues


def _webvtt_cues(text: str, path: Path) -> list[str]:
    import webvtt

    try:
        captions = sorted(webvtt.from_string(text.lstrip()).captions, key=lambda caption: caption.start_in_seconds)
    except (webvtt.errors.MalformedFileError, webvtt.errors.MalformedCaptionError) as cause:
        raise FormatError(f"{path}: this is not WebVTT: {cause}") from None
    return [caption.text for caption in captions]


def _other_cues(text: str, path: Path) -> list[str]:
    import pysubs2

    try:
        events = pysubs2.SSAFile.from_string(text, format_=path.suffix.lower()[1:])
    except (pysubs2.exceptions.Pysubs2Error, ValueError, LookupError) as cause:
        raise FormatError(f"{path}: these subtitles cannot be read: {cause}") from None
    return [event.plaintext for event in sorted(events, key=lambda event: event.start) if event.is_text]


def textgrid_intervals(path: Path) -> list[Interval]:
    """As for the Montreal Forced Aligner, each tier is a speaker, and each interval with text is an utterance.

    A grid that an aligner wrote has tiers of `words`. They make one utterance, which is the whole recording.
    """
    from praatio import textgrid
    from praatio.utilities.errors import PraatioException

    note_input(path)
    try:
        with reporting(str(path), "read"):
            grid = textgrid.openTextgrid(str(path), False, reportingMode="silence", duplicateNamesMode="rename")
    except (PraatioException, ValueError, LookupError, AttributeError, TypeError) as cause:
        raise FormatError(f"{path}: this is not a TextGrid in Praat's text format: {cause}") from None
    tiers = [tier for tier in grid.tiers if isinstance(tier, textgrid.IntervalTier)]
    intervals = sorted(Interval(each.start, each.end, each.label, tier.name) for tier in tiers for each in tier.entries)
    if words := [each.text for each in intervals if re.search(r"(?i)\bwords?$", each.tier)]:
        return [Interval(0.0, None, " ".join(words), "words")]
    return [each for each in intervals if not re.search(r"(?i)\bphones?$", each.tier)]
