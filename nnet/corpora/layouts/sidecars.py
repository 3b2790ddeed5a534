"""A transcript beside each recording, with its name: NAME.txt, NAME.lab, NAME.srt, NAME.en.vtt, NAME.TextGrid."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nnet.corpora.annotations import SUBTITLES, subtitle_text, textgrid_intervals
from nnet.corpora.layouts import librispeech
from nnet.corpora.source import GivenUtterance, Source, is_audio
from nnet.errors import FormatError
from nnet.formats.io.files import numbered_lines, read_text, reporting
from nnet.speech.audio.reading import Recording

_SUFFIXES = (".txt", ".lab", ".textgrid", *SUBTITLES)  # of several beside one recording, the earliest is read
_TAG = re.compile(r"\.(normalized|original|[a-z]{2,3}(-\w+)?)$")  # LibriTTS's two texts, or a language
_NO_TRANSCRIPT = re.compile(r"(?i:readme|licen[cs]e|lexicon)|[A-Z]+")  # the last as in SPEAKERS.txt


def listings(source: Source) -> list[Path]:
    """The source itself, since its files are paired all at once."""
    files = _files(source)
    if source.is_folder:
        return [source.path] if _transcripts_by_audio(files) else []
    is_paired = any(source.path in paths for paths in _transcripts_by_audio(files).values())
    return [source.path] if is_paired or is_audio(source.path) else []


def read(listing: Path, source: Source) -> Iterator[GivenUtterance]:
    files = _files(source)
    transcripts = _transcripts_by_audio(files)
    recordings = source.recordings
    if source.is_folder:
        _note_unpaired(files, transcripts, source)
    elif not is_audio(listing):
        audio = next(audio for audio, paths in transcripts.items() if listing in paths)
        recordings, transcripts = [source.recording(audio, "")], {audio: [listing]}
    elif listing not in transcripts:
        raise FormatError(f"{listing}: expected its transcript beside it, in {listing.stem}.txt, .srt or .vtt")
    for recording in recordings:
        assert isinstance(recording.source, Path)
        if recording.source in transcripts:
            with source.problems.noted("transcript"):
                yield from _utterances(recording, _preferred(transcripts[recording.source]))


def _files(source: Source) -> list[Path]:
    if source.is_folder:
        return source.files
    with reporting(str(source.path.parent), "read"):
        name = source.path.name.partition(".")[0]
        return sorted(path for path in source.path.parent.iterdir() if path.name.startswith(name))


def _transcripts_by_audio(files: list[Path]) -> dict[Path, list[Path]]:
    audio: dict[Path, list[Path]] = defaultdict(list)  # by each name that a transcript may have before its suffix
    for path in filter(is_audio, files):
        audio[path].append(path)
        audio[path.with_suffix("")].append(path)
    transcripts = defaultdict(list)
    for path in files:
        if path.suffix.lower() in _SUFFIXES:
            for each in audio.get(path.with_suffix("")) or audio.get(path.parent / _TAG.sub("", path.stem), []):
                transcripts[each].append(path)
    return dict(transcripts)


def _note_unpaired(files: list[Path], transcripts: dict[Path, list[Path]], source: Source) -> None:
    """A transcript without audio is more likely a lost recording than a note."""
    known = {*(path for paths in transcripts.values() for path in paths), *librispeech.listings(source)}
    for path in files:
        if path.suffix.lower() == ".txt" and path not in known and not _NO_TRANSCRIPT.fullmatch(path.stem):
            source.problems.add(f"{path}: there is no audio file of this name", "unpaired")


def _preferred(paths: list[Path]) -> Path:
    def rank(path: Path) -> tuple[int, bool, int]:
        return _SUFFIXES.index(path.suffix.lower()), path.stem.endswith(".original"), path.name.count(".")

    best, *others = sorted(paths, key=rank)
    if others and rank(others[0]) == rank(best):
        raise FormatError(f"{best}: {others[0].name} is for the same recording; keep only the one that is spoken")
    return best


def _utterances(recording: Recording, path: Path) -> Iterator[GivenUtterance]:
    suffix = path.suffix.lower()
    if suffix == ".textgrid":
        for start, end, text, tier in textgrid_intervals(path):
            yield GivenUtterance(replace(recording, start=start, end=end, place=f"{path}: tier '{tier}'"), text, tier)
    else:
        text = subtitle_text(path) if suffix in SUBTITLES else _text(path)
        yield GivenUtterance(recording, text, str(path.parent), text_file=path)


def _text(path: Path) -> str:
    text = "\n".join(line.strip() for _, line in numbered_lines(read_text(path))).strip()
    is_timit = path.with_suffix(".PHN").exists() or path.with_suffix(".phn").exists()
    return re.sub(r"^\d+ \d+ ", "", text) if is_timit else text  # TIMIT gives the first and last sample first
