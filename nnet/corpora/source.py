"""What the readers of all layouts share: the user's files, finding audio by its name, and making utterances."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from nnet.corpora.problems import Problems
from nnet.errors import FormatError
from nnet.formats.io.kinds import SOUND_SUFFIXES
from nnet.speech.audio.reading import Recording
from nnet.speech.audio.recordings import find_recordings, visible_files

_AUDIO_FOLDERS = ("wav", "wavs", "sph", "flac", "audio")  # beside the folder of a listing, as TED-LIUM's sph/ is


@dataclass(frozen=True)
class GivenUtterance:
    """An utterance as the user gave it."""

    recording: Recording
    text: str
    speaker: str = ""
    stated_seconds: float | None = None  # a duration that was given without a start
    text_file: Path | None = None  # where the text is, unless it is listed with the recording
    seconds: float = 0.0  # known once the audio has been checked
    digest: str = ""  # of its rate and samples; likewise

    @property
    def key(self) -> str:
        return self.recording.key

    def is_longer_than_stated(self, seconds: float) -> bool:
        """Most such durations are just the file's length, rounded. One that is clearly less cuts the file short."""
        if not self.stated_seconds:
            return False
        return seconds > self.stated_seconds + (1.0 if self.stated_seconds.is_integer() else 0.1)


def is_audio(name: str | Path) -> bool:
    return os.path.splitext(name)[1].lower() in SOUND_SUFFIXES


class Source:
    """The file or folder that the user named as the data."""

    def __init__(self, path: Path, problems: Problems, channel: int, allow_pipes: bool | None) -> None:
        self.path, self.problems, self.channel, self.allow_pipes = path, problems, channel, allow_pipes
        self.is_folder = path.is_dir()
        self.files = visible_files(path) if self.is_folder else [path]
        self._audio_left = {os.path.realpath(file) for file in self.files if is_audio(file)}
        self._taken: set[str] = set()  # real paths of audio
        self._untranscribed: list[str] = []
        self._keys: Counter[str] = Counter()
        self._by_stem: dict[Path, dict[str, list[Path]]] = {}  # the audio under each folder that has been searched

    @cached_property
    def recordings(self) -> list[Recording]:
        """The audio among `files`, with keys made from the names."""
        return list(find_recordings(self.path, channel=self.channel)) if any(map(is_audio, self.files)) else []

    def find_audio(self, name: str, listing: Path, place: str) -> Path:
        """The file that a listing names by a path, or else by an id: a file's name without its folder and suffix.

        A path is relative to the listing, to `clips` beside it as in Common Voice, or to the working directory.
        """
        if not name:
            raise FormatError(f"{place}: it names no audio file")
        folder, spelt = listing.parent, os.path.expanduser(name)
        paths = [folder / spelt, folder / spelt.replace("\\", "/"), folder / "clips" / name, Path(name)]
        found = next(filter(os.path.isfile, paths), None)
        if not found and not is_audio(name):
            found = self.audio_with_id(name.rpartition("/")[2], folder)
        return found or paths[0]

    def audio_with_id(self, stem: str, folder: Path) -> Path | None:
        """In or under the folder, or in a usual folder of audio beside it."""
        above = Path(os.path.normpath(folder / ".."))
        for place in (folder / "wavs", folder, *(above / name for name in _AUDIO_FOLDERS)):
            if place not in self._by_stem:
                self._by_stem[place] = defaultdict(list)
                for file in filter(is_audio, visible_files(place) if place.is_dir() else []):
                    self._by_stem[place][file.stem].append(file)
            if files := self._by_stem[place].get(stem):
                if len({file.parent for file in files}) > 1:
                    raise FormatError(f"'{stem}' could be {files[0]} or {files[-1]}; list it with its path")
                return min(files, key=lambda file: SOUND_SUFFIXES.index(file.suffix.lower()))
        return None

    def recording(
        self, audio: Path, place: str, key: str = "", start: float = 0.0, end: float | None = None, channel: int = -1
    ) -> Recording:
        """The key is the file's stem unless it is given. The user's --channel comes before the listing's."""
        if not start >= 0 or (end is not None and not start < end < float("inf")):
            raise FormatError(f"{place}: a segment cannot run from {start:g} s to {end or 0:g} s")
        key = re.sub(r"\s", "_", key or audio.stem)
        return Recording(key, audio, self.channel if self.channel >= 0 else channel, start, end, place)

    def take(self, utterances: list[GivenUtterance]) -> list[GivenUtterance]:
        """One layout's utterances, but for those whose audio an earlier layout took. A repeated key gets a number."""
        paths = [os.path.realpath(os.fsdecode(each.recording.source).replace("\0", "")) for each in utterances]
        kept = [each for each, path in zip(utterances, paths) if path not in self._taken]
        self._taken.update(paths)
        self._audio_left.difference_update(paths)
        self._require_one_text_each(kept)
        return [self._with_unique_key(each) for each in kept]

    def _with_unique_key(self, utterance: GivenUtterance) -> GivenUtterance:
        key = utterance.key
        self._keys[key] += 1
        if self._keys[key] == 1:
            return utterance
        return self._with_unique_key(
            replace(utterance, recording=replace(utterance.recording, key=f"{key}#{self._keys[key]}"))
        )

    def _require_one_text_each(self, utterances: list[GivenUtterance]) -> None:
        """Different transcripts for one segment, or up to one file's end, show that its times were not understood."""
        seen: dict[object, GivenUtterance] = {}
        for each in (each for each in utterances if each.text and each.recording.place):
            audio = each.recording
            first = seen.setdefault((audio.source, audio.channel, audio.end and audio.start, audio.end), each)
            if first.text != each.text:
                self.problems.add(
                    f"{audio.name}: the same audio has another transcript in {first.recording.place}; if they are "
                    "parts of it, give their seconds in the columns 'start' and 'end'",
                    "same audio",
                )

    def finish(self, untranscribed: list[str]) -> None:
        """For a layout that lists all of its audio, so that no other file in its folder belongs to the corpus."""
        self._audio_left.clear()
        self._untranscribed = untranscribed

    def has_audio_left(self) -> bool:
        return bool(self._audio_left)

    def untranscribed(self) -> list[str]:
        """The keys of the recordings that no layout gave a transcript."""
        if not self._audio_left:
            return self._untranscribed
        return [each.key for each in self.recordings if os.path.realpath(each.source) in self._audio_left]
