"""The flags of ivector-extract-online2, with Kaldi's defaults."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from nnet.options import Options, TableName, option

_file = partial(option, None, group="the extractor's files")


class IvectorOptions(Options):
    IGNORED_FLAGS = frozenset({"use-most-recent-ivector"})  # as ivector-extract-online2 ignores it

    ivector_period: int = option(10, "frames between i-vectors", at_least=1)
    num_gselect: int = option(5, "the most Gaussians that share a frame", at_least=1)
    min_post: float = option(0.025, "drop smaller posteriors", at_least=0, at_most=0.5)
    posterior_scale: float = option(0.1, "what one frame counts for", at_least=0, at_most=1)
    max_count: float = option(0.0, "if positive, the most that the data counts for against the prior", at_least=0)
    max_remembered_frames: float = option(1000.0, "the most frames carried to a speaker's next utterance", at_least=0)
    online_cmvn_iextractor: bool = option(False, "normalise the extractor's features too, not only the GMM's")
    greedy_ivector_extractor: bool = option(False, "estimate every i-vector from the whole utterance")


class ExtractorFileOptions(Options):
    lda_matrix: Path | None = _file("final.mat")
    global_cmvn_stats: Path | None = _file("global_cmvn.stats")
    cmvn_config: Path | None = _file("online_cmvn.conf, with the options of apply-cmvn-online")
    splice_config: Path | None = _file("splice.conf, with --left-context and --right-context")
    diag_ubm: Path | None = _file("final.dubm")
    ivector_extractor: Path | None = _file("final.ie")


class SpliceOptions(Options):
    left_context: int = option(4, "frames before each that the LDA reads", at_least=0, at_most=1000)
    right_context: int = option(4, "frames after it", at_least=0, at_most=1000)


class IvectorTableOptions(Options):
    IGNORED_FLAGS = frozenset({"num-threads"})

    repeat: bool = option(False, "write a row for every frame")
    frame_weights_rspecifier: TableName = option("", "a table with a weight for each frame of each utterance")
    length_tolerance: int = option(0, "by how many frames the weights' length may be off", at_least=0)
