"""Compute MFCC or filterbank features, as compute-mfcc-feats and compute-fbank-feats do.

nnet-features --config=conf/mfcc.conf scp:wav.scp ark,scp:feats.ark,feats.scp
nnet-features --type=fbank --num-mel-bins=80 --allow-downsample recordings/ ark:feats.ark
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache

import numpy as np

from nnet.cli.parsing import audio_flags
from nnet.cli.parsing.flags import Flags, one_of, to_table
from nnet.cli.utterances import Outcomes
from nnet.errors import ConfigError, FormatError
from nnet.formats.tables.table import TableWriter
from nnet.speech.audio.reading import Recording, Sound
from nnet.speech.audio.recordings import read_utt2spk, word_lines
from nnet.speech.features.mel import Features
from nnet.speech.features.options import FEATURE_TYPES, FeatureOptions
from nnet.speech.options import ConfValue


def main(argv: list[str]) -> None:
    args = _flags().parse(argv)
    options = audio_flags.feature_options(args, args.type)
    if args.utt2spk and not args.vtln_map:
        raise ConfigError("--utt2spk is only for a --vtln-map that is by speaker")
    warps = _read_warps(args.vtln_map, args.utt2spk) if args.vtln_map else None

    @lru_cache(maxsize=64)
    def features_at(warp: float) -> Features:
        return Features(replace(options, vtln_warp=warp))

    features_at(options.vtln_warp)  # bad options are no fault of the first utterance
    recordings = audio_flags.recordings_of(args.audio, args)
    with ExitStack() as stack:
        writer = stack.enter_context(TableWriter(args.output, "matrix", args.allow_pipes))
        durations = None
        if args.write_utt2dur:
            durations = stack.enter_context(TableWriter(args.write_utt2dur, "token", args.allow_pipes))
        outcomes = stack.enter_context(Outcomes(args.audio))
        for recording in outcomes.counted(recordings):
            with outcomes.skipping():
                if warps is not None and recording.key not in warps:
                    raise ConfigError(f"{args.vtln_map}: there is no warp factor for '{recording.key}'")
                features = features_at(options.vtln_warp if warps is None else warps[recording.key])
                feats, seconds = _compute(features, recording, args)
                writer.write(recording.key, feats)
                if durations is not None:
                    durations.write(recording.key, f"{seconds:.7g}")


def _flags() -> Flags:
    flags = Flags("nnet-features", __doc__)
    flags.argument("audio", audio_flags.AUDIO_HELP)
    flags.argument("output", "a table to write, such as ark:feats.ark")
    flags.option("type", "mfcc", "mfcc or fbank", one_of(*FEATURE_TYPES))
    flags.option("subtract-mean", False, "subtract each utterance's mean")
    flags.option("min-duration", 0.0, "skip recordings of fewer seconds")
    flags.option("vtln-map", "", "a text table with a warp factor for each utterance or speaker", to_table)
    flags.option("utt2spk", "", "the speaker of each utterance, if --vtln-map is by speaker", to_table)
    flags.option("write-utt2dur", "", "a table to write the durations to, such as ark,t:utt2dur", metavar="TABLE")
    flags.option("output-format", "kaldi", "only kaldi: HTK's files are not written", one_of("kaldi"))
    flags.table_options()
    audio_flags.add_recording_options(flags)
    audio_flags.add_options(flags, "features", *audio_flags.FEATURE_KINDS)
    audio_flags.ignore_options(flags, FeatureOptions)
    return flags


def _read_warps(vtln_map: str, utt2spk: str) -> dict[str, float]:
    warps = {}
    for place, words in word_lines(vtln_map):
        if len(words) != 2:
            raise FormatError(f"{place}: expected a key and a warp factor")
        warps[words[0]] = ConfValue(words[1], place).converted("vtln_warp", float)
    if not warps:
        raise FormatError(f"{vtln_map}: there are no warp factors in it")
    if not utt2spk:
        return warps
    return {key: warps[speaker] for key, speaker in read_utt2spk(utt2spk).items() if speaker in warps}


def _compute(features: Features, recording: Recording, args: Namespace) -> tuple[np.ndarray, float]:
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
        if seconds < args.min_duration:
            raise ConfigError(f"it lasts {seconds:g} s, which is under --min-duration")
    if args.subtract_mean and len(feats):
        feats -= feats.mean(axis=0, dtype=np.float64)
    return feats, seconds
