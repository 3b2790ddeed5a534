"""Matching transcripts, as people type them, to the words that a model has."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from nnet.errors import ConfigError
from nnet.formats.io.files import numbered_lines, read_text

_SPOKEN_SIGNS = "%&@#"  # Unicode calls them punctuation, but a speaker says something for them
_BRACKETS = "[]<>"  # as in [noise] and <unk>
_PLAIN_FORMS = str.maketrans(
    {
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{LEFT SINGLE QUOTATION MARK}": "'",
        "\N{MODIFIER LETTER APOSTROPHE}": "'",
        "\N{HYPHEN}": "-",
    }
)


class Word(NamedTuple):
    """One word of a transcript."""

    text: str
    spelling: tuple[str, ...]  # the model's words for it: itself, or what the user's lexicon says; none if it lacks it


class Vocabulary:
    def __init__(self, words: Iterable[str], respellings: Mapping[str, tuple[str, ...]] | None = None) -> None:
        self._words = dict.fromkeys(words)  # a set that keeps its order, so that ties end the same way in every run
        self._respellings = respellings or {}
        self._matches: dict[str, list[Word]] = {}

    @cached_property
    def _by_folded(self) -> dict[str, str]:
        """Of words that differ only in case or form, the plainest wins, and then the first."""
        words: dict[str, str] = {}
        for word in self._words:
            folded = _fold(word)
            if folded == word or folded not in words:
                words[folded] = word
        return words

    def with_lexicon(self, path: Path) -> Vocabulary:
        """Each line of the file is a new word, and then the model's words that sound like it."""
        respellings, problems = {}, []
        for number, line in numbered_lines(read_text(path)):
            if not line.strip():
                continue
            new, *rest = line.split()
            words = self.match(" ".join(rest))
            if not words:
                problems.append(f"line {number}: '{new}' needs words of the model after it")
            problems += [f"line {number}: the model lacks '{word.text}'" for word in words if not word.spelling]
            if _fold(new) in respellings:
                problems.append(f"line {number}: '{new}' is spelt twice")
            respellings[_fold(new)] = tuple(word.text for word in words)
        if problems:
            raise ConfigError(f"{path}: {'; '.join(problems)}")
        if not respellings:
            raise ConfigError(f"{path}: there are no words in it")
        return Vocabulary(self._words, respellings)

    def match(self, transcript: str) -> list[Word]:
        words = []
        for token in transcript.split():
            if token not in self._matches:
                self._matches[token] = self._match_token(token)
            words += self._matches[token]
        return words

    def _match_token(self, token: str) -> list[Word]:
        """As it is, then without the punctuation around it, then in the parts that punctuation inside it divides."""
        marks = "".join(filter(_is_punctuation, token))
        bare = token.strip(marks)
        if not _fold(bare):
            return []
        unbracketed = "".join(mark for mark in marks if mark not in _BRACKETS)
        keeping_stop = token.strip(marks.replace(".", ""))  # for "Mr." and "a.m."
        for form in (token, token.strip(unbracketed), keeping_stop, bare):
            if word := self._find(form):
                return [word]
        dividers = marks.translate(_PLAIN_FORMS).replace("'", "")
        if dividers and not re.search(r"\d\W\d", bare):  # 3.5 is not "3 5"
            pieces = re.split(f"[{re.escape(dividers)}]", bare.translate(_PLAIN_FORMS))
            parts = [self._find(piece) for piece in pieces if piece]
            if all(parts):
                return [part for part in parts if part]
        return [Word(_fold(bare), ())]

    def _find(self, form: str) -> Word | None:
        if (folded := _fold(form)) in self._respellings:
            return Word(folded, self._respellings[folded])
        word = form if form in self._words else self._by_folded.get(folded)
        return Word(word, (word,)) if word else None


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P") and character not in _SPOKEN_SIGNS


def _fold(word: str) -> str:
    """The same for words that differ in case, Unicode form, the shape of an apostrophe, or invisible characters."""
    if not word.isprintable():
        word = "".join(character for character in word if unicodedata.category(character) != "Cf")
    return unicodedata.normalize("NFKC", word).casefold().translate(_PLAIN_FORMS)
