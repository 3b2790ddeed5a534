"""Aligning, fine-tuning and scoring a model with a triphone tree, in both of the chain topologies."""

import shutil

import numpy as np
import pytest
from support.kaldi_graphs import ONE_STATE, TWO_STATES, build_graphs, shell
from support.toy_language import DATA, NUM_PHONES, write_corpus

import nnet
from nnet.formats.tree import read_tree


def write_triphone_model(work, folder, hmm):
    """The toy model, in which each new pdf has the mean weights of the old ones of its phone and class."""
    build_graphs(work, triphones=True, hmm=hmm)
    shutil.copytree(DATA / "model", folder)
    old_tree, new_tree, neighbours = read_tree(DATA / "tree"), read_tree(work / "tree"), range(NUM_PHONES + 1)
    mixing = np.zeros((10 * NUM_PHONES, 84))
    for phone, pdf_class in np.ndindex(NUM_PHONES, 2):
        old, new = (np.unique(each.pdfs(neighbours, phone + 1, neighbours, pdf_class)) for each in (old_tree, new_tree))
        mixing[np.ix_(new, old)] = 1 / len(old)
    network = nnet.read(folder / "am/final.mdl")
    weights = network.weights()["output.affine"]
    network.add_config("component name=output.affine type=AffineComponent input-dim=24 output-dim=60")
    mixed = {"linear_params": mixing @ weights["linear_params"], "bias_params": weights["bias_params"] @ mixing.T}
    network.set_weights({"output.affine": mixed})
    network.write(work / "0.raw", raw=True)
    shell(f"nnet3-am-init 0.mdl 0.raw {folder}/am/final.mdl; cp HCLG.fst words.txt {folder}/graph", work)


@pytest.mark.parametrize(("hmm", "has_tree"), [(ONE_STATE, True), (TWO_STATES, False)], ids=["one-state", "two-states"])
def test_a_triphone_model_aligns_and_learns_a_new_voice(kaldi, tmp_path, hmm, has_tree):
    write_triphone_model(tmp_path, model := tmp_path / "model", hmm)
    if has_tree:
        shutil.copy(tmp_path / "tree", model / "am")
    said = write_corpus(tmp_path / "old", 4, seed=0)
    for alignment in nnet.align(model, tmp_path / "old"):
        times = [(word.start, word.end) for word in alignment.words]
        assert np.abs(np.subtract(times, said[alignment.key][1])).max() < 0.1

    write_corpus(tmp_path / "train", 20, seed=1, pitch=1.25)
    write_corpus(tmp_path / "test", 8, seed=2, pitch=1.25)
    nnet.finetune(model, tmp_path / "train", tmp_path / "tuned", score=False)
    before, after = (nnet.score(folder, tmp_path / "test").rate for folder in (model, tmp_path / "tuned"))
    assert after < before / 2
