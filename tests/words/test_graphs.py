"""What is recovered from decoding graphs, and the graphs that are made of it."""

import shutil
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kaldi_graphs import ONE_STATE, TWO_STATES, build_graphs, shell, write_rows
from support.toy_language import DATA, LEXICON, NUM_PHONES, SILENCE

import nnet
from nnet.errors import ConfigError, FormatError
from nnet.formats.fst import read_fst, write_fst
from nnet.formats.io.files import read_object
from nnet.formats.transitions import TransitionModel
from nnet.formats.tree import read_tree, write_tree
from nnet.speech.folders.layouts import find_layout
from nnet.words.alignment.graphs import Phonetics
from nnet.words.lexicon.contexts import NO_UNIT, ContextTable
from nnet.words.lexicon.language import Language
from nnet.words.lexicon.recovered_files import recover
from nnet.words.lexicon.units import Units
from nnet.words.lexicon.vocabulary import Vocabulary

TRANSITIONS = nnet.read(DATA / "model/am/final.mdl").transitions


KINDS = [
    pytest.param({"triphones": triphones, "hmm": hmm}, id=f"{tree}-{states}")
    for tree, triphones in (("biphones", False), ("triphones", True))
    for states, hmm in (("one-state", ONE_STATE), ("two-states", TWO_STATES))
]


def language_of(folder, transitions=TRANSITIONS):
    return Language(find_layout(folder), transitions)


def built(folder, *args, **kind):
    """Kaldi's graphs, without the tree where it would be found. Returns their transition model."""
    build_graphs(folder, *args, **kind)
    (folder / "tree").rename(folder / "own-tree")
    with read_object(folder / "0.mdl") as reader:
        return TransitionModel.read(reader)


def whole_table(contexts):
    return contexts.unit(*np.indices([NUM_PHONES + 1] * 3))


def recovered(folder, transitions=TRANSITIONS):
    language = language_of(folder, transitions)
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
    whole_tree, known = Units.of(TRANSITIONS).tabulate(read_tree(DATA / "tree")), phonetics.pairs
    assert phonetics.silence == SILENCE
    assert (whole_table(phonetics.contexts) == whole_table(whole_tree))[known].all()
    assert known[4, 6] and known[6, 2] and known[SILENCE, 5] and known[0, SILENCE]


PRONUNCIATION = st.lists(st.integers(2, NUM_PHONES), min_size=1, max_size=3).map(tuple)
WORD = st.lists(PRONUNCIATION, min_size=1, max_size=2, unique=True).map(sorted)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=4)
@given(st.lists(WORD, min_size=3, max_size=7))
def test_any_lexicon_and_tree_are_recovered_from_the_graphs_that_kaldi_builds(kaldi, kind, words):
    lexicon = {f"w{number}": word for number, word in enumerate(words)}
    with tempfile.TemporaryDirectory() as name:
        transitions = built(folder := Path(name), lexicon, **kind)
        right = whole_table(Units.of(transitions).tabulate(read_tree(folder / "own-tree")))
        for graph in {path.parent for path in folder.rglob("HCL*.fst")}:
            assert recovered(graph, transitions) == lexicon
            found = whole_table(language_of(graph, transitions).phonetics.contexts)
            assert (found == right)[found != NO_UNIT].all()


def test_a_lookahead_pair_that_was_composed_is_read_though_it_has_unrolled_self_loops(kaldi, tmp_path):
    bigrams = [(state, 1, word, word, word / 3) for state in (2, 3) for word in (state, state + 3)]
    unigrams = [(1, 2 + word % 2, word, word, 1 + word / 5) for word in range(1, len(LEXICON) + 1)]
    transitions = built(tmp_path, grammar=[(0, 1, 0, 0), *unigrams, *bigrams, (2, 1, 0, 0, 1), (3, 1, 0, 0, 1), (1,)])
    fst = read_fst(tmp_path / "composed/HCLG.fst")
    assert (transitions.ids.is_self_loop[fst.ilabel] & (fst.source != fst.nextstate)).any()
    assert recovered(tmp_path / "composed", transitions) == LEXICON


def test_a_large_graph_is_recovered_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("NNET_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("nnet.words.lexicon.cache._SMALLEST", 0)
    monkeypatch.setattr("nnet.words.lexicon.spelling._PATHS_AT_ONCE", 2)
    graph = shutil.copytree(DATA / "model/graph", tmp_path / "graph")
    assert recovered(tmp_path) == LEXICON
    with monkeypatch.context() as patch:
        patch.setattr("nnet.words.lexicon.language.read_fst", None)
        assert recovered(tmp_path) == LEXICON
    (graph / "HCLG.fst").write_bytes((graph / "HCLG.fst").read_bytes()[:200])
    with pytest.raises(FormatError, match=r"HCLG\.fst"):
        recovered(tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_words_are_recovered_from_a_grammar_in_which_they_cannot_come_first(kaldi, tmp_path, kind):
    grammar = [(0, 1, 7, 7), (1, 2, 1, 1), (1, 2, 2, 2), (2, 3, 4, 4), (2, 3, 5, 5), (3,)]
    transitions = built(tmp_path, grammar=grammar, **kind)
    assert recovered(tmp_path, transitions) == {word: LEXICON[word] for word in ("either", "do", "dog", "it's", "its")}


@pytest.mark.parametrize("kind", KINDS)
def test_a_word_that_is_a_loop_of_phones_has_no_pronunciation(kaldi, tmp_path, kind):
    transitions = built(tmp_path, LEXICON | {"<unk>": []}, **kind)
    for graph in tmp_path.rglob("HCL*.fst"):
        assert recovered(graph.parent, transitions) == LEXICON


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tree", ["own-tree", "recovered-tree"])
def test_a_numerator_has_the_paths_of_compile_train_graphs(kaldi, tmp_path, kind, tree):
    text = "do a dog either its either café"
    transitions = built(tmp_path, **kind)
    language = language_of(tmp_path, transitions)
    write_tree(tmp_path / "recovered-tree", language.phonetics.units.as_tree(language.phonetics.contexts))
    write_rows(tmp_path / "text", [["u", *(list(LEXICON).index(word) + 1 for word in text.split())]])
    write_rows(tmp_path / "pdfs", ((label, pdf + 1) for label, pdf in enumerate(transitions.ids.pdf)))
    write_fst(tmp_path / "ours.fst", numerator(language, text).fst)
    simplest = "fstproject | fstmap --map_type=rmweight | fstrmepsilon | fstdeterminize | fstminimize"
    script = f"""
        compile-train-graphs {tree} 0.mdl L.fst ark:text ark,t:- | tail -n +2 | fstcompile |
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


@given(st.integers(0, 1000))
def test_a_numerator_of_triphones_has_each_phone_s_unit_and_is_in_the_denominator(seed):
    size, units = NUM_PHONES + 1, Units.of(TRANSITIONS)
    pdfs = 1 + np.random.default_rng(seed).permutation(units.num_pdfs - 1)[: 2 * size].reshape(2, size)
    left, phone, right = np.indices([size] * 3)
    first_pdf = pdfs[(left + right) % 2, phone]
    contexts = ContextTable.of_phones(
        size, size, ((each, units.of_pdfs(first_pdf, np.array(0))[:, each]) for each in range(1, size))
    )
    phonetics = Phonetics(units, contexts, SILENCE)
    bigram = phonetics.bigram([[LEXICON["dog"]], [LEXICON["do"]]])
    graph = phonetics.numerator([LEXICON["do"]], bigram)
    spoken = [(0, *before, 2, 3, *after, 0) for before, after in product([(), (SILENCE,)], repeat=2)]
    expected = {tuple(1 + first_pdf[each[n : n + 3]] for n in range(len(each) - 2)) for each in spoken}
    assert expected <= {labels for frames in (2, 3, 4) for labels in paths(graph.fst, frames, is_ambiguous=True)}
    everything, shortest = paths(phonetics.denominator(bigram), 2, is_ambiguous=True), paths(graph.fst, 2)
    assert graph.fewest_frames == 2 and len(shortest) == 1
    assert shortest == pytest.approx({labels: everything[labels] for labels in shortest})


def test_recovering_replaces_none_of_the_user_s_files(tmp_path):
    (tmp_path / "lexicon.txt").write_text("mine")
    with pytest.raises(ConfigError, match=r"it already has lexicon\.txt"):
        recover(DATA / "model", tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_folder_s_own_tree_and_lexicon_are_used(tmp_path):
    shutil.copytree(DATA / "model/graph", tmp_path / "graph")
    shutil.copy(DATA / "tree", tmp_path)
    write_rows(tmp_path / "phones.txt", zip(["<eps>", "SIL", "a_B", "b_I", "c_E", "d_S", "e", "#0"], range(8)))
    (tmp_path / "lexicon.txt").write_bytes(b"dog\ta b b c\r\n\r\ndog d\r\n")
    language = language_of(tmp_path)
    assert language.look_up(["dog", "do"]) == {"dog": [(2, 3, 3, 4), (5,)], "do": LEXICON["do"]}
    assert language.phonetics.pairs[:, 1:].all()


def test_another_model_s_phones_and_lexicon_are_not_trusted(tmp_path, caplog):
    shutil.copytree(DATA / "model/graph", tmp_path / "graph")
    write_rows(tmp_path / "phones.txt", [("SIL", 1), ("x", 2)])
    write_rows(tmp_path / "lexicon.txt", [("dog", "x")])
    assert recovered(tmp_path) == LEXICON
    assert language_of(tmp_path).phone_names[2] == "2"
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []


def test_a_graph_whose_pdfs_no_triphone_explains_is_refused(tmp_path):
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
    with pytest.raises(
        ConfigError, match=r"HCLG\.fst: phone 1 between phones \d and \d has more than one pair of pdfs"
    ):
        recovered(tmp_path)


def test_trees_survive_a_copy_and_damage_is_found(tmp_path):
    tree = read_tree(DATA / "tree")
    write_tree(tmp_path / "text", tree)
    assert read_tree(tmp_path / "text") == tree
    (tmp_path / "split").write_text(
        "ContextDependency 2 1 ToPdf SE 0 [ 2 3 ] { CE 7 TE -1 2 ( CE 8 NULL ) } EndContextDependency"
    )
    split = read_tree(tmp_path / "split")
    assert [split.pdfs([2, 1], 1, [0], pdf_class).tolist() for pdf_class in (0, 1)] == [[[7], [8]], [[7], [-1]]]
    data = (DATA / "tree").read_bytes()
    for size in range(0, len(data) - 30, 97):
        (tmp_path / "short").write_bytes(data[:size])
        with pytest.raises(FormatError, match="short"):
            read_tree(tmp_path / "short")
