"""Extract online i-vectors, as ivector-extract-online2 does. A speaker's state is carried across their utterances.

nnet-ivectors --config=conf/ivector_extractor.conf ark:spk2utt scp:feats.scp ark:ivectors.ark
"""

from __future__ import annotations

import logging
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from nnet.cli.parsing import audio_flags
from nnet.cli.parsing.flags import Flags, at_least, to_input, to_table
from nnet.cli.utterances import Outcomes
from nnet.errors import ConfigError, FormatError, located
from nnet.formats.tables.table import RandomAccessTable, TableWriter
from nnet.speech.audio.recordings import word_lines
from nnet.speech.folders.layouts import named_by_conf
from nnet.speech.ivectors.extractor import ExtractorFiles, IvectorExtractor, IvectorOptions
from nnet.speech.ivectors.online import Speaker, extract_ivectors
from nnet.speech.options import flag_name

_FILES = {
    "lda-matrix": "final.mat",
    "global-cmvn-stats": "global_cmvn.stats",
    "cmvn-config": "online_cmvn.conf, with the options of apply-cmvn-online",
    "splice-config": "splice.conf, with --left-context and --right-context",
    "diag-ubm": "final.dubm",
    "ivector-extractor": "final.ie",
}
_PITCH_DIM = 3


def main(argv: list[str]) -> None:
    args = _flags().parse(argv)
    options = IvectorOptions(**audio_flags.given_options(args, IvectorOptions))
    extractor = IvectorExtractor(_files(args), options)
    utterances = [(line, key) for line, words in word_lines(args.spk2utt) for key in words[1:]]
    with ExitStack() as stack:
        table = stack.enter_context(RandomAccessTable(args.feats, "matrix", allow_pipes=args.allow_pipes))
        weights_table = None
        if args.frame_weights_rspecifier:
            weights_table = RandomAccessTable(args.frame_weights_rspecifier, "vector", allow_pipes=args.allow_pipes)
            stack.enter_context(weights_table)
        writer = stack.enter_context(TableWriter(args.output, "matrix", args.allow_pipes))
        outcomes = stack.enter_context(Outcomes(args.spk2utt))
        speaker_line, speaker, has_warned = None, Speaker(), False
        for line, key in outcomes.counted(utterances):
            if line != speaker_line:
                speaker_line, speaker = line, Speaker()
            try:
                feats = _features(table, key)
                weights = None if weights_table is None else _weights(weights_table, key, len(feats), args)
            except ConfigError as error:
                outcomes.skip(error)
                continue
            if feats.shape[1] == extractor.feature_dim + _PITCH_DIM:
                feats = feats[:, :-_PITCH_DIM]
                if not has_warned:
                    logging.getLogger("nnet").warning("dropping the features' last 3 columns, taken to be pitch")
                    has_warned = True
            with located(f"{table.name}: key '{key}'"):
                ivectors = extract_ivectors(extractor, feats, speaker, weights, every_frame=args.repeat)
            writer.write(key, ivectors)


def _flags() -> Flags:
    flags = Flags("nnet-ivectors", __doc__)
    flags.argument("spk2utt", "lines of a speaker and their utterances, such as ark:spk2utt")
    flags.argument("feats", "a table of features, such as scp:feats.scp")
    flags.argument("output", "a table to write, such as ark:ivectors.ark")
    flags.option("repeat", False, "write a row for every frame")
    flags.option("frame-weights-rspecifier", "", "a table with a weight for each frame of each utterance", to_table)
    flags.option("length-tolerance", 0, "by how many frames the weights' length may be off", at_least(0))
    flags.table_options()
    with flags.group("the extractor's files"):
        for name, description in _FILES.items():
            flags.option(name, "", description, to_input)
    audio_flags.add_options(flags, "i-vectors", IvectorOptions)
    audio_flags.ignore_options(flags, IvectorOptions)
    flags.ignore("num-threads")
    return flags


def _files(args: Namespace) -> ExtractorFiles:
    if unset := [flag_name(name) for name in ExtractorFiles._fields if not getattr(args, name)]:
        raise ConfigError(f"{', '.join(unset)} must be set, usually by --config=ivector_extractor.conf")
    written = [getattr(args, name) for name in ExtractorFiles._fields]
    paths = [named_by_conf(each, Path(args.config[-1])) if args.config else Path(each) for each in written]
    if missing := [str(path) for path in paths if not path.exists()]:
        raise FormatError(f"the extractor lacks {', '.join(missing)}")
    return ExtractorFiles(*paths)


def _features(table: RandomAccessTable, key: str) -> np.ndarray:
    if key not in table or not len(feats := table[key]):
        raise ConfigError(f"{table.name}: there are no features for '{key}'")
    return feats


def _weights(table: RandomAccessTable, key: str, num_frames: int, args: Namespace) -> np.ndarray:
    if key not in table:
        raise ConfigError(f"{table.name}: there are no weights for '{key}'")
    weights = table[key]
    if abs(len(weights) - num_frames) > args.length_tolerance:
        raise ConfigError(f"{table.name}: '{key}' has {len(weights)} weights for {num_frames} frames")
    if (weights < 0).any():
        raise ConfigError(f"{table.name}: '{key}' has a negative weight")
    return np.pad(weights, (0, num_frames))[:num_frames].astype(np.float32)
