"""The options of every job that reads transcribed audio."""

from __future__ import annotations

from pathlib import Path

from nnet.options import Options, option

_DATA = "data"


class CorpusOptions(Options):
    lexicon: Path | None = option(
        None, "on each line a word that the model lacks, and its words that sound so", group=_DATA
    )
    channel: int = option(
        -1, "of the audio, from 0; -1 takes the first, and warns if there are more", at_least=-1, group=_DATA
    )
    allow_pipes: bool | None = option(
        None, "run commands found in scp files; so does NNET_ALLOW_PIPES=1", group=_DATA, shapes_result=False
    )
