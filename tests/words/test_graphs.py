"""What is recovered from decoding graphs, and the graphs that are made of it."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.toy_language import DATA, LEXICON, NUM_PHONES, SILENCE, build_graphs, shell, write_rows

import nnet
from nnet.errors import ConfigError, FormatError
from nnet.formats.fst import read_fst, write_fst
from nnet.formats.tree import read_tree, write_tree
from nnet.words.alignment.viterbi import ForcedSearch, FreeSearch
from nnet.words.lexicon.language import Language, find_graph
from nnet.words.lexicon.units import NO_UNIT, Units
from nnet.words.lexicon.vocabulary import Vocabulary

TRANSITIONS = nnet.read(DATA / "model/am/final.mdl").transitions


def language_of(folder):
    return Language(folder, find_graph(folder), TRANSITIONS)


def recovered(folder):
    language = language_of(folder)
    return {word: sorted(each) for word, each in language.look_up(language.words).items()}


def numerator(language, text, bigram=None):
    return language.phonetics.numerator(language.sentence(Vocabulary(language.words).match(text)), bigram)


def paths(fst, frames, is_ambiguous=False):
    """The cost of each sequence of so many labels."""
    partial = [(fst.start, (), 0.0)]
    for _ in range(frames):
        partial = [
            (fst.nextstate[arc], (*labels, int(fst.ilabel[arc])), cost + fst.weight[arc])
            for state, labels, cost in partial
            for arc in range(fst.first_arc[state], fst.first_arc[state + 1])
        ]
    whole = [(labels, cost) for state, labels, cost in partial if np.isfinite(fst.final[state])]
    assert is_ambiguous or len(whole) == len(dict(whole))
    return dict(whole)


@pytest.mark.parametrize("graph", ["model", "lookahead", "ngram"])
def test_the_lexicon_and_tree_are_recovered(graph):
    assert recovered(DATA / graph) == LEXICON
    phonetics = language_of(DATA / graph).phonetics
    whole_tree = Units.of(TRANSITIONS).tabulate(read_tree(DATA / "tree"), TRANSITIONS)
    known = phonetics.tree != NO_UNIT
    assert phonetics.silence == SILENCE
    assert (phonetics.tree == whole_tree)[known].all()
    assert known[4, 6] and known[6, 2] and known[SILENCE, 5] and known[0, SILENCE]


PRONUNCIATION = st.lists(st.integers(2, NUM_PHONES), min_size=1, max_size=3).map(tuple)
WORD = st.lists(PRONUNCIATION, min_size=1, max_size=2, unique=True).map(sorted)


@settings(max_examples=8)
@given(st.lists(WORD, min_size=3, max_size=7))
def test_any_lexicon_is_recovered_from_the_graphs_that_kaldi_builds(kaldi, words):
    lexicon = {f"w{number}": word for number, word in enumerate(words)}
    with tempfile.TemporaryDirectory() as name:
        build_graphs(folder := Path(name), lexicon)
        (folder / "tree").unlink()
        assert recovered(folder) == recovered(folder / "lookahead") == lexicon


def test_words_are_recovered_from_a_grammar_in_which_they_cannot_come_first(kaldi, tmp_path):
    build_graphs(tmp_path, grammar=[(0, 1, 7, 7), (1, 2, 1, 1), (1, 2, 2, 2), (2, 3, 4, 4), (2, 3, 5, 5), (3,)])
    assert recovered(tmp_path) == {word: LEXICON[word] for word in ("either", "do", "dog", "it's", "its")}


@pytest.mark.parametrize("text", ["a", "do a dog", "either its either café"])
def test_a_numerator_has_the_paths_of_compile_train_graphs(kaldi, tmp_path, text):
    build_graphs(tmp_path)
    write_rows(tmp_path / "text", [["u", *(list(LEXICON).index(word) + 1 for word in text.split())]])
    write_rows(tmp_path / "pdfs", ((label, pdf + 1) for label, pdf in enumerate(TRANSITIONS.ids.pdf)))
    write_fst(tmp_path / "ours.fst", numerator(language_of(DATA / "lookahead"), text).fst)
    simplest = "fstproject | fstmap --map_type=rmweight | fstrmepsilon | fstdeterminize | fstminimize"
    script = f"""
        compile-train-graphs tree 0.mdl L.fst ark:text ark,t:- | tail -n +2 | fstcompile |
            fstrelabel --relabel_ipairs=pdfs | {simplest} > theirs.min
        cat ours.fst | {simplest} > ours.min
        fstequivalent ours.min theirs.min
    """
    shell(script, tmp_path)
    assert read_fst(tmp_path / "ours.min").num_arcs > 0


def test_a_numerator_path_is_in_the_denominator_at_the_same_cost():
    language = language_of(DATA / "model")
    bigram = language.lexicon_bigram()
    everything = paths(language.phonetics.denominator(bigram), 3, is_ambiguous=True)  # it may also stop inside a phone
    allowed = paths(numerator(language, "do", bigram).fst, 3)
    assert len(allowed) == 4  # either phone is longer, or there is silence at either end
    assert allowed == pytest.approx({labels: everything[labels] for labels in allowed})


@given(st.integers(0, 1000), st.integers(4, 7))
def test_the_search_finds_the_best_path(seed, frames):
    graph = numerator(language_of(DATA / "model"), "a either")
    outputs = np.random.default_rng(seed).normal(size=(frames, TRANSITIONS.num_pdfs)).astype(np.float32)
    search = ForcedSearch(graph, frames)
    for output in outputs:
        search.advance(output)
    scores = [
        outputs[range(frames), np.array(labels) - 1].sum() - cost for labels, cost in paths(graph.fst, frames).items()
    ]
    assert graph.fewest_frames == 4
    assert search.best_path().gains.sum() == pytest.approx(max(scores), abs=1e-4)


def test_the_free_search_in_a_loop_of_pdfs_takes_the_best_of_each_frame():
    search = FreeSearch(language_of(DATA / "model").phonetics.pdf_loop())
    for output in np.random.default_rng(0).normal(size=(3, TRANSITIONS.num_pdfs)):
        assert search.advance(output) == pytest.approx(output.max() - np.log(len(output)), abs=1e-5)


def test_a_folder_s_own_tree_and_lexicon_are_used(tmp_path):
    shutil.copytree(DATA / "model/graph", tmp_path / "graph")
    shutil.copy(DATA / "tree", tmp_path)
    write_rows(tmp_path / "phones.txt", zip(["<eps>", "SIL", "a_B", "b_I", "c_E", "d_S", "e", "#0"], range(8)))
    (tmp_path / "lexicon.txt").write_bytes(b"dog\ta b b c\r\n\r\ndog d\r\n")
    language = language_of(tmp_path)
    assert language.look_up(["dog", "do"]) == {"dog": [(2, 3, 3, 4), (5,)], "do": LEXICON["do"]}
    assert (language.phonetics.tree[:, 1:] != NO_UNIT).all()


def test_another_model_s_phones_and_lexicon_are_not_trusted(tmp_path, caplog):
    shutil.copytree(DATA / "model/graph", tmp_path / "graph")
    write_rows(tmp_path / "phones.txt", [("SIL", 1), ("x", 2)])
    write_rows(tmp_path / "lexicon.txt", [("dog", "x")])
    assert recovered(tmp_path) == LEXICON
    assert "has 2 phones, and the model 6" in caplog.text


def test_a_triphone_graph_is_refused(tmp_path):
    shutil.copy(DATA / "model/graph/words.txt", tmp_path)
    fst = read_fst(DATA / "model/graph/HCLG.fst")
    ids = TRANSITIONS.ids
    labels = fst.ilabel.copy()
    silences = np.flatnonzero((ids.phone[labels] == SILENCE) & ~ids.is_self_loop[labels])
    labels[silences] = np.resize(np.unique(labels[silences]), len(silences))
    write_fst(
        tmp_path / "HCLG.fst",
        fst.from_arcs(fst.start, fst.final, fst.source, labels, fst.olabel, fst.weight, fst.nextstate),
    )
    with pytest.raises(ConfigError, match=r"HCLG\.fst: phone 1 after phone \d has more than one pair of pdfs"):
        recovered(tmp_path)


def test_trees_survive_a_copy_and_damage_is_found(tmp_path):
    tree = read_tree(DATA / "tree")
    write_tree(tmp_path / "text", tree)
    assert read_tree(tmp_path / "text") == tree
    (tmp_path / "split").write_text(
        "ContextDependency 2 1 ToPdf SE 0 [ 2 3 ] { CE 7 TE -1 2 ( CE 8 NULL ) } EndContextDependency"
    )
    split = read_tree(tmp_path / "split")
    assert [split.pdf((left, 1), pdf_class) for left, pdf_class in ((2, 0), (1, 0), (1, 1))] == [7, 8, -1]
    data = (DATA / "tree").read_bytes()
    for size in range(0, len(data) - 30, 97):
        (tmp_path / "short").write_bytes(data[:size])
        with pytest.raises(FormatError, match="short"):
            read_tree(tmp_path / "short")
