"""The options of aligning, transcribing and scoring."""

from __future__ import annotations

from pathlib import Path

from nnet.corpora.options import CorpusOptions
from nnet.options import Options, option


class AlignOptions(CorpusOptions):
    phones: Path | None = option(None, "write the phones to this file, as CTM")
    scores: Path | None = option(None, "write each utterance's score to this file; far below 0 is a bad fit")


class DecodingOptions(Options):
    grammar: Path | None = option(None, "the only phrases that Vosk is to listen for, one on each line")
    num_threads: int | None = option(None, "pieces of audio that are decoded at once (default: every core)", at_least=1)


class ScoreOptions(DecodingOptions, CorpusOptions):
    hypotheses: Path | None = option(None, "write each utterance's key, and the words that were decoded, to this file")


class TranscribeOptions(DecodingOptions, CorpusOptions):
    """The lexicon is for the grammar's words."""
