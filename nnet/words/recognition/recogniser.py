"""Decoding with Vosk, which judges a model folder as its users will run it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np

from nnet.errors import ConfigError, FormatError, import_extra
from nnet.speech.audio.reading import FULL_SCALE, Recording
from nnet.speech.resample import resample

_FEED_SECONDS = 0.2  # of audio in each call, as from a microphone


class Recogniser:
    """`grammar` lists the only phrases to listen for. Without it, the folder's language model is used."""

    def __init__(self, folder: Path, sample_rate: int, grammar: Any = None) -> None:
        vosk = import_extra("vosk", "vosk")
        vosk.SetLogLevel(-2)  # errors only
        phrases = [json.dumps(grammar.phrases, ensure_ascii=False)] if grammar else []
        try:
            self._decoder = vosk.KaldiRecognizer(vosk.Model(str(folder)), sample_rate, *phrases)
        except Exception:  # Vosk raises nothing more specific
            raise FormatError(f"{folder}: Vosk cannot load this folder") from None
        self._rate = sample_rate

    def hear(self, recording: Recording) -> list[str]:
        """Asking for the final result makes Vosk forget the utterance, so none depends on those before it."""
        audio = recording.read()
        samples = np.rint(resample(audio.samples, audio.rate, self._rate)).clip(-FULL_SCALE, FULL_SCALE - 1)
        results, step = [], round(_FEED_SECONDS * self._rate)
        try:
            for start in range(0, len(samples), step):
                if self._decoder.AcceptWaveform(samples[start : start + step].astype("<i2").tobytes()):
                    results.append(self._decoder.Result())
        except Exception as cause:
            raise ConfigError(f"{recording.name}: Vosk failed: {cause}") from None
        results.append(self._decoder.FinalResult())
        return [word for result in results for word in json.loads(result).get("text", "").split()]
