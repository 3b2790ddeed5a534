"""Counting the words that a recogniser got wrong."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class WordErrors:
    """`words` is the number in the transcripts. The others are the fewest edits that turn them into what was heard."""

    words: int = 0
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0

    @classmethod
    def between(cls, said: Sequence[str], heard: Sequence[str]) -> WordErrors:
        """Of the alignments with the fewest errors, this takes one with the most substitutions."""
        substitution = len(said) + len(heard) + 1
        gap = substitution + 1  # so a cost is `substitution` times the errors, plus the number of gaps
        heard_words, insertions = np.array(heard, dtype=object), gap * np.arange(len(heard) + 1)
        costs = insertions  # of the words said so far, against each beginning of what was heard
        for word in said:
            best = costs + gap
            best[1:] = np.minimum(best[1:], costs[:-1] + substitution * (heard_words != word))
            costs = np.minimum.accumulate(best - insertions) + insertions
        errors, gaps = divmod(int(costs[-1]), substitution)
        deletions = (gaps + len(said) - len(heard)) // 2
        return cls(len(said), errors - gaps, deletions, gaps - deletions)

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def rate(self) -> float:
        """The word error rate, in percent."""
        return 100 * self.errors / max(self.words, 1)

    @property
    def is_silent(self) -> bool:
        """Whether the recogniser gave under a quarter as many words as were said."""
        return self.words - self.deletions + self.insertions < self.words / 4

    def __add__(self, other: WordErrors) -> WordErrors:
        return WordErrors(
            self.words + other.words,
            self.substitutions + other.substitutions,
            self.deletions + other.deletions,
            self.insertions + other.insertions,
        )

    def __str__(self) -> str:
        return (
            f"{self.rate:.1f}% of {self.words} words: {self.substitutions} substitutions, "
            f"{self.deletions} deletions, {self.insertions} insertions"
        )
