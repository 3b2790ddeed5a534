"""A module for each layout of a corpus. To add one, write its module, and put it in `LAYOUTS`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from nnet.corpora.layouts import fleurs, json_lines, kaldi, lhotse, librispeech, ljspeech, sidecars, stm, tables, vctk
from nnet.corpora.source import GivenUtterance, Source


class Layout(Protocol):
    def listings(self, source: Source) -> list[Path]:
        """Those of the source's files that hold transcripts in this layout."""

    def read(self, listing: Path, source: Source) -> Iterator[GivenUtterance]:
        """The utterances that one of them lists. The fault of one row goes to `source.problems`; others are raised."""


# Where two layouts would take the same file, the earlier one does.
LAYOUTS: list[Layout] = [kaldi, sidecars, librispeech, vctk, stm, lhotse, json_lines, ljspeech, fleurs, tables]
