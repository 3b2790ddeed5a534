"""A model folder: a network, with the front end that its own files describe."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nnet.devices import Device
from nnet.errors import ConfigError, FormatError, located
from nnet.network import Network, read
from nnet.options import split_keywords
from nnet.runtime.inference.chunks import Chunker
from nnet.runtime.options import ComputeOptions, StreamOptions
from nnet.speech.audio.reading import AudioLike, Utterance, as_utterance
from nnet.speech.audio.recordings import find_recordings
from nnet.speech.audio.samples import LiveScaler, checked_rate
from nnet.speech.confs import among, read_options
from nnet.speech.features.vad import VadOptions
from nnet.speech.folders.ahead import OnFailure
from nnet.speech.folders.front_end import FrontEnd, Inputs, front_end_of
from nnet.speech.folders.layout import Layout
from nnet.speech.folders.layouts import find_layout
from nnet.speech.folders.options import FRONT_END_OPTIONS, XVECTOR_OPTIONS, FileOptions, XvectorOptions
from nnet.speech.folders.pieces import PieceComputer, joined
from nnet.speech.folders.speakers import with_speakers
from nnet.speech.folders.xvectors import Whitener, speech_frames, with_extract_config
from nnet.speech.ivectors.extractor import require_sizes
from nnet.speech.ivectors.online import Speaker
from nnet.speech.resample import resample

if TYPE_CHECKING:
    from nnet.speech.folders.recurrent import RecurrentComputer
    from nnet.speech.folders.streams import AudioStream

log = logging.getLogger("nnet")

_RECIPE_VAD = {"vad_energy_threshold": 5.5, "vad_frames_context": 2, "vad_proportion_threshold": 0.12}
_PITCH_DIMS = (3, 4)  # columns that Kaldi's pitch features add
_BIDIRECTIONAL_CHUNKS: dict[str, Any] = {  # with which Kaldi's BLSTM recipes decode
    "frames_per_chunk": 150,
    "extra_left_context": 50,
    "extra_right_context": 50,
    "extra_left_context_initial": 0,
    "extra_right_context_final": 0,
}


def read_folder(
    path: str | Path, device: str | Device = "cpu", *, frame_subsampling_factor: int | None = None, **options: Any
) -> ModelFolder:
    """A model folder of Vosk's or Kaldi's, which runs on audio.

    Args:
        path: the folder. docs/audio.md lists the layouts.
        device: where its network computes: `cpu`, `cuda[:N]` or `opencl[:N]`.
        frame_subsampling_factor: in place of the folder's.
        **options: Kaldi's flags, with underscores, to override the folder's settings: `dither=0`.
    """
    split_keywords(options, *FRONT_END_OPTIONS, *XVECTOR_OPTIONS)
    layout = find_layout(Path(path), FileOptions(**among(options, FileOptions)))
    network = read(layout.network, device) if layout.network.is_file() else None
    if network:
        needs_ivectors = "ivector" in network.input_dims
    else:
        needs_ivectors = layout.extractor is not None and os.path.isdir(layout.extractor.files.ivector_extractor.parent)
    _require_files(layout, layout.missing(needs_ivectors))
    assert network is not None
    if layout.extract_config:
        network = with_extract_config(network, layout.extract_config)
    front_end = front_end_of(layout, needs_ivectors, options, network.input_dims.get("input"))
    with located(str(layout.folder)):
        require_sizes(_mismatches(layout, front_end, network))
        factor = layout.subsampling_factor(network) if frame_subsampling_factor is None else frame_subsampling_factor
        factor = StreamOptions(frame_subsampling_factor=factor).frame_subsampling_factor
    return ModelFolder(layout, front_end, network, factor, options)


def _require_files(layout: Layout, missing: list[Path]) -> None:
    if missing:
        names = ", ".join(layout.shown(path) for path in missing)
        raise FormatError(f"{layout.folder}: this {layout.kind} lacks {names}")


def _mismatches(layout: Layout, front_end: FrontEnd, network: Network) -> list[str]:
    dim, takes, extractor = front_end.features.dim, network.input_dims, front_end.extractor
    found = extractor.mismatches(front_end.features.options.dim) if extractor else []
    if front_end.cmvn and front_end.cmvn.dim != dim:
        found.append(f"the features have {dim} dimensions, but {layout.cmvn_stats} has {front_end.cmvn.dim}")
    if "input" not in takes:
        found.append(f"{layout.network} has no input node 'input'")
    elif takes["input"] != dim:
        hint = " (perhaps with pitch, but there is no pitch.conf)" if takes["input"] - dim in _PITCH_DIMS else ""
        source = layout.feature_conf or f"Kaldi's default {layout.feature_type}"
        pitch = " with pitch" if front_end.features.pitch else ""
        found.append(f"{source}{pitch} gives {dim} features, but {layout.network} takes {takes['input']}{hint}")
    if "ivector" in takes and (not extractor or extractor.dim != takes["ivector"]):
        given = f"{extractor.files.ivector_extractor} gives {extractor.dim}" if extractor else "there is no extractor"
        found.append(f"{layout.network} takes i-vectors of {takes['ivector']} dimensions, but {given}")
    return found


class ModelFolder:
    """Made by `read_folder`. Its `network` may be changed in place, or replaced.

    Wherever a method takes `audio`, that is a file's name, `(samples, rate)`, or samples at `sample_rate`, which is the
    model's unless it is given. Samples are floats from -1 to 1, or on the 16-bit scale.
    """

    def __init__(
        self, layout: Layout, front_end: FrontEnd, network: Network, subsampling: int, options: Mapping[str, Any]
    ) -> None:
        self.layout, self.front_end, self.network = layout, front_end, network
        self.frame_subsampling_factor = subsampling
        chunking = {
            "chunk_size": layout.max_chunk_size or XvectorOptions.chunk_size,
            "min_chunk_size": layout.min_chunk_size,
        }
        self.xvector_options = XvectorOptions(**among({**chunking, **options}, XvectorOptions))
        if (layout.extract_config or layout.max_chunk_size) and not layout.vad_conf:
            log.info("%s: it lacks conf/vad.conf, so that of Kaldi's x-vector recipes is used", layout.folder)
            options = {**_RECIPE_VAD, **options}
        self.vad_options = read_options(VadOptions, layout.vad_conf, options)

    @property
    def sample_rate(self) -> int:
        """The rate, in Hz, at which features are made. Audio of another rate is resampled."""
        return self.front_end.features.options.rate

    @property
    def frame_shift(self) -> float:
        """Seconds between frames of features. Between outputs there are `frame_subsampling_factor` of them."""
        return self.front_end.features.options.shift / self.sample_rate

    def resample(self, samples: np.ndarray, sample_rate: int) -> np.ndarray:
        """To the model's rate, as its decoder would. The scale of the samples stays as it is."""
        return resample(samples, sample_rate, self.sample_rate, self.front_end.features.bandwidth)

    def inputs(self, audio: AudioLike, sample_rate: int | None = None, speaker: Speaker | None = None) -> Inputs:
        """The features and the online i-vectors that the network takes. A speaker model takes voiced frames only."""
        if self.layout.is_speaker_model:
            utterance = as_utterance(audio, sample_rate, self.sample_rate)
            return Inputs(self._speech_frames(utterance, self.xvector_options), None)
        return self.front_end.inputs(audio, sample_rate, speaker)

    def compute(
        self, audio: AudioLike, sample_rate: int | None = None, speaker: Speaker | None = None, **options: Any
    ) -> np.ndarray:
        """The output for one utterance: [frames, dim]. The keywords are those of `Network.compute`.

        A recurrent network carries its state through the utterance, unless a keyword such as `frames_per_chunk` asks
        for nnet3-compute's chunks.
        """
        utterance = as_utterance(audio, sample_rate, self.sample_rate)
        ((_, output),) = joined(self._computer(**options).blocks([(utterance, speaker)], None))
        return output

    def outputs(
        self, audio: AudioLike, sample_rate: int | None = None, speaker: Speaker | None = None, **options: Any
    ) -> Iterator[np.ndarray]:
        """The rows of `compute`, a minute or so at a time, for a recording whose output would fill the memory."""
        utterance = as_utterance(audio, sample_rate, self.sample_rate)
        return (block.rows for block in self._computer(**options).blocks([(utterance, speaker)], None))

    def compute_all(
        self,
        audio: str | Path | Iterable[Utterance],
        utt2spk: Mapping[str, str] | None = None,
        on_failure: OnFailure | None = None,
        **options: Any,
    ) -> Iterator[tuple[str, np.ndarray]]:
        """(key, output) for each utterance of a folder of audio, a wav.scp or a list, computed in batches.

        An utterance that cannot be computed is an error, unless `on_failure` is given; that is then called with it.
        """
        utterances = find_recordings(audio) if isinstance(audio, str | Path) else audio
        return joined(self._computer(**options).blocks(with_speakers(utterances, utt2spk, self.front_end), on_failure))

    def stream(
        self,
        sample_rate: int | None = None,
        speaker: Speaker | None = None,
        key: str = "",
        *,
        full_scale: float | None = None,
        **options: Any,
    ) -> AudioStream:
        """A stream that takes samples at this rate. `key` seeds the dither. The keywords are `Network.stream`'s.

        The first samples show their scale, unless `full_scale` states it: 1, or 32768.
        """
        from nnet.speech.folders.streams import AudioStream, LiveFrontEnd

        self._require_acoustic_model()
        if self.front_end.needs_whole_utterances:
            cause = "the network takes features that are normalised by whole utterances, so it cannot stream"
            raise ConfigError(f"{self.layout.cmvn_conf}: {cause}; use compute")
        with located(str(self.layout.network)):
            stream = self.network.stream(**{"frame_subsampling_factor": self.frame_subsampling_factor, **options})
        rate = checked_rate(self.sample_rate if sample_rate is None else sample_rate)
        return AudioStream(LiveScaler(rate, full_scale), LiveFrontEnd(self.front_end, rate, key, speaker), stream)

    def _require_acoustic_model(self) -> None:
        if self.layout.is_speaker_model:
            raise ConfigError(f"{self.layout.folder}: this is a {self.layout.kind}; use nnet-xvector-compute, or embed")

    def _computer(self, precision: str | None = None, **options: Any) -> PieceComputer | RecurrentComputer:
        self._require_acoustic_model()
        options = {"frame_subsampling_factor": self.frame_subsampling_factor, **options}
        settings = ComputeOptions.from_keywords(options)
        network = self.network.with_precision(precision)
        with located(str(self.layout.network)):
            asks_for_chunks = among(options, StreamOptions) != options
            if asks_for_chunks or not Chunker(network.runner(settings.node).graph, settings).is_recurrent:
                return PieceComputer(self.front_end, network, settings)
            from nnet.speech.folders.recurrent import RecurrentComputer

            try:
                return RecurrentComputer(self.front_end, partial(network.stream, **options), network.device)
            except ConfigError:  # a recurrence that runs backwards in time cannot stream
                return PieceComputer(self.front_end, network, replace(settings, **_BIDIRECTIONAL_CHUNKS))

    def embed(
        self, audio: AudioLike, sample_rate: int | None = None, *, precision: str | None = None, **options: Any
    ) -> np.ndarray:
        """One vector for an utterance. The keywords are nnet-xvector-compute's flags, such as `whiten=True`."""
        settings = XvectorOptions.from_keywords({**vars(self.xvector_options), **options})
        self.check_embedding(settings)
        utterance = as_utterance(audio, sample_rate, self.sample_rate)
        feats = self._speech_frames(utterance, settings)
        chunk_size = settings.chunk_size if settings.chunk_size >= 0 else self.layout.max_chunk_size or -1
        with located(utterance.name):
            xvector = self.network.embed(
                feats, chunk_size, settings.min_chunk_size, settings.pad_input, node=settings.node, precision=precision
            )
        return self._whitener.apply(xvector, settings.normalize_length) if settings.whiten else xvector

    def _speech_frames(self, utterance: Utterance, settings: XvectorOptions) -> np.ndarray:
        with utterance.open() as sound:
            self.front_end.check_bandwidth(sound.rate)
            feats = self.front_end.features.of_sound(sound, utterance.key)
            if not len(feats):
                raise self.front_end.too_short()
            return speech_frames(feats, settings, self.vad_options)

    def check_embedding(self, settings: XvectorOptions) -> None:
        """Refuse now what would fail for every utterance."""
        if self.network.transitions is not None or self.front_end.extractor:
            raise ConfigError(f"{self.layout.folder}: this is an acoustic model; use nnet-compute, or compute")
        most = self.layout.max_chunk_size
        if most and settings.chunk_size > most:
            cause = f"its max_chunk_size is {most}, and the network would ignore the rest of each chunk"
            raise ConfigError(f"{self.layout.folder}: --chunk-size={settings.chunk_size} is too large: {cause}")
        if settings.whiten:
            self._whitener.apply(np.zeros(self.network.dim(settings.node)), normalize_length=False)

    @cached_property
    def _whitener(self) -> Whitener:
        layout = self.layout
        files = layout.mean or layout.folder / "mean.vec", layout.transform or layout.folder / "transform.mat"
        _require_files(layout, [path for path in files if not os.path.isfile(path)])
        return Whitener(*files)

    def __repr__(self) -> str:
        return f"<ModelFolder {self.layout.folder}: {self.layout.kind}, {self.sample_rate} Hz>"
