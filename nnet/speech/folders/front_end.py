"""From sound to what a network takes: features, normalised if the model wants that, and online i-vectors."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnet.errors import ConfigError, located
from nnet.options import split_keywords
from nnet.speech.audio.reading import AudioLike, as_utterance
from nnet.speech.confs import among, read_keywords, read_options, refuse_other_types
from nnet.speech.features.cmvn import Cmvn, CmvnStream, OnlineCmvn, UtteranceCmvnStream
from nnet.speech.features.extraction import Features, FeatureStream
from nnet.speech.features.options import FEATURE_TYPES
from nnet.speech.folders.layout import ExtractorLayout, Layout
from nnet.speech.folders.layouts import read_extractor_conf
from nnet.speech.folders.options import FRONT_END_OPTIONS, FileOptions
from nnet.speech.ivectors.extractor import IvectorExtractor, require_sizes
from nnet.speech.ivectors.online import IvectorStream, Speaker
from nnet.speech.ivectors.options import IvectorOptions
from nnet.speech.pitch.options import PitchOptions
from nnet.speech.resample import OFFLINE_BANDWIDTH, ONLINE_BANDWIDTH
from nnet.speech.rows import append_rows


class Inputs(NamedTuple):
    feats: np.ndarray  # [frames, dim]; a recording that is shorter than a frame has none
    ivectors: np.ndarray | None  # a row for every `ivector_period` frames


class FrontEnd:
    """A model's features, CMVN and extractor. It holds no utterance's state, so streams and threads can share it."""

    def __init__(self, features: Features, extractor: IvectorExtractor | None = None, cmvn: Cmvn | None = None) -> None:
        self.features, self.extractor, self.cmvn = features, extractor, cmvn
        self._has_warned = False

    @property
    def ivector_period(self) -> int:
        """0 if there are no i-vectors."""
        return self.extractor.options.ivector_period if self.extractor else 0

    @property
    def needs_whole_utterances(self) -> bool:
        """Whether it normalises as apply-cmvn does, which no stream and no online decoder can."""
        return self.cmvn is not None and not isinstance(self.cmvn, OnlineCmvn)

    def inputs(self, audio: AudioLike, sample_rate: int | None = None, speaker: Speaker | None = None) -> Inputs:
        """The network's inputs for one utterance. Give the same `speaker` with each utterance of one person."""
        utterance = as_utterance(audio, sample_rate, self.features.options.rate)
        feats, ivectors = np.zeros((0, self.features.dim), np.float32), []
        with utterance.open() as sound:
            stream = FrontEndStream(self, sound.rate, utterance.key, speaker)
            for samples, is_last in sound.marked_blocks():
                append_rows(feats, stream.push(samples, is_last))
                if stream.ivectors:
                    ivectors.append(stream.ivectors.of_new_periods(is_last))
        stream.update_speaker()
        return Inputs(feats, np.concatenate(ivectors) if ivectors else None)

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

    def too_short(self) -> ConfigError:
        return ConfigError(f"the audio is too short for one frame of {self.features.options.frame_length:g} ms")


class FrontEndStream:
    """One utterance, whose samples come in pieces of any length. The key seeds the dither."""

    def __init__(
        self, front_end: FrontEnd, sample_rate: int, key: str, speaker: Speaker | None, live: bool = False
    ) -> None:
        front_end.check_bandwidth(sample_rate)
        self._speaker = speaker
        self._features = FeatureStream(front_end.features, sample_rate, key, live)
        self._dim_without_pitch = front_end.features.options.dim
        self._cmvn = _cmvn_stream(front_end.cmvn, speaker or Speaker()) if front_end.cmvn else None
        self.ivectors = IvectorStream(front_end.extractor, speaker) if front_end.extractor else None

    def push(self, samples: np.ndarray, last: bool) -> np.ndarray:
        """The network's features that these samples complete. `ivectors` takes them too, without pitch or CMVN."""
        feats = self._features.push(samples, last)
        if self.ivectors:
            self.ivectors.push(feats[:, : self._dim_without_pitch], last)
        return self._cmvn.push(feats, last) if self._cmvn else feats

    def update_speaker(self) -> None:
        """Hand the utterance's statistics to its speaker, once the last i-vector has been estimated."""
        if self._cmvn and self._speaker:
            self._speaker.input_cmvn = self._cmvn.speaker_stats
        if self.ivectors:
            self.ivectors.update_speaker()


def _cmvn_stream(cmvn: Cmvn, speaker: Speaker) -> CmvnStream | UtteranceCmvnStream:
    if isinstance(cmvn, OnlineCmvn):
        return CmvnStream(cmvn, speaker.input_cmvn)
    return UtteranceCmvnStream(cmvn, speaker.input_cmvn, speaker.input_cmvn_is_complete)


def front_end_of(
    layout: Layout, needs_ivectors: bool, overrides: Mapping[str, Any], input_dim: int | None = None
) -> FrontEnd:
    """A folder's front end, which resamples any rate. It has no pitch if `input_dim` leaves no room for any."""
    overrides = {"allow_downsample": True, "allow_upsample": True, **overrides}
    with located(str(layout.folder)):
        refuse_other_types(overrides, layout.feature_type, FEATURE_TYPES)
    bandwidth = ONLINE_BANDWIDTH if layout.is_online else OFFLINE_BANDWIDTH
    features = _features(layout.feature_type, layout.feature_conf, overrides, bandwidth)
    if layout.offers_pitch and (input_dim is None or input_dim > features.dim):
        features = _with_pitch(features, layout.pitch_conf, overrides)
    extractor = _extractor(layout.extractor, overrides) if needs_ivectors and layout.extractor else None
    if layout.cmvn_stats:
        return FrontEnd(features, extractor, OnlineCmvn(layout.cmvn_conf, layout.cmvn_stats))
    cmvn = Cmvn(layout.cmvn_conf, features.dim) if layout.cmvn_conf else None
    return FrontEnd(features, extractor, cmvn if cmvn and cmvn.options.norm_means else None)


def read_front_end(feature_type: str | None = None, **options: Any) -> FrontEnd:
    """A front end without a folder. The keywords are those of `FRONT_END_OPTIONS`; the default type is mfcc."""
    split_keywords(options, *FRONT_END_OPTIONS)
    files = FileOptions(**among(options, FileOptions))
    if files.feature_type and feature_type not in (None, files.feature_type):
        raise ConfigError(f"--feature-type={feature_type} cannot go with --{files.feature_type}-config")
    feature_type = files.feature_type or feature_type or "mfcc"
    refuse_other_types(options, feature_type, FEATURE_TYPES)
    features = _features(feature_type, files.mfcc_config or files.fbank_config, options, OFFLINE_BANDWIDTH)
    if files.online_pitch_config:
        features = _with_pitch(features, files.online_pitch_config, options)
    if not files.ivector_extraction_config:
        return FrontEnd(features)
    extractor = _extractor(read_extractor_conf(files.ivector_extraction_config), options)
    require_sizes(extractor.mismatches(features.options.dim))
    return FrontEnd(features, extractor)


def _features(feature_type: str, conf: Path | None, overrides: Mapping[str, Any], bandwidth: float) -> Features:
    with located(str(conf or "")):
        return Features(read_options(FEATURE_TYPES[feature_type], conf, overrides), bandwidth=bandwidth)


def _with_pitch(features: Features, conf: Path | None, overrides: Mapping[str, Any]) -> Features:
    """Flags that move the frames move those of both kinds."""
    framing = {name: overrides[name] for name in ("sample_frequency", "frame_shift", "snip_edges") if name in overrides}
    keywords = {"sample_frequency": features.options.rate, **read_keywords(conf, PitchOptions), **framing}
    with located(str(conf or "")):
        return Features(features.options, PitchOptions(**keywords), features.bandwidth)


def _extractor(layout: ExtractorLayout, overrides: Mapping[str, Any]) -> IvectorExtractor:
    return IvectorExtractor(layout.files, IvectorOptions(**{**layout.settings, **among(overrides, IvectorOptions)}))
