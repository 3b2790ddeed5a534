"""Features of many recordings, written to a table: the job of nnet-features."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from nnet.errors import ConfigError, FormatError, located
from nnet.formats.io.jobs import job
from nnet.formats.tables.table import TableWriter
from nnet.options import Options, TableName, option, split_keywords
from nnet.outcomes import Outcomes
from nnet.speech.audio.options import RecordingOptions
from nnet.speech.audio.reading import Recording, Sound
from nnet.speech.audio.recordings import find_recordings, read_utt2spk, word_lines
from nnet.speech.confs import read_options, refuse_other_types
from nnet.speech.features.extraction import Features
from nnet.speech.features.options import FEATURE_TYPES, FrameOptions, MfccOptions
from nnet.speech.pitch.options import PitchOptions, RawPitchOptions

_TYPES: dict[str, type[FrameOptions]] = {**FEATURE_TYPES, "pitch": PitchOptions, "raw-pitch": RawPitchOptions}


class FeatureTableOptions(Options):
    """What nnet-features does beyond computing each utterance's features."""

    type: str = option("mfcc", ", ".join(_TYPES), choices=tuple(_TYPES))
    subtract_mean: bool = option(False, "subtract each utterance's mean")
    min_duration: float = option(0.0, "skip recordings of fewer seconds")
    vtln_map: TableName = option("", "a text table with a warp factor for each utterance or speaker")
    utt2spk: TableName = option("", "the speaker of each utterance, if --vtln-map is by speaker")
    write_utt2dur: str = option("", "a table to write the durations to, such as ark,t:utt2dur")
    output_format: str = option("kaldi", "only kaldi: HTK's files are not written", choices=("kaldi",))

    def check(self) -> None:
        if self.utt2spk and not self.vtln_map:
            raise ConfigError("--utt2spk is only for a --vtln-map that is by speaker")
        if self.vtln_map and self.type not in FEATURE_TYPES:
            raise ConfigError("--vtln-map is no option of pitch features")


FEATURE_TABLE_OPTIONS = (FeatureTableOptions, RecordingOptions, *_TYPES.values())


@job()
def write_features(
    audio: str | Path, output: str, *, config: str | Path | None = None, allow_pipes: bool | None = None, **options: Any
) -> None:
    """Write a table of features, as nnet-features does. An utterance that does not suit is skipped, with a warning.

    Args:
        audio: a sound file, a folder of them, a Kaldi data folder, or a table such as `scp:wav.scp`.
        output: a table to write, such as `ark:feats.ark`.
        config: a file such as mfcc.conf, which the keywords override.
        allow_pipes: whether to run commands that a wav.scp names.
        **options: the program's flags, with underscores: `type="fbank"`, `num_mel_bins=80`.
    """
    for_table, for_recordings, *_ = split_keywords(options, *FEATURE_TABLE_OPTIONS)
    settings, part = FeatureTableOptions(**for_table), RecordingOptions(**for_recordings)
    refuse_other_types(options, settings.type, _TYPES)
    unwarped = Features(read_options(_TYPES[settings.type], Path(config) if config else None, options))
    warps = _read_warps(settings) if settings.vtln_map else None

    @lru_cache(maxsize=64)
    def warped(warp: float) -> Features:
        return Features(type(unwarped.options)(**{**vars(unwarped.options), "vtln_warp": warp}))

    recordings = find_recordings(audio, part.segments, part.channel, allow_pipes)
    with ExitStack() as stack:
        writer = stack.enter_context(TableWriter(output, "matrix", allow_pipes))
        durations = None
        if settings.write_utt2dur:
            durations = stack.enter_context(TableWriter(settings.write_utt2dur, "token", allow_pipes))
        outcomes = stack.enter_context(Outcomes(str(audio)))
        for recording in outcomes.counted(recordings):
            with outcomes.skipping():
                if warps is not None and recording.key not in warps:
                    raise ConfigError(f"{settings.vtln_map}: there is no warp factor for '{recording.key}'")
                feats, seconds = _compute(warped(warps[recording.key]) if warps else unwarped, recording, settings)
                writer.write(recording.key, feats)
                if durations is not None:
                    durations.write(recording.key, f"{seconds:.7g}")


def _read_warps(settings: FeatureTableOptions) -> dict[str, float]:
    """The warp factor of each utterance."""
    warps = {}
    for place, words in word_lines(settings.vtln_map):
        if len(words) != 2:
            raise FormatError(f"{place}: expected a key and a warp factor")
        with located(place):
            warps[words[0]] = MfccOptions.declared()["vtln_warp"].checked(words[1])
    if not warps:
        raise FormatError(f"{settings.vtln_map}: there are no warp factors in it")
    if not settings.utt2spk:
        return warps
    return {key: warps[speaker] for key, speaker in read_utt2spk(settings.utt2spk).items() if speaker in warps}


def _compute(features: Features, recording: Recording, settings: FeatureTableOptions) -> tuple[np.ndarray, float]:
    """The features, and the recording's seconds."""
    num_samples = 0

    def counted(blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        nonlocal num_samples
        for block in blocks:
            num_samples += len(block)
            yield block

    with recording.open() as sound:
        feats = features.of_sound(Sound(sound.rate, counted(sound.blocks)), recording.key)
        seconds = num_samples / sound.rate
        if seconds < settings.min_duration:
            raise ConfigError(f"it lasts {seconds:g} s, which is under --min-duration")
    if settings.subtract_mean and len(feats):
        feats -= feats.mean(axis=0, dtype=np.float64)
    return feats, seconds
