"""Going through a table of features, with Kaldi's count of successes and failures."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import closing
from typing import Self

import numpy as np

from nnet.errors import ConfigError
from nnet.formats.files import input_name
from nnet.formats.specifiers import parse_rspecifier
from nnet.formats.tables import read_table
from nnet.progress import track

log = logging.getLogger("nnet")


class Utterances:
    """The keys and features of a table, without the empty ones. Leaving the `with` is an error if all failed."""

    def __init__(self, rspecifier: str, allow_pipes: bool | None) -> None:
        specifier = parse_rspecifier(rspecifier)
        self.name = input_name(specifier.archive or specifier.script)
        self._table = read_table(rspecifier, "matrix", allow_pipes)
        self._read = self._failed = 0

    def __iter__(self) -> Iterator[tuple[str, np.ndarray]]:
        with closing(self._table):  # type: ignore[type-var]
            for key, feats in track(self._table, "computing", "utterances"):
                self._read += 1
                if len(feats):
                    yield key, feats
                else:
                    self.skip(f"Zero-length utterance: {key}")

    def skip(self, reason: str) -> None:
        self._failed += 1
        log.warning("%s", reason)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *rest: object) -> None:
        if failure is None:
            log.info("Done %d utterances, failed for %d", self._read - self._failed, self._failed)
            if self._read == self._failed:
                raise ConfigError(f"{self.name}: no utterance could be computed")
