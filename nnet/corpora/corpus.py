"""Reading a corpus in whatever layout it has, and checking its audio."""

from __future__ import annotations

import hashlib
import os
import wave
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from nnet.corpora.layouts import LAYOUTS
from nnet.corpora.problems import Problems, listed
from nnet.corpora.source import GivenUtterance, Source
from nnet.errors import FormatError
from nnet.formats.io.files import is_input_command, reporting, split_offset
from nnet.progress import track
from nnet.speech.audio.reading import FULL_SCALE, Recording

_MANIFEST_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".jsonl.gz")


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
                if entry.is_longer_than_stated(seconds):
                    recording = replace(recording, end=entry.stated_seconds)
                    seconds, digest = _measured(recording)
                self.entries[number] = replace(entry, recording=recording, seconds=seconds, digest=digest)


def _measured(recording: Recording) -> tuple[float, str]:
    """Its seconds, and a digest of its rate and samples."""
    with recording.open() as sound:
        digest, samples = hashlib.sha256(b"%d" % sound.rate), 0
        for block in sound.blocks:
            digest.update(block.tobytes())
            samples += len(block)
        return samples / sound.rate, digest.hexdigest()


def _stored(recording: Recording, path: Path) -> Recording:
    audio = recording.read()
    with reporting(str(path), "write"), wave.open(str(path), "wb") as file:
        file.setparams((1, 2, audio.rate, 0, "NONE", ""))
        file.writeframes(np.rint(audio.samples).clip(-FULL_SCALE, FULL_SCALE - 1).astype(np.int16).tobytes())
    return Recording(recording.key, path, place=recording.place)


def read_corpus(data: Path, problems: Problems, channel: int = -1, allow_pipes: bool | None = None) -> Corpus:
    """`data` is a folder, a manifest, or one recording. No audio is read yet."""
    corpus, problems_before = Corpus(), problems.count()
    with problems.noted():
        if not os.path.exists(data):
            raise FormatError(f"{data}: there is no such file or folder")
        source = Source(data, problems, channel, allow_pipes)
        corpus.entries = _read_layouts(source)
        if not corpus.entries and problems.count() == problems_before and data.is_dir():
            return read_corpus(_only_manifest(source), problems, channel, allow_pipes)
        if not any(entry.text for entry in corpus.entries) and (corpus.entries or problems.count() == problems_before):
            problems.add(f"{data}: there are no transcripts in it")
        corpus.untranscribed = source.untranscribed()
    return corpus


def _read_layouts(source: Source) -> list[GivenUtterance]:
    """A folder may mix layouts. Each takes the audio that those before it left, until none is left."""
    entries: list[GivenUtterance] = []
    for layout in LAYOUTS:
        listings = layout.listings(source)
        found: list[GivenUtterance] = []
        for listing in listings:
            with source.problems.noted("listing"):
                found.extend(layout.read(listing, source))
        entries += source.take(found)
        if listings and not (source.is_folder and source.has_audio_left()):
            break
    return entries


def _only_manifest(source: Source) -> Path:
    """For a folder in no known layout."""
    manifests = [path for path in source.files if path.parent == source.path and path.name.endswith(_MANIFEST_SUFFIXES)]
    if len(manifests) > 1:
        names = listed(path.name for path in manifests)
        raise FormatError(f"{source.path}: it has several manifests; give one of them in its place: {names}")
    if not manifests:
        raise FormatError(
            f"{source.path}: found no transcripts: expected NAME.txt beside each NAME.wav, wav.scp and text, "
            "metadata.csv, or another of the layouts in the manual"
        )
    return manifests[0]
