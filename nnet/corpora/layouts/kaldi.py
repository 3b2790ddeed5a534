"""Kaldi's data folder: `wav.scp` and `text`, and perhaps `segments` and `utt2spk`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from nnet.corpora.source import GivenUtterance, Source
from nnet.errors import FormatError
from nnet.speech.audio.recordings import find_recordings, read_utt2spk, word_lines


def listings(source: Source) -> list[Path]:
    is_kaldi = (source.path / "wav.scp").exists() or (source.path / "text").is_file()
    return [source.path / "text"] if is_kaldi else []


def read(listing: Path, source: Source) -> Iterator[GivenUtterance]:
    folder, problems = listing.parent, source.problems
    texts: dict[str, str] = {}
    speakers: dict[str, str] = {}
    with problems.noted():
        for place, (key, *words) in word_lines(listing):
            if key in texts:
                problems.add(f"{place}: '{key}' has a transcript already", "repeated")
            texts[key] = " ".join(words)
    if (folder / "utt2spk").exists():
        with problems.noted():
            speakers = read_utt2spk(folder / "utt2spk")
    if not (folder / "wav.scp").exists():
        raise FormatError(f"{folder}: it has a 'text', as a Kaldi data folder does, but no wav.scp")
    found = find_recordings(folder, channel=source.channel, allow_pipes=source.allow_pipes)
    recordings = {each.key: each for each in found}
    audio_list = "segments" if (folder / "segments").is_file() else "wav.scp"
    for key in texts:
        if key not in recordings:
            problems.add(f"{listing}: '{key}' has no audio: it is not in {audio_list}", "unlisted")
    source.finish(untranscribed=[key for key in recordings if key not in texts])
    for key, recording in recordings.items():
        if key in texts:
            yield GivenUtterance(recording, texts[key], speakers.get(key, ""), text_file=listing)
