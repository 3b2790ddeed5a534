"""Sound from files, commands and arrays, as blocks of one channel on Kaldi's 16-bit scale."""

from __future__ import annotations

import io
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import numpy as np
import soundfile
from numpy.typing import ArrayLike

from nnet.errors import ConfigError, FormatError, located
from nnet.formats.io.files import input_name, is_input_command, reporting, split_offset
from nnet.speech.audio.sound_files import SoundReader, Spool, unread_share, with_known_size
from nnet.speech.features.options import checked_rate

log = logging.getLogger("nnet")

FULL_SCALE = 32768
_LOUDEST = 1e12  # beyond this, a frame's energy could overflow a float32
_BLOCK = 1 << 17  # samples that are read at once
_MAX_UNREAD = 0.2  # of a file; less may be only its tags
_MAX_OVERSHOOT = 0.5  # seconds by which a segment may end after its recording, as in extract-segments


class Sound(NamedTuple):
    """An open recording."""

    rate: int
    blocks: Iterator[np.ndarray]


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
                if not file.read(1):
                    raise FormatError("it is empty")
                try:
                    file = stack.enter_context(self.spool.with_known_length(self.source, file))
                    decoder = stack.enter_context(SoundReader(with_known_size(file, stack)))
                    if decoder.is_cut_short():
                        log.warning("%s: the file is cut short", self.name)
                    count = self._seek_segment(decoder)
                    yield Sound(checked_rate(decoder.samplerate), self._blocks(decoder, self._channel(decoder), count))
                    if unread_share(decoder, file) > _MAX_UNREAD:
                        log.warning("%s: this seems to be several files joined; only the first is read", self.name)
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
        if source == "-" or is_input_command(source) or split_offset(source)[1]:
            return self.spool.copy_of(source)
        with reporting(str(source), "read"):
            if Path(source).is_fifo():
                return self.spool.copy_of(source)
            return open(source, "rb", buffering=0)

    def _channel(self, decoder: SoundReader) -> int:
        if self.channel >= decoder.channels:
            raise ConfigError(f"there is no channel {self.channel}: it has {decoder.channels}, counted from 0")
        if self.channel < 0 and decoder.channels > 1:
            log.warning("%s: taking the first of %d channels; --channel chooses one", self.name, decoder.channels)
        return max(self.channel, 0)

    def _seek_segment(self, decoder: SoundReader) -> int:
        """Go to the first sample, and give the most that there are to read."""
        seconds = decoder.frames / decoder.samplerate
        if self.start > seconds or (self.end or 0) > seconds + _MAX_OVERSHOOT:
            raise ConfigError(f"the segment is not within the recording, which lasts {seconds:.2f} s")
        first = int(self.start * decoder.samplerate + 0.5)
        if first:
            decoder.seek(first)
        last = decoder.frames if self.end is None else int(self.end * decoder.samplerate + 0.5)
        return min(last, decoder.frames) - first

    @staticmethod
    def _blocks(decoder: SoundReader, channel: int, count: int) -> Iterator[np.ndarray]:
        while count > 0:
            block = decoder.read(min(count, _BLOCK), "float32", always_2d=True)[:, channel]
            if not len(block):
                return
            count -= len(block)
            decoder.frames_read += len(block)
            with np.errstate(over="ignore", invalid="ignore"):
                scaled = block * np.float32(FULL_SCALE)
            yield checked_samples(scaled)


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
    """All of one channel of a sound file, on the 16-bit scale. Channel -1 is the first, with a warning of any more."""
    return Recording(Path(path).stem, Path(path), channel).read()
