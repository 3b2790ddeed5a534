"""A user's list of the only phrases to listen for."""

from __future__ import annotations

from pathlib import Path

from nnet.corpora.problems import listed
from nnet.errors import ConfigError, located
from nnet.formats.io.files import numbered_lines, read_text
from nnet.words.lexicon.language import Language
from nnet.words.lexicon.vocabulary import Vocabulary
from nnet.words.recognition.decoder import Grammar


def grammar_of(path: Path, language: Language, vocabulary: Vocabulary) -> Grammar:
    """From a file with a phrase on each line. A phrase that the model could never write is an error."""
    if language.graph_path.name == "HCLG.fst":
        raise ConfigError(f"{path}: Vosk takes a grammar only for a model with HCLr.fst, and this one has HCLG.fst")
    phrases, unknown = [], []
    for number, line in numbered_lines(read_text(path)):
        with located(f"{path}: line {number}"):
            words = vocabulary.match(line)
        unknown += [f"{word.text[:30]} (line {number})" for word in words if not word.spelling]
        if words:
            phrases.append([part for word in words for part in word.spelling])
    if unknown:
        raise ConfigError(f"{path}: the model lacks {listed(unknown)}; remove them, or spell them with --lexicon")
    if not phrases:
        raise ConfigError(f"{path}: there are no phrases in it")
    labels = {word: language.words[word] for phrase in phrases for word in phrase}
    return Grammar([" ".join(phrase) for phrase in phrases], labels)
