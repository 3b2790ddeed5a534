"""Lists of recordings: a file, a folder of files, a wav.scp with or without segments, or an archive of WAVs."""

from __future__ import annotations

import logging
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from nnet.errors import ConfigError, FormatError, located
from nnet.formats.io.files import input_name, numbered_lines, open_input, read_text, reporting
from nnet.formats.io.kinds import CONTAINER_SUFFIXES, SOUND_SUFFIXES
from nnet.formats.tables.scripts import place_of, read_script
from nnet.formats.tables.specifiers import TABLE_PREFIX, parse_rspecifier
from nnet.scalars import to_float, to_int
from nnet.speech.audio.reading import Recording
from nnet.speech.audio.spool import Spool, read_riff

_MAX_KEY = 4096  # bytes


def is_table(source: str | Path) -> bool:
    """Whether it starts with `ark:` or `scp:`, perhaps with options."""
    return isinstance(source, str) and bool(TABLE_PREFIX.match(source))


def find_recordings(
    source: str | Path, segments: str | Path | None = None, channel: int = -1, allow_pipes: bool | None = None
) -> Iterator[Recording]:
    """The utterances of `source`, in order. No sound is decoded yet.

    `source` is a sound file, a folder of them, a Kaldi data folder (whose `segments` is used), a wav.scp, or a table
    such as `scp:wav.scp` or `ark:-`. Commands in a wav.scp run only with `allow_pipes`.
    """
    if not is_table(source) and os.path.isfile(Path(source) / "wav.scp"):
        if not segments and (Path(source) / "segments").is_file():
            segments = Path(source) / "segments"
        source = Path(source) / "wav.scp"
    recordings = _unique(_whole_recordings(source, channel, allow_pipes), str(source))
    if segments:
        recordings = _unique(_segments(segments, {each.key: each for each in recordings}), input_name(segments))
    if is_table(source) and "p" in parse_rspecifier(source).options:
        return filter(_is_readable, recordings)
    return recordings


def _is_readable(recording: Recording) -> bool:
    try:
        replace(recording, channel=max(recording.channel, 0)).duration()
    except ConfigError:  # the job skips and counts such an utterance
        pass
    except FormatError as error:
        logging.getLogger("nnet").warning("%s (skipped)", error)
        return False
    return True


def _whole_recordings(source: str | Path, channel: int, allow_pipes: bool | None) -> Iterable[Recording]:
    if is_table(source):
        table = parse_rspecifier(source)
        return _script(table.script, channel, allow_pipes) if table.script else _archive(table.archive, channel)
    path = Path(source)
    if source == "-":
        return [Recording("stdin", "-", channel)]
    if not source or not os.path.exists(path):
        raise FormatError(f"{source}: there is no such file or folder")
    if path.suffix.lower() == ".scp":
        return _script(str(path), channel, allow_pipes)
    if path.is_dir():
        return _folder(path, channel)
    return [Recording(_key(Path(path.name)), path, channel)]


def _key(path: Path) -> str:
    """Without the suffix. A key is one word, so slashes become hyphens, and spaces underscores."""
    return re.sub(r"[\x00-\x20\x7f]", "_", "-".join(path.with_suffix("").parts))


def _folder(folder: Path, channel: int) -> list[Recording]:
    paths = [path for path in visible_files(folder) if path.suffix.lower() in SOUND_SUFFIXES]
    converted = {path.with_suffix("") for path in paths if path.suffix.lower() not in CONTAINER_SUFFIXES}
    originals = {
        path for path in paths if path.suffix.lower() in CONTAINER_SUFFIXES and path.with_suffix("") in converted
    }
    if originals:
        logging.getLogger("nnet").info(
            "leaving out %d files such as %s, whose conversions are beside them", len(originals), min(originals)
        )
    recordings = [Recording(_key(path.relative_to(folder)), path, channel) for path in paths if path not in originals]
    return sorted(recordings, key=lambda recording: (recording.key, recording.source))


def visible_files(folder: Path) -> list[Path]:
    """The files of a folder and its subfolders, sorted, but nothing hidden, such as the ._ files that macOS leaves.

    Links are followed. A folder with several names is listed once, by its own if it has one here. A link to a folder
    that holds this one is a loop, and is left out.
    """
    files, waiting = [], deque([folder])
    visited = set(folder.resolve().parents)
    while waiting:
        current = waiting.popleft()
        if (real := current.resolve()) in visited:
            continue
        visited.add(real)
        with reporting(str(current), "read"):
            entries = sorted(os.scandir(current), key=lambda entry: entry.name)
        for entry in entries:
            if entry.name.startswith("."):
                continue
            path = current / entry.name
            if entry.is_symlink() and os.path.isdir(path):
                waiting.append(path)
            elif entry.is_dir(follow_symlinks=False):
                waiting.appendleft(path)
            elif entry.is_symlink() and not path.suffix and not os.path.lexists(os.path.realpath(path)):
                raise FormatError(f"{path}: it links to {os.readlink(path)}, which is missing; mend or remove the link")
            else:
                files.append(path)
    return sorted(files)


def _script(script: str, channel: int, allow_pipes: bool | None) -> list[Recording]:
    spool = Spool()
    recordings = []
    for entry in read_script(script, allow_pipes):
        location = entry.location if entry.range is None else f"{entry.location}[{entry.range}]"
        # Kaldi's paths are relative to the working directory. Failing that, try the script's own folder.
        beside = Path(script).parent / location
        source = beside if not os.path.exists(location) and os.path.isfile(beside) else location
        recordings.append(Recording(entry.key, source, channel, place=place_of(script, entry), spool=spool))
    return recordings


def _archive(archive: str | Path, channel: int) -> Iterator[Recording]:
    """What extract-segments and wav-copy write: each key, a space and a WAV."""
    with open_input(archive) as file:
        key = bytearray()
        while byte := file.read(1):
            if not byte.isspace() and len(key) < _MAX_KEY:
                key += byte
            elif key := key.strip(b"\0"):  # a WAV of odd length may be padded
                name = key.decode(errors="surrogateescape")
                place = f"{input_name(archive)}: key {name[:80]!r}"
                with located(place):
                    wav = read_riff(file)
                yield Recording(name, wav, channel, place=place)
                key = bytearray()
        if key.strip(b"\0"):
            raise FormatError(f"{input_name(archive)}: the archive ends after a key: it is truncated or damaged")


def _segments(path: str | Path, recordings: dict[str, Recording]) -> list[Recording]:
    segments = []
    for place, words in word_lines(path):
        try:
            if len(words) not in (4, 5):
                raise ValueError(
                    "expected an utterance, its recording, start and end in seconds, and perhaps a channel"
                )
            if words[1] not in recordings:
                raise ValueError(f"there is no recording '{words[1]}'")
            whole, start, end = recordings[words[1]], to_float(words[2]), to_float(words[3])
            channel = to_int(words[4]) if len(words) == 5 else whole.channel
            if start < 0 or (end <= start and end != -1):
                raise ValueError(f"a segment cannot run from {start:g} s to {end:g} s")
        except ValueError as cause:
            raise FormatError(f"{place}: {cause}") from None
        segment = replace(whole, key=words[0], channel=channel, start=start, end=None if end == -1 else end)
        segments.append(replace(segment, place=f"{place}: key '{words[0]}'"))
    return segments


def _unique(recordings: Iterable[Recording], source: str) -> Iterator[Recording]:
    """Refuse a repeated key, or an empty list: at once, unless they come from an archive."""

    def checked() -> Iterator[Recording]:
        names: dict[str, str] = {}
        for recording in recordings:
            if recording.key in names:
                raise ConfigError(f"{recording.name}: '{recording.key}' is also the key of {names[recording.key]}")
            names[recording.key] = recording.name
            yield recording
        if not names:
            raise FormatError(f"{source}: there are no recordings in it")

    return iter(list(checked())) if isinstance(recordings, list) else checked()


def word_lines(source: str | Path) -> Iterator[tuple[str, list[str]]]:
    """The place and the words of each line that is not blank, of a text file or a table such as `ark:spk2utt`."""
    if is_table(source):
        table = parse_rspecifier(source)
        source = table.archive or table.script
    for number, line in numbered_lines(read_text(source)):
        if words := re.findall(r"[^ \t]+", line):
            yield f"{input_name(source)}: line {number}", words


def read_utt2spk(source: str | Path) -> dict[str, str]:
    """The speaker of each utterance."""
    speakers = {}
    for place, words in word_lines(source):
        if len(words) != 2:
            raise FormatError(f"{place}: expected an utterance and its speaker, found {len(words)} words")
        speakers[words[0]] = words[1]
    if not speakers:
        raise FormatError(f"{source}: there are no speakers in it")
    return speakers
