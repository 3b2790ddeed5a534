"""Writing timed words in the format that a file's suffix names."""

from __future__ import annotations

import glob
import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from nnet.errors import ConfigError
from nnet.formats.io.files import check_writable, open_output
from nnet.formats.io.kinds import SOUND_SUFFIXES
from nnet.formats.io.stream import encode
from nnet.speech.audio.reading import Recording
from nnet.words.timed.subtitles import as_srt, as_vtt, cues
from nnet.words.timed.text import Span, TimedText

Format = Callable[[Sequence[TimedText]], str]


def ctm_line(key: str, span: Span, confidence: float | None = None) -> str:
    last = "" if confidence is None else f" {confidence:.2f}"
    return f"{key} 1 {span.start:.2f} {span.end - span.start:.2f} {'_'.join(span.label.split())}{last}\n"


def _ctm(texts: Sequence[TimedText]) -> str:
    return "".join(ctm_line(text.key, *word) for text in texts for word in text.found_words())


def _json(texts: Sequence[TimedText]) -> str:
    return json.dumps([text.as_json() for text in texts], ensure_ascii=False, indent=1) + "\n"


def _plain(texts: Sequence[TimedText]) -> str:
    """One utterance is a line for each phrase. Several are a line each, after their keys, as in Kaldi's `text`."""
    if len(texts) == 1:
        return "".join(" ".join(cue.label.split()) + "\n" for cue in cues(texts[0].words))
    return "".join(f"{text.key} {text.text}".rstrip() + "\n" for text in texts)


def _in_file(texts: Sequence[TimedText], spans_of: Callable[[TimedText], Iterable[Span]]) -> list[Span]:
    """The spans of the utterances of one audio file, in order, with times from the file's start."""
    spans = (
        Span(label, round(text.recording.start + start, 3), round(text.recording.start + end, 3))
        for text in texts
        for label, start, end in spans_of(text)
    )
    return sorted(spans, key=lambda span: span.start)


def _srt(texts: Sequence[TimedText]) -> str:
    return as_srt(_in_file(texts, lambda text: cues(text.words)))


def _vtt(texts: Sequence[TimedText]) -> str:
    return as_vtt(_in_file(texts, lambda text: cues(text.words)))


def _textgrid(texts: Sequence[TimedText]) -> str:
    """Praat's long text format."""
    end = round(max(text.recording.start + text.seconds for text in texts), 3)
    names = list(texts[0].tiers())
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', "", "xmin = 0", f"xmax = {end}"]
    lines += ["tiers? <exists>", f"size = {len(names)}", "item []:"]
    for number, name in enumerate(names, 1):
        intervals = _intervals(_in_file(texts, lambda text, name=name: text.tiers()[name]), end)  # type: ignore[misc]
        head = ['class = "IntervalTier"', f'name = "{name}"', "xmin = 0", f"xmax = {end}"]
        lines += [f"    item [{number}]:", *(f"        {line}" for line in head)]
        lines.append(f"        intervals: size = {len(intervals)}")
        for place, span in enumerate(intervals, 1):
            quoted = span.label.replace('"', '""')
            lines.append(f"        intervals [{place}]:")
            lines += [f"{'':12}xmin = {span.start}", f"{'':12}xmax = {span.end}", f'{"":12}text = "{quoted}"']
    return "\n".join(lines) + "\n"


def _intervals(spans: list[Span], end: float) -> list[Span]:
    """A tier has neither holes nor overlaps. A span that overlaps another is shortened, or joins its label."""
    intervals: list[Span] = []
    now = 0.0
    for span in spans:
        if span.start > now:
            intervals.append(Span("", now, span.start))
        if span.end > now or not intervals:
            intervals.append(span._replace(start=max(span.start, now)))
        else:
            intervals[-1] = intervals[-1]._replace(label=f"{intervals[-1].label} {span.label}")
        now = max(now, span.end)
    return [*intervals, Span("", now, end)] if now < end else intervals


FORMATS: dict[str, Format] = {
    ".ctm": _ctm,
    ".json": _json,
    ".srt": _srt,
    ".vtt": _vtt,
    ".textgrid": _textgrid,
    ".txt": _plain,
}
_FOR_ONE_FILE = (_srt, _vtt, _textgrid)  # these have no keys, so each describes one audio file


class TimedOutput:
    """Where timed words go. The suffix of `name` chooses the format; any other name gets the format of `default`.

    Subtitles and TextGrids of several audio files go to a file for each: `out.srt` becomes `out.KEY.srt`.
    """

    def __init__(self, name: str | Path, recordings: Sequence[Recording], default: str) -> None:
        self._format = FORMATS.get(Path(name).suffix.lower(), FORMATS[default])
        self._files: dict[str | Path, list[int]] = {name: list(range(len(recordings)))}  # the utterances in each
        by_source: dict[object, list[int]] = {}
        for number, recording in enumerate(recordings):
            by_source.setdefault((recording.source, max(recording.channel, 0)), []).append(number)
        if self._format in _FOR_ONE_FILE and len(by_source) > 1:
            self._files = {_beside(Path(name), recordings[numbers[0]].key): numbers for numbers in by_source.values()}
            if len(self._files) < len(by_source):
                raise ConfigError(f"{name}: the keys of two recordings would give their files the same name")
        for file in self._files:
            check_writable(file)
            _refuse_transcript(Path(file))

    def write(self, texts: Sequence[TimedText]) -> None:
        """One for each of the recordings, in their order."""
        for name, numbers in self._files.items():
            with open_output(name) as file:
                file.write(encode(self._format([texts[number] for number in numbers])))


def _refuse_transcript(path: Path) -> None:
    """A text with a recording's name is its transcript, which somebody may have typed or corrected."""
    if path.suffix.lower() not in (".txt", ".lab", ".srt", ".vtt", ".textgrid") or not path.is_file():
        return
    for sound in path.parent.glob(f"{glob.escape(path.stem)}.*"):
        if sound.stem == path.stem and sound.suffix.lower() in SOUND_SUFFIXES:
            raise ConfigError(
                f"{path}: this would replace the transcript of {sound.name}; delete it, or choose another name"
            )


def _beside(path: Path, key: str) -> Path:
    return path.with_suffix("." + re.sub(r'[\\/:*?"<>|\x00]', "_", key) + path.suffix)
