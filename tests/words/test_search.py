"""The search with gaps, against every path of a small graph."""

from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.kaldi_graphs import build_graphs
from support.toy_language import DATA, LEXICON

import nnet
from nnet.formats.io.files import read_object
from nnet.formats.transitions import TransitionModel
from nnet.speech.folders.layouts import find_layout
from nnet.words.alignment.search import GAP, GappedSearch
from nnet.words.lexicon.language import Language

MODEL = DATA / "model"


@pytest.fixture(scope="module")
def phonetics():
    return Language(find_layout(MODEL), nnet.read(MODEL / "am/final.mdl").transitions).phonetics


def best_of_all_paths(fst, gains):
    partial = [(fst.start, 0.0)]
    for row in gains:
        partial = [
            (fst.nextstate[arc], score + row[fst.ilabel[arc] - 1] - fst.weight[arc])
            for state, score in partial
            for arc in range(fst.first_arc[state], fst.first_arc[state + 1])
        ]
    return max((score for state, score in partial if np.isfinite(fst.final[state])), default=None)


@given(st.integers(0, 1000), st.integers(3, 7))
def test_a_forced_path_is_the_best_of_the_graph(phonetics, seed, frames):
    graph = phonetics.numerator([LEXICON["a"], LEXICON["either"]])
    gains = np.random.default_rng(seed).normal(size=(frames, phonetics.num_pdfs)).astype(np.float32)
    path, best = GappedSearch(graph).best_path(gains, forced=True), best_of_all_paths(graph.fst, gains)
    assert path is None if best is None else path.gain.sum() == pytest.approx(best, abs=1e-4)


@given(st.integers(0, 1000), st.lists(st.sampled_from(sorted(LEXICON)), max_size=6), st.sets(st.integers(0, 6)))
def test_any_path_takes_whole_words_in_order_and_skips_only_through_a_gap(phonetics, seed, words, unknown):
    gains = np.random.default_rng(seed).normal(-4, 8, (30, phonetics.num_pdfs)).astype(np.float32)
    path = GappedSearch(phonetics.numerator([LEXICON[word] for word in words]), unknown).best_path(gains)
    assert (np.diff(path.boundary) >= 0).all()
    found = np.unique(path.word[path.word >= 0]).tolist()
    for place in found:
        assert tuple(path.phone[(path.word == place) & path.ends_phone]) in LEXICON[words[place]]
    assert GAP in path.word or found == list(range(len(words)))


def test_a_triphone_model_s_graph_is_searched_too(kaldi, tmp_path):
    """The toy network is not this tree's, so the outputs are made up: each frame favours the pdf of one path."""

    build_graphs(tmp_path, triphones=True)
    with read_object(tmp_path / "0.mdl") as reader:
        phonetics = Language(find_layout(tmp_path), TransitionModel.read(reader)).phonetics
    sentence = [LEXICON[word] for word in ("dog", "café", "either", "it's")]
    fst, pdfs = phonetics.numerator([sentence[0], sentence[3]]).fst, []
    state = fst.start
    while fst.first_arc[state] < fst.first_arc[state + 1]:  # the nearest state leads through every silence
        arc = fst.first_arc[state] + fst.nextstate[fst.first_arc[state] : fst.first_arc[state + 1]].argmin()
        state, pdfs = fst.nextstate[arc], [*pdfs, fst.ilabel[arc] - 1]
    gains = np.where(np.eye(phonetics.num_pdfs, dtype=bool)[pdfs], 20, -20).astype(np.float32)
    path = GappedSearch(phonetics.numerator(sentence)).best_path(gains)
    assert [word for word, _ in groupby(path.word.tolist()) if word != -1] == [0, GAP, 3]
