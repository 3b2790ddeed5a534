"""Going through utterances, with Kaldi's count of successes and failures."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from nnet.cli.parsing.flags import split
from nnet.errors import ConfigError
from nnet.formats.io.files import input_name, is_input_command
from nnet.formats.io.kinds import names_audio
from nnet.formats.tables.specifiers import parse_rspecifier
from nnet.formats.tables.table import read_table
from nnet.outcomes import Outcomes


def may_take_audio(argv: list[str]) -> bool:
    """Whether a program needs its flags for model folders. They are slow to import, and features need none.

    A model that does not exist may be a misspelt folder, and should be reported before any such flag is.
    """
    arguments = split(argv)[1]
    if not arguments:  # as with --help
        return True
    model = arguments[0]
    return not (os.path.isfile(model) or model == "-" or is_input_command(model))


def refuse_audio(feats: str) -> None:
    """For a program that was given a network's file."""
    if names_audio(feats) or os.path.isdir(feats):
        raise ConfigError(f"{feats}: a network's file takes features; for audio, give the model's whole folder")


class Utterances(Outcomes):
    """Those of a table of features."""

    def __init__(self, rspecifier: str, allow_pipes: bool | None) -> None:
        specifier = parse_rspecifier(rspecifier)
        super().__init__(input_name(specifier.archive or specifier.script))
        self._table = read_table(rspecifier, "matrix", allow_pipes)

    def __iter__(self) -> Iterator[tuple[str, np.ndarray]]:
        with closing(self._table):  # type: ignore[type-var]
            for key, feats in self.counted(self._table):
                if len(feats):
                    yield key, feats
                else:
                    self.skip(f"Zero-length utterance: {key}")
