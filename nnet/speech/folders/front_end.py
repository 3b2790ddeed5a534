"""From sound to what a network takes: features, normalised if the model wants that, and online i-vectors."""

from __future__ import annotations

import logging
from typing import NamedTuple

import numpy as np

from nnet.speech.audio.reading import AudioLike, Utterance, as_utterance
from nnet.speech.features.cmvn import CmvnStream, OnlineCmvn
from nnet.speech.features.mel import Features
from nnet.speech.ivectors.extractor import IvectorExtractor
from nnet.speech.ivectors.online import Speaker, extract_ivectors

_BLOCK = 4096  # frames


class Inputs(NamedTuple):
    feats: np.ndarray  # [frames, dim]; a recording that is shorter than a frame has none
    ivectors: np.ndarray | None  # a row for every `ivector_period` frames


class FrontEnd:
    def __init__(
        self, features: Features, extractor: IvectorExtractor | None = None, cmvn: OnlineCmvn | None = None
    ) -> None:
        self.features, self.extractor, self.cmvn = features, extractor, cmvn
        self._has_warned = False

    @property
    def ivector_period(self) -> int:
        """0 if there are no i-vectors."""
        return self.extractor.options.ivector_period if self.extractor else 0

    def inputs(self, audio: AudioLike, sample_rate: int | None = None, speaker: Speaker | None = None) -> Inputs:
        """The network's inputs for one utterance. Give the same `speaker` with each utterance of one person."""
        feats = self.raw_features(as_utterance(audio, sample_rate, self.features.options.rate))
        ivectors = extract_ivectors(self.extractor, feats, speaker) if self.extractor else None
        normalizer = Normalizer(self.cmvn, speaker)
        for start in range(0, len(feats), _BLOCK):
            feats[start : start + _BLOCK] = normalizer.push(feats[start : start + _BLOCK])
        normalizer.update_speaker()
        return Inputs(feats, ivectors)

    def raw_features(self, utterance: Utterance) -> np.ndarray:
        with utterance.open() as sound:
            self.check_bandwidth(sound.rate)
            return self.features.of_sound(sound, utterance.key)

    def check_bandwidth(self, sample_rate: int) -> None:
        """Warn, once, of audio that leaves the upper filters empty."""
        options = self.features.options
        if sample_rate / 2 < options.top_freq and options.allow_upsample and not self._has_warned:
            self._has_warned = True
            logging.getLogger("nnet").warning(
                "audio at %d Hz has a bandwidth of %g Hz, but the model listens up to %g Hz; it will be less accurate",
                sample_rate,
                sample_rate / 2,
                options.top_freq,
            )


class Normalizer:
    """The online CMVN of a network's input, for one utterance. Without `cmvn`, it changes nothing."""

    def __init__(self, cmvn: OnlineCmvn | None, speaker: Speaker | None) -> None:
        self._speaker = speaker
        self._stream = CmvnStream(cmvn, speaker.input_cmvn if speaker else None) if cmvn else None

    def push(self, feats: np.ndarray) -> np.ndarray:
        return self._stream.push(feats) if self._stream else feats

    def update_speaker(self) -> None:
        if self._stream and self._speaker:
            self._speaker.input_cmvn = self._stream.speaker_stats
