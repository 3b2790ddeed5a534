"""Online i-vectors of many utterances, written to a table: the job of nnet-ivectors."""

from __future__ import annotations

import logging
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from nnet.errors import ConfigError, FormatError, located
from nnet.formats.io.jobs import job
from nnet.formats.tables.table import RandomAccessTable, TableWriter
from nnet.options import split_keywords
from nnet.outcomes import Outcomes
from nnet.speech.audio.recordings import word_lines
from nnet.speech.confs import named_by_conf, read_keywords
from nnet.speech.ivectors.extractor import ExtractorFiles, IvectorExtractor
from nnet.speech.ivectors.online import Speaker, extract_ivectors
from nnet.speech.ivectors.options import ExtractorFileOptions, IvectorOptions, IvectorTableOptions

IVECTOR_TABLE_OPTIONS = (IvectorTableOptions, ExtractorFileOptions, IvectorOptions)
_PITCH_DIM = 3


@job()
def write_ivectors(
    spk2utt: str | Path,
    feats: str,
    output: str,
    *,
    config: str | Path | None = None,
    allow_pipes: bool | None = None,
    **options: Any,
) -> None:
    """Write a table of online i-vectors, as nnet-ivectors does. A speaker's state is carried across their utterances.

    Args:
        spk2utt: lines of a speaker and their utterances.
        feats: a table of features, such as `scp:feats.scp`.
        output: a table to write, such as `ark:ivectors.ark`.
        config: an ivector_extractor.conf, which the keywords override.
        allow_pipes: whether to run commands that an scp file names.
        **options: the program's flags, with underscores: `max_count=100`.
    """
    conf = Path(config) if config else None
    keywords = {**read_keywords(conf, *IVECTOR_TABLE_OPTIONS), **options}
    for_table, for_files, for_extractor = split_keywords(keywords, *IVECTOR_TABLE_OPTIONS)
    settings = IvectorTableOptions(**for_table)
    extractor = IvectorExtractor(_files(ExtractorFileOptions(**for_files), conf), IvectorOptions(**for_extractor))
    utterances = [(line, key) for line, words in word_lines(spk2utt) for key in words[1:]]
    with ExitStack() as stack:
        table = stack.enter_context(RandomAccessTable(feats, "matrix", allow_pipes=allow_pipes))
        weights_table = None
        if name := settings.frame_weights_rspecifier:
            weights_table = stack.enter_context(RandomAccessTable(name, "vector", allow_pipes=allow_pipes))
        writer = stack.enter_context(TableWriter(output, "matrix", allow_pipes))
        outcomes = stack.enter_context(Outcomes(str(spk2utt)))
        speaker_line, speaker, has_warned = None, Speaker(), False
        for line, key in outcomes.counted(utterances):
            if line != speaker_line:
                speaker_line, speaker = line, Speaker()
            try:
                rows = _features(table, key)
                weights = None if weights_table is None else _weights(weights_table, key, len(rows), settings)
            except ConfigError as error:
                outcomes.skip(error)
                continue
            if rows.shape[1] == extractor.feature_dim + _PITCH_DIM:  # as in Kaldi, the extractor takes no pitch
                rows = rows[:, :-_PITCH_DIM]
                if not has_warned:
                    logging.getLogger("nnet").warning("dropping the features' last 3 columns, taken to be pitch")
                    has_warned = True
            with located(f"{table.name}: key '{key}'"):
                ivectors = extract_ivectors(extractor, rows, speaker, weights, every_frame=settings.repeat)
            writer.write(key, ivectors)


def _files(given: ExtractorFileOptions, conf: Path | None) -> ExtractorFiles:
    paths = [named_by_conf(path, conf) if conf else path for path in ExtractorFiles.of(given)]
    if missing := [str(path) for path in paths if not os.path.exists(path)]:
        raise FormatError(f"the extractor lacks {', '.join(missing)}")
    return ExtractorFiles(*paths)


def _features(table: RandomAccessTable, key: str) -> np.ndarray:
    if key not in table or not len(feats := table[key]):
        raise ConfigError(f"{table.name}: there are no features for '{key}'")
    return feats


def _weights(table: RandomAccessTable, key: str, num_frames: int, settings: IvectorTableOptions) -> np.ndarray:
    if key not in table:
        raise ConfigError(f"{table.name}: there are no weights for '{key}'")
    weights = table[key]
    if abs(len(weights) - num_frames) > settings.length_tolerance:
        raise ConfigError(f"{table.name}: '{key}' has {len(weights)} weights for {num_frames} frames")
    if (weights < 0).any():
        raise ConfigError(f"{table.name}: '{key}' has a negative weight")
    return np.pad(weights, (0, num_frames))[:num_frames].astype(np.float32)
