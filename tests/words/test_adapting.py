"""nnet-adapt-lm: the n-gram layout, the mixture of language models, and new words as stock Vosk decodes them."""

import json
import math
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.kaldi_graphs import shell, write_rows
from support.toy_language import DATA, LEXICON, RATE, speak

import nnet
from nnet.errors import ConfigError, FormatError
from nnet.formats.fst import Fst, read_fst, write_fst
from nnet.formats.fst.lookahead import read_lookahead_fst, write_lookahead_fst
from nnet.speech.folders.layouts import find_layout
from nnet.words.adapting.mixing import END, GAP, count_ngrams, mixed
from nnet.words.adapting.new_words import as_one_word
from nnet.words.lexicon.language import Language

# A trigram model of the words 1 to 3. Its states are the histories (), <s>, 1, 2, and (1, 2).
TRIGRAM = [
    (1, 0, 0, 0, 0.5), (1, 2, 1, 1, 0.75), (0, 2, 1, 1, 1.0), (0, 3, 2, 2, 1.25), (0, 0, 3, 3, 1.5), (0, 2.0),
    (2, 0, 0, 0, 0.25), (2, 4, 2, 2, 0.125), (3, 0, 0, 0, 0.375), (3, 2, 1, 1, 1.75), (3, 2.25),
    (4, 3, 0, 0, 0.625), (4, 0, 3, 3, 0.875), (4, 2, 1, 1, 2.5),
]  # fmt: skip


@pytest.fixture(params=["ngram", "lookahead"])
def model(request, tmp_path):
    shutil.copytree(DATA / "model", tmp_path / "model", ignore=shutil.ignore_patterns("graph"))
    shutil.copytree(DATA / request.param, tmp_path / "model/graph")
    return tmp_path / "model"


def heard(folder, words, *grammar):
    vosk = pytest.importorskip("vosk")
    recogniser = vosk.KaldiRecognizer(
        vosk.Model(str(folder)), RATE, *(json.dumps(each, ensure_ascii=False) for each in grammar)
    )
    recogniser.AcceptWaveform(speak(words, np.random.default_rng(2))[0].tobytes())
    return json.loads(recogniser.FinalResult())["text"]


def probabilities(fst, state):
    """Of each word, and of END, by the rule of backing off."""
    arcs = range(fst.first_arc[state], fst.first_arc[state + 1])
    found = {int(fst.ilabel[arc]): math.exp(-fst.weight[arc]) for arc in arcs}
    found |= {END: math.exp(-fst.final[state])} if np.isfinite(fst.final[state]) else {}
    lower = probabilities(fst, fst.nextstate[arcs[0]]) if 0 in found else {}
    backoff = found.pop(0, 0)
    return {label: backoff * probability for label, probability in lower.items()} | found


def test_the_ngram_layout_reads_as_openfst_expands_it(kaldi, tmp_path):
    write_rows(tmp_path / "G.txt", TRIGRAM)
    shell("fstcompile G.txt | fstarcsort | fstconvert --fst_type=ngram > G.fst", tmp_path)
    write_fst(tmp_path / "ours.fst", read_fst(tmp_path / "G.fst"))
    assert shell("fstprint ours.fst", tmp_path) == shell("fstprint G.fst", tmp_path)
    assert read_fst(tmp_path / "ours.fst").num_arcs == 12


def test_a_lookahead_fst_survives_a_copy_and_damage_is_found(tmp_path):
    original = (DATA / "ngram/HCLr.fst").read_bytes()
    write_lookahead_fst(tmp_path / "copy", read_lookahead_fst(DATA / "ngram/HCLr.fst"))
    assert (tmp_path / "copy").read_bytes()[200:] == original[200:]  # the headers claim fewer properties
    (tmp_path / "short").write_bytes(original[:-8])
    with pytest.raises(FormatError, match=r"short.*looking ahead"):
        read_lookahead_fst(tmp_path / "short")


@given(
    st.lists(st.lists(st.sampled_from([1, 2, 3, 4, GAP]), max_size=6)).map(lambda more: [[4], *more]), st.integers(1, 4)
)
def test_a_mixture_of_normalised_models_is_normalised(sentences, order):
    labels, cost = [1, 2, 3], math.log(4)
    unigram = Fst.from_arcs(0, [cost], [0, 0, 0], labels, labels, [cost] * 3, [0, 0, 0])
    mixture = mixed(unigram, count_ngrams(sentences, order), 0.5)
    for state in range(mixture.num_states):
        assert sum(probabilities(mixture, state).values()) == pytest.approx(1, abs=1e-5)


def test_a_phrase_of_the_text_becomes_likelier():
    labels, cost = [1, 2, 3], math.log(4)
    unigram = Fst.from_arcs(0, [cost], [0, 0, 0], labels, labels, [cost] * 3, [0, 0, 0])
    mixture = mixed(unigram, count_ngrams([[1, 2]] * 3, 2), 0.5)
    after_one = mixture.nextstate[mixture.first_arc[mixture.start] + 1]
    alone = 0.5 * 3 / 509 + (1 - 0.5 * 9 / 509) / 4
    assert probabilities(mixture, after_one)[2] == pytest.approx(0.1875 + 0.8125 * alone)


def test_the_phones_of_several_words_become_those_of_one():
    positions = dict(enumerate(["nonword", *["begin", "end", "internal", "singleton"] * 2], 1))
    assert as_one_word((2, 7, 5, 6, 3), positions) == (2, 8, 4, 8, 3)
    assert as_one_word((5, 9), positions) == (2, 7)
    assert as_one_word((5, 9), {}) == (5, 9)


def test_vosk_writes_a_new_word_with_and_without_a_grammar(model, tmp_path, cli):
    (tmp_path / "lexicon").write_text("dogma dog a\ncadet café dog\n", "utf-8")
    (tmp_path / "text").write_text("Either cadet, either!\r\n\r\nDogma [laughter] zebra\r\n" * 50, "utf-8-sig")
    log = cli("adapt-lm", f"--lexicon={tmp_path}/lexicon", model, tmp_path / "text", out := tmp_path / "out").err
    assert "added 2 words: cadet, dogma" in log and "spells them: zebra" in log

    language = Language(find_layout(out), nnet.read(out / "am/final.mdl").transitions)
    lexicon = {word: sorted(each) for word, each in language.look_up(language.words).items()}
    assert lexicon == LEXICON | {"dogma": [(2, 3, 4, 6)], "cadet": [(4, 6, 2, 2, 3, 4)]}
    assert heard(model, ["dog", "a"]) == "dog a"
    assert heard(out, ["dog", "a"]) == heard(out, ["dog", "a"], ["dogma", "either"]) == "dogma"
    assert heard(out, ["either", "café"]) == heard(out, ["either", "café"], ["either café", "dog"]) == "either café"


def test_an_adapted_model_can_be_adapted_again(model, tmp_path):
    for source, name, spelling in ((model, "dogma", "dog a"), (tmp_path / "dogma", "dogmas", "dogma its")):
        (tmp_path / "lexicon").write_text(f"{name} {spelling}")
        report = nnet.adapt_lm(source, [name] * 100, tmp_path / name, lexicon=tmp_path / "lexicon")
        assert report.new_words == [name]
    assert heard(tmp_path / "dogmas", ["dog", "a", "its"], ["dogmas", "either"]) == "dogmas"
    assert heard(tmp_path / "dogmas", ["dog", "a"], ["dogma", "either"]) == "dogma"


def test_what_cannot_be_adapted_is_refused_and_nothing_is_written(model, tmp_path):
    def refused(message, source=model, text=("dog",), out=tmp_path / "out"):
        with pytest.raises(ConfigError, match=message):
            nnet.adapt_lm(source, text, out)
        assert [path.name for path in tmp_path.iterdir()] == ["model"]

    refused(r"HCLG\.fst: this graph has its language model compiled in", DATA / "model")
    refused("there are no words in it", text=[" "])
    refused("can say none of the text's words", text=["zebra"])
    refused("it is there already", out=tmp_path)
    refused("in the model's folder", out=model / "new")
    (model / "rescore").mkdir()
    (model / "rescore/G.carpa").touch()
    refused("would undo the change")


def test_a_long_term_gets_a_bonus_and_a_short_one_none(model, tmp_path, monkeypatch):
    (tmp_path / "lexicon").write_text("cadet café dog\n", "utf-8")

    def costs(name):
        nnet.adapt_lm(model, ["cadet", "dog"], tmp_path / name, lexicon=tmp_path / "lexicon")
        grammar = read_fst(tmp_path / name / "graph/Gr.fst")
        return {word: grammar.weight[grammar.ilabel == label] for label, word in grammar.output_symbols.items()}

    favoured = costs("favoured")
    monkeypatch.setattr("nnet.words.adapting.graphs._TERM_BONUS", 0)
    plain = costs("plain")
    assert favoured["cadet"] == pytest.approx(np.maximum(plain["cadet"] - 0.6 * (6 - 3), 1))
    assert all(np.array_equal(favoured[word], plain[word]) for word in plain.keys() - {"cadet"})
