"""What a model folder knows of its language: read from its own files, or else recovered from its decoding graph."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, islice, product
from pathlib import Path

import numpy as np

from nnet.errors import ConfigError, FormatError, located
from nnet.formats.fst import read_fst, read_fst_body, read_fst_symbols
from nnet.formats.fst.header import Symbols, read_fst_header, read_symbol_file
from nnet.formats.io.files import open_input, read_text
from nnet.formats.io.stream import Array, Reader
from nnet.formats.transitions import TransitionModel
from nnet.formats.tree import read_tree
from nnet.words.alignment.graphs import Phonetics, Sentence
from nnet.words.lexicon.recovery import DecodingGraph, Pronunciation
from nnet.words.lexicon.text_file import read_lexicon
from nnet.words.lexicon.units import NO_UNIT, Units
from nnet.words.lexicon.vocabulary import Word

log = logging.getLogger("nnet")

_NOT_WORDS = ("<eps>", "#0", "<s>", "</s>")
_GARBAGE_WORDS = ("<unk>", "[unk]", "<UNK>", "[UNK]", "<SPOKEN_NOISE>")
_MOST_PRONUNCIATIONS = 16  # of a word that is spelt with several others
_SAMPLE_WORDS, _SAMPLE_SENTENCE = 20_000, 8  # the words from which the lexicon's bigram is counted, and in a sentence


def find_graph(folder: Path) -> Path:
    """HCLG.fst, or HCLr.fst with Gr.fst beside it."""
    for place in (folder / "graph", folder, *sorted(folder.glob("graph?*"))):
        if (place / "HCLG.fst").is_file():
            return place / "HCLG.fst"
        if (place / "HCLr.fst").is_file():
            if not (place / "Gr.fst").is_file():
                raise FormatError(f"{place}: it has HCLr.fst, but not the Gr.fst that goes with it")
            return place / "HCLr.fst"
    raise FormatError(
        f"{folder}: there is no decoding graph: expected HCLG.fst, or HCLr.fst and Gr.fst, in it or in graph/"
    )


def read_words(graph: Path) -> dict[str, int]:
    """Each word's output label in the graph. As in Vosk, symbols inside the graph come before words.txt."""
    labels = None
    if graph.name == "HCLG.fst":
        symbols = read_fst_symbols(graph)[1]
    else:
        symbols, labels = _read_grammar(graph.with_name("Gr.fst"))
    if symbols is None:
        if not (path := graph.with_name("words.txt")).is_file():
            raise FormatError(f"{graph.parent}: there is no words.txt, and the graph does not name its words")
        symbols = read_symbol_file(path)
    if labels is not None:
        symbols = {labels[label]: word for label, word in symbols.items() if label in labels}
    return {word: label for label, word in symbols.items() if label > 0 and word not in _NOT_WORDS}


def _read_grammar(path: Path) -> tuple[Symbols | None, dict[int, int] | None]:
    """Its symbols, and the label that HCLr.fst has for each of theirs. In the ngram layout, that is the same one."""
    with open_input(path) as file:
        reader = Reader(file, str(path), binary=False)
        header = read_fst_header(reader)
        if header.layout == "ngram":
            return header.output_symbols, None
        grammar = read_fst_body(reader, header)
    outputs, first_arcs = np.unique(grammar.olabel, return_index=True)
    return header.output_symbols, dict(zip(outputs.tolist(), grammar.ilabel[first_arcs].tolist()))


class Language:
    """Each part is worked out when it is first needed."""

    def __init__(self, folder: Path, graph: Path, transitions: TransitionModel) -> None:
        self._folder, self.graph_path, self._transitions = folder, graph, transitions
        self.words = read_words(graph)
        self._looked_up: dict[str, list[Pronunciation]] = {}

    def find(self, *names: str) -> Path | None:
        """The first of these files that the folder has, wherever Vosk or Kaldi would keep it."""
        graph = self.graph_path.parent
        places = (graph, graph / "phones", self._folder, self._folder / "am")
        return next((place / name for name in names for place in places if (place / name).is_file()), None)

    @cached_property
    def _units(self) -> Units:
        return Units.of(self._transitions)

    @cached_property
    def _graph(self) -> DecodingGraph:
        with located(str(self.graph_path)):
            return DecodingGraph(read_fst(self.graph_path), self._units)

    def close_graph(self) -> None:
        """Free its memory. It is read again if it is needed."""
        vars(self).pop("_graph", None)

    @cached_property
    def phonetics(self) -> Phonetics:
        return Phonetics(self._units, self._tree(), self._silence())

    def _tree(self) -> Array:
        if path := self.find("tree"):
            log.info("using the tree %s", path)
            with located(str(path)):
                return self._units.tabulate(read_tree(path), self._transitions)
        with located(str(self.graph_path)):
            tree = self._graph.tree()
        log.info("recovered the pdfs of %d biphones from %s", (tree != NO_UNIT).sum(), self.graph_path)
        return tree

    def _silence(self) -> int:
        if path := self.find("optional_silence.int"):
            text = read_text(path).strip()
            if text not in map(str, self._units.phone.tolist()):
                raise FormatError(f"{path}: expected the number of one of the model's phones, found {text[:40]!r}")
            return int(text)
        with located(str(self.graph_path)):
            return self._graph.optional_silence()

    @cached_property
    def phone_names(self) -> Symbols:
        """From phones.txt if it has just the model's phones, which not every folder's does; otherwise the numbers."""
        phones = np.unique(self._units.phone).tolist()
        if path := self.find("phones.txt"):
            names = {phone: name for phone, name in read_symbol_file(path).items() if phone and name[0] != "#"}
            if sorted(names) == phones:
                return names
            log.warning("%s has %d phones, and the model %d: phones go by their numbers", path, len(names), len(phones))
        return {phone: str(phone) for phone in phones}

    @cached_property
    def _lexicon(self) -> dict[str, list[Pronunciation]]:
        path = self.find("align_lexicon.txt", "lexiconp.txt", "lexicon.txt")
        if path is None:
            return {}
        try:
            lexicon = read_lexicon(path, self.phone_names)
        except ConfigError as error:
            log.warning("%s; the pronunciations come from the graph instead", error)
            return {}
        log.info("using the lexicon %s", path)
        return lexicon

    def look_up(self, words: Iterable[str]) -> dict[str, list[Pronunciation]]:
        """The pronunciations of those of the words that have any. One call for many words walks the graph once."""
        wanted = [word for word in dict.fromkeys(words) if word in self.words]
        new = [word for word in wanted if word not in self._looked_up]
        self._looked_up |= {word: self._lexicon.get(word, []) for word in new}
        if missing := {self.words[word]: word for word in new if word not in self._lexicon}:
            found = self._graph.pronunciations(np.array(list(missing)), self.phonetics.silence)
            self._looked_up |= {missing[label]: each for label, each in found.items()}
        return {word: self._looked_up[word] for word in wanted if self._looked_up[word]}

    @cached_property
    def stock_words(self) -> list[str]:
        """Those that `sentence` and `lexicon_bigram` look up of their own accord."""
        words = list(self.words)
        sample = np.random.default_rng(0).permutation(len(words))[:_SAMPLE_WORDS]
        return [*(words[number] for number in sample), *_GARBAGE_WORDS]

    def sentence(self, words: Sequence[Word]) -> Sentence:
        """The pronunciations of each word. One that the model lacks sounds like its <unk>, or else like silence."""
        return [self._pronunciations(word) for word in words]

    def _pronunciations(self, word: Word) -> list[Pronunciation]:
        if not word.spelling:
            return next(iter(self.look_up(_GARBAGE_WORDS).values()), [(self.phonetics.silence,)])
        known = self.look_up(word.spelling)
        ways = product(*(known[part] for part in word.spelling))
        return list(dict.fromkeys(tuple(chain(*parts)) for parts in islice(ways, _MOST_PRONUNCIATIONS)))

    def lexicon_bigram(self) -> Array:
        """Of sentences of random words. It allows whatever phones the lexicon could put together."""
        words = list(self.look_up(self.stock_words).values())
        if not words:
            raise ConfigError(f"{self.graph_path}: no pronunciation could be recovered from the graph")
        drawn = np.random.default_rng(0).integers(
            len(words), size=(_SAMPLE_WORDS // _SAMPLE_SENTENCE, _SAMPLE_SENTENCE)
        )
        bigram = self.phonetics.bigram([words[number] for number in sentence] for sentence in drawn)
        return self.phonetics.smoothed(bigram)
