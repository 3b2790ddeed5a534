"""What a decoder of sound files offers, and the one for whole 16-bit PCM WAVs, whose samples need no decoding."""

from __future__ import annotations

import os
import wave
from collections.abc import Iterator
from typing import IO, Protocol

import numpy as np

BLOCK = 1 << 17  # samples that are read at once


class Decoder(Protocol):
    rate: int
    channels: int

    @property
    def length(self) -> int | None:
        """In samples. It is known at the latest when `blocks` has met the end of the sound."""

    def blocks(self, channel: int, first: int, stop: int | None) -> Iterator[np.ndarray]:
        """Samples `first` to `stop`, or as many as there are, as float32 on the 16-bit scale."""


class PcmWav:
    """A direct read saves FFmpeg's import, and its probing, which takes longer than a short file's features."""

    def __init__(self, file: IO[bytes], header: wave.Wave_read, start: int) -> None:
        self._file, self._start = file, start
        self.rate, self.channels = header.getframerate(), header.getnchannels()
        self.length = header.getnframes()

    @classmethod
    def of(cls, file: IO[bytes]) -> PcmWav | None:
        """None unless the file is a 16-bit WAV that holds the samples that its header states."""
        try:
            header = wave.Wave_read(file)  # this leaves the file at the first sample
        except (wave.Error, EOFError, RuntimeError):
            return None
        start, size = file.tell(), 2 * header.getnchannels() * header.getnframes()
        is_whole = 0 < size <= file.seek(0, os.SEEK_END) - start
        return cls(file, header, start) if header.getsampwidth() == 2 and is_whole else None

    def blocks(self, channel: int, first: int, stop: int | None) -> Iterator[np.ndarray]:
        stop = self.length if stop is None else min(stop, self.length)
        for start in range(first, stop, BLOCK):
            self._file.seek(self._start + 2 * self.channels * start)
            data = self._file.read(2 * self.channels * min(BLOCK, stop - start))
            yield np.frombuffer(data, "<i2")[channel :: self.channels].astype(np.float32)
