"""Kaldi's lexicons as text: on each line a word, and the names of its phones."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from nnet.errors import ConfigError
from nnet.formats.fst.header import Symbols
from nnet.formats.io.files import open_output
from nnet.formats.io.stream import encode
from nnet.speech.audio.recordings import word_lines
from nnet.words.lexicon.spelling import Pronunciation


def read_lexicon(path: Path, phone_names: Symbols) -> dict[str, list[Pronunciation]]:
    """lexicon.txt; lexiconp.txt, with a probability after the word; or align_lexicon.txt, with the word twice."""
    numbers = {name: phone for phone, name in phone_names.items()}
    first_phone = 1 if path.name == "lexicon.txt" else 2
    lexicon: dict[str, list[Pronunciation]] = {}
    for place, fields in word_lines(path):
        names = fields[first_phone:]
        if not names:
            raise ConfigError(f"{place}: '{fields[0]}' has no phones")
        if all(name in numbers for name in _with_positions(names)):
            names = _with_positions(names)
        if unknown := [name for name in names if name not in numbers]:
            raise ConfigError(f"{place}: the model has no phone '{unknown[0]}'")
        pronunciation, others = tuple(numbers[name] for name in names), lexicon.setdefault(fields[0], [])
        if pronunciation not in others:
            others.append(pronunciation)
    return lexicon


def _with_positions(names: list[str]) -> list[str]:
    """Most models have four forms of a phone: for a word's beginning, inside and end, and for a single phone."""
    if len(names) == 1:
        return [f"{names[0]}_S"]
    return [f"{names[0]}_B", *(f"{name}_I" for name in names[1:-1]), f"{names[-1]}_E"]


def write_lexicon(path: Path, lexicon: Mapping[str, list[Pronunciation]], phone_names: Symbols) -> None:
    with open_output(path) as file:
        for word in sorted(lexicon):
            for pronunciation in lexicon[word]:
                file.write(encode(f"{word} {' '.join(phone_names[phone] for phone in pronunciation)}\n"))


def write_symbol_file(path: Path, symbols: Symbols) -> None:
    """A text such as words.txt or phones.txt, with a name and its label on each line."""
    with open_output(path) as file:
        file.write(encode("".join(f"{name} {label}\n" for label, name in sorted(symbols.items()))))
