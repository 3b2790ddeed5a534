"""Sound from files, commands and arrays, as blocks of one channel on Kaldi's 16-bit scale."""

from __future__ import annotations

import io
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from nnet.errors import ConfigError, FormatError, located
from nnet.formats.io.files import input_name, is_input_command, reporting, split_offset
from nnet.formats.io.jobs import note_input
from nnet.speech.audio.decoder import BLOCK, Decoder, PcmWav
from nnet.speech.audio.samples import FULL_SCALE, checked_rate, checked_samples, full_scale_of, rescaled
from nnet.speech.audio.spool import Spool

log = logging.getLogger("nnet")

_MAX_OVERSHOOT = 0.5  # seconds by which a segment may end after its recording, as in extract-segments
_FAINT = FULL_SCALE / 100  # a channel whose peak is under this may be unused
_UNHEARD_WINDOWS = 4  # quarters of a second in which only another channel has sound; fewer may be a click
_LOUDER = 10  # a faint channel is unused if another is not faint, and peaks this many times as high


class Sound(NamedTuple):
    """An open recording, whose blocks are float32 on the 16-bit scale."""

    rate: int
    blocks: Iterator[np.ndarray]

    def marked_blocks(self) -> Iterator[tuple[np.ndarray, bool]]:
        """Each block, and whether it is the last. There is at least one, which may be empty."""
        block = next(self.blocks, np.zeros(0, np.float32))
        for following in self.blocks:
            yield block, False
            block = following
        yield block, True


@dataclass(frozen=True, eq=False)
class Audio:
    """Samples in memory: floats from -1 to 1, or numbers on the 16-bit scale. The key seeds the dither.

    The samples show their scale, unless `full_scale` states it: 1, or 32768.
    """

    samples: np.ndarray
    rate: int
    key: str = ""
    full_scale: float | None = None

    @property
    def name(self) -> str:
        """What messages call it."""
        return self.key

    @contextmanager
    def open(self) -> Iterator[Sound]:
        with located(self.key):
            samples = checked_samples(self.samples)
            scale = full_scale_of(samples) if self.full_scale is None else self.full_scale
            blocks = (rescaled(samples[start : start + BLOCK], scale) for start in range(0, len(samples), BLOCK))
            yield Sound(checked_rate(self.rate), blocks)

    def read(self) -> Audio:
        """On the 16-bit scale."""
        return self if self.full_scale == FULL_SCALE else _read_whole(self)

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

    def __post_init__(self) -> None:
        self._note_input()  # as soon as it is listed, so that a job which would overwrite it stops before its work

    def _note_input(self) -> None:
        if not isinstance(self.source, bytes):
            note_input(self.source)

    @property
    def _file_name(self) -> str:
        return "" if isinstance(self.source, bytes) else input_name(self.source)

    @property
    def name(self) -> str:
        """What messages call it."""
        return ": ".join(filter(None, (self.place, self._file_name)))

    @contextmanager
    def open(self) -> Iterator[Sound]:
        with located(self.place), self._file() as file, located(self._file_name), _decoder_of(file) as decoder:
            yield Sound(checked_rate(decoder.rate), self._segment(decoder, self._channel(decoder)))

    def read(self) -> Audio:
        """On the 16-bit scale."""
        return _read_whole(self)

    def duration(self) -> float:
        """In seconds. The sound is decoded, since a header can be wrong."""
        with self.open() as sound:
            return sum(len(block) for block in sound.blocks) / sound.rate

    @property
    def is_spooled(self) -> bool:
        """Whether the source is no file of its own: a command, a pipe or a place in an archive."""
        source = self.source
        if isinstance(source, bytes):
            return False
        return bool(source == "-" or is_input_command(source) or split_offset(source)[1]) or _is_fifo(source)

    def _file(self) -> IO[bytes]:
        if isinstance(self.source, bytes):
            return io.BytesIO(self.source)
        self._note_input()
        with reporting(str(self.source), "read"):
            return self.spool.copy_of(self.source) if self.is_spooled else open(self.source, "rb")

    def _channel(self, decoder: Decoder) -> int:
        if self.channel >= decoder.channels:
            raise ConfigError(f"there is no channel {self.channel}: it has {decoder.channels}, counted from 0")
        if self.channel < 0 and decoder.channels > 1:
            log.warning("%s: taking the first of %d channels; --channel chooses one", self.name, decoder.channels)
        return max(self.channel, 0)

    def _segment(self, decoder: Decoder, channel: int) -> Iterator[np.ndarray]:
        stop = None if self.end is None else int(self.end * decoder.rate + 0.5)
        self._require_within(decoder)
        is_doubtful = self.channel < 0 and decoder.channels > 1
        peaks = []
        for block in filter(len, decoder.blocks(channel, int(self.start * decoder.rate + 0.5), stop)):
            if is_doubtful:
                peaks.append(_peaks(block, decoder.rate))
            yield block
        self._require_within(decoder)  # most files show their length only by ending
        if peaks:
            self._refuse_unheard_channel(np.concatenate(peaks), decoder.channels)

    def _refuse_unheard_channel(self, peaks: np.ndarray, channels: int) -> None:
        """A single microphone is often recorded on the right channel alone, and a call has a speaker on each."""
        for channel in range(1, channels):
            with replace(self, channel=channel).open() as sound:
                others = np.concatenate([_peaks(block, sound.rate) for block in sound.blocks])
            is_louder = others > np.maximum(_LOUDER * peaks, _FAINT)
            if peaks.max() < _FAINT and is_louder.any():
                raise ConfigError(
                    f"its first channel is silent, but channel {channel} is not: give --channel={channel}"
                )
            if np.count_nonzero(is_louder) >= _UNHEARD_WINDOWS:
                raise ConfigError(
                    f"channel {channel} has sound that the first lacks, as in a call with a speaker on each: "
                    f"give --channel=0 or --channel={channel}, or mix the channels"
                )

    def _require_within(self, decoder: Decoder) -> None:
        if decoder.length is not None:
            seconds = decoder.length / decoder.rate
            if self.start > seconds or (self.end or 0) > seconds + _MAX_OVERSHOOT:
                raise ConfigError(f"the segment is not within the recording, which lasts {seconds:.2f} s")


def _peaks(block: np.ndarray, rate: int) -> np.ndarray:
    """The peak of each quarter of a second."""
    return np.maximum.reduceat(np.abs(block), np.arange(0, len(block), max(rate // 4, 1)))


def _is_fifo(path: str | Path) -> bool:
    with suppress(OSError):  # opening the file will report it
        return Path(path).is_fifo()
    return False


def _decoder_of(file: IO[bytes]) -> AbstractContextManager[Decoder]:
    if not file.read(1):
        raise FormatError("it is empty")
    file.seek(0)
    if wav := PcmWav.of(file):
        return nullcontext(wav)
    from nnet.speech.audio.ffmpeg import open_decoder

    return open_decoder(file)


Utterance: TypeAlias = Audio | Recording
AudioLike: TypeAlias = "Utterance | str | Path | tuple[ArrayLike, int] | ArrayLike | bytes"


def _read_whole(utterance: Utterance) -> Audio:
    with utterance.open() as sound:
        return Audio(np.concatenate([np.zeros(0, np.float32), *sound.blocks]), sound.rate, utterance.key, FULL_SCALE)


def as_utterance(audio: AudioLike, sample_rate: int | None, default_rate: int) -> Utterance:
    """A file's name, `(samples, rate)`, or samples at `sample_rate`, which is `default_rate` unless it is given."""
    if isinstance(audio, Audio | Recording):
        return audio
    if isinstance(audio, str | Path):
        return Recording(Path(audio).stem, Path(audio))
    if isinstance(audio, tuple) and len(audio) == 2:
        samples, sample_rate = audio
    else:
        samples = audio
    return Audio(checked_samples(samples), checked_rate(default_rate if sample_rate is None else sample_rate))


def read_audio(path: str | Path, channel: int = -1) -> Audio:
    """All of one channel of a sound file, on the 16-bit scale. Channel -1 is the first, with a warning of any more."""
    return Recording(Path(path).stem, Path(path), channel).read()
