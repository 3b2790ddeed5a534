"""Recordings with transcripts: a Kaldi data folder, a CSV or TSV manifest, or audio files with a .txt beside each."""

from __future__ import annotations

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import soundfile

from nnet.corpora.manifest import manifest_rows, seconds_in
from nnet.corpora.problems import Problems
from nnet.errors import FormatError
from nnet.formats.io.files import is_input_command, read_text, reporting, split_offset
from nnet.progress import track
from nnet.speech.audio.reading import FULL_SCALE, Recording
from nnet.speech.audio.recordings import find_recordings, read_utt2spk, word_lines


@dataclass(frozen=True)
class GivenUtterance:
    """An utterance as the user gave it."""

    recording: Recording
    text: str
    speaker: str = ""
    seconds: float = 0.0  # known once the audio has been checked
    digest: str = ""  # of its rate and samples; likewise

    @property
    def key(self) -> str:
        return self.recording.key


@dataclass
class Corpus:
    entries: list[GivenUtterance] = field(default_factory=list)
    untranscribed: list[str] = field(default_factory=list)  # the keys of recordings without a transcript

    def find_audio(self, problems: Problems) -> None:
        """See that the files are there, which is quick."""
        for recording in (entry.recording for entry in self.entries):
            source = recording.source
            assert not isinstance(source, bytes)
            if not is_input_command(source) and not os.path.exists(split_offset(source)[0]):
                problems.add(f"{recording.name}: there is no such audio file", "missing")

    def check_audio(self, problems: Problems, scratch: Path) -> None:
        """Decode everything once. What commands give is kept in `scratch`, so that they need not run in each epoch."""
        for number, entry in enumerate(track(self.entries, "checking audio", "utterances", len(self.entries))):
            recording = entry.recording
            with problems.noted("audio"):
                if isinstance(recording.source, str) and is_input_command(recording.source):
                    recording = _stored(recording, scratch / f"{number}.wav")
                seconds, digest = _measured(recording)
                recording = replace(recording, channel=max(recording.channel, 0))  # any warning has now been given
                self.entries[number] = replace(entry, recording=recording, seconds=seconds, digest=digest)


def _measured(recording: Recording) -> tuple[float, str]:
    with recording.open() as sound:
        digest, samples = hashlib.sha256(b"%d" % sound.rate), 0
        for block in sound.blocks:
            digest.update(block.tobytes())
            samples += len(block)
        return samples / sound.rate, digest.hexdigest()


def _stored(recording: Recording, path: Path) -> Recording:
    audio = recording.read()
    with reporting(str(path), "write"), path.open("wb") as file:
        soundfile.write(file, (audio.samples / FULL_SCALE).clip(-1, 1), audio.rate, "PCM_16", format="WAV")
    return Recording(recording.key, path, place=recording.place)


def read_corpus(data: Path, problems: Problems, channel: int = -1, allow_pipes: bool | None = None) -> Corpus:
    """No audio is read yet."""
    corpus = Corpus()
    with problems.noted():
        if not data.exists():
            raise FormatError(f"{data}: there is no such file or folder")
        if not data.is_dir():
            corpus = Corpus(list(_manifest_entries(data, problems, channel)))
        elif (data / "wav.scp").exists() or (data / "text").is_file():
            corpus = _kaldi_folder(data, problems, channel, allow_pipes)
        else:
            corpus = _audio_folder(data, problems, channel)
    return corpus


def _kaldi_folder(folder: Path, problems: Problems, channel: int, allow_pipes: bool | None) -> Corpus:
    texts: dict[str, str] = {}
    speakers: dict[str, str] = {}
    with problems.noted():
        for place, (key, *words) in word_lines(folder / "text"):
            if key in texts:
                problems.add(f"{place}: '{key}' has a transcript already", "repeated")
            texts[key] = " ".join(words)
        if not any(texts.values()):
            problems.add(f"{folder / 'text'}: there are no transcripts in it")
    if (folder / "utt2spk").exists():
        with problems.noted():
            speakers = read_utt2spk(folder / "utt2spk")
    if not (folder / "wav.scp").exists():
        raise FormatError(f"{folder}: it has a 'text', as a Kaldi data folder does, but no wav.scp")
    recordings = {each.key: each for each in find_recordings(folder, channel=channel, allow_pipes=allow_pipes)}
    listing = "segments" if (folder / "segments").is_file() else "wav.scp"
    for key in texts:
        if key not in recordings:
            problems.add(f"{folder / 'text'}: '{key}' has no audio: it is not in {listing}", "unlisted")
    entries = [
        GivenUtterance(each, texts[key], speakers.get(key, "")) for key, each in recordings.items() if key in texts
    ]
    return Corpus(entries, [key for key in recordings if key not in texts])


def _audio_folder(folder: Path, problems: Problems, channel: int) -> Corpus:
    corpus = Corpus()
    unpaired = {
        path.with_suffix(""): path
        for path in sorted(folder.rglob("*.[tT][xX][tT]"))
        if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    }
    for recording in find_recordings(folder, channel=channel):
        assert isinstance(recording.source, Path)
        path = unpaired.pop(recording.source.with_suffix(""), None) or unpaired.pop(recording.source, None)
        if path is None:
            corpus.untranscribed.append(recording.key)
            continue
        with problems.noted("transcript"):
            corpus.entries.append(GivenUtterance(recording, " ".join(read_text(path).split()), str(path.parent)))
    for stem, path in unpaired.items():
        if stem.name.lower() not in ("readme", "license", "licence", "lexicon"):
            problems.add(f"{path}: there is no audio file of this name", "unpaired")
    if not any(entry.text for entry in corpus.entries):
        raise FormatError(f"{folder}: expected wav.scp and text, or a transcript in NAME.txt beside each NAME.wav")
    return corpus


def _manifest_entries(path: Path, problems: Problems, channel: int) -> Iterator[GivenUtterance]:
    keys: Counter[str] = Counter()
    has_text = False
    for place, row in manifest_rows(path, problems):
        has_text = has_text or bool(row["text"])
        with problems.noted("row"):
            start, end = seconds_in(row, "start", place) or 0.0, seconds_in(row, "end", place)
            if not row["audio"]:
                raise FormatError(f"{place}: it names no audio file")
            if end is not None and end <= start:
                raise FormatError(f"{place}: a segment cannot run from {start:g} s to {end:g} s")
            key = re.sub(r"\s", "_", row.get("id") or Path(row["audio"]).stem)
            keys[key] += 1
            if keys[key] > 1:
                key += f"#{keys[key]}"
            recording = Recording(key, _audio_path(row["audio"], path.parent), channel, start, end, place)
            yield GivenUtterance(recording, row["text"], row.get("speaker", ""))
    if not has_text:
        raise FormatError(f"{path}: there are no transcripts in it")


def _audio_path(name: str, folder: Path) -> Path:
    """Relative to the manifest, to `clips` beside it as in Common Voice, or to the working directory."""
    places = [folder / os.path.expanduser(name), folder / "clips" / name, Path(name)]
    return next(filter(os.path.exists, places), places[0])
