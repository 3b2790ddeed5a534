"""Counting the words, or the characters, that a recogniser got wrong."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from rapidfuzz.distance import Levenshtein


@dataclass(frozen=True)
class WordErrors:
    """`words` is the number in the transcripts. The others are the fewest edits that turn them into the hypotheses."""

    words: int = 0
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0

    @staticmethod
    def between(reference: Sequence[str], hypothesis: Sequence[str]) -> WordErrors:
        """Of the alignments with the fewest errors, this takes one with the most substitutions."""
        substitution = len(reference) + len(hypothesis) + 1
        gap = substitution + 1  # so a cost is `substitution` times the errors, plus the number of gaps
        cost = Levenshtein.distance(reference, hypothesis, weights=(gap, gap, substitution))
        errors, gaps = divmod(cost, substitution)
        deletions = (gaps + len(reference) - len(hypothesis)) // 2
        return WordErrors(len(reference), errors - gaps, deletions, gaps - deletions)

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def rate(self) -> float:
        """The error rate, in percent."""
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

    def described(self, unit: str) -> str:
        return (
            f"{self.rate:.1f}% of {self.words} {unit}: {self.substitutions} substitutions, "
            f"{self.deletions} deletions, {self.insertions} insertions"
        )

    def __str__(self) -> str:
        return self.described("words")


@dataclass(frozen=True)
class Score(WordErrors):
    """The word errors of a corpus, with the same counts over its letters and digits, and the hypotheses."""

    characters: WordErrors = field(default_factory=WordErrors)
    hypotheses: dict[str, str] = field(default_factory=dict, repr=False)
