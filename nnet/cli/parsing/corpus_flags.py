"""The arguments and flags of the programs that take a model folder and transcribed audio."""

from __future__ import annotations

from pathlib import Path
from typing import TypedDict

from nnet.cli.parsing.flags import Arguments, Flags, at_least, to_path

MODEL_HELP = "a model folder, with HCLG.fst, or HCLr.fst and Gr.fst"
DATA_HELP = "recordings with transcripts: a folder, a manifest such as a CSV file, or one recording"
GRAMMAR_HELP = "the only phrases that Vosk is to listen for, one on each line"


class CorpusKeywords(TypedDict):
    lexicon: Path | None
    channel: int
    allow_pipes: bool | None


def add_corpus_options(flags: Flags) -> None:
    with flags.group("Data"):
        flags.option("lexicon", None, "on each line a word that the model lacks, and its words that sound so", to_path)
        flags.option(
            "channel", -1, "of the audio, from 0; -1 takes the first, and warns if there are more", at_least(-1)
        )
        flags.table_options()


def corpus_keywords(args: Arguments) -> CorpusKeywords:
    return {"lexicon": args.lexicon, "channel": args.channel, "allow_pipes": args.allow_pipes}
