"""Subtitles: grouping timed words into cues that can be read at a glance, and the SRT and WebVTT formats."""

from __future__ import annotations

import html
import re
import unicodedata
from collections.abc import Iterator, Sequence

from nnet.words.timed.text import Span, TimedWord, joined

_LINE_WIDTH = 42  # columns; a cue has up to two lines
_LONGEST_CUE = 7.0  # seconds
_LONG_PAUSE = 1.0  # seconds; it always ends a cue
_MOST_UNTIMED = 3  # words in a row without times that are still shown; more are taken to be unspoken
_SENTENCE_END = re.compile(r"[.!?…。\N{FULLWIDTH EXCLAMATION MARK}\N{FULLWIDTH QUESTION MARK}]\W*$")
_ABBREVIATION = re.compile(r"(\w\.)*\w\.|[A-Z][a-z]{1,2}\.")  # a.m. and Mrs.


def cues(words: Sequence[TimedWord]) -> Iterator[Span]:
    """A cue ends with a line or a sentence of the text, or at a long pause. One that is still too long is divided."""
    sentence: list[TimedWord] = []
    for word in _timed(words):
        if sentence and (_ends_sentence(sentence[-1]) or _pause(sentence[-1], word) >= _LONG_PAUSE):
            yield from _divided(sentence)
            sentence = []
        sentence.append(word)
    if sentence:
        yield from _divided(sentence)


def _timed(words: Sequence[TimedWord]) -> list[TimedWord]:
    """The words with times. A few without, inside a sentence that has some, are shown with their neighbour."""
    kept: list[TimedWord] = []
    untimed: list[TimedWord] = []
    for word in words:
        if word.start is None:
            untimed.append(word)
            continue
        tail, head = _ends_of(untimed, kept[-1] if kept else None)
        if tail:
            kept[-1] = kept[-1]._replace(after=kept[-1].after + tail)
        kept.append(word._replace(before=head + word.before))
        untimed = []
    if kept:
        kept[-1] = kept[-1]._replace(after=kept[-1].after + _ends_of(untimed, kept[-1])[0])
    return kept


def _ends_of(untimed: list[TimedWord], previous: TimedWord | None) -> tuple[str, str]:
    """Of words without times: the text that ends the previous word's sentence, and that starts the next."""
    breaks = [count for count, word in enumerate([previous, *untimed]) if word is None or _ends_sentence(word)]
    breaks = breaks or [len(untimed)]
    parts = untimed[: breaks[0]], untimed[breaks[-1] :]
    tail, head = ("".join(w.before + w.text + w.after for w in part) * (len(part) <= _MOST_UNTIMED) for part in parts)
    return tail, head


def _ends_sentence(word: TimedWord) -> bool:
    is_full_stop = _SENTENCE_END.search(word.text + word.after) and not _ABBREVIATION.fullmatch(word.text)
    return "\n" in word.after or bool(is_full_stop)


def _pause(before: TimedWord, after: TimedWord) -> float:
    return (after.start or 0.0) - (before.end or 0.0)


def _divided(words: list[TimedWord]) -> Iterator[Span]:
    """Each cut is at the longest pause that is not near an end; a comma counts as a short pause."""
    start, end = words[0].start or 0.0, words[-1].end or 0.0
    if len(words) == 1 or (end - start <= _LONGEST_CUE and _width(joined(words)) <= 2 * _LINE_WIDTH):
        yield Span(_in_lines(words), start, end)
        return

    def merit(cut: int) -> tuple[float, float]:
        comma = 0.0 if words[cut - 1].text[-1:].isalnum() else 0.2
        return round(_pause(words[cut - 1], words[cut]) + comma, 2), -abs(cut - len(words) / 2)

    margin = max(len(words) // 4, 1)
    cut = max(range(margin, len(words) - margin + 1), key=merit)
    yield from _divided(words[:cut])
    yield from _divided(words[cut:])


def _in_lines(words: list[TimedWord]) -> str:
    """One line, or two of nearly the same width."""
    if len(words) == 1 or _width(joined(words)) <= _LINE_WIDTH:
        return joined(words)
    choices = [(joined(words[:cut]), joined(words[cut:])) for cut in range(1, len(words))]
    return "\n".join(min(choices, key=lambda lines: max(map(_width, lines))))


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)


def as_srt(spans: Sequence[Span]) -> str:
    """SRT has no escapes, so an arrow in the text, which would be taken for a line of times, is shortened."""
    blocks = (f"{_times(span, ',')}\n{re.sub('--+>', '->', span.label)}\n\n" for span in spans)
    return "".join(f"{number}\n{block}" for number, block in enumerate(blocks, 1))


def as_vtt(spans: Sequence[Span]) -> str:
    return "WEBVTT\n\n" + "".join(f"{_times(span, '.')}\n{html.escape(span.label, False)}\n\n" for span in spans)


def _times(span: Span, decimal_mark: str) -> str:
    def clock(seconds: float) -> str:
        minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}".replace(".", decimal_mark)

    return f"{clock(span.start)} --> {clock(span.end)}"
