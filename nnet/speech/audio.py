"""Sound from files, commands and arrays, as blocks of one channel on Kaldi's 16-bit scale."""

from __future__ import annotations

import io
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import numpy as np
import soundfile
from numpy.typing import ArrayLike

from nnet.errors import ConfigError, FormatError, located
from nnet.formats.files import input_name, is_input_command, open_input, reporting, split_offset

log = logging.getLogger("nnet")

FULL_SCALE = 32768
MIN_RATE, MAX_RATE = 100, 768_000
_LOUDEST = 1e12  # beyond this, a frame's energy could overflow a float32
_BLOCK = 1 << 17  # samples that are read at once
_MAX_OVERSHOOT = 0.5  # seconds by which a segment may end after its recording, as in extract-segments
_UNKNOWN_SIZE = 0x7FFFF000  # a program that writes to a pipe puts this, or more, or 0, for the size of a WAV
_HEADER = 1 << 16  # bytes in which the start of a WAV's samples is looked for


class Sound(NamedTuple):
    """An open recording."""

    rate: int
    blocks: Iterator[np.ndarray]


def checked_rate(rate: float) -> int:
    if not isinstance(rate, int | float | np.number) or not MIN_RATE <= rate <= MAX_RATE or rate != int(rate):
        raise ConfigError(f"a sample rate must be a whole number of Hz from {MIN_RATE} to {MAX_RATE}, not {rate!r}")
    return int(rate)


def checked_samples(samples: ArrayLike | bytes) -> np.ndarray:
    """One channel of numbers. Bytes are 16-bit little-endian PCM."""
    if isinstance(samples, bytes | bytearray):
        if len(samples) % 2:
            raise ConfigError(f"{len(samples)} bytes are not a whole number of 16-bit samples")
        return np.frombuffer(samples, "<i2")
    array = np.asarray(samples)
    if array.ndim != 1 or array.dtype.kind not in "fi":
        found = f"{array.dtype} of shape {list(array.shape)}"
        raise ConfigError(f"samples must be signed numbers of one channel, of shape [samples], not {found}")
    if array.dtype.kind == "f" and len(array) and not _peak(array) < _LOUDEST:
        raise ConfigError("the samples hold NaN, infinity, or numbers far beyond the 16-bit scale")
    return array


def _peak(samples: np.ndarray) -> float:
    return max(float(samples.max()), -float(samples.min()))


def is_unit_scale(samples: np.ndarray) -> bool:
    """Whether these look like the floats from -1 to 1 that most audio libraries give."""
    return samples.dtype.kind == "f" and len(samples) > 0 and 0 < _peak(samples) <= 1 and bool((samples % 1).any())


@dataclass(frozen=True, eq=False)
class Audio:
    """Samples in memory, from -32768 to 32767. The key seeds the dither."""

    samples: np.ndarray
    rate: int
    key: str = ""

    @property
    def name(self) -> str:
        """What messages call it."""
        return self.key

    @contextmanager
    def open(self) -> Iterator[Sound]:
        with located(self.key):
            samples = checked_samples(self.samples)
            blocks = (samples[start : start + _BLOCK].astype(np.float32) for start in range(0, len(samples), _BLOCK))
            yield Sound(checked_rate(self.rate), blocks)

    def read(self) -> Audio:
        return self

    def duration(self) -> float:
        return len(self.samples) / self.rate


class Spool:
    """A seekable copy of the latest command's output, so that it runs once for all the segments of its recording."""

    def __init__(self) -> None:
        self._latest: tuple[str | Path, IO[bytes]] | None = None

    def open(self, location: str | Path) -> IO[bytes]:
        latest = self._latest
        if latest is None or latest[0] != location:
            latest = self._latest = location, self._copy(location)
        return open(latest[1].name, "rb", buffering=0)

    @staticmethod
    def _copy(location: str | Path) -> IO[bytes]:
        copy = tempfile.NamedTemporaryFile(prefix="nnet-audio-")  # noqa: SIM115 (it lasts until it is replaced)
        with open_input(location) as file:
            if split_offset(location)[1]:
                copy.write(read_riff(file))
            else:
                shutil.copyfileobj(file, copy)
            copy.flush()
        return copy


def read_riff(file: IO[bytes]) -> bytes:
    """One WAV of an archive."""
    header = file.read(8)
    if not header.startswith(b"RIFF"):
        raise FormatError("expected a WAV, which starts with RIFF")
    size = int.from_bytes(header[4:], "little")
    return header + file.read(size if 0 < size < _UNKNOWN_SIZE else -1)


class _Decoder(soundfile.SoundFile):
    def __init__(self, file: IO[bytes]) -> None:
        """Given a descriptor, which it closes, libsndfile reads without calling back into Python."""
        super().__init__(file if isinstance(file, io.BytesIO) else os.dup(file.fileno()))

    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each read, which damages MP3, and fails on FLAC of unknown length."""
        return False


@dataclass(frozen=True)
class Recording:
    """A sound file, or a segment of one, which is read only when asked for."""

    key: str
    source: str | Path | bytes  # a file, Kaldi's `command |` or `file:offset`, or the bytes of a file
    channel: int = -1  # -1 is the first, with a warning if there are more
    start: float = 0.0  # in seconds
    end: float | None = None
    place: str = ""  # where it was listed, for messages
    spool: Spool = field(default_factory=Spool, compare=False, repr=False)

    @property
    def name(self) -> str:
        """What messages call it."""
        file = "" if isinstance(self.source, bytes) else input_name(self.source)
        return ": ".join(filter(None, (self.place, file)))

    @contextmanager
    def open(self) -> Iterator[Sound]:
        with located(self.place), ExitStack() as stack:
            file = stack.enter_context(self._file())
            with located("" if isinstance(self.source, bytes) else input_name(self.source)):
                try:
                    decoder = stack.enter_context(_Decoder(_with_known_size(file, stack)))
                    count = self._seek_segment(decoder)
                    yield Sound(checked_rate(decoder.samplerate), self._blocks(decoder, self._channel(decoder), count))
                except soundfile.LibsndfileError as cause:
                    reason = cause.error_string.rstrip(".")
                    raise FormatError(f"cannot be read as WAV, FLAC, Ogg, MP3 or other audio: {reason}") from None

    def read(self) -> Audio:
        with self.open() as sound:
            return Audio(np.concatenate([np.zeros(0, np.float32), *sound.blocks]), sound.rate, self.key)

    def duration(self) -> float:
        """In seconds. The sound is decoded, since a header can be wrong."""
        with self.open() as sound:
            return sum(len(block) for block in sound.blocks) / sound.rate

    def _file(self) -> IO[bytes]:
        source = self.source
        if isinstance(source, bytes):
            return io.BytesIO(source)
        if source == "-" or is_input_command(source) or split_offset(source)[1] or Path(source).is_fifo():
            return self.spool.open(source)
        with reporting(str(source), "read"):
            return open(source, "rb", buffering=0)

    def _channel(self, decoder: _Decoder) -> int:
        if self.channel >= decoder.channels:
            raise ConfigError(f"there is no channel {self.channel}: it has {decoder.channels}, counted from 0")
        if self.channel < 0 and decoder.channels > 1:
            log.warning("%s: taking the first of %d channels; --channel chooses one", self.name, decoder.channels)
        return max(self.channel, 0)

    def _seek_segment(self, decoder: _Decoder) -> int:
        """Go to the first sample, and give the most that there are to read."""
        shortfall = re.search(r"^data : (\d+) \(should be (\d+)\)", decoder.extra_info, re.MULTILINE)
        if shortfall and int(shortfall[2]) < int(shortfall[1]) < _UNKNOWN_SIZE:
            log.warning("%s: the file is cut short, with %s of %s bytes of sound", self.name, *shortfall.group(2, 1))
        seconds = decoder.frames / decoder.samplerate
        if self.start > seconds or (self.end or 0) > seconds + _MAX_OVERSHOOT:
            raise ConfigError(f"the segment is not within the recording, which lasts {seconds:.2f} s")
        first = int(self.start * decoder.samplerate + 0.5)
        if first:
            decoder.seek(first)
        last = decoder.frames if self.end is None else int(self.end * decoder.samplerate + 0.5)
        return min(last, decoder.frames) - first

    @staticmethod
    def _blocks(decoder: _Decoder, channel: int, count: int) -> Iterator[np.ndarray]:
        while count > 0:
            block = decoder.read(min(count, _BLOCK), "float32", always_2d=True)[:, channel]
            if not len(block):
                return
            count -= len(block)
            with np.errstate(over="ignore", invalid="ignore"):
                scaled = block * np.float32(FULL_SCALE)
            yield checked_samples(scaled)


def _with_known_size(file: IO[bytes], stack: ExitStack) -> IO[bytes]:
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


Utterance: TypeAlias = Audio | Recording
AudioLike: TypeAlias = "Utterance | str | Path | tuple[ArrayLike, int] | ArrayLike | bytes"


def as_utterance(audio: AudioLike, sample_rate: int | None = None, default_rate: int | None = None) -> Utterance:
    """A file's name, `(samples, rate)`, or samples at `sample_rate`, which is `default_rate` unless it is given."""
    if isinstance(audio, Audio | Recording):
        return audio
    if isinstance(audio, str | Path):
        return Recording(Path(audio).stem, Path(audio))
    if isinstance(audio, tuple) and len(audio) == 2:
        given, sample_rate = audio
    else:
        given = audio
    samples = checked_samples(given)
    if is_unit_scale(samples):
        warn_of_unit_scale()
    return Audio(samples, checked_rate((default_rate or 0) if sample_rate is None else sample_rate))


def warn_of_unit_scale() -> None:
    log.warning("the samples are all between -1 and 1, but Kaldi's scale is 16-bit: multiply them by %d", FULL_SCALE)


def read_audio(path: str | Path, channel: int = -1) -> Audio:
    """All of a sound file."""
    return Recording(Path(path).stem, Path(path), channel).read()
