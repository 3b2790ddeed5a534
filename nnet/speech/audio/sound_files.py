"""What libsndfile needs help with: sound from commands, and files that were written to a pipe and state no length."""

from __future__ import annotations

import io
import os
import re
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, NamedTuple

import soundfile

from nnet import system
from nnet.errors import FormatError
from nnet.formats.io.files import open_input, split_offset

_UNKNOWN_SIZE = 0x7FFFF000  # a program that writes to a pipe puts this, or more, or 0, for the size of a WAV
_HEADER = 1 << 16  # bytes in which the start of a WAV's samples is looked for
_ID3_HEADER = 10  # bytes
_MP3_FRAME = 1152  # samples


def read_riff(file: IO[bytes]) -> bytes:
    """One WAV of an archive."""
    header = file.read(8)
    if not header.startswith(b"RIFF"):
        raise FormatError("expected a WAV, which starts with RIFF")
    size = int.from_bytes(header[4:], "little")
    return header + file.read(size if 0 < size < _UNKNOWN_SIZE else -1)


class SoundReader(soundfile.SoundFile):
    def __init__(self, file: IO[bytes]) -> None:
        """Given a descriptor, which it closes, libsndfile reads without calling back into Python."""
        super().__init__(file if isinstance(file, io.BytesIO) else os.dup(file.fileno()))
        self.frames_read = 0

    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each read, which damages MP3, and fails on FLAC of unknown length."""
        return False

    def is_cut_short(self) -> bool:
        """libsndfile reads what there is of such a WAV or Ogg file, and says so only in its log."""
        if sizes := re.search(r"^data : (\d+) \(should be (\d+)\)", self.extra_info, re.MULTILINE):
            return int(sizes[2]) < int(sizes[1]) < _UNKNOWN_SIZE
        return "lacks an end-of-stream bit" in self.extra_info


def unread_share(decoder: SoundReader, file: IO[bytes]) -> float:
    """What is left of an MP3 or Ogg file when its sound has ended. Players go on to a second that is joined to it."""
    if decoder.format not in ("MP3", "OGG") or decoder.frames_read < decoder.frames:
        return 0
    position = file.tell()
    return 1 - position / file.seek(0, os.SEEK_END)


class _Copy(NamedTuple):
    source: str | Path | bytes
    file: IO[bytes]


class Spool:
    """Temporary copies of the latest recording, so that each is made once for all its segments."""

    def __init__(self) -> None:
        self._output: _Copy | None = None
        self._decoded: _Copy | None = None

    def copy_of(self, location: str | Path) -> IO[bytes]:
        """A command's output, a pipe or a WAV of an archive, as a file that can seek."""
        copy = self._output
        if copy is None or copy.source != location:
            copy = _Copy(location, _temporary_file())
            with open_input(location) as file:
                if split_offset(location)[1]:
                    copy.file.write(read_riff(file))
                else:
                    shutil.copyfileobj(file, copy.file)
            copy.file.flush()
            self._output = copy
        return system.reopen_temporary(copy.file.name)

    def with_known_length(self, source: str | Path | bytes, file: IO[bytes]) -> IO[bytes]:
        """The file itself; or, for an MP3 that does not state its length, a decoded copy."""
        is_whole = not _is_mp3_without_length(file)
        file.seek(0)
        if is_whole:
            return file
        copy = self._decoded
        if copy is None or copy.source != source:
            copy = _Copy(source, _temporary_file())
            _decode_through_pipe(file, copy.file)
            self._decoded = copy
        return system.reopen_temporary(copy.file.name)


def _temporary_file() -> IO[bytes]:
    return tempfile.NamedTemporaryFile(prefix="nnet-audio-")


def _is_mp3_without_length(file: IO[bytes]) -> bool:
    """An encoder that can seek leaves the length in the first frame, under the name Xing or Info."""
    file.seek(0)
    head = file.read(_ID3_HEADER)
    tag_size = sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:])))  # 7 bits in each byte
    file.seek(_ID3_HEADER + tag_size if head.startswith(b"ID3") else 0)
    frame = file.read(64)
    starts_frame = re.match(rb"\xff[\xe0-\xff]", frame)
    return bool(starts_frame) and not re.search(rb"Xing|Info", frame)


def _decode_through_pipe(mp3: IO[bytes], copy: IO[bytes]) -> None:
    """In a file, libsndfile guesses the length from the first bit rate, and stops there. In a pipe it cannot."""
    reading_end, writing_end = os.pipe()

    def feed() -> None:
        with suppress(BrokenPipeError), open(writing_end, "wb") as pipe:
            shutil.copyfileobj(mp3, pipe)

    with ThreadPoolExecutor(1) as thread, open(reading_end, "rb") as pipe:
        feeding = thread.submit(feed)
        with (
            SoundReader(pipe) as decoder,
            soundfile.SoundFile(copy, "w", decoder.samplerate, decoder.channels, "FLOAT", format="RF64") as writer,
        ):
            try:
                while len(block := decoder.read(_MP3_FRAME, "float32")):
                    writer.write(block)
            except soundfile.LibsndfileError:
                if pipe.read(1):  # otherwise only the last frame is incomplete, as in any recording of a broadcast
                    raise
    feeding.result()
    copy.flush()


def with_known_size(file: IO[bytes], stack: ExitStack) -> IO[bytes]:
    """libsndfile takes a WAV whose size is given as 0 to be empty. Such a one gets a copy with the largest size."""
    head = file.read(_HEADER)
    file.seek(0)
    position = len(b"RIFFsizeWAVE")
    while head.startswith(b"RIFF") and position + 8 < len(head):
        name, size = head[position : position + 4], int.from_bytes(head[position + 4 : position + 8], "little")
        if name == b"data":
            ends_here = int.from_bytes(head[4:8], "little") <= position or head[4:8] == b"\xff" * 4
            if size or not ends_here:
                break
            copy = stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            shutil.copyfileobj(file, copy)
            for offset in (4, position + 4):
                copy.seek(offset)
                copy.write(b"\xff" * 4)
            copy.seek(0)
            return copy
        position += 8 + size + size % 2
    return file
