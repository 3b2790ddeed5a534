"""A folder of transcripts beside a folder of audio, as in VCTK: txt/p225/p225_001.txt, wav48/p225/p225_001.wav."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from nnet.corpora.source import GivenUtterance, Source
from nnet.errors import FormatError
from nnet.formats.io.files import read_text

_FOLDERS = {"txt", "text", "texts", "transcripts", "transcriptions"}


def listings(source: Source) -> list[Path]:
    texts = (path for path in source.files if source.is_folder and path.suffix.lower() == ".txt")
    return [path for path in texts if _FOLDERS & set(path.relative_to(source.path).parts[:-1])]


def read(listing: Path, source: Source) -> Iterator[GivenUtterance]:
    """VCTK 0.92 has each utterance by two microphones, of which the first is taken."""
    audio = source.audio_with_id(listing.stem, source.path) or source.audio_with_id(f"{listing.stem}_mic1", source.path)
    if not audio:
        raise FormatError(f"{listing}: there is no audio file of this name")
    recording = source.recording(audio, "", listing.stem)
    yield GivenUtterance(recording, read_text(listing).strip(), listing.parent.name, text_file=listing)
