"""Going through utterances, with Kaldi's count of successes and failures."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Self, TypeVar

import numpy as np

from nnet.cli.parsing.flags import split
from nnet.errors import ConfigError
from nnet.formats.io.files import input_name, is_input_command
from nnet.formats.io.kinds import names_audio
from nnet.formats.tables.specifiers import parse_rspecifier
from nnet.formats.tables.table import read_table
from nnet.progress import track

T = TypeVar("T")

log = logging.getLogger("nnet")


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


class Outcomes:
    """As a context, it logs the counts, and ends in an error if no utterance of `name` succeeded."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._read = self._failed = 0

    def counted(self, utterances: Iterable[T]) -> Iterator[T]:
        for utterance in track(utterances, "computing", "utterances"):
            self._read += 1
            yield utterance

    def skip(self, reason: str | ConfigError) -> None:
        self._failed += 1
        log.warning("%s", reason)

    @contextmanager
    def skipping(self) -> Iterator[None]:
        """An utterance that does not suit the job is skipped, as in Kaldi. A damaged file still ends the job."""
        try:
            yield
        except ConfigError as error:
            self.skip(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *rest: object) -> None:
        if failure is None:
            log.info("Done %d utterances, failed for %d", self._read - self._failed, self._failed)
            if self._read == self._failed:
                raise ConfigError(f"{self.name}: no utterance could be computed")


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
