"""Kaldi's count of the utterances that a job did, and of those that it had to skip."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self, TypeVar

from nnet.errors import ConfigError
from nnet.progress import track

T = TypeVar("T")

log = logging.getLogger("nnet")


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
